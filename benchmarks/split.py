"""What `split` costs the stream, and what it saves one rank of a worker."""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

import sparsesync
from data import draw_noise, find_step, take_step
from footprint import Footprint
from masters import draw_master, draw_update
from pause import LAYER, Engine, split_for
from sparsesync.torch import traced
from timing import Timings

RANKS, RANK = 8, 5
# One layer of Llama 3 8B, which has 32 of them beside two tables of 128,256 rows.
LARGE_LAYER = {
    "input_layernorm": (4096,),
    "self_attn.q_proj": (4096, 4096),
    "self_attn.k_proj": (1024, 4096),
    "self_attn.v_proj": (1024, 4096),
    "self_attn.o_proj": (4096, 4096),
    "post_attention_layernorm": (4096,),
    "mlp.gate_proj": (14336, 4096),
    "mlp.up_proj": (14336, 4096),
    "mlp.down_proj": (4096, 14336),
}


def stored_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def delta_bytes(steps: Iterable, split: int | None) -> int:
    """All that the versions after the first add to a store."""
    with (
        tempfile.TemporaryDirectory() as name,
        sparsesync.Publisher(name, split=split) as publisher,
    ):
        first, *others = steps
        publisher.publish(first)
        before = stored_bytes(Path(name))
        for weights in others:
            publisher.publish(weights)
        return stored_bytes(Path(name)) - before


def large_layer() -> list[dict]:
    rng, step = np.random.default_rng(0), find_step(0.01, "BF16")
    pairs = {
        f"model.layers.0.{name}.weight": take_step(draw_noise(rng, shape), step, "BF16")
        for name, shape in LARGE_LAYER.items()
    }
    return [{name: pair[side] for name, pair in pairs.items()} for side in (0, 1)]


def show_sizes(chains: list[Path]) -> None:
    print(f"{'Deltas of':<28} {'no split, MB':>13} {'split=2':>8} {'split=4':>8} {'split=8':>8}")
    cases = {"an 8B model's layer": large_layer()}
    cases |= {chain.name: sorted(chain.glob("*.safetensors")) for chain in chains}
    for name, steps in cases.items():
        plain = delta_bytes(steps, None)
        costs = (f"{delta_bytes(steps, ways) / plain - 1:>+8.1%}" for ways in (2, 4, 8))
        print(f"{name:<28} {plain / 1e6:>13.2f}", *costs)


def held_on_disk(folder: str) -> int:
    """Nameless files included."""
    nameless = [
        link for link in Path("/proc/self/fd").iterdir() if folder in os.path.realpath(link)
    ]
    return stored_bytes(Path(folder)) + sum(512 * link.stat().st_blocks for link in nameless)


class Worker:
    def __init__(self, store: str, layers: int, ranks: int, cache: str) -> None:
        self.engine, self.cache = (
            Engine(layers, ranks, "cpu", RANK % ranks),
            tempfile.mkdtemp(dir=cache),
        )
        target = traced(self.engine, self.engine.load_weights)
        os.environ["TMPDIR"] = self.cache
        footprint = Footprint()
        self.subscriber = sparsesync.Subscriber(store, target, threads=1)
        self.subscriber.sync()
        self.first_peak = footprint.peak() + held_on_disk(self.cache)
        self.held, self.peak, self.bytes = footprint.now(), 0, 0

    def follow(self, timings: Timings, label: str) -> None:
        os.environ["TMPDIR"] = self.cache
        footprint = Footprint()
        update = timings.run((label, "prepare"), self.subscriber.prepare)
        timings.run((label, "commit"), update.commit)
        self.bytes = update.bytes
        self.peak = max(self.peak, self.held + footprint.peak() + held_on_disk(self.cache))


def show_share(layers: int, rounds: int, folder: str) -> None:
    master = {
        f"{layer}.{name}": draw_master(shape)
        for layer in range(layers)
        for name, (shape, *_) in LAYER.items()
    }
    weights = {name: tensor.bfloat16() for name, tensor in master.items()}
    publishers = {
        store: sparsesync.Publisher(f"{folder}/{store}", split=split_for(ranks), threads=1)
        for store, ranks in (("plain", 1), ("cut", RANKS))
    }
    for publisher in publishers.values():
        report = publisher.publish(weights)
    cases = {
        "whole, no split": ("plain", 1),
        "whole, split=8": ("cut", 1),
        "one of eight, no split": ("plain", RANKS),
        "one of eight, split=8": ("cut", RANKS),
    }
    workers = {
        label: Worker(f"{folder}/{store}", layers, ranks, folder)
        for label, (store, ranks) in cases.items()
    }
    timings = Timings()
    for _ in range(rounds):
        for name, tensor in master.items():
            weights[name].copy_(tensor.add_(draw_update(tensor)))
        for store, publisher in publishers.items():
            timings.run(store, publisher.publish, weights)
        for label, worker in workers.items():
            worker.follow(timings, label)
    for worker in workers.values():
        cold = Engine(layers, worker.engine.ranks, "cpu", worker.engine.rank)
        cold.load_weights(weights.items())
        if not all(map(torch.equal, cold.buffers(), worker.engine.buffers())):
            sys.exit("a worker differs from a cold load")

    model, whole = report.dense_bytes, next(iter(workers))
    print(f"\n{model / 1e9:.2f} GB of BF16. Memory and disk are shares of that, with the patch.")
    plain, cut = timings.seconds("plain"), timings.speedup("plain", "cut")
    print(f"publish: {1e3 * plain:.0f} ms, and {cut:.2f} times that with split=8")
    columns = (
        "prepare ms",
        "of whole",
        "commit ms",
        "fetched MB",
        "of whole",
        "held",
        "first load",
    )
    print(f"{'A traced worker':<24}", *(f"{column:>10}" for column in columns))
    for label, worker in workers.items():
        print(
            f"{label:<24} {1e3 * timings.seconds((label, 'prepare')):>10.0f}",
            f"{timings.speedup((whole, 'prepare'), (label, 'prepare')):>10.3f}",
            f"{1e3 * timings.seconds((label, 'commit')):>10.1f}",
            f"{worker.bytes / 1e6:>10.2f} {worker.bytes / workers[whole].bytes:>10.3f}",
            f"{worker.peak / model:>10.1%} {worker.first_peak / model:>10.1%}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chains", type=Path, nargs="*", help="folders with a file for each step")
    parser.add_argument("--layers", type=int, default=9, help="of 122 MB each")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    torch.set_num_threads(1)
    show_sizes(options.chains)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        show_share(options.layers, options.rounds, folder)


if __name__ == "__main__":
    main()
