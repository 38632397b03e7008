import os

from sparsesync import _core
from sparsesync._options import path
from sparsesync._weights import Path


def open_store(url: Path, **options: str) -> _core.Store:
    """A directory's path, file://PATH, or memory://NAME for a store within this process."""
    return _core.open_store(
        os.fsencode(path("store", url) or ""), {name: str(value) for name, value in options.items()}
    )


def as_store(store: Path | _core.Store) -> _core.Store:
    return store if isinstance(store, _core.Store) else open_store(store)
