from collections.abc import Iterable
from typing import Literal

from sparsesync import _core
from sparsesync._options import Path, checkpoint, count, path, thread_count
from sparsesync._store import as_store


class Follower:
    """Brings running vLLM or SGLang servers to a version of a stream, as `sparsesync follow` does.

    vLLM needs the plug-in, and SGLang a `mirror` folder that the servers see at the same path.
    `in_flight` says what a pause does with running requests. docs/engines.md has the rest.
    """

    def __init__(
        self,
        store: Path | _core.Store,
        servers: Iterable[str],
        *,
        engine: Literal["vllm", "sglang"] = "vllm",
        in_flight: Literal["keep", "abort", "wait"] = "keep",
        mirror: Path | None = None,
        base: Path | None = None,
        threads: int | None = None,
    ) -> None:
        if isinstance(servers, str):
            raise TypeError("servers must be a list of URLs, even of one")
        self._core = _core.Follower(
            as_store(store),
            list(servers),
            engine,
            in_flight,
            path("mirror", mirror),
            checkpoint("base", base),
            thread_count(threads),
        )

    @property
    def ready(self) -> bool:
        """Whether every server was last seen serving a version. False until the first sync."""
        return self._core.is_ready()

    def sync(self, *, version: int | None = None, timeout: float | None = None) -> int:
        """Returns the version, by default the newest, once every server serves it.

        It waits for a version that is still to come. If a server fails, the others are still
        switched and resumed, and then this raises.
        """
        return self._core.sync(count("version", version), timeout)
