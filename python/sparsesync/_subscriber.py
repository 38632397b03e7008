import json
from collections.abc import Iterable
from typing import Any

from sparsesync import _core
from sparsesync._errors import advise
from sparsesync._options import Path, checkpoint, count, path, thread_count
from sparsesync._providers import Engine, WeightsView
from sparsesync._ranks import join
from sparsesync._store import as_store
from sparsesync._weights import EngineTarget, LiveTarget, MutableWeights


class Update:
    """A version that has been fetched, decoded and verified against the live weights."""

    def __init__(self, update: _core.Update, target: LiveTarget | EngineTarget) -> None:
        info = update.info()
        self._core = update
        self._target = target
        self.version: int = info.version
        self.digest: str = info.digest
        self.metadata: dict[str, Any] = json.loads(info.metadata)
        self.changed_tensors: list[str] = info.changed_tensors
        self.bytes: int = info.bytes
        self.undoable: bool = info.undoable

    @property
    def backend(self) -> str:
        """It is "cuda" if any of the weights were computed on a GPU, and otherwise "host"."""
        return self._core.info().backend

    @property
    def bus_bytes(self) -> int:
        """What has crossed between the host and devices for this version, so far."""
        return self._core.info().bus_bytes

    def commit(self, *, timeout: float | None = None) -> None:
        """Writes the changed elements. Nothing may read the weights meanwhile."""
        self._core.commit(timeout)
        self.bytes = self._core.info().bytes

    def undo(self, *, timeout: float | None = None) -> None:
        """Takes back the commit, if it is still the newest."""
        self._core.undo(timeout)

    def __repr__(self) -> str:
        return f"Update(version={self.version}, digest={self.digest!r}, bytes={self.bytes})"


class Subscriber:
    """Keeps weights at a version of a stream, whatever they hold at first.

    `base` is a checkpoint of version 0, to read instead of downloading it. `only` names a subset of
    the tensors to follow. With a `group`, every rank makes every call, and passes its own shards.
    docs/python.md has the rest.
    """

    def __init__(
        self,
        store: Path | _core.Store,
        weights: MutableWeights | Engine,
        *,
        base: Path | None = None,
        only: Iterable[str] | None = None,
        cache_dir: Path | None = None,
        patch_bytes: int | None = None,
        group: Any = None,
        threads: int | None = None,
        timeout: float | None = None,
    ) -> None:
        if isinstance(only, str):
            raise TypeError(f"only must be a list of names, such as [{only!r}]")
        threads = thread_count(threads)
        ranks = join(group, timeout)
        opened = as_store(store)
        stamp = weights.stamp(group, threads, timeout) if isinstance(weights, WeightsView) else None
        self._target = (
            EngineTarget(weights) if isinstance(weights, Engine) else LiveTarget(weights, stamp)
        )
        self._core = _core.Subscriber(
            opened,
            self._target.core,
            checkpoint("base", base),
            None if only is None else list(only),
            path("cache_dir", cache_dir),
            count("patch_bytes", patch_bytes),
            threads,
            ranks,
        )

    @property
    def version(self) -> int | None:
        """None until the weights are proven to be a version, and while a commit writes."""
        return self._core.version()

    def prepare(
        self, *, version: int | None = None, wait: float = 0, timeout: float | None = None
    ) -> Update | None:
        """Fetches and verifies an update without writing, so the weights may stay in use.

        Returns None if there is nothing to do within `wait` seconds. `version` goes back to that
        version, or waits for it: for `wait` seconds if that is given, or else until the timeout.
        """
        return self._obtain(version, wait, False, timeout)

    def sync(
        self, *, version: int | None = None, wait: float = 0, timeout: float | None = None
    ) -> Update | None:
        """Prepares and commits."""
        return self._obtain(version, wait, True, timeout)

    def _obtain(
        self, version: int | None, wait: float, commits: bool, timeout: float | None
    ) -> Update | None:
        update = self._core.obtain(count("version", version), wait or 0, commits, timeout)
        if update is None:
            return None
        if warning := update.info().warning:
            advise(warning, stacklevel=3)
        return Update(update, self._target)
