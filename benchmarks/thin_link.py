"""Times a version from the start of publish to the worker's commit, across a shaped link.

Trainer and worker are processes in two network namespaces, and compute on one thread each. Ours
goes through a directory and `sparsesync serve` on the trainer's side. The others get a bare TCP
connection that is already open, and verify nothing.
"""

import argparse
import multiprocessing
import os
import queue
import secrets
import socket
import struct
import sys
import tempfile
import threading
import time
from io import BufferedReader
from multiprocessing.connection import Connection

import sparsesync
from baselines import GAPS_XOR, Encoded
from data import (
    Weights,
    are_equal,
    bits_of,
    copy_into,
    copy_of,
    count_bytes,
    count_changed,
    training_step,
)
from link import TRAINER_ADDRESS, enter, open_link
from serving import serving
from timing import Timings

OURS = "sparsesync"
ONE_BUCKET = "sparsesync, one bucket"
RECIPE = GAPS_XOR.name
STREAMED = "the same, streamed"
DENSE = "dense"
STREAMS = {OURS: None, ONE_BUCKET: 1 << 30}
HEADER = struct.Struct("<III")


def pack(encoded: Encoded) -> bytes:
    return b"".join(
        HEADER.pack(width[0], len(gaps), len(xors)) + gaps + xors
        for width, gaps, xors in encoded.values()
    )


def send_recipe(wire: socket.socket, snapshot: Weights, new: Weights, streams: bool) -> int:
    """Streamed, each tensor leaves on another thread as soon as it is encoded."""
    outbox, sent = queue.Queue(), 0
    sender = threading.Thread(target=lambda: [wire.sendall(m) for m in iter(outbox.get, None)])
    sender.start()
    for names in [[name] for name in new] if streams else [list(new)]:
        part = GAPS_XOR.encode({name: snapshot[name] for name in names}, new)
        outbox.put(message := pack(part))
        sent += len(message)
    outbox.put(None)
    sender.join()
    return sent


def receive_recipe(wire: BufferedReader, live: Weights, streams: bool) -> None:
    encoded = {}
    for name in live:
        width, gaps, xors = HEADER.unpack(wire.read(HEADER.size))
        encoded[name] = (bytes([width]), wire.read(gaps), wire.read(xors))
        if streams:
            GAPS_XOR.apply(live, {name: encoded.pop(name)})
    GAPS_XOR.apply(live, encoded)


def work(namespace: str, orders: Connection, old: Weights, new: Weights) -> None:
    enter(namespace)
    port, urls, token = orders.recv()
    wire = socket.create_connection((TRAINER_ADDRESS, port)).makefile("rb")
    live = copy_of(old)
    stores = {method: sparsesync.open_store(url, token=token) for method, url in urls.items()}
    for method, version in iter(orders.recv, None):
        copy_into(live, old)
        if method in STREAMS:
            subscriber = sparsesync.Subscriber(stores[method], live, threads=1)
            subscriber.sync(version=version - 1)
        orders.send("ready")
        if method in STREAMS:
            subscriber.sync(version=version)
        elif method == DENSE:
            for array in live.values():
                wire.readinto(bits_of(array))
        else:
            receive_recipe(wire, live, method == STREAMED)
        end = time.monotonic()
        orders.send((end, are_equal(live, new)))


class Trainer:
    def __init__(
        self,
        orders: Connection,
        wire: socket.socket,
        publishers: dict[str, sparsesync.Publisher],
        old: Weights,
        new: Weights,
    ) -> None:
        self.orders, self.wire, self.publishers = orders, wire, publishers
        self.old, self.new = old, new

    def time(self, method: str) -> tuple[float, int]:
        publisher = self.publishers.get(method)
        self.orders.send((method, publisher and publisher.publish(self.old).version + 1))
        self.orders.recv()
        time.sleep(0.5)  # The worker is waiting by then, as it would be during a training step.
        start = time.monotonic()
        if publisher:
            sent = publisher.publish(self.new).bytes
        elif method == DENSE:
            for array in self.new.values():
                self.wire.sendall(bits_of(array))
            sent = count_bytes(self.new)
        else:
            sent = send_recipe(self.wire, self.old, self.new, method == STREAMED)
        end, is_exact = self.orders.recv()
        if not is_exact:
            sys.exit(f"{method} did not give the same bits")
        return end - start, sent


def report(trainer: Trainer, megabits: int, rounds: int) -> None:
    timings, sizes = Timings(), {}
    for method in [OURS, ONE_BUCKET, RECIPE, STREAMED] * rounds:
        seconds, sizes[method] = trainer.time(method)
        timings.record(method, seconds)
    # It is slow, and the link alone sets its time, so one sample stands for every round.
    seconds, sizes[DENSE] = trainer.time(DENSE)
    for _ in range(rounds):
        timings.record(DENSE, seconds)
    print(f"\n{f'{megabits} Mbit/s':<24} {'MB':>8} {'ms':>8} {'times ours':>11}")
    for method, size in sizes.items():
        spent, ratio = timings.seconds(method), timings.speedup(OURS, method)
        print(f"{method:<24} {size / 1e6:>8.2f} {1000 * spent:>8.0f} {ratio:>11.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024, help="the model's size in MiB")
    parser.add_argument("--rates", type=int, nargs="+", default=[100, 1000], help="in Mbit/s")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if os.geteuid() != 0:
        sys.exit("Network namespaces need root.")

    old, new = training_step(options.megabytes << 20)
    dense = count_bytes(old)
    changed = count_changed(old, new)
    print(f"{dense / 1e9:.2f} GB of BF16, {2 * changed / dense:.2%} changed. Every row is exact.")
    with open_link() as link, tempfile.TemporaryDirectory() as folder:
        orders, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        context.Process(target=work, args=(link.worker, theirs, old, new), daemon=True).start()
        theirs.close()
        enter(link.trainer)
        token, folders = secrets.token_hex(16), [f"{folder}/{i}" for i in range(len(STREAMS))]
        with (
            serving(folders[0], host=TRAINER_ADDRESS, token=token) as (first, _),
            serving(folders[1], host=TRAINER_ADDRESS, token=token) as (second, _),
            socket.create_server((TRAINER_ADDRESS, 0)) as listener,
        ):
            urls = dict(zip(STREAMS, (first, second), strict=True))
            orders.send((listener.getsockname()[1], urls, token))
            wire = listener.accept()[0]
            wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            publishers = {
                method: sparsesync.Publisher(place, bucket_bytes=size, threads=1)
                for (method, size), place in zip(STREAMS.items(), folders, strict=True)
            }
            for megabits in options.rates:
                link.shape(megabits)
                report(Trainer(orders, wire, publishers, old, new), megabits, options.rounds)
            orders.send(None)


if __name__ == "__main__":
    main()
