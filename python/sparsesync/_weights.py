"""Turns what a caller passes as `weights` into a source or a target."""

import json
import os
import sys
import weakref
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeAlias

from sparsesync import _core
from sparsesync._arrays import HOST, NOWHERE, Block, blocks_of, torch_tensors
from sparsesync._errors import UnsupportedError
from sparsesync._options import Path, checkpoint, path
from sparsesync._providers import BlockProvider, Engine, WeightsView


class Module(Protocol):
    """A torch.nn.Module, named here without importing torch."""

    def named_modules(self) -> Iterator[tuple[str, Any]]: ...


MutableWeights: TypeAlias = Module | Mapping[str, Any] | WeightsView
Weights: TypeAlias = MutableWeights | Iterable[tuple[str, Any]] | Path


class WeightsBridge:
    """What the C++ side asks of weights."""

    def __init__(self, provider: BlockProvider) -> None:
        self.provider = provider  # The bindings find an engine's provider by this name.
        self.choose_names = provider.choose_names
        self.object_to: Callable[[str], str | None] = lambda metadata: None
        self.copier: Any = None
        self._devices: set[Any] = set()
        self._arrays: Iterable[tuple[str, Any]] | None = None

    def arrays(self) -> Iterable[tuple[str, Any]] | None:
        self._arrays = self.provider.arrays()
        return self._arrays

    def note_written(self) -> None:
        """As after any write in place, autograd and caches must see that the tensors are new."""
        if (torch := sys.modules.get("torch")) and self._arrays is not None:
            tensors = torch_tensors([array for _, array in self._arrays], torch)
            torch.autograd.graph.increment_version(tensors)

    def release(self) -> None:
        self._arrays = None
        self.provider.release()

    def collect(self) -> list[Block] | None:
        blocks = self.provider.blocks()
        self._devices = {block.owner.device for block in blocks or () if block.device != HOST}
        self.follow_caller()
        return blocks

    def follow_caller(self) -> None:
        if self._devices:
            from sparsesync.torch._device import DeviceCopier

            self.copier = self.copier or DeviceCopier()
            self.copier.follow_caller(self._devices)

    def backend_for(self, block: Block) -> tuple[_core.Device, int] | None:
        """The CUDA back end that computes on the block, and the stream that it must follow."""
        if block.device in (HOST, NOWHERE):
            return None
        from sparsesync.torch._backend import open_backend

        backend = open_backend(block.owner.device)
        return None if backend is None else (backend, self.copier.stream(block.owner.device))

    def drain(self) -> None:
        if self.copier is not None:
            self.copier.drain()


class _Pairs(BlockProvider):
    def __init__(self, pairs: Callable[[], Iterable[Any] | None]) -> None:
        self._pairs = pairs

    def arrays(self) -> Iterable[tuple[str, Any]] | None:
        return self._pairs()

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


def located(weights: Weights) -> Weights:
    """The folder in place of a Hugging Face Hub id."""
    return checkpoint("weights", weights) or "" if isinstance(weights, str) else weights


def checkpoint_folder(weights: Weights) -> str | None:
    """The folder that `weights` names, if it names one."""
    place = path("weights", weights) if isinstance(weights, str | os.PathLike) else None
    return place if place and os.path.isdir(place) else None


def open_source(weights: Weights) -> _core.Source:
    if isinstance(weights, str | os.PathLike):
        return _core.open_checkpoint(checkpoint("weights", weights) or "")
    provider = _provider_of(weights, is_live=False)
    if provider is not None and provider.comes_in_batches:
        return _core.open_source(WeightsBridge(provider), True)
    if provider is None and isinstance(weights, list | tuple | ItemsView):
        provider = _Pairs(lambda: weights)
    if provider is not None:
        return _core.open_source(WeightsBridge(provider), False)
    if not isinstance(weights, Iterable) or isinstance(weights, bytes) or hasattr(weights, "shape"):
        raise TypeError(
            "weights must be a module, a mapping of names to arrays, an iterable of pairs or a "
            f"checkpoint's path, not a {type(weights).__name__}"
        )
    # One pair at a time, because a generator may yield every tensor from the same buffer.
    batches = map(lambda pair: [pair], weights)  # noqa: C417 - a genexpr keeps the pair
    return _core.open_source(WeightsBridge(_Pairs(lambda: next(batches, None))), True)


class LiveTarget:
    """Weights to patch. `core` works for as long as this object lives."""

    def __init__(self, weights: MutableWeights, stamp: dict[str, Any] | None = None) -> None:
        provider = _provider_of(weights, is_live=True)
        if provider is None:
            raise TypeError(
                "weights that are updated in place must be a module or a mapping of names to "
                f"arrays, not a {type(weights).__name__}"
            )
        if isinstance(weights, Mapping) and not isinstance(weights, dict):
            _require_same_memory(provider.blocks() or [], provider.blocks() or [])
        self._bridge = WeightsBridge(provider)
        if stamp and isinstance(weights, WeightsView):
            self._bridge.object_to = lambda text: weights.object_to(stamp, json.loads(text))
        # Weakly, or a model that holds its own Subscriber could never be collected.
        self.core = _core.open_target(weakref.proxy(self._bridge))


class EngineTarget:
    """The same for an engine."""

    def __init__(self, engine: Engine) -> None:
        self._bridge = WeightsBridge(engine.engine_provider())
        self.core = _core.open_engine(weakref.proxy(self._bridge))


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


def _provider_of(weights: object, *, is_live: bool) -> BlockProvider | None:
    if isinstance(weights, Engine):
        raise TypeError("a traced engine can only be given to a Subscriber")
    if isinstance(weights, WeightsView):
        return weights.provider(is_live=is_live)
    if is_module(weights):
        from sparsesync.torch._module import ModuleProvider

        return ModuleProvider(weights, is_live=is_live)
    return _Pairs(weights.items) if isinstance(weights, Mapping) else None
