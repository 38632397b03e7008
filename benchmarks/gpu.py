"""A step in which about 1% of a BF16 model changes, with trainer and worker on one GPU.

Ours goes through a memory store. The recipes start and end with their delta in host memory too. All
take turns in each round, and every worker must end the round with the trainer's bits.
"""

import argparse
import sys

import numpy as np
import torch
import zstandard

import sparsesync
from masters import draw_master, draw_update, wait_for_gpu
from timing import Timings

Weights = dict[str, torch.Tensor]
WIDTH = 4096
# A layer of an 8B model, which is 436 MB.
LAYER = {
    "q": (WIDTH, WIDTH),
    "k": (1024, WIDTH),
    "v": (1024, WIDTH),
    "o": (WIDTH, WIDTH),
    "gate": (14336, WIDTH),
    "up": (14336, WIDTH),
    "down": (WIDTH, 14336),
    "norm": (WIDTH,),
}


def flat_bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.int16).view(-1)


def copy_of(weights: Weights) -> Weights:
    return {name: tensor.clone() for name, tensor in weights.items()}


class Ours:
    def __init__(self, weights: Weights, threads: int, **options: object) -> None:
        self.worker = copy_of(weights)
        store = sparsesync.open_store(f"memory://{id(self)}")
        self.publisher = sparsesync.Publisher(store, threads=threads, **options)
        self.subscriber = sparsesync.Subscriber(store, self.worker, threads=threads)
        self.publisher.publish(weights)
        self.subscriber.sync()

    def publish(self, weights: Weights) -> None:
        self.report = self.publisher.publish(weights)
        self.bytes = self.report.bytes

    def prepare(self) -> None:
        self.update = self.subscriber.prepare()

    def commit(self) -> None:
        self.update.commit()


class Indices:
    """int32 index + value, in PyTorch on the device. It verifies nothing."""

    def __init__(self, weights: Weights) -> None:
        self.worker, self.snapshot = copy_of(weights), copy_of(weights)

    def publish(self, weights: Weights) -> None:
        self.delta = {}
        for name, tensor in weights.items():
            old, new = flat_bits(self.snapshot[name]), flat_bits(tensor)
            indices = (old != new).nonzero().view(-1)
            values = new[indices]
            self.delta[name] = self.pack(indices, values, old)
            old[indices] = values
        wait_for_gpu()
        self.bytes = sum(part.nbytes for parts in self.delta.values() for part in parts)

    def pack(self, indices: torch.Tensor, values: torch.Tensor, old: torch.Tensor) -> tuple:
        # PyTorch gives a copy that does not block pinned memory.
        return tuple(part.to("cpu", non_blocking=True) for part in (indices.int(), values))

    def prepare(self) -> None:
        self.patch = [
            (flat_bits(self.worker[name]), *self.unpack(*parts, self.worker[name].device))
            for name, parts in self.delta.items()
        ]

    def unpack(self, indices: torch.Tensor, values: torch.Tensor, device: torch.device) -> tuple:
        return indices.to(device, non_blocking=True).long(), values.to(device, non_blocking=True)

    def commit(self) -> None:
        for bits, indices, values in self.patch:
            bits.index_copy_(0, indices, values)


class GapsXor(Indices):
    """The device finds gaps and XORs, and the host runs zstd on them."""

    def __init__(self, weights: Weights, threads: int) -> None:
        super().__init__(weights)
        self.compressor = zstandard.ZstdCompressor(level=1, threads=threads if threads > 1 else 0)

    def pack(self, indices: torch.Tensor, values: torch.Tensor, old: torch.Tensor) -> tuple:
        gaps = indices.diff(prepend=indices.new_zeros(1))
        gaps = gaps.short() if not len(gaps) or gaps.max() < 1 << 15 else gaps.int()
        parts = (gaps, values ^ old[indices])
        return tuple(memoryview(self.compressor.compress(part.cpu().numpy())) for part in parts)

    def unpack(self, gaps: memoryview, xors: memoryview, device: torch.device) -> tuple:
        gaps, xors = (bytearray(zstandard.decompress(part)) for part in (gaps, xors))
        kind = np.int16 if len(gaps) == len(xors) else np.int32
        indices = torch.from_numpy(np.frombuffer(gaps, kind)).to(device).cumsum(0)
        return indices, torch.from_numpy(np.frombuffer(xors, np.int16)).to(device)

    def commit(self) -> None:
        for bits, indices, xors in self.patch:
            bits[indices] ^= xors


