from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from sparsesync import _core
from sparsesync._arrays import Block
from sparsesync._providers import BlockProvider, WeightsView
from sparsesync.torch._flat import FlatRanges
from sparsesync.torch._module import ModuleProvider


def renamed(model: Any, tensors: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> WeightsView:
    """Tensors that have a Hugging Face model's names in memory, under those of its checkpoint.

    They may be a state_dict(), a part of one, or a generator of gathered tensors. The model gives
    only its names and its config, so it may be sharded, or be on the meta device.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    return _Renamed(model, dict(tensors) if isinstance(tensors, list | tuple) else tensors)


class _Renamed(WeightsView):
    def __init__(self, model: Any, tensors: Any) -> None:
        self._model, self._tensors = model, tensors

    def provider(self, *, is_live: bool) -> BlockProvider:
        if isinstance(self._tensors, Mapping):
            return _MappingProvider(self._model, self._tensors)
        if is_live:
            raise TypeError("tensors that are updated in place must come as a mapping")
        return _BatchProvider(self._model, iter(self._tensors))


class _NamingProvider(ModuleProvider):
    def __init__(self, model: Any) -> None:
        # As for live weights, a tied tensor's second name is passed on: its copy may not be equal.
        super().__init__(model, is_live=True)

    def tensors(self) -> Iterator[tuple[str, Any]]:
        ranges = FlatRanges(self.module, has_zero3=False)  # ZeRO-3's parameters tell their shapes.
        for path, module in self.module.named_modules(remove_duplicate=False):
            yield from ranges.own_tensors(module, path)


class _MappingProvider(_NamingProvider):
    def __init__(self, model: Any, tensors: Mapping[str, Any]) -> None:
        super().__init__(model)
        self._given = tensors

    def stand_ins(self, tensors: list[tuple[str, Any]]) -> Iterable[tuple[str, Any]]:
        return [(_core.checkpoint_name(name), tensor) for name, tensor in self._given.items()]


class _BatchProvider(_NamingProvider):
    comes_in_batches = True

    def __init__(self, model: Any, pairs: Iterator[tuple[str, Any]]) -> None:
        super().__init__(model)
        self._pairs = pairs
        self._has_begun = False
        self.arrays()

    def blocks(self) -> list[Block] | None:  # type: ignore[override]
        # The first batch is empty, so that no tensor is named before the other side is known.
        if not self._has_begun:
            self._has_begun = True
            return []
        pair = next(self._pairs, None)
        return None if pair is None else self.converted([(_core.checkpoint_name(pair[0]), pair[1])])

    def choose_names(self, is_known: Callable[[str], bool]) -> bool:
        super().choose_names(is_known)
        return False
