import copy
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import torch

from sparsesync._arrays import Computed, is_dtensor
from sparsesync._errors import UnsupportedError
from sparsesync._providers import BlockProvider, WeightsView
from sparsesync.torch._dtensor import local_blocks
from sparsesync.torch._module import ModuleProvider
from sparsesync.torch._peft import NamedTensors, base_model, plain_tensors
from sparsesync.torch._wholeness import own_tensors, require_no_flat_pieces, require_whole

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def merged(model: Any) -> WeightsView:
    """A LoRA model as the weights that merge_and_unload() would leave, under the base's names.

    Each layer is merged into a copy as it is read, so the model itself is never written to.
    """
    return _Merged(model)


class _Merged(WeightsView):
    def __init__(self, model: Any) -> None:
        self._root, self._model = model, base_model(model)

    def provider(self, *, is_live: bool) -> BlockProvider:
        if is_live:
            raise TypeError(
                "merged(model) can only be read. A worker follows its stream with the plain model."
            )
        return _MergedProvider(self._model, is_live=False, root=self._root)


class _MergedProvider(ModuleProvider):
    def tensors(self) -> NamedTensors:
        # Two, because a checkpoint's experts alternate between fused tensors.
        merge = lru_cache(maxsize=2)(_merge_copy)
        uses = Counter(
            id(tensor) for _, tensor in self.module.named_parameters(remove_duplicate=False)
        )
        require_no_flat_pieces(self._root)
        for path, module in self.module.named_modules():
            require_whole(module, path)
        of_layer = partial(_of_layer, merge, {key for key, count in uses.items() if count > 1})
        return plain_tensors(self.module, "", of_layer, takes_trained_copies=True)


class _Layer:
    """A LoRA layer with whole adapters. Gathering those is collective, so it cannot be put off."""

    def __init__(self, module: Any, path: str) -> None:
        self.module = module
        base = {id(tensor) for tensor in module.get_base_layer().parameters()}
        with torch.no_grad():
            self.adapters = {
                id(tensor): tensor.full_tensor() if is_dtensor(tensor) else tensor
                for tensor in module.parameters()
                if id(tensor) not in base
            }
        for name, tensor in module.get_base_layer().named_parameters(path[:-1], recurse=False):
            if tensor.dtype not in _FLOATS:
                raise UnsupportedError(
                    f"{name!r} is quantized, and cannot be merged. Use adapter()."
                )
            splits = [p.dim for p in getattr(tensor, "placements", ()) if not p.is_replicate()]
            if any(module.use_dora.values()) and (any(splits) or (splits and _is_flipped(module))):
                raise UnsupportedError(f"DoRA needs whole rows of {name!r}. Use adapter().")


def _is_flipped(module: Any) -> bool:
    return bool(getattr(module, "fan_in_fan_out", False) or module.lora_embedding_A)


def _of_layer(
    merge: Callable[[_Layer], Any], tied: set[int], module: Any, prefix: str
) -> NamedTensors:
    base = module.get_base_layer()
    layer = _Layer(module, prefix)

    def load(name: str) -> Any:
        return merge(layer)._parameters[name].detach().contiguous()

    for name, tensor in own_tensors(base, ""):
        if name not in base._parameters:
            yield prefix + name, tensor
            continue
        if id(tensor) in tied:
            raise UnsupportedError(
                f"{prefix + name!r} is tied, so merging would change another layer too. Untie it, "
                "or use adapter()."
            )
        boxes = [(offset, tuple(view.shape)) for view, offset in _blocks_held(name, tensor)]
        shape = tuple(tensor.shape)
        yield (
            prefix + name,
            Computed(partial(load, name), shape, tensor.dtype, tensor.device, boxes),
        )


def _blocks_held(name: str, tensor: Any) -> Iterator[tuple[Any, tuple[int, ...]]]:
    if is_dtensor(tensor):
        yield from local_blocks(name, tensor)
    else:
        yield tensor.detach(), (0,) * tensor.dim()


def _merge_copy(layer: _Layer) -> Any:
    """PEFT does the arithmetic, so the bits are its own. Returns the base layer."""
    base = layer.module.get_base_layer()

    def clone(tensor: Any) -> Any:
        if id(tensor) in layer.adapters:
            return layer.adapters[id(tensor)].detach().clone()
        # Other ranks' blocks stay zero, and what comes of them is not read.
        whole = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        for view, offset in _blocks_held("", tensor):
            box = zip(offset, view.shape, strict=True)
            whole[tuple(slice(start, start + size) for start, size in box)] = view
        return whole

    def copy_of(module: Any) -> Any:
        twin = object.__new__(type(module))
        for key, value in vars(module).items():
            vars(twin)[key] = copy.copy(value) if isinstance(value, dict | list) else value
        for name, tensor in module._parameters.items():
            if tensor is not None:
                twin._parameters[name] = torch.nn.Parameter(clone(tensor), requires_grad=False)
        for name, child in module._modules.items() if module is not base else ():
            twin._modules[name] = None if child is None else copy_of(child)
        return twin

    result = copy_of(layer.module)
    while hasattr(result, "base_layer"):
        unmerged = [name for name in result.active_adapters if name not in result.merged_adapters]
        if unmerged and not result.disable_adapters:
            with torch.autocast(next(base.parameters()).device.type, enabled=False):
                result.merge(adapter_names=unmerged)
        result = result.base_layer
    return result
