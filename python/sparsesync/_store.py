import importlib
import os
from collections.abc import Callable
from typing import Protocol

from sparsesync import _core
from sparsesync._errors import UnsupportedError
from sparsesync._options import Path, path


class Backend(Protocol):
    """Makes the requests of a Store, as store.h describes them, from any thread.

    A call may block: the library keeps the deadline. With a method wait_for(key, seconds), the
    library does not poll.
    """

    name: str

    def get(self, key: str, offset: int, length: int) -> bytes | memoryview | None: ...
    def put(self, key: str, content: bytes) -> None: ...
    def create(self, key: str, content: bytes) -> bool: ...
    def list(self, folder: str) -> list[tuple[str, int]]: ...
    def remove(self, key: str) -> None: ...


def open_store(url: Path, **options: str | os.PathLike[str]) -> _core.Store:
    """A directory's path, or a URL: file, memory, http, https, s3, gs, az or ray.

    docs/stores.md lists each one's options.
    """
    texts = {name: str(value) for name, value in options.items() if value is not None}
    return _core.open_store(os.fsencode(path("store", url) or ""), texts)


def as_store(store: Path | _core.Store) -> _core.Store:
    return store if isinstance(store, _core.Store) else open_store(store)


def _opener(module: str, requirement: str) -> Callable[[str, dict[str, str]], Backend]:
    def open_backend(url: str, options: dict[str, str]) -> Backend:
        try:
            backend: Backend = importlib.import_module(module).open_backend(url, options)
        except ModuleNotFoundError as error:
            raise UnsupportedError(
                f"{url.partition(':')[0]}:// needs {error.name}. Run: pip install {requirement}"
            ) from None
        return backend

    return open_backend


for _scheme in ("s3", "gs", "az"):
    _core.register_store(_scheme, _opener("sparsesync._cloud", "'sparsesync[cloud]'"))
_core.register_store("ray", _opener("sparsesync._ray", "ray"))
