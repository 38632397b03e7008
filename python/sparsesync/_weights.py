"""Turns what a caller passes as `weights` into a source or a target."""

import contextlib
import json
import os
import sys
import weakref
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeAlias

from sparsesync import _core
from sparsesync._arrays import HOST, Block, blocks_of
from sparsesync._errors import UnsupportedError


class Module(Protocol):
    """A torch.nn.Module, named here without importing torch."""

    def named_modules(self) -> Iterator[tuple[str, Any]]: ...


class Listing:
    """The blocks of some weights, as they are at each call."""

    def blocks(self) -> list[Block] | None:
        raise NotImplementedError

    def choose_names(self, is_known: Callable[[str], bool]) -> bool:
        """As in sparsesync/weights.h. Returns whether the blocks are now others."""
        return False

    def release(self) -> None:
        """Lets go of any memory that it has remembered."""


class Listable:
    """Weights that are a part of a model, or are computed from one."""

    # Weights of the same identity have the same stamp.
    identity: object = None

    def listing(self, *, is_live: bool) -> Listing:
        raise NotImplementedError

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

    def engine_listing(self) -> Listing:
        raise NotImplementedError


Path: TypeAlias = str | os.PathLike[str]
LiveWeights: TypeAlias = Module | Mapping[str, Any] | Listable
Weights: TypeAlias = LiveWeights | Iterable[tuple[str, Any]] | Path


class Catalog:
    """What the C++ side asks of weights."""

    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self.choose_names = listing.choose_names
        self.release = listing.release
        self.object_to: Callable[[str], str | None] = lambda metadata: None
        self.mover: Any = None

    def collect(self) -> list[Block] | None:
        blocks = self.listing.blocks()
        if devices := {block.owner.device for block in blocks or () if block.device != HOST}:
            from sparsesync.torch._device import Mover

            self.mover = self.mover or Mover()
            self.mover.follow_caller(devices)
        return blocks


class _Pairs(Listing):
    def __init__(self, pairs: Callable[[], Iterable[Any] | None]) -> None:
        self._pairs = pairs

    def blocks(self) -> list[Block] | None:
        if (pairs := self._pairs()) is None:
            return None
        blocks = []
        for pair in pairs:
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(
                    f"weights must come as (name, array), not as a {type(pair).__name__}"
                )
            blocks += blocks_of(*pair)
        return blocks


def open_source(weights: Weights) -> _core.Source:
    if isinstance(weights, str | os.PathLike):
        return _core.open_checkpoint(weights)
    listing = _listing(weights, is_live=False)
    if listing is None and isinstance(weights, list | tuple | ItemsView):
        listing = _Pairs(lambda: weights)
    if listing is not None:
        return _core.open_source(Catalog(listing), False)
    if not isinstance(weights, Iterable) or isinstance(weights, bytes) or hasattr(weights, "shape"):
        raise TypeError(
            "weights must be a module, a mapping of names to arrays, an iterable of pairs or a "
            f"checkpoint's path, not a {type(weights).__name__}"
        )
    # One pair at a time, because a generator may yield every tensor from the same buffer.
    batches = map(lambda pair: [pair], weights)  # noqa: C417 - a genexpr keeps the pair
    return _core.open_source(Catalog(_Pairs(lambda: next(batches, None))), True)


@contextlib.contextmanager
def failing_together(group: Any, call: Callable[[_core.Source], object]) -> Iterator[None]:
    """Surrounds the preparation for a collective call, which the other ranks are waiting in."""
    try:
        yield
    except Exception as error:
        if group is not None:
            with contextlib.suppress(Exception):
                call(_core.failed_source(f"{type(error).__name__}: {error}"))
        raise


class LiveTarget:
    """Weights to patch. `core` works for as long as this object lives."""

    def __init__(self, weights: LiveWeights, stamp: dict[str, Any] | None = None) -> None:
        listing = _listing(weights, is_live=True)
        if listing is None:
            raise TypeError(
                "weights that are updated in place must be a module or a mapping of names to "
                f"arrays, not a {type(weights).__name__}"
            )
        if isinstance(weights, Mapping) and not isinstance(weights, dict):
            _require_same_memory(listing.blocks() or [], listing.blocks() or [])
        self._catalog = Catalog(listing)
        if stamp and isinstance(weights, Listable):
            self._catalog.object_to = lambda text: weights.object_to(stamp, json.loads(text))
        # Weakly, or a model that holds its own Subscriber could never be collected.
        self.core = _core.open_target(weakref.proxy(self._catalog))


class EngineTarget:
    """The same for an engine."""

    def __init__(self, engine: Engine) -> None:
        self._catalog = Catalog(engine.engine_listing())
        self.core = _core.open_engine(weakref.proxy(self._catalog))


def _require_same_memory(first: list[Block], second: list[Block]) -> None:
    for one, other in zip(first, second, strict=True):
        if one.address != other.address and all(one.extent):
            raise UnsupportedError(
                f"the mapping gives a new copy of {one.name!r} each time, so an update would be "
                "lost. Pass a dict of the arrays."
            )


def is_module(weights: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(weights, torch.nn.Module)


def _listing(weights: object, *, is_live: bool) -> Listing | None:
    if isinstance(weights, Engine):
        raise TypeError("a traced engine can only be given to a Subscriber")
    if isinstance(weights, Listable):
        return weights.listing(is_live=is_live)
    if is_module(weights):
        from sparsesync.torch._module import ModuleListing

        return ModuleListing(weights, is_live=is_live)
    return _Pairs(weights.items) if isinstance(weights, Mapping) else None
