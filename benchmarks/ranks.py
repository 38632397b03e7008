"""Four processes as a trainer's ranks, and then as a worker's, for 1 GB at 1% changed."""

import os
import statistics
import sys
import tempfile
import warnings

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import sparsesync
from data import TENSOR_SHAPE
from footprint import Footprint
from masters import draw_master, draw_update
from sparsesync.torch._group import Exchange
from timing import Timings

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
    local = [draw_master(shape) for _ in range(TENSORS)]
    weights = {
        f"w{i}": DTensor.from_local(tensor, mesh, placements) for i, tensor in enumerate(local)
    }
    noise = draw_update(local[0])
    footprint = Footprint()
    tracker = sparsesync.Tracker(weights, threads=1) if tracks else None
    options = {"dtype": torch.bfloat16, "group": dist.group.WORLD, "tracker": tracker}
    with sparsesync.Publisher(f"{folder}/{layout} {tracks}", **options, threads=1) as publisher:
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


def follow(folder: str, name: str, **options: object) -> list[float]:
    """The trainer splits the rows, and the worker the columns."""
    mesh, (rows, columns) = init_device_mesh("cpu", (RANKS,)), TENSOR_SHAPE
    local = [draw_master((rows // RANKS, columns)) for _ in range(TENSORS)]
    blocks = [torch.zeros(rows, columns // RANKS, dtype=torch.bfloat16) for _ in range(TENSORS)]
    trainer, worker = (
        {f"w{i}": DTensor.from_local(tensor, mesh, [Shard(dim)]) for i, tensor in enumerate(side)}
        for dim, side in enumerate((local, blocks))
    )
    store, world, timings, sizes = f"{folder}/{name}", dist.group.WORLD, Timings(), []
    publisher = sparsesync.Publisher(store, dtype=torch.bfloat16, group=world, threads=1, **options)
    with publisher, tempfile.TemporaryDirectory(dir="/dev/shm") as mine:
        caches = [mine]
        dist.broadcast_object_list(caches)
        subscriber = sparsesync.Subscriber(
            store, worker, group=world, cache_dir=caches[0], threads=1
        )
        publisher.publish(trainer)
        subscriber.sync()
        for _ in range(5):
            for tensor in local:
                tensor += draw_update(tensor)
            report = publisher.publish(trainer)
            update = timings.run("prepare", subscriber.prepare)
            timings.run("commit", update.commit)
            downloaded = torch.tensor(update.bytes)
            dist.all_reduce(downloaded)
            sizes.append([report.bytes / 1e6, downloaded.item() / 1e6])
        if sparsesync.digest(worker, group=world) != report.digest:
            sys.exit("the worker did not get the trainer's bits")
    megabytes = [statistics.median(column) for column in zip(*sizes, strict=True)]
    return megabytes + [1000 * timings.seconds(call) for call in ("prepare", "commit")]


def show(name: str, row: list[float] | tuple[str, ...]) -> None:
    if isinstance(row, list):
        largest = torch.tensor(row)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        row = tuple(f"{value:.1f}" for value in largest.tolist())
    if dist.get_rank() == 0:
        print(f"{name:<42}", *(f"{cell:>11}" for cell in row))


def run(rank: int, folder: str) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=RANKS)
    sent, send = [], Exchange.send_each
    Exchange.send_each = lambda self, each: (sent.append(sum(map(len, each))), send(self, each))
    show("The most of any rank", ("shard MB", "peak MB", "messages", "sent kB", "delta MB"))
    for layout in LAYOUTS:
        for tracks in (False, True):
            name = f"{layout}, {'tracker' if tracks else 'snapshot'}"
            show(name, measure(folder, layout, tracks, sent))
    show("The worker's ranks together", ("delta MB", "fetched MB", "prepare ms", "commit ms"))
    warnings.filterwarnings("ignore", "sparsesync: this rank holds")
    streams = {"cut": {"split": (1, RANKS)}, "sliceable": {"profile": "sliceable"}, "mirrored": {}}
    for name, options in streams.items():
        show(name, follow(folder, name, **options))
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run, (scratch,), RANKS)
