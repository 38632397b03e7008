"""Where the elements of a Hugging Face model's tensors go when it is saved."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import torch

from sparsesync._arrays import Block

Signature: TypeAlias = list[tuple[str, tuple[int, ...], Any]]  # Names, shapes and dtypes.


class Slice(NamedTuple):
    """A block of a checkpoint's tensor, which is one in memory with its dimensions reordered."""

    name: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    extent: tuple[int, ...]
    start: tuple[int, ...] = ()  # In memory.
    axes: tuple[int | None, ...] = ()  # For each dimension, that in memory. None for size one.

    @property
    def is_rename(self) -> bool:
        return not self.start


def cut(block: Block, piece: Slice) -> Block | None:
    """What a block of the tensor in memory holds of the slice."""
    if piece.is_rename:
        return block._replace(name=piece.name)
    sizes = dict(zip(piece.axes, piece.extent, strict=True))
    held = block.offset or [0] * len(block.extent)
    first = [max(pair) for pair in zip(held, piece.start, strict=True)]
    extent = [
        min(held[axis] + block.extent[axis], start + sizes.get(axis, 1)) - first[axis]
        for axis, start in enumerate(piece.start)
    ]
    if min(extent) <= 0:
        return None
    skipped = zip(first, held, block.byte_strides, strict=True)
    return block._replace(
        name=piece.name,
        address=block.address + sum((at - start) * stride for at, start, stride in skipped),
        extent=[1 if axis is None else extent[axis] for axis in piece.axes],
        byte_strides=[0 if axis is None else block.byte_strides[axis] for axis in piece.axes],
        whole_shape=piece.shape,
        offset=[
            at if axis is None else at + first[axis] - piece.start[axis]
            for axis, at in zip(piece.axes, piece.offset, strict=True)
        ],
    )


class Conversion(NamedTuple):
    """By the names in memory. A tensor that saving leaves alone is in neither."""

    slices: dict[str, list[Slice]]
    rearranged: set[str]  # It does more to these than cut, join and transpose them.


def trace(model: Any, signature: Signature) -> Conversion:
    """Runs the library's own conversion on tensors that have no memory, and looks at its views."""
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:
        return Conversion({}, set())  # Before transformers 5, memory and checkpoint were alike.
    inputs = {
        name: torch.empty(shape, dtype=kind, device="meta") for name, shape, kind in signature
    }
    origins = {tensor.untyped_storage()._cdata: name for name, tensor in inputs.items()}
    with _WithoutCopies() as mode:
        outputs = revert_weight_conversion(model, dict(inputs))
    traced: dict[str, list[Slice]] = {}
    for name, output in outputs.items():
        for view, offset in mode.parts_of(output):
            origin = origins.get(view.untyped_storage()._cdata)
            place = Slice(name, tuple(output.shape), offset, tuple(view.shape))
            if origin is not None and (piece := _located(place, view, inputs[origin])):
                traced.setdefault(origin, []).append(piece)
    while incomplete := _incomplete(traced, inputs):
        traced = {origin: traced[origin] for origin in traced if origin not in incomplete}
    changed = {
        origin: slices
        for origin, slices in traced.items()
        if slices[0].name != origin or not slices[0].is_rename
    }
    return Conversion(changed, inputs.keys() - traced.keys())


class _WithoutCopies(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._joins: dict[int, tuple[Any, list[Any], int]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.contiguous, torch.Tensor.clone):
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func is torch.cat:
            dim = args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)
            self._joins[id(result)] = (result, list(args[0]), dim)
        return result

    def parts_of(self, tensor: Any) -> Iterator[tuple[Any, tuple[int, ...]]]:
        offset = [0] * tensor.dim()
        if id(tensor) not in self._joins:
            yield tensor, tuple(offset)
            return
        _, parts, dim = self._joins[id(tensor)]
        for part in parts:
            yield part, tuple(offset)
            offset[dim] += part.shape[dim]


def _located(place: Slice, view: Any, whole: Any) -> Slice | None:
    if place.shape == view.shape == whole.shape and view.stride() == whole.stride():
        return place
    if whole.numel() == 0 or whole.dim() == 0 or "float4" in str(whole.dtype):
        return None
    dimensions = list(zip(whole.shape, whole.stride(), strict=True))
    start = tuple(view.storage_offset() // stride % size for size, stride in dimensions)
    axis_with = {stride: axis for axis, (size, stride) in enumerate(dimensions) if size > 1}
    axes = []
    for size, stride in zip(view.shape, view.stride(), strict=True):
        axis = axis_with.pop(stride, None) if size > 1 else None
        if size > 1 and (axis is None or start[axis] + size > whole.shape[axis]):
            return None
        axes.append(axis)
    return place._replace(start=start, axes=tuple(axes))


def _incomplete(traced: dict[str, list[Slice]], inputs: dict[str, Any]) -> set[str]:
    """The tensors of which some elements go nowhere, or go into one that is not filled."""
    filled: Counter[str] = Counter()
    for piece in (piece for slices in traced.values() for piece in slices):
        filled[piece.name] += math.prod(piece.extent)
    return {
        origin
        for origin, slices in traced.items()
        if sum(math.prod(piece.extent) for piece in slices) != inputs[origin].numel()
        or any(filled[piece.name] != math.prod(piece.shape) for piece in slices)
    }
