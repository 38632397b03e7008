"""The time and memory of a step with a tracker, beside those with a snapshot.

FP32 master weights move so that about 1% of the BF16 working weights change. Each row's time covers
the cast into the working weights and the publish. The rows take turns, and must agree in every
digest. With --device cuda, the weights are on a GPU.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict

import torch

import sparsesync
from data import STEP_FOR_ONE_PERCENT, TENSOR_SHAPE, WEIGHT_SCALE
from footprint import Footprint

WAYS = ("snapshot", "tracker.cast", "tracker.step", "tracker.step, a tensor at a time")


def cast(way: str, master: dict, working: dict, tracker: sparsesync.Tracker | None) -> None:
    def copy(names):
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


def timed(samples: list, call, *arguments):
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    start = time.perf_counter()
    result = call(*arguments)
    samples.append(time.perf_counter() - start)
    return result


def main(folder: str) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024, help="the model's size in MiB")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    master = {
        f"layers.{layer}.weight": WEIGHT_SCALE * torch.randn(TENSOR_SHAPE, device=options.device)
        for layer in range(options.megabytes // 16)
    }
    worker = {name: tensor.bfloat16() for name, tensor in master.items()}
    subscriber = sparsesync.Subscriber(f"{folder}/0", worker)
    trainers, held = {}, {}
    for way in WAYS:
        working = {name: tensor.bfloat16() for name, tensor in master.items()}
        footprint = Footprint()
        tracker = None if way == "snapshot" else sparsesync.Tracker(working)
        publisher = sparsesync.Publisher(f"{folder}/{len(trainers)}", tracker=tracker)
        publisher.publish(working)
        trainers[way], held[way] = (working, tracker, publisher), footprint.now()
    subscriber.sync()

    seconds, lasting, peaks = defaultdict(list), defaultdict(list), defaultdict(list)
    for _ in range(options.rounds):
        for tensor in master.values():
            tensor += STEP_FOR_ONE_PERCENT * torch.randn_like(tensor)
        digests = set()
        for way, (working, tracker, publisher) in trainers.items():
            footprint = Footprint()
            timed(seconds[way, "cast"], cast, way, master, working, tracker)
            lasting[way].append(max(held[way] + footprint.now(), tracker.bytes if tracker else 0))
            report = timed(seconds[way, "publish"], publisher.publish, working)
            peaks[way].append(held[way] + footprint.peak())
            digests.add((report.digest, report.changed))
        timed(seconds["commit"], timed(seconds["prepare"], subscriber.prepare).commit)
        if digests != {(sparsesync.digest(worker), report.changed)}:
            sys.exit("the rows did not give the same weights")

    dense, share = report.dense_bytes, report.as_dict()["changed_share"]
    print(f"{dense / 1e9:.2f} GB of BF16 on {options.device}, {share:.2%} changed.")
    print(
        f"{'':<34} {'cast ms':>8} {'publish ms':>11} {'x snapshot':>11} {'lasting':>8} {'peak':>7}"
    )
    totals = {
        way: list(map(sum, zip(seconds[way, "cast"], seconds[way, "publish"], strict=True)))
        for way in WAYS
    }
    for way in WAYS:
        ratio = statistics.median(
            a / b for a, b in zip(totals[way], totals["snapshot"], strict=True)
        )
        cast_ms, publish_ms = (
            1000 * statistics.median(seconds[way, half]) for half in ("cast", "publish")
        )
        shares = f"{max(lasting[way]) / dense:>8.1%} {max(peaks[way]) / dense:>7.1%}"
        print(f"{way:<34} {cast_ms:>8.0f} {publish_ms:>11.0f} {ratio:>11.2f} {shares}")
    for call in ("prepare", "commit"):
        print(f"A worker's {call}: {1000 * statistics.median(seconds[call]):.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
