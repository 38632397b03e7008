"""The geometry of tracing, against really making the copy."""

import math
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsesync.torch._pieces import Piece, Tangled, carry


def narrowed(draw, view):
    for dimension, size in enumerate(view.shape):
        first = draw(st.integers(0, size - 1)) * draw(st.booleans())
        length = size - first - draw(st.integers(0, size - first - 1)) * draw(st.booleans())
        view = view.narrow(dimension, first, length)
    return view.permute(draw(st.permutations(range(view.dim()))))


def followed(draw, reshapes):
    """Raises Tangled, or checks that the piece is just the cells that the copy moved."""
    shape = draw(st.lists(st.sampled_from([1, 2, 4, 6]), min_size=1, max_size=3))
    storage = torch.zeros(shape, dtype=torch.int32)
    place = narrowed(draw, storage)
    checkpoint = torch.arange(1, place.numel() + 1, dtype=torch.int32).view(place.shape)
    place.copy_(checkpoint)
    piece = Piece(
        "w", (0,) * place.dim(), tuple(place.shape), place.storage_offset(), place.stride(), 4
    )
    if reshapes:
        rows = draw(st.sampled_from([n for n in (1, 2, 3, 4) if storage.numel() % n == 0]))
        storage = storage.view(rows, -1)
    source = narrowed(draw, storage)
    order = draw(st.permutations(range(source.dim())))
    room = torch.zeros([source.shape[d] + draw(st.integers(0, 1)) for d in order]).int()
    destination = room.permute([order.index(d) for d in range(source.dim())])
    destination = destination[tuple(slice(-size, None) for size in source.shape)]
    destination.copy_(source)

    carried = carry(piece, source, destination)
    assert room.count_nonzero() == (math.prod(carried.extent) if carried else 0)
    if carried:
        box = tuple(map(lambda at, n: slice(at, at + n), carried.offset, carried.extent))
        found = room.as_strided(carried.extent, carried.strides, carried.start)
        assert torch.equal(found, checkpoint[box])
    if carried is None:
        return "missed"
    is_reshaped = storage.squeeze().shape != tuple(size for size in shape if size > 1)
    return "carried across a reshape" if is_reshaped else "carried"


@pytest.mark.slow
@settings(max_examples=400)
@given(st.data())
def test_slices_and_transposes_are_always_followed(data):
    followed(data.draw, reshapes=False)


def test_reshapes_are_followed_rightly_or_given_up():
    outcomes = Counter()

    @settings(max_examples=400)
    @given(st.data())
    def try_one(data):
        try:
            outcomes[followed(data.draw, reshapes=True)] += 1
        except Tangled:
            outcomes["given up"] += 1

    try_one()
    assert outcomes["carried across a reshape"] >= 40, outcomes
