"""What many writers, each a thread, exchange for one delta, and how long a worker waits for it."""

import functools
import http.server
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np

import sparsesync

WRITERS = (1, 8, 64, 512)
TENSORS, SHAPE = 300, (512, 64)
DELAY_SECONDS = 0.2


class Exchange:
    """As in sparsesync/torch/_group.py, between threads."""

    def __init__(self, rounds: dict, rank: int, size: int) -> None:
        self.rounds, self.rank, self.size = rounds, rank, size
        self.number = self.sent = self.received = 0

    def send_each(self, messages: list[bytes]) -> None:
        self.number += 1
        messages = messages * (self.size // len(messages))
        self.sent += sum(map(len, messages))
        posted, is_full = self.rounds.setdefault(self.number, ({}, threading.Event()))
        posted[self.rank] = messages
        if len(posted) == self.size:
            is_full.set()

    def receive(self) -> list[bytes]:
        posted, is_full = self.rounds[self.number]
        if not is_full.wait(5):
            return []
        messages = [posted[rank][self.rank] for rank in range(self.size)]
        self.received += sum(map(len, messages))
        return messages


class SlowServer(http.server.ThreadingHTTPServer):
    """`depth` is the longest row of requests of which each came after the answer to the last."""

    request_queue_size = 1024
    depth = 0


class SlowHandler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self) -> None:
        depth = self.server.depth + 1
        time.sleep(DELAY_SECONDS)
        self.server.depth = max(self.server.depth, depth)
        super().do_GET()

    def log_message(self, *_: object) -> None:
        pass


def measure(writers: int, folder: str) -> None:
    trainer = np.random.default_rng(0).integers(1 << 15, size=(TENSORS, *SHAPE), dtype=np.int16)
    worker, rows, rounds = trainer.copy(), SHAPE[0] // writers, {}
    exchanges = [Exchange(rounds, rank, writers) for rank in range(writers)]

    def publish(rank: int) -> None:
        first = rank * rows
        shards = {
            f"model.layers.{i}.weight": sparsesync.Shard(
                one[first : first + rows], SHAPE, (first, 0)
            )
            for i, one in enumerate(trainer)
        }
        publishers[rank].publish(shards)

    def traffic() -> tuple[int, ...]:
        most = (max(getattr(one, name) for one in exchanges) for name in ("sent", "received"))
        most = tuple(most)
        for one in exchanges:
            one.sent = one.received = 0
        return most

    server = SlowServer(("127.0.0.1", 0), functools.partial(SlowHandler, directory=folder))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    live = {f"model.layers.{i}.weight": one for i, one in enumerate(worker)}
    subscriber = sparsesync.Subscriber(f"http://127.0.0.1:{server.server_port}", live)
    with ThreadPoolExecutor(writers) as pool:
        publishers = list(
            pool.map(lambda one: sparsesync.Publisher(folder, group=one, threads=1), exchanges)
        )
        list(pool.map(publish, range(writers)))
        first = traffic()
        subscriber.sync()
        trainer.reshape(-1)[::100] += 1
        list(pool.map(publish, range(writers)))
    server.depth = 0
    subscriber.sync()
    server.shutdown()
    if not np.array_equal(trainer, worker):
        sys.exit("the worker's bits differ")
    print(
        f"{writers:>7}",
        *(f"{size / 1e3:>15.1f}" for size in (*first, *traffic())),
        f"{server.depth:>11}",
    )


def main() -> None:
    print(f"{TENSORS} tensors, of which each writer has some rows. The most kB of any writer:")
    columns = ("first: sent", "received", "a delta: sent", "received")
    print("writers", *(f"{column:>15}" for column in columns), "round trips")
    with mock.patch("sparsesync._publisher.join", lambda one, _: sparsesync._core.open_group(one)):
        for writers in WRITERS:
            with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
                measure(writers, folder)


if __name__ == "__main__":
    main()
