"""The ranges of flattened parameters that a rank holds under ZeRO-3 or FSDP1."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from sparsesync._arrays import Shard
from sparsesync._errors import UnsupportedError
from sparsesync.torch._wholeness import own_tensors

_FLAT_PARAMETER = "_flat_param"


class FlatRange(list[Shard]):
    """The blocks of a row-major tensor whose elements from number `start` on are in `flat`."""

    def __init__(self, flat: Any, shape: tuple[int, ...], start: int) -> None:
        self.shape, self.dtype = tuple(shape), flat.dtype
        used = 0
        for offset, extent in _boxes(self.shape, start, start + len(flat)):
            self.append(Shard(flat[used:][: math.prod(extent)].view(extent), self.shape, offset))
            used += math.prod(extent)
        if not self and self.shape:  # It still says that there is such a tensor.
            self.append(Shard(flat.new_empty(0, *self.shape[1:]), self.shape, [0] * len(shape)))


def _boxes(shape: tuple[int, ...], start: int, end: int) -> Iterator[tuple[list[int], list[int]]]:
    """Each is the largest that begins where the last one ends."""
    if not shape and start < end:
        yield [], []
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    while shape and start < end:
        offset = [start // stride % size for size, stride in zip(shape, strides, strict=True)]
        dim = next(d for d, step in enumerate(strides) if start % step == 0 and step <= end - start)
        count = min(shape[dim] - offset[dim], (end - start) // strides[dim])
        yield offset, [*[1] * dim, count, *shape[dim + 1 :]]
        start += count * strides[dim]


class FlatRanges:
    """Those of one model, as they are now. A parameter that several modules share has one."""

    def __init__(self, root: Any, *, has_zero3: bool = True) -> None:
        self._of_module: dict[int, dict[str, FlatRange]] = defaultdict(dict)
        fsdp = sys.modules.get("torch.distributed.fsdp")
        for module in root.modules() if fsdp else ():
            if isinstance(module, torch.distributed.fsdp.FullyShardedDataParallel):
                self._add_fsdp1(module)
        if has_zero3 and "deepspeed" in sys.modules:
            self._add_zero3(root)

    def own_tensors(self, module: Any, path: str) -> Iterator[tuple[str, Any]]:
        """Those of one module, with its ranges in place of its parameters."""
        for name, tensor in self._in_place_of(module, dict(own_tensors(module, ""))).items():
            yield f"{path}.{name}" if path else name, tensor

    def _in_place_of(self, module: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        if (ranges := self._of_module.get(id(module))) is not None:
            tensors.pop(_FLAT_PARAMETER, None)
            return tensors | {name: one for name, one in ranges.items() if one}
        weight = tensors.get("weight") if isinstance(module, torch.nn.Linear) else None
        if _FLAT_PARAMETER in tensors or (hasattr(weight, "_fsdp_flattened") and weight.dim() < 2):  # type: ignore[union-attr]
            raise UnsupportedError(
                "the model has been taken out of its FullyShardedDataParallel, which alone knows "
                "where its flat pieces belong. Pass the outermost wrapper."
            )
        return tensors

    def _add_fsdp1(self, wrapper: Any) -> None:
        if wrapper._handle is None or wrapper.training_state.name == "SUMMON_FULL_PARAMS":
            return
        flat = wrapper._handle.flat_param
        if any(flat._param_extensions) or not all(flat._contiguities):
            raise UnsupportedError(
                "FSDP1 hides the layout of parameters that are tensor-parallel or not contiguous. "
                "Use FSDP2 (fully_shard)."
            )
        # From a forward pass until its backward pass, `flat` itself may be the gathered whole.
        local = getattr(flat, "_local_shard", flat).detach()
        self._of_module.setdefault(id(wrapper.module), {})
        places = zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
        for info, shape, held in places:
            mine = local[held.offset_in_shard :][: held.numel_in_shard or 0]
            start = held.intra_param_start_idx or 0
            self._of_module[id(info.module)][info.param_name] = FlatRange(mine, shape, start)
        for info in flat._shared_param_infos:
            first = self._of_module[id(info.prim_module)][info.prim_param_name]
            self._of_module[id(info.module)][info.param_name] = first

    def _add_zero3(self, root: Any) -> None:
        split = [(name, one) for name, one in root.named_parameters() if hasattr(one, "ds_tensor")]
        # Which ones are gathered varies from step to step, and some may be on their way.
        if all(one.ds_status.name == "AVAILABLE" for _, one in split):
            return
        ranges = {id(one): _partition_of(name, one) for name, one in split}
        for module in root.modules():
            for name, parameter in module._parameters.items():
                if id(parameter) in ranges:
                    self._of_module[id(module)][name] = ranges[id(parameter)]


def _partition_of(name: str, parameter: Any) -> FlatRange:
    group, local = parameter.ds_process_group, parameter.ds_tensor
    size = -(-parameter.ds_numel // torch.distributed.get_world_size(group))
    is_swapped = local.final_location is not None
    if is_swapped or local.shape != (size,) or local.dtype != parameter.dtype:
        raise UnsupportedError(
            f"ZeRO-3 holds {name!r} on NVMe, quantized, or in MiCS groups. Turn that off, or call "
            "within deepspeed.zero.GatheredParameters."
        )
    start = size * torch.distributed.get_rank(group)
    # The padding at its end is not initialized.
    return FlatRange(
        local.detach()[: max(parameter.ds_numel - start, 0)], parameter.ds_shape, start
    )
