"""Requests and time for a version of 20,000 small tensors, in buckets and as an object each.

Both go through a directory and `sparsesync serve` on loopback, where a request is at its cheapest.
"""

import statistics
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sparsesync
from data import Weights, copy_of, require_equal, training_step
from serving import serving
from timing import Timings

TENSORS, SHAPE = 20_000, (64, 64)
ROUNDS = 2
LANES = 4  # As many as the library uses.


def requests_so_far(url: str) -> int:
    with urllib.request.urlopen(f"{url}/metrics") as answer:
        lines = answer.read().decode().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("sparsesync_requests"))


def main() -> None:
    old, new = training_step(TENSORS * 2 * SHAPE[0] * SHAPE[1], shape=SHAPE)
    live = copy_of(old)
    with tempfile.TemporaryDirectory() as folder, serving(folder) as (url, _):
        writer, reader = sparsesync.open_store(folder), sparsesync.open_store(url)
        publisher, subscriber = (
            sparsesync.Publisher(writer, threads=1),
            sparsesync.Subscriber(reader, live, threads=1),
        )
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
            timings, samples = Timings(), []
            for before, after in [(old, new), (new, old)] * ROUNDS:
                objects, requests = len(list(Path(folder).rglob("*"))), requests_so_far(url) + 1
                timings.run(name, method, before, after)
                written = len(list(Path(folder).rglob("*"))) - objects
                samples.append((written, requests_so_far(url) - requests))
                require_equal(live, after, name)
            written, requests = map(statistics.median, zip(*samples, strict=True))
            spent = 1000 * timings.seconds(name)
            print(f"{name:<20} {written:>16.0f} {requests:>16.0f} {spent:>8.0f}")


if __name__ == "__main__":
    main()
