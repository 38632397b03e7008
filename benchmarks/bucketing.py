"""Requests and time for a version of 20,000 small tensors, in buckets and as an object each.

Both go through a directory and `sparsesync serve` on loopback, where a request is at its cheapest.
"""

import statistics
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sparsesync
from data import Weights, are_equal, training_step
from serving import serving

TENSORS, SHAPE = 20_000, (64, 64)
ROUNDS = 2
LANES = 4  # As many as the library uses.


def requests_so_far(url: str) -> int:
    with urllib.request.urlopen(f"{url}/metrics") as answer:
        lines = answer.read().decode().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("sparsesync_requests"))


def main() -> None:
    old, new = training_step(TENSORS * 2 * SHAPE[0] * SHAPE[1], shape=SHAPE)
    live = {name: array.copy() for name, array in old.items()}
    with tempfile.TemporaryDirectory() as folder, serving(folder) as url:
        writer, reader = sparsesync.open_store(folder), sparsesync.open_store(url)
        publisher, subscriber = sparsesync.Publisher(writer), sparsesync.Subscriber(reader, live)
        publisher.publish(old)
        subscriber.sync()

        def in_buckets(_: Weights, after: Weights) -> None:
            publisher.publish(after)
            subscriber.sync()

        def one_by_one(before: Weights, after: Weights) -> None:
            prefix = f"data/{0:012}-v{time.time_ns():016x}-0."
            keys = [f"{prefix}{number}" for number in range(TENSORS)]
            deltas = (sparsesync.diff({name: before[name]}, {name: after[name]}) for name in after)
            with ThreadPoolExecutor(LANES) as pool:
                list(pool.map(writer._put, keys, deltas))
                for name, delta in zip(after, pool.map(reader._get, keys), strict=True):
                    sparsesync.apply({name: live[name]}, delta)

        print(f"{'':<20} {'objects written':>16} {'worker requests':>16} {'ms':>8}")
        for name, method in (("in buckets", in_buckets), ("an object a tensor", one_by_one)):
            samples = []
            for before, after in [(old, new), (new, old)] * ROUNDS:
                objects, requests = len(list(Path(folder).rglob("*"))), requests_so_far(url) + 1
                start = time.perf_counter()
                method(before, after)
                spent = time.perf_counter() - start
                written = len(list(Path(folder).rglob("*"))) - objects
                samples.append((written, requests_so_far(url) - requests, 1000 * spent))
                if not are_equal(live, after):
                    sys.exit(f"{name}: the worker's bits differ")
            written, requests, spent = map(statistics.median, zip(*samples, strict=True))
            print(f"{name:<20} {written:>16.0f} {requests:>16.0f} {spent:>8.0f}")


if __name__ == "__main__":
    main()
