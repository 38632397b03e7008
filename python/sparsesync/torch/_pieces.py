"""Follows a block of a checkpoint's tensor through a copy between two strided views."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple


class Tangled(Exception):
    """The result is not one strided block."""


class Piece(NamedTuple):
    """A block of the tensor `name`, and where it lies in a storage, in cells of `width` bytes."""

    name: str
    offset: tuple[int, ...]
    extent: tuple[int, ...]
    start: int
    strides: tuple[int, ...]
    width: int

    @property
    def place(self) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        return self.start, self.extent, self.strides


class _Axis(NamedTuple):
    stride: int
    size: int
    label: int  # A piece's dimension, or a view's stride in the destination.


class _Digit(NamedTuple):
    first: int
    size: int = 1
    axis: _Axis = _Axis(1, 1, 0)


def byte_range(start: int, extent: Sequence[int], strides: Sequence[int], width: int) -> range:
    last = start + sum((size - 1) * stride for size, stride in zip(extent, strides, strict=True))
    return range(start * width, (last + 1) * width if all(extent) else start * width)


def range_of(view: Any) -> range:
    return byte_range(view.storage_offset(), view.shape, view.stride(), view.element_size())


def carry(piece: Piece, source: Any, destination: Any) -> Piece | None:
    """What destination.copy_(source) makes of a piece of source's storage. None if it is not read.

    Offsets are written in a mixed radix of all the strides, in which both the piece and the view
    are boxes.
    """
    if source.element_size() != piece.width:
        raise Tangled
    viewed = _merged(source, destination)
    held = [
        _Axis(stride, size, dimension)
        for dimension, (size, stride) in enumerate(zip(piece.extent, piece.strides, strict=True))
        if size > 1
    ]
    radix = sorted({1, *(axis.stride for axis in viewed + held)})
    if any(high % low for low, high in itertools.pairwise(radix)):
        raise Tangled
    for origin in (0, source.storage_offset(), piece.start):
        view_box = _as_box(source.storage_offset() - origin, viewed, radix)
        piece_box = _as_box(piece.start - origin, held, radix)
        if view_box and piece_box:
            return _shared(piece, piece_box, view_box, radix, destination.storage_offset())
    raise Tangled


def is_all_of(part: Piece, piece: Piece) -> bool:
    return math.prod(part.extent) == math.prod(piece.extent)


def _merged(source: Any, destination: Any) -> list[_Axis]:
    axes: list[_Axis] = []
    for axis in sorted(map(_Axis, source.stride(), source.shape, destination.stride())):
        if axis.size == 1:
            continue
        if axis.stride == 0 or axis.label == 0:
            raise Tangled
        last = axes[-1] if axes else None
        if last and (last.stride * last.size, last.label * last.size) == (axis.stride, axis.label):
            axes[-1] = last._replace(size=last.size * axis.size)
        else:
            axes.append(axis)
    return axes


def _as_box(start: int, axes: list[_Axis], radix: list[int]) -> list[_Digit] | None:
    digits = []
    for unit in reversed(radix):
        first, start = divmod(start, unit)
        digits.append(_Digit(first))
    digits.reverse()
    for axis in axes:
        place, left = radix.index(axis.stride), axis.size
        while left > 1:
            first = digits[place].first
            base = radix[place + 1] // radix[place] if place + 1 < len(radix) else None
            count = left if base is None or first + left <= base else base
            if digits[place].size > 1 or left % count or (base and first + count > base):
                return None
            digits[place] = _Digit(first, count, axis)
            place, left = place + 1, left // count
    return digits


def _shared(
    piece: Piece, held: list[_Digit], viewed: list[_Digit], radix: list[int], start: int
) -> Piece | None:
    spans = [
        range(max(one.first, other.first), min(one.first + one.size, other.first + other.size))
        for one, other in zip(held, viewed, strict=True)
    ]
    if not all(spans):
        return None
    offset, extent, strides = list(piece.offset), [1] * len(piece.extent), [1] * len(piece.extent)
    for span, in_piece, in_view, unit in zip(spans, held, viewed, radix, strict=True):
        stride = unit // in_view.axis.stride * in_view.axis.label
        start += (span.start - in_view.first) * stride
        if in_piece.size == 1:
            continue
        dimension, step = in_piece.axis.label, unit // in_piece.axis.stride
        offset[dimension] += (span.start - in_piece.first) * step
        if len(span) == 1:
            continue
        if extent[dimension] == 1:
            strides[dimension] = stride
        if step != extent[dimension] or stride != step * strides[dimension]:
            raise Tangled
        extent[dimension] *= len(span)
    return Piece(piece.name, tuple(offset), tuple(extent), start, tuple(strides), piece.width)
