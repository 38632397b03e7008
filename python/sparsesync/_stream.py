import dataclasses
import json
from typing import Any

from sparsesync import _core
from sparsesync._metadata import as_json
from sparsesync._options import Path, cast_dtype, checkpoint, count, path, thread_count
from sparsesync._providers import WeightsView
from sparsesync._store import as_store
from sparsesync._weights import Weights, open_source


@dataclasses.dataclass(frozen=True)
class VersionInfo:
    """`time` is in seconds since 1970, and None for a version that release 0.1.0 published."""

    version: int
    time: float | None
    metadata: dict[str, Any]
    digest: str
    bytes: int


@dataclasses.dataclass(frozen=True)
class Audit:
    """What Stream.verify has checked. A version with nothing to start from is only checksummed."""

    oldest: int
    newest: int
    rebuilt: int
    checksummed: int
    anchors: int
    spans: int


class Stream:
    """Reads and maintains a stream, safely beside its publisher and its workers.

    `timeout` holds for each of its calls. docs/python.md has the rest.
    """

    def __init__(
        self,
        store: Path | _core.Store,
        *,
        base: Path | None = None,
        cache_dir: Path | None = None,
        threads: int | None = None,
        timeout: float | None = None,
    ) -> None:
        places = checkpoint("base", base), path("cache_dir", cache_dir)
        self._core = _core.Stream(as_store(store), *places, thread_count(threads))
        self._timeout = timeout

    def newest(self) -> VersionInfo | None:
        """None while there is no stream."""
        found = self._core.newest(self._timeout)
        return _info_from(found) if found else None

    def versions(self, last: int | None = None) -> list[VersionInfo]:
        """All of them, or the `last` ones, oldest first."""
        return list(map(_info_from, self._core.versions(count("last", last), self._timeout)))

    def find(self, /, **metadata: Any) -> VersionInfo | None:
        """The newest version whose metadata has all these values."""
        found = self._core.find(as_json(metadata), self._timeout)
        return _info_from(found) if found else None

    def compare(
        self, weights: Weights, version: int | None = None, *, dtype: object = None
    ) -> list[str]:
        """The tensors that differ from the version's, or that only one side has."""
        if isinstance(weights, WeightsView):
            weights.begin_read(None)
        source, version = open_source(weights), count("version", version)
        return self._core.compare(source, version, cast_dtype(dtype), self._timeout)

    def verify(self) -> Audit:
        """Rebuilds every retained version, and raises CorruptError if anything is damaged."""
        return Audit(*self._core.verify(self._timeout))

    def anchor(self, version: int | None = None) -> int:
        """Gives a version a sound anchor, and returns the bytes added."""
        return self._core.anchor(count("version", version), self._timeout)

    def compact(self) -> int:
        """Adds spans, and returns their bytes."""
        return self._core.compact(self._timeout)

    def gc(self, keep: int) -> int:
        """Leaves exactly the newest `keep` versions, and returns the bytes removed."""
        return self._core.gc(count("keep", keep) or 0, self._timeout)


def _info_from(info: _core.VersionInfo) -> VersionInfo:
    return VersionInfo(info.version, info.time, json.loads(info.metadata), info.digest, info.bytes)
