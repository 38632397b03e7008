from collections.abc import Iterable
from typing import Literal

from sparsesync import _core, _log
from sparsesync._errors import advise
from sparsesync._options import Path, checkpoint, count, path, thread_count
from sparsesync._store import as_store
from sparsesync.adapters import EngineServer


class HostedServer:
    """A server at `url` that a trainer has started, and must pause and resume in its own way."""

    url: str

    def pause(self) -> None:
        raise NotImplementedError

    def label(self, text: str) -> None:
        """Comes after the server's own label is set."""
        raise NotImplementedError

    def resume(self) -> None:
        raise NotImplementedError


class Follower:
    """Brings running servers to a version of a stream, as `sparsesync follow` does.

    Each server is the URL of one that runs `engine`, or an EngineServer for any other engine.
    `in_flight` says what a pause does with running requests. docs/engines.md has the rest.
    """

    def __init__(
        self,
        store: Path | _core.Store,
        servers: Iterable[str | EngineServer | HostedServer],
        *,
        engine: Literal["vllm", "sglang"] = "vllm",
        in_flight: Literal["keep", "abort", "wait"] = "keep",
        mirror: Path | None = None,
        base: Path | None = None,
        threads: int | None = None,
        max_paused: int | None = None,
    ) -> None:
        if isinstance(servers, str):
            raise TypeError("servers must be a list of URLs, even of one")
        servers = list(servers)
        by_url = [server for server in servers if not isinstance(server, EngineServer)]
        self._core = _core.Follower(
            as_store(store),
            [one.url if isinstance(one, HostedServer) else one for one in by_url],
            [one if isinstance(one, HostedServer) else None for one in by_url],
            [server for server in servers if isinstance(server, EngineServer)],
            engine,
            in_flight,
            path("mirror", mirror),
            checkpoint("base", base),
            thread_count(threads),
            count("max_paused", max_paused),
        )

    @property
    def ready(self) -> bool:
        """Whether every server was last seen serving a version. False until the first sync."""
        return self._core.is_ready()

    def sync(self, *, version: int | None = None, timeout: float | None = None) -> int:
        """Returns the version, by default the newest, once every server serves it.

        It waits for a version that is still to come. If a server fails, the others are still
        switched and resumed, and then this raises. A server that somebody else has paused is
        switched, and stays paused.
        """
        version = count("version", version)
        return self._core.sync(version, timeout, lambda text: advise(text, 3), _note_switch)


def _note_switch(server: str, version: int, pause_seconds: float) -> None:
    fields = {"server": server, "version": version, "pause_seconds": pause_seconds}
    _log.note("switched", "%(server)s took version %(version)d in %(pause_seconds).3f s", fields)
