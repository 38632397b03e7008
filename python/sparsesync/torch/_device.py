"""Moves the bytes of tensors that are on a GPU, or still to be computed, a bucket at a time."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import Any

import torch

from sparsesync._arrays import Block

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class DeviceCopier:
    """The Python half of DeviceCopier in src/tensor/moved_cells.h. A CPU can be a device too."""

    def __init__(self) -> None:
        self._devices: set[Any] = set()
        self._buckets: dict[int, Any] = {}

    def follow_caller(self, devices: set[Any]) -> None:
        """Puts later copies after the work that this thread has queued, without waiting for it."""
        for device in devices:
            _side_stream(device).wait_stream(torch.get_device_module(device).current_stream(device))
        self._devices = devices

    def stream(self, device: Any) -> int:
        """The handle of the stream that follows the caller."""
        return int(_side_stream(device).cuda_stream) if device.type == "cuda" else 0

    def drain(self) -> None:
        """Waits for every stream, since an engine's queued kernels still read the old weights."""
        for device in self._devices:
            torch.get_device_module(device).synchronize(device)

    def bucket(self, number: int, size: int) -> int:
        if number not in self._buckets:
            pins = any(device.type != "cpu" for device in self._devices)
            with torch.inference_mode(False):
                bucket = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pins)
            self._buckets[number] = bucket
        return int(self._buckets[number].data_ptr())

    def gather(self, ranges: Sequence[tuple[Block, int, int]], bucket: int) -> None:
        rest = self._buckets[bucket]
        for device, neighbours in groupby(ranges, lambda one: one[0].owner.device):
            with _on(device):
                pieces = [
                    piece
                    for block, first, size in neighbours
                    for piece in _flat_range(_bytes_of(block), first, first + size)
                ]
                packed = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
                # It blocks, and only for this stream.
                rest[: len(packed)].copy_(packed)
            rest = rest[len(packed) :]

    def scatter(
        self, block: Block, origin: int, span: int, width: int, count: int, runs: int, bucket: int
    ) -> int:
        device, integer = block.owner.device, _INTEGERS[width]
        with _on(device):
            index_bytes = 16 * runs or 8 * count
            staged = self._buckets[bucket][: index_bytes + 2 * width * count]
            staged = staged.to(device, non_blocking=True, copy=True)
            indices = staged[:index_bytes].view(torch.int64)
            if runs:
                indices = _spell_out(indices[::2], indices[1::2], count)
            wanted, new = staged[index_bytes:].view(integer).view(2, count)
            # It spans many allocations, and only the cells at the indices are touched.
            everything = torch._C._construct_storage_from_data_pointer(origin, device, span * width)
            cells = torch.empty(0, dtype=integer, device=device).set_(everything, 0, (span,), (1,))
            found = cells[indices]
            result = torch.where(found == wanted, new, found)
            cells[indices] = result
            return int((result != new).sum())


# One for the process, because the allocator keeps freed memory apart for each stream.
@cache
def _side_stream(device: Any) -> Any:
    return torch.get_device_module(device).Stream(device)


@contextlib.contextmanager
def _on(device: Any) -> Iterator[None]:
    # A new thread's current device is 0, and entering a stream would make a context there.
    current = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with torch.no_grad(), current, torch.get_device_module(device).stream(_side_stream(device)):
        yield


def _spell_out(starts: Any, lengths: Any, count: int) -> Any:
    """Every index of some runs."""
    shifts = starts - (lengths.cumsum(0) - lengths)
    indices = torch.arange(count, device=starts.device)
    return indices.add_(shifts.repeat_interleave(lengths, output_size=count))


def _bytes_of(block: Block) -> Any:
    """A view with one more dimension, for the bytes of a cell."""
    tensor = block.owner.load()
    width = tensor.element_size()
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(
        tensor.untyped_storage(),
        tensor.storage_offset() * width + block.address - block.owner.address,
        (*block.extent, width),
        (*block.byte_strides, 1),
    )


def _flat_range(view: Any, first: int, end: int) -> Iterator[Any]:
    """The pieces of view.flatten()[first:end], with no copy of more than that."""
    if view.is_contiguous():
        yield view.view(-1)[first:end]
        return
    row = view[0].numel()
    while first < end:
        index, within = divmod(first, row)
        if within == 0 and (rows := (end - first) // row):
            yield view[index : index + rows].reshape(-1)
            first += rows * row
        else:
            size = min(row - within, end - first)
            yield from _flat_range(view[index], within, within + size)
            first += size
