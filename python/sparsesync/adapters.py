"""What an engine needs so that a Follower can drive it. docs/engines.md has an example."""

import abc
import json
import weakref
from collections.abc import Callable
from typing import Any, Literal

from sparsesync import _core
from sparsesync._errors import Error, Refused, advise
from sparsesync._subscriber import Subscriber

__all__ = ["EngineRank", "EngineServer"]

_MEMORY = ("all", "weights_only", "no_weights")


class EngineRank:
    """Lives beside one rank's weights. Only the thread that runs the rank's model may call.

    `subscribe` is called at the first update, and at the first one after forget_weights().
    `enter_thread` runs first on each thread that prepares an update, to select a GPU for example.
    """

    def __init__(
        self,
        subscribe: Callable[[], Subscriber],
        *,
        enter_thread: Callable[[], object] = lambda: None,
    ) -> None:
        def checked() -> Subscriber:
            if not isinstance(subscriber := subscribe(), Subscriber):
                raise TypeError(f"subscribe returned a {type(subscriber).__name__}, no Subscriber")
            return subscriber

        # They often refer to this object's owner, and a cycle through C++ would never be freed.
        self._hooks: tuple[Any, Any] = checked, lambda: enter_thread()
        first, second = map(weakref.proxy, self._hooks)
        self._core = _core.Rank(first, second, _describe)
        self._warning = ""

    def answer(self, request: str) -> str:
        """Returns at once, unless it is told to commit. A failed update is part of the answer."""
        answer = self._core.answer(request)
        if (warning := json.loads(answer)["warning"]) not in ("", self._warning):
            self._warning = warning
            advise(warning, stacklevel=2)
        return answer

    def set_memory(self, memory: Literal["all", "weights_only", "no_weights"]) -> None:
        """Comes before the engine unmaps memory, and after it maps it again."""
        if memory not in _MEMORY:
            raise ValueError(f"memory must be one of {', '.join(_MEMORY)}, not {memory!r}")
        self._core.set_memory(_MEMORY.index(memory))

    def forget_weights(self) -> None:
        """Comes before anything else overwrites or drops the weights."""
        self._core.forget_weights()


class EngineServer(abc.ABC):
    """A running server, as a Follower drives it. One thread at a time calls, and any may."""

    #: For messages. No two servers of a follower have the same one.
    name: str

    @abc.abstractmethod
    def ask_ranks(self, request: str) -> list[str]:
        """What EngineRank.answer returns on every rank of every replica, in a fixed order."""

    @abc.abstractmethod
    def is_paused(self) -> bool:
        """Whoever has paused it."""

    @abc.abstractmethod
    def pause(self) -> None: ...

    def commit(self, request: str) -> None:
        """Passes on the request that writes the weights. An engine may have a route for that."""
        self.ask_ranks(request)

    @abc.abstractmethod
    def clear_caches(self) -> None:
        """Drops all that was computed from the old weights, for running requests too."""

    @abc.abstractmethod
    def label(self, text: str) -> None:
        """Tells the server's clients what it holds: a version's number, or "unverified"."""

    @abc.abstractmethod
    def resume(self) -> None: ...


def _describe(error: BaseException) -> tuple[str, str, bool]:
    if isinstance(error, Refused):
        return "MismatchError", str(error), True
    kind = type(error).__name__
    text = str(error) if isinstance(error, Error) else f"{kind}: {error}"
    return kind, text.encode(errors="replace").decode(), False
