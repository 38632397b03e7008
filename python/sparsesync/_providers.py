"""What weights implement if they are more than a mapping of names to arrays."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

from sparsesync._arrays import Block


class ModelFacts(Protocol):
    """As in src/model/model_facts.h."""

    def is_own(self, name: str) -> bool: ...
    def is_exact(self, name: str) -> bool: ...
    def is_wide(self, name: str) -> bool: ...
    def is_unused(self, name: str) -> bool: ...
    def is_optional(self, name: str) -> bool: ...
    def is_rearranged(self, name: str) -> bool: ...
    def shard_names(self, name: str) -> list[str]: ...
    def config_files(self) -> dict[str, str]: ...


class BlockProvider:
    """The blocks of some weights, as they are at each call."""

    facts: ModelFacts | None = None
    # Each call of blocks() then gives the next ones, and None after the last.
    comes_in_batches = False

    def blocks(self) -> list[Block] | None:
        raise NotImplementedError

    def arrays(self) -> Iterable[tuple[str, Any]] | None:
        """Named arrays, such that blocks() gives the same for as long as they lie as they do."""
        return None

    def choose_names(self, is_known: Callable[[str], bool]) -> bool:
        """As in sparsesync/weights.h. Returns whether the blocks are now others."""
        return False

    def release(self) -> None:
        """Lets go of any memory that it has remembered."""


class WeightsView:
    """Weights that are a part of a model, or are computed from one."""

    # Weights of the same identity have the same stamp.
    identity: object = None

    def provider(self, *, is_live: bool) -> BlockProvider:
        raise NotImplementedError

    def begin_read(self, group: Any) -> None:
        """Collective. Makes them current, and raises unless the group holds them all."""

    def finish_step(self) -> None:
        """Collective. Makes them current after an optimizer's step."""

    def stamp(self, group: Any, threads: int, timeout: float | None) -> dict[str, Any]:
        """Collective. What each version's metadata is to say of them."""
        return {}

    def side_files(self) -> dict[str, str]:
        return {}

    def object_to(self, stamp: dict[str, Any], metadata: dict[str, Any]) -> str | None:
        """Why they cannot take a version that has this metadata."""
        return None


class Engine:
    """Weights that need their own loader beside patches, which only a Subscriber can drive."""

    def engine_provider(self) -> BlockProvider:
        raise NotImplementedError
