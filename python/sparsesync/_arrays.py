"""Finds the memory of one array, without copying it or importing its library."""

import itertools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from sparsesync import _core
from sparsesync._dtypes import dlpack_dtype_name, dtype_name
from sparsesync._errors import MismatchError, UnsupportedError


@dataclass(frozen=True, eq=False)
class Shard:
    """A block of a tensor of `shape`, whose first element is at `offset`.

    `dtype` says what the array's bits mean, where its library has no such type: a uint16 array
    may hold "BF16", and a uint8 array packed "F4". Nothing is converted.
    """

    array: Any
    shape: Sequence[int] | None = None
    offset: Sequence[int] | None = None
    dtype: object = None


# As a block's device. Any other is a GPU's number, plus one.
HOST = 0
NOWHERE = -1


class Block(NamedTuple):
    name: str
    address: int
    dtype: str
    extent: Sequence[int]
    byte_strides: Sequence[int]
    writable: bool
    whole_shape: Sequence[int] | None
    offset: Sequence[int]
    device: int
    owner: Any  # Keeps the memory alive. It is a Remote unless that is the host's.


class Remote(NamedTuple):
    load: Callable[[], Any]
    address: int  # Of the tensor that load() gives.
    device: Any


class Computed:
    """Some boxes of a row-major torch tensor that exists only while it is read."""

    # Addresses that no memory has, so that none seems to be tied to another.
    _slots = itertools.count()

    def __init__(
        self,
        load: Callable[[], Any],
        shape: tuple[int, ...],
        dtype: Any,
        device: Any,
        boxes: Sequence[tuple[Sequence[int], Sequence[int]]],
    ) -> None:
        self.shape, self.dtype, self._boxes = shape, dtype, boxes
        self._owner = Remote(load, (1 << 62) + (next(self._slots) % (1 << 21) << 40), device)

    def blocks(self, name: str) -> list[Block]:
        shape, owner, dtype = self.shape, self._owner, _known(name, self.dtype)
        strides = [self.dtype.itemsize * math.prod(shape[d + 1 :]) for d in range(len(shape))]
        blocks = []
        for offset, extent in self._boxes:
            address = owner.address + sum(map(operator.mul, offset, strides))
            blocks.append(
                Block(name, address, dtype, extent, strides, False, shape, offset, NOWHERE, owner)
            )
        return blocks


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def hides_memory(tensor: Any) -> bool:
    return type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def blocks_of(name: object, value: object) -> list[Block]:
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name must be a str, not {name!r}")
    try:
        name.encode()
    except UnicodeEncodeError:
        raise UnsupportedError(f"the name {name!r} is not valid Unicode. Rename it.") from None
    if isinstance(value, (list, tuple)):
        if not value:
            raise MismatchError(f"tensor {name!r} has no shards. Pass at least one.")
        return [_block_of(name, part) for part in value]
    if isinstance(value, Computed):
        return value.blocks(name)
    return _dtensor_blocks(name, value) if is_dtensor(value) else [_block_of(name, value)]


def torch_tensors(values: list[Any], torch: Any) -> list[Any]:
    """Those among some arrays, Shards and lists of them."""
    plain = (torch.Tensor, torch.nn.Parameter)
    tensors = [value for value in values if type(value) in plain]
    for value in values if len(tensors) < len(values) else ():
        if isinstance(value, (Shard, list, tuple)):
            tensors += torch_tensors([value.array] if isinstance(value, Shard) else [*value], torch)
        elif type(value) not in plain and isinstance(value, torch.Tensor):
            tensors += [value, value._local_tensor] if is_dtensor(value) else [value]
    return tensors


def in_elements(cells: Sequence[int], dtype: str) -> list[int]:
    """PyTorch counts packed FP4 in bytes."""
    return [*cells[:-1], 2 * cells[-1]] if dtype == "F4" else list(cells)


def _dtensor_blocks(name: str, tensor: Any) -> list[Block]:
    from sparsesync.torch._dtensor import local_blocks

    dtype = _known(name, tensor.dtype)
    return [
        _block_of(name, Shard(view, in_elements(tensor.shape, dtype), in_elements(offset, dtype)))
        for view, offset in local_blocks(name, tensor)
    ]


