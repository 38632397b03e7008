from sparsesync import _core
from sparsesync._errors import advise
from sparsesync._options import Path, checkpoint, count, path, thread_count
from sparsesync._store import as_store
from sparsesync._update import UpdateInfo


class Mirror:
    """Keeps a checkpoint folder at a version of a stream, as `sparsesync pull` does."""

    def __init__(
        self,
        store: Path | _core.Store,
        folder: Path,
        *,
        base: Path | None = None,
        threads: int | None = None,
    ) -> None:
        places = path("folder", folder) or "", checkpoint("base", base)
        self._core = _core.Mirror(as_store(store), *places, thread_count(threads))

    @property
    def version(self) -> int | None:
        """What the folder records. None before the first sync, and while any process writes."""
        return self._core.version()

    def sync(
        self, *, version: int | None = None, wait: float = 0, timeout: float | None = None
    ) -> UpdateInfo | None:
        """Verifies the folder, and patches or repairs it. The arguments are a Subscriber's.

        Returns None if it is still the version that the last call returned.
        """
        info = self._core.sync(count("version", version), wait or 0, timeout)
        if info is None:
            return None
        if info.warning:
            advise(info.warning, stacklevel=2)
        update = UpdateInfo(info)
        update._log("pulled")
        return update
