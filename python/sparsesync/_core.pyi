import enum
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

_Path: TypeAlias = str | os.PathLike[str]
_Collect: TypeAlias = Callable[[], Sequence[tuple[Any, ...]] | None]

__version__: str

class Profile(enum.Enum):
    smallest = 0
    sliceable = 1

class Source: ...
class Target(Source): ...

class Store:
    @property
    def name(self) -> str: ...

class Inbox:
    def __init__(self, name: str, keep: int, fallback: Store | None, /) -> None: ...
    def store(self) -> Store: ...
    def deliver(self, message: bytearray, /) -> None: ...
    def close(self, why: str, /) -> None: ...

class PublisherOptions:
    base: _Path | None
    upload_base: bool
    resume: bool
    profile: Profile
    keep: int | None
    bucket_bytes: int
    threads: int
    snapshot_dir: _Path | None
    def cast_to(self, dtype: str, /) -> None: ...

class PendingPublish:
    def done(self) -> bool: ...
    def result(self, timeout: float | None, /) -> dict[str, Any]: ...

class Publisher:
    def __init__(
        self, store: Store, options: PublisherOptions, timeout: float | None, /
    ) -> None: ...
    def publish(
        self,
        weights: Source,
        metadata: str,
        full: bool,
        side_files: _Path | None,
        timeout: float | None,
        /,
    ) -> dict[str, Any]: ...
    def publish_async(
        self,
        weights: Source,
        metadata: str,
        full: bool,
        side_files: _Path | None,
        timeout: float | None,
        /,
    ) -> PendingPublish: ...
    def close(self, timeout: float | None, /) -> None: ...

class UpdateInfo:
    version: int
    digest: str
    metadata: str
    changed_tensors: list[str]
    bytes: int
    undoable: bool

class Update:
    def info(self) -> UpdateInfo: ...
    def commit(self, timeout: float | None, /) -> None: ...
    def undo(self, timeout: float | None, /) -> None: ...

class Subscriber:
    def __init__(
        self,
        store: Store,
        weights: Target,
        base: _Path | None,
        only: list[str] | None,
        cache_dir: _Path | None,
        patch_bytes: int | None,
        threads: int,
        /,
    ) -> None: ...
    def obtain(
        self, version: int | None, wait: float, commits: bool, timeout: float | None, /
    ) -> Update | None: ...
    def version(self) -> int | None: ...

def open_checkpoint(path: _Path, /) -> Source: ...
def open_source(collect: _Collect, in_batches: bool, /) -> Source: ...
def open_target(collect: _Collect, /) -> Target: ...
def open_store(url: bytes, options: dict[str, str], /) -> Store: ...
def register_store(scheme: str, open: Callable[[str, dict[str, str]], object], /) -> None: ...
def make_broadcaster(
    send: Callable[[bytearray], None], name: str, keep: int, fallback: Store | None, /
) -> Store: ...
def hide_secrets(text: str, /) -> str: ...
def cell_bytes(dtype: str, /) -> int | None: ...
def describe_dlpack(
    exporter: object, /
) -> tuple[int, tuple[int, int, int], list[int], list[int], bool, object] | None: ...
def digest(weights: Source, threads: int, timeout: float | None, /) -> str: ...
def diff(
    old: Source, new: Source, profile: Profile, threads: int, timeout: float | None, /
) -> bytes: ...
def apply(weights: Target, delta: bytes, threads: int, timeout: float | None, /) -> None: ...
def run_command(words: list[bytes], /) -> int: ...
