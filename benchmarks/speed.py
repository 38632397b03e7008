"""Times diff, prepare and commit beside the best published recipe and a plain copy.

Each ratio is the median over rounds that time both sides in turn, so it holds on a noisy machine.
"""

import argparse
import statistics
import sys
import time
from collections import defaultdict

import numpy as np

import sparsesync
from baselines import apply_gaps_xor, bits_of, encode_gaps_xor, encoded_bytes
from data import Weights, training_step

RECIPE = "gaps + XOR + zstd-1, encode"
COPY = "copy of the model"


def require_equal(found: Weights, wanted: Weights, what: str) -> None:
    if not all(np.array_equal(bits_of(found[name]), bits_of(wanted[name])) for name in wanted):
        sys.exit(f"{what} did not give the same bits")


def measure(old: Weights, new: Weights, rounds: int) -> tuple[dict[str, list], dict[str, int]]:
    samples = defaultdict(list)

    def timed(name, call, *arguments, **options):
        start = time.perf_counter()
        result = call(*arguments, **options)
        samples[name].append(time.perf_counter() - start)
        return result

    live = {name: array.copy() for name, array in old.items()}

    def reset():
        for name, array in old.items():
            np.copyto(bits_of(live[name]), bits_of(array))

    store = sparsesync.open_store("memory://benchmark")
    with sparsesync.Publisher(store) as publisher:
        publisher.publish(old)
        publisher.publish(new)
    for _ in range(rounds):
        recipe = timed(RECIPE, encode_gaps_xor, old, new)
        delta = timed("diff", sparsesync.diff, old, new)
        if timed("diff, two threads", sparsesync.diff, old, new, threads=2) != delta:
            sys.exit("two threads gave other bytes")
        timed(COPY, reset)
        apply_gaps_xor(live, recipe)
        require_equal(live, new, "the recipe")
        reset()
        sparsesync.apply(live, delta)
        require_equal(live, new, "apply")
        reset()
        subscriber = sparsesync.Subscriber(store, live)
        subscriber.sync(version=0)
        timed("commit", timed("prepare", subscriber.prepare).commit)
        require_equal(live, new, "commit")
    return samples, {RECIPE: encoded_bytes(recipe), "diff": len(delta)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024, help="the model's size in MiB")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()

    old, new = training_step(options.megabytes << 20)
    dense = sum(array.nbytes for array in old.values())
    changed = sum(np.count_nonzero(bits_of(old[name]) != bits_of(new[name])) for name in old)
    samples, sizes = measure(old, new, options.rounds)

    print(f"{dense / 1e9:.2f} GB of BF16, {2 * changed / dense:.2%} changed. Every row is exact.")
    print(f"{'':<28} {'ms':>7} {'GB/s of model':>14} {'bits per change':>16}")
    for name, times in samples.items():
        spent = statistics.median(times)
        bits = f"{8 * sizes[name] / changed:.2f}" if name in sizes else ""
        print(f"{name:<28} {1000 * spent:>7.1f} {dense / spent / 1e9:>14.1f} {bits:>16}")
    for ours, other in (("diff", RECIPE), ("commit", COPY)):
        ratios = [slow / fast for slow, fast in zip(samples[other], samples[ours], strict=True)]
        print(f"{ours} is {statistics.median(ratios):.2f} times as fast as: {other}")


if __name__ == "__main__":
    main()