def _block_of(name: str, value: object) -> Block:
    if not isinstance(value, Shard):
        return _whole_block(name, value)
    block = _whole_block(name, value.array)
    dtype = block.dtype if value.dtype is None else _known(name, value.dtype)
    if _core.cell_bytes(dtype) != _core.cell_bytes(block.dtype):
        raise MismatchError(
            f"tensor {name!r} is held as {block.dtype}, whose bits cannot mean {dtype}. "
            "To cast weights, give the Publisher a dtype."
        )
    return block._replace(
        dtype=dtype,
        whole_shape=None if value.shape is None else [int(size) for size in value.shape],
        offset=() if value.offset is None else [int(start) for start in value.offset],
    )


def _whole_block(name: str, array: Any) -> Block:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(array, torch.Tensor):
        return _torch_block(name, array, torch)
    if numpy and isinstance(array, (numpy.ndarray, numpy.generic)):
        return _numpy_block(name, numpy.asarray(array), isinstance(array, numpy.ndarray))
    if hasattr(array, "__dlpack__"):
        return _dlpack_block(name, array)
    raise TypeError(f"tensor {name!r} is a {type(array).__name__}, not an array or a Shard")


def require_gathered(name: str, tensor: Any) -> None:
    if getattr(tensor, "ds_shape", tensor.shape) != tensor.shape:
        raise UnsupportedError(
            f"ZeRO-3 has partitioned tensor {name!r}, and left it empty. Use it within "
            "deepspeed.zero.GatheredParameters. A model without LoRA can also be published as a "
            "whole, with a group."
        )


def _torch_block(name: str, tensor: Any, torch: Any) -> Block:
    if hides_memory(tensor):
        raise UnsupportedError(
            f"tensor {name!r} is a {type(tensor).__name__}, which hides its memory. "
            "Pass a plain tensor, or its blocks as Shards."
        )
    require_gathered(name, tensor)
    device = _device_number(name, tensor)
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        raise UnsupportedError(f"tensor {name!r} is not dense, plain memory. Pass a dense copy.")
    width = tensor.element_size()
    strides = [stride * width for stride in tensor.stride()]
    # The storage, because assigning to tensor.data would free the memory of the tensor itself.
    owner = tensor.untyped_storage()
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    if tensor.numel() and owner.nbytes() < (tensor.storage_offset() + 1) * width + last:
        raise UnsupportedError(f"the memory of tensor {name!r} has been freed. Restore it first.")
    dtype = _known(name, tensor.dtype)
    address = tensor.data_ptr()
    if device != HOST:
        alias = tensor.detach()
        owner = Remote(lambda: alias, address, tensor.device)
    return Block(name, address, dtype, tuple(tensor.shape), strides, True, None, (), device, owner)


def _device_number(name: str, tensor: Any) -> int:
    if tensor.is_cpu:
        return 1 if _core.backend_choice() == _core.BackendChoice.emulated else HOST
    if tensor.is_cuda:
        return 1 + int(tensor.device.index)
    if tensor.is_meta:
        raise UnsupportedError(
            f"tensor {name!r} is on meta, so it has no memory: it is offloaded, or was "
            "never loaded. Load the model with room for all its weights on GPUs or the CPU."
        )
    raise UnsupportedError(
        f"tensor {name!r} is on {tensor.device}, and only host memory and CUDA are supported. "
        "Pass a copy on the CPU."
    )


def _numpy_block(name: str, array: Any, is_original: bool) -> Block:
    if not array.dtype.isnative:
        raise UnsupportedError(f"tensor {name!r} is big-endian. Pass a little-endian copy.")
    dtype = _known(name, array.dtype)
    writable = is_original and array.flags.writeable
    return Block(
        name, array.ctypes.data, dtype, array.shape, array.strides, writable, None, (), HOST, array
    )


def _dlpack_block(name: str, exporter: object) -> Block:
    described = _core.describe_dlpack(exporter)
    if described is None:
        raise UnsupportedError(f"tensor {name!r} does not export host memory. Pass a CPU copy.")
    address, code, shape, strides, writable, owner = described
    # Their arrays are immutable, and may be shared or cached, but are not exported as read-only.
    writable = writable and not type(exporter).__module__.startswith(("jax", "tensorflow"))
    dtype = dlpack_dtype_name(*code) or _known(name, f"DLPack {code}")
    return Block(name, address, dtype, shape, strides, writable, None, (), HOST, owner)


_cached_dtype_name = cache(dtype_name)


def _known(name: str, dtype: Any) -> str:
    known = _cached_dtype_name(dtype)
    if known is None:
        raise UnsupportedError(
            f"tensor {name!r} has the dtype {dtype}, which safetensors lacks. "
            "Pass an integer view of its bits."
        )
    return known
