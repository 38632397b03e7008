"""The time and memory of a step with a tracker, beside those with a snapshot.

FP32 master weights move so that about 1% of the BF16 working weights change. Each row's time covers
the cast into the working weights and the publish. The rows take turns, and must agree in every
digest. With --device cuda, the weights are on a GPU.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable

import torch

import sparsesync
from data import TENSOR_SHAPE
from footprint import Footprint
from masters import draw_master, draw_update, wait_for_gpu
from timing import Timings

WAYS = ("snapshot", "tracker.cast", "tracker.step", "tracker.step, a tensor at a time")


def cast(way: str, master: dict, working: dict, tracker: sparsesync.Tracker | None) -> None:
    def copy(names: Iterable[str]) -> None:
        for name in names:
            working[name].copy_(master[name])

    if tracker is None:
        copy(master)
    elif way == "tracker.cast":
        tracker.cast(master)
    else:
        for part in (
            [working] if way == "tracker.step" else [dict([one]) for one in working.items()]
        ):
            with tracker.step(part):
                copy(part)


def main(folder: str) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024, help="the model's size in MiB")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    master = {
        f"layers.{layer}.weight": draw_master(TENSOR_SHAPE, options.device)
        for layer in range(options.megabytes // 16)
    }
    worker = {name: tensor.bfloat16() for name, tensor in master.items()}
    subscriber = sparsesync.Subscriber(f"{folder}/0", worker, threads=1)
    trainers, held = {}, {}
    for way in WAYS:
        working = {name: tensor.bfloat16() for name, tensor in master.items()}
        footprint = Footprint()
        tracker = None if way == "snapshot" else sparsesync.Tracker(working, threads=1)
        publisher = sparsesync.Publisher(f"{folder}/{len(trainers)}", tracker=tracker, threads=1)
        publisher.publish(working)
        trainers[way], held[way] = (working, tracker, publisher), footprint.now()
    subscriber.sync()

    timings, lasting, peaks = Timings(wait=wait_for_gpu), defaultdict(list), defaultdict(list)
    for _ in range(options.rounds):
        for tensor in master.values():
            tensor += draw_update(tensor)
        digests = set()
        for way, (working, tracker, publisher) in trainers.items():
            footprint = Footprint()
            timings.run((way, "cast"), cast, way, master, working, tracker)
            lasting[way].append(max(held[way] + footprint.now(), tracker.bytes if tracker else 0))
            report = timings.run((way, "publish"), publisher.publish, working)
            peaks[way].append(held[way] + footprint.peak())
            digests.add((report.digest, report.changed))
        timings.run("commit", timings.run("prepare", subscriber.prepare).commit)
        if digests != {(sparsesync.digest(worker), report.changed)}:
            sys.exit("the rows did not give the same weights")

    dense, share = report.dense_bytes, report.as_dict()["changed_share"]
    print(f"{dense / 1e9:.2f} GB of BF16 on {options.device}, {share:.2%} changed.")
    print(
        f"{'':<34} {'cast ms':>8} {'publish ms':>11} {'x snapshot':>11} {'lasting':>8} {'peak':>7}"
    )
    for way in WAYS:
        timings.add_up(way, (way, "cast"), (way, "publish"))
    for way in WAYS:
        ratio = timings.speedup("snapshot", way)
        cast_ms, publish_ms = (1000 * timings.seconds((way, half)) for half in ("cast", "publish"))
        shares = f"{max(lasting[way]) / dense:>8.1%} {max(peaks[way]) / dense:>7.1%}"
        print(f"{way:<34} {cast_ms:>8.0f} {publish_ms:>11.0f} {ratio:>11.2f} {shares}")
    for call in ("prepare", "commit"):
        print(f"A worker's {call}: {1000 * timings.seconds(call):.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