class Limits:
    """What the memory and the bus allow, with the model as one tensor."""

    def __init__(self, weights: Weights) -> None:
        model = torch.cat([flat_bits(tensor) for tensor in weights.values()])
        self.both = torch.stack([model, model]).view(torch.int64)
        self.on_host = model.cpu().view(torch.int64)
        self.on_host = self.on_host.pin_memory() if model.is_cuda else self.on_host
        self.calls = {
            "reading one copy": self.both[0].sum,
            "reading two copies": self.both.sum,
            "dense copy on the device": lambda: self.both[0].copy_(self.both[1]),
            "dense load from pinned memory": lambda: self.both[0].copy_(self.on_host),
        }


def print_results(timings: Timings, ways: dict, limits: Limits, gigabytes: float) -> None:
    row = "{:<32}{:>12}{:>14}{:>14}{:>16}"
    print(row.format("", "delta bytes", "publish GB/s", "prepare GB/s", "commit ms/GB"))
    for name, way in ways.items():
        publish, prepare, commit = (
            timings.seconds((name, stage)) / gigabytes for stage in ("publish", "prepare", "commit")
        )
        speeds = f"{1 / publish:.1f}", f"{1 / prepare:.1f}", f"{1000 * commit:.3f}"
        print(row.format(name, f"{way.bytes:,}", *speeds))
    for name in limits.calls:
        seconds = timings.seconds(name) / gigabytes
        print(f"{name:<32}{1 / seconds:>12.1f} GB/s of model{1000 * seconds:>14.3f} ms/GB")
    ours = next(iter(ways))
    for stage, other, label in (
        ("publish", ("int32 index + value", "publish"), "the PyTorch recipe"),
        ("publish", "reading two copies", "reading two copies"),
        ("prepare", "reading one copy", "reading one copy"),
    ):
        print(
            f"Our {stage} has {timings.speedup((ours, stage), other):.2f} of the speed of {label}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=10, help="of 436 MB each")
    parser.add_argument("--shrink", type=int, default=1, help="divides every tensor's rows")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    torch.manual_seed(0)
    masters = {
        f"{layer}.{name}": draw_master((rows // options.shrink, *rest), options.device)
        for layer in range(options.layers)
        for name, (rows, *rest) in LAYER.items()
    }
    weights = {name: tensor.bfloat16() for name, tensor in masters.items()}
    ways = {
        "sparsesync, snapshot on device": Ours(weights, options.threads, snapshot="device"),
        "sparsesync, snapshot on host": Ours(weights, options.threads),
        "int32 index + value": Indices(weights),
        "gaps + XOR + zstd-1": GapsXor(weights, options.threads),
    }
    limits = Limits(weights)

    def take_round(timings: Timings) -> None:
        for name, tensor in masters.items():
            weights[name].copy_(tensor.add_(draw_update(tensor)))
        for name, way in ways.items():
            timings.run((name, "publish"), way.publish, weights)
            timings.run((name, "prepare"), way.prepare)
            timings.run((name, "commit"), way.commit)
            if not all(flat_bits(way.worker[n]).equal(flat_bits(t)) for n, t in weights.items()):
                sys.exit(f"With {name}, the worker's weights differ from the trainer's.")
        for name, call in limits.calls.items():
            timings.run(name, call)

    take_round(Timings(wait=wait_for_gpu))  # It warms every cache and allocator.
    timings = Timings(wait=wait_for_gpu)
    for _ in range(options.rounds):
        take_round(timings)

    ours = next(iter(ways.values()))
    report, update = ours.report, ours.update
    print(
        f"{report.dense_bytes / 1e9:.2f} GB, {report.changed / report.elements:.2%} changed, on "
        f"{report.backend}. Of the model, {report.bus_bytes / report.dense_bytes:.2%} crossed the "
        f"bus to publish, and {update.bus_bytes / report.dense_bytes:.2%} to update."
    )
    if torch.device(options.device).type != "cuda":
        print(
            "Every way ended with the trainer's bits. Without a GPU, the times say nothing of one."
        )
    else:
        print(torch.cuda.get_device_name(options.device))
    print_results(timings, ways, limits, report.dense_bytes / 1e9)


if __name__ == "__main__":
    main()
