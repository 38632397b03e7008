"""Where a DTensor's local elements lie in the whole tensor."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise, product
from typing import Any, NamedTuple

import torch

from sparsesync._errors import UnsupportedError


class Run(NamedTuple):
    """Neighbouring indices along one dimension."""

    local_start: int
    start: int
    size: int


def local_blocks(name: str, tensor: Any) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """Views of the local shard, each with its offset in the whole tensor."""
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return
    if any(placement.is_partial() for placement in tensor.placements):
        raise UnsupportedError(f"tensor {name!r} is a partial sum. Redistribute it first.")
    with torch.no_grad():
        local = tensor.to_local().detach()
    runs = _runs(tuple(tensor.shape), tensor.placements, tuple(mesh.shape), tuple(coordinate))
    if [sum(run.size for run in along) for along in runs] != list(local.shape):
        raise UnsupportedError(
            f"the local shard of tensor {name!r} is {list(local.shape)}, which does not go with "
            f"{tensor.placements}. Pass its blocks as Shards."
        )
    if local.numel() == 0:
        yield local, (0,) * local.dim()
        return
    for corner in product(*runs):
        view = local[tuple(slice(run.local_start, run.local_start + run.size) for run in corner)]
        yield view, tuple(run.start for run in corner)


# Not __create_chunk_list__(), which takes a strided shard of a fused weight for a single block.
@lru_cache(maxsize=4096)
def _runs(
    shape: tuple[int, ...],
    placements: tuple[Any, ...],
    mesh_shape: tuple[int, ...],
    coordinate: tuple[int, ...],
) -> list[list[Run]]:
    runs = []
    for dim, size in enumerate(shape):
        indices = torch.arange(size, device="cpu").view(*[1] * dim, size)
        for placement, ranks, rank in zip(placements, mesh_shape, coordinate, strict=True):
            if not placement.is_replicate() and placement.dim == dim:
                indices = placement._split_tensor(indices, ranks, with_padding=False)[0][rank]
        flat = indices.flatten()
        edges = [0, *((flat.diff() != 1).nonzero().flatten() + 1).tolist(), len(flat)]
        runs.append([Run(a, int(flat[a]), b - a) for a, b in pairwise(edges) if a < b])
    return runs
