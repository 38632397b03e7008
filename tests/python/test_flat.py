"""Ranges of flattened tensors. tests/trainers has the real ZeRO-3 and FSDP1."""

import itertools
import math

import pytest
import torch

import sparsesync
from sparsesync.torch._flat import FlatRange


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (1, 6), (6, 1), (2, 3, 4), (2, 1, 2, 3)])
def test_ranges_make_up_the_tensor_wherever_it_is_cut(shape):
    flat = torch.arange(math.prod(shape))
    whole = sparsesync.digest({"w": flat.view(shape)})
    for cuts in itertools.combinations_with_replacement(range(len(flat) + 1), 2):
        ranges = [FlatRange(flat[a:b], shape, a) for a, b in itertools.pairwise([0, *cuts, None])]
        assert max(map(len, ranges)) <= max(2 * len(shape) - 1, 1)
        assert sparsesync.digest({"w": [shard for one in ranges for shard in one]}) == whole
