"""What a long round trip adds: for a worker that waits for a version, and for one far behind.

A proxy on loopback delays every byte, and each new connection by a round trip more. It limits no
bandwidth, and has no slow start.
"""

import argparse
import asyncio
import contextlib
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import sparsesync
from data import bits_of, copy_of, require_equal, training_step
from serving import serving
from timing import Timings

BEHIND = 50


class Proxy:
    def __init__(self, url: str, round_trip: float) -> None:
        self._port, self._delay = int(url.rpartition(":")[2]), round_trip / 2
        loop = asyncio.new_event_loop()
        server = loop.run_until_complete(asyncio.start_server(self._join, "127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        threading.Thread(target=loop.run_forever, daemon=True).start()

    async def _join(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        await asyncio.sleep(2 * self._delay)
        answers, requests = await asyncio.open_connection("127.0.0.1", self._port)
        await asyncio.gather(self._carry(source, requests), self._carry(answers, sink))

    async def _carry(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        later = asyncio.get_running_loop().call_later
        with contextlib.suppress(ConnectionError):
            while piece := await source.read(1 << 20):
                later(self._delay, sink.write, piece)
        later(self._delay + 0.001, sink.close)


def main(folder: str) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024, help="the model's size in MiB")
    parser.add_argument("--round-trip", type=float, default=0.15, help="in seconds")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    trips = (0, options.round_trip)
    old, new = training_step(options.megabytes << 20)
    timings, live = Timings(), copy_of(old)

    with serving(f"{folder}/large") as (url, _), ThreadPoolExecutor(1) as pool:
        publisher = sparsesync.Publisher(f"{folder}/large", threads=1)
        publisher.publish(old)
        workers = {
            trip: sparsesync.Subscriber(Proxy(url, trip).url, live, threads=1) for trip in trips
        }
        for trip, worker in list(workers.items()) * options.rounds:
            version = publisher.publish(old).version
            worker.sync(version=version)
            waiting = pool.submit(worker.sync, version=version + 1)
            time.sleep(random.uniform(2, 6))  # As during a training step.
            with timings.measure(("waiting", trip)):
                publisher.publish(new)
                waiting.result()
            require_equal(live, new, "a waiting worker")

    small = {"w": next(iter(old.values()))[:512].copy()}
    with serving(f"{folder}/small") as (url, _):
        publisher, rng = sparsesync.Publisher(f"{folder}/small"), np.random.default_rng(0)
        publisher.publish(small)
        for trip in trips * options.rounds:
            live = copy_of(small)
            worker = sparsesync.Subscriber(Proxy(url, trip).url, live, threads=1)
            worker.sync()
            for _ in range(BEHIND):
                bits_of(small["w"])[rng.integers(small["w"].size, size=small["w"].size // 100)] ^= 1
                publisher.publish(small)
            timings.run(("behind", trip), worker.sync)
            require_equal(live, small, "a worker that was behind")

    print(f"{'':<34} {'no latency, ms':>15} {'with it, ms':>12} {'round trips more':>17}")
    names = {"waiting": "waiting, from the start of publish", "behind": f"{BEHIND} versions behind"}
    for case, name in names.items():
        near, far = (timings.seconds((case, trip)) for trip in trips)
        print(f"{name:<34} {1e3 * near:>15.0f} {1e3 * far:>12.0f} {(far - near) / trips[1]:>17.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
