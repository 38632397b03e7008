from collections.abc import Iterable
from typing import Any

from sparsesync import _core
from sparsesync._errors import advise
from sparsesync._options import Path, checkpoint, count, path, size, thread_count
from sparsesync._providers import Engine, WeightsView
from sparsesync._ranks import join
from sparsesync._store import as_store
from sparsesync._update import Update
from sparsesync._weights import EngineTarget, LiveTarget, MutableWeights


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
        patch_bytes: int | str | None = None,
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
            size("patch_bytes", patch_bytes),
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

    def close(self) -> None:
        """Returns at once, and ends the calls in other threads, though never in a write.

        One that has a `wait` returns None, and any other raises TimeoutError.
        """
        self._core.close()

    def __enter__(self) -> "Subscriber":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _obtain(
        self, version: int | None, wait: float, commits: bool, timeout: float | None
    ) -> Update | None:
        update = self._core.obtain(count("version", version), wait or 0, commits, timeout)
        if update is None:
            return None
        if warning := update.info().warning:
            advise(warning, stacklevel=3)
        result = Update(update, self._target)
        if commits:
            result._log("committed")
        return result
