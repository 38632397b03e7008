"""Turns what a caller passes as `weights` into a source or a target."""

import os
import sys
import weakref
from collections.abc import ItemsView, Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeAlias

from sparsesync import _core
from sparsesync._arrays import Block, blocks_of
from sparsesync._errors import UnsupportedError


class Module(Protocol):
    """A torch.nn.Module, named here without importing torch."""

    def named_modules(self) -> Iterator[tuple[str, Any]]: ...


Path: TypeAlias = str | os.PathLike[str]
LiveWeights: TypeAlias = Module | Mapping[str, Any]
Weights: TypeAlias = LiveWeights | Iterable[tuple[str, Any]] | Path


def open_source(weights: Weights) -> _core.Source:
    if isinstance(weights, str | os.PathLike):
        return _core.open_checkpoint(weights)
    pairs = _named_arrays(weights)
    if pairs is None and isinstance(weights, list | tuple | ItemsView):
        pairs = weights
    if pairs is not None:
        blocks = _blocks(pairs)
        return _core.open_source(lambda: blocks, False)
    if not isinstance(weights, Iterable) or isinstance(weights, bytes) or hasattr(weights, "shape"):
        raise TypeError(
            "weights must be a module, a mapping of names to arrays, an iterable of pairs or a "
            f"checkpoint's path, not a {type(weights).__name__}"
        )
    # One pair at a time, because a generator may yield every tensor from the same buffer.
    batches = map(lambda pair: _blocks([pair]), weights)  # noqa: C417 - a genexpr keeps the pair
    return _core.open_source(lambda: next(batches, None), True)


class LiveTarget:
    """Weights to patch. `core` works for as long as this object lives."""

    def __init__(self, weights: LiveWeights) -> None:
        self._weights = weights
        if isinstance(weights, Mapping) and not isinstance(weights, dict):
            _require_same_memory(self._collect(), self._collect())
        # Weakly, or a model that holds its own Subscriber could never be collected.
        weak = weakref.proxy(self)
        self.core = _core.open_target(lambda: weak._collect())

    def _collect(self) -> list[Block]:
        pairs = _named_arrays(self._weights)
        if pairs is None:
            raise TypeError(
                "weights that are updated in place must be a module or a mapping of names to "
                f"arrays, not a {type(self._weights).__name__}"
            )
        return _blocks(pairs)


def _require_same_memory(first: list[Block], second: list[Block]) -> None:
    for one, other in zip(first, second, strict=True):
        if one.address != other.address and all(one.extent):
            raise UnsupportedError(
                f"the mapping gives a new copy of {one.name!r} each time, so an update would be "
                "lost. Pass a dict of the arrays."
            )


def _blocks(pairs: Iterable[Any]) -> list[Block]:
    blocks = []
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"weights must come as (name, array), not as a {type(pair).__name__}")
        blocks += blocks_of(*pair)
    return blocks


def _named_arrays(weights: object) -> Iterable[Any] | None:
    torch = sys.modules.get("torch")
    if torch and isinstance(weights, torch.nn.Module):
        return _module_tensors(weights)
    return weights.items() if isinstance(weights, Mapping) else None


def _module_tensors(root: Any) -> Iterator[tuple[str, Any]]:
    # Not state_dict(): its hooks may return copies, and a patch to a copy is lost.
    for path, module in root.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield prefix + name, tensor
