"""What each of four trainer processes holds and says to the others, for 1 GB at 1% changed."""

import os
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import sparsesync
from data import STEP_FOR_ONE_PERCENT, TENSOR_SHAPE, WEIGHT_SCALE
from footprint import Footprint
from sparsesync.torch._group import Exchange

RANKS, TENSORS = 4, 64
LAYOUTS = {
    "FSDP2": ((4,), [Shard(0)]),
    "FSDP2 and tensor parallelism": ((2, 2), [Shard(0), Shard(1)]),
    "HSDP": ((2, 2), [Replicate(), Shard(0)]),
}


def measure(folder: str, layout: str, tracks: bool, sent: list[int]) -> list[float]:
    mesh_shape, placements = LAYOUTS[layout]
    mesh = init_device_mesh("cpu", mesh_shape)
    shape, seed = list(TENSOR_SHAPE), 0
    for placement, size, place in zip(placements, mesh_shape, mesh.get_coordinate(), strict=True):
        if placement.is_shard():
            shape[placement.dim] //= size
            seed = seed * size + place
    torch.manual_seed(seed)
    local = [WEIGHT_SCALE * torch.randn(shape) for _ in range(TENSORS)]
    weights = {
        f"w{i}": DTensor.from_local(tensor, mesh, placements) for i, tensor in enumerate(local)
    }
    noise = STEP_FOR_ONE_PERCENT * torch.randn(shape)
    footprint = Footprint()
    tracker = sparsesync.Tracker(weights) if tracks else None
    options = {"dtype": torch.bfloat16, "group": dist.group.WORLD, "tracker": tracker}
    with sparsesync.Publisher(f"{folder}/{layout} {tracks}", **options) as publisher:
        publisher.publish(weights)
        for _ in range(3):
            for name, tensor in zip(weights, local, strict=True):
                with tracker.step({name: weights[name]}) if tracker else torch.no_grad():
                    tensor += noise
            sent.clear()
            report = publisher.publish(weights)
    shard_bytes = 2 * sum(tensor.numel() for tensor in local)
    return [
        shard_bytes / 1e6,
        footprint.peak() / 1e6,
        len(sent),
        sum(sent) / 1e3,
        report.bytes / 1e6,
    ]


def run(rank: int, folder: str) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=RANKS)
    sent, send = [], Exchange.send
    Exchange.send = lambda self, message: (sent.append(len(message)), send(self, message))
    columns = ("shard MB", "peak MB", "messages", "sent kB", "delta MB")
    if rank == 0:
        print(f"{'The most of any rank':<42}", *(f"{column:>9}" for column in columns))
    for layout in LAYOUTS:
        for tracks in (False, True):
            row = torch.tensor(measure(folder, layout, tracks, sent))
            dist.all_reduce(row, dist.ReduceOp.MAX)
            if rank == 0:
                name = f"{layout}, {'tracker' if tracks else 'snapshot'}"
                print(f"{name:<42}", *(f"{value:>9.1f}" for value in row.tolist()))
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run, (scratch,), RANKS)
