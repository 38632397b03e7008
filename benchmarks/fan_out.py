"""How soon thousands of waiting followers hear of a version through relays, on loopback.

A sample are real subscribers. The others are sockets in this process that send a waiting
subscriber's request, and on its answer download the version's manifest and all its data.
"""

import argparse
import asyncio
import contextlib
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import sparsesync
from data import training_step
from serving import serving

WAIT_HEADER = "Sparsesync-Wait"


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


class Follower:
    def __init__(self, reader, writer):
        self._reader, self._writer = reader, writer

    async def request(self, method, key, headers=""):
        self._writer.write(f"{method} /{key} HTTP/1.1\r\nHost: relay\r\n{headers}\r\n".encode())
        head = (await self._reader.readuntil(b"\r\n\r\n")).decode()
        length = int(head.partition("Content-Length: ")[2].split()[0])
        body = await self._reader.readexactly(length) if method == "GET" else b""
        return int(head.split()[1]), body

    async def hear(self, key, wait_header):
        while (status := (await self.request("HEAD", key, wait_header))[0]) == 404:
            pass
        assert status == 200, status
        return time.monotonic()

    async def download(self, store, version):
        for file in [store / f"manifests/{version:012}", *store.glob(f"data/{version:012}-v*")]:
            assert await self.request("GET", file.relative_to(store)) == (200, file.read_bytes())
        return time.monotonic()


async def measure(options, store, urls):
    old, new = training_step(1, shape=(1024, 1024))
    publisher = sparsesync.Publisher(store)
    publisher.publish(old)
    workers = [{name: np.zeros_like(one) for name, one in old.items()} for _ in range(options.real)]
    subscribers = [
        sparsesync.Subscriber(urls[n % len(urls)], one, threads=1) for n, one in enumerate(workers)
    ]
    for subscriber in subscribers:
        subscriber.sync(wait=60)
    followers = []
    for number in range(options.followers - options.real):
        port = int(urls[number % len(urls)].rpartition(":")[2])
        followers.append(Follower(*await asyncio.open_connection("127.0.0.1", port)))
        assert (await followers[-1].request("HEAD", "index"))[0] == 200

    def sync(subscriber):
        return subscriber.sync(wait=300) and time.monotonic()

    header = f"{WAIT_HEADER}: {1000 * options.poll_seconds:.0f}\r\n"
    with ThreadPoolExecutor(options.real + 1) as pool:
        for version in range(1, options.versions + 1):
            weights = (old, new)[version % 2]
            hearing = asyncio.gather(
                *(one.hear(f"manifests/{version:012}", header) for one in followers)
            )
            syncing = asyncio.gather(
                *(asyncio.wrap_future(pool.submit(sync, one)) for one in subscribers)
            )
            await asyncio.sleep(5)
            start = time.monotonic()
            report = await asyncio.wrap_future(pool.submit(publisher.publish, weights))
            heard = np.array(await hearing) - start
            got = np.array(
                await asyncio.gather(*(one.download(store, version) for one in followers))
            )
            synced = np.array(await syncing) - start
            assert all(one[n].tobytes() == weights[n].tobytes() for one in workers for n in weights)
            print(
                f"version {version}, {report.bytes} bytes: half of {len(heard)} heard in "
                f"{np.median(heard):.2f} s, the last in {heard.max():.2f} s, and all had the bytes "
                f"in {got.max() - start:.1f} s. {len(synced)} subscribers were bit-identical in "
                f"{synced.max():.2f} s."
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--followers", type=int, default=10_000)
    parser.add_argument("--real", type=int, default=20, help="how many are real subscribers")
    parser.add_argument("--relays", type=int, default=5)
    parser.add_argument("--versions", type=int, default=3)
    parser.add_argument("--poll-seconds", type=float, default=1, help="how long a request waits")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        store = Path(folder, "run")
        upstream = "--upstream", stack.enter_context(serving(str(store))).url
        most = f"--max-connections={options.followers}"
        relays = [
            stack.enter_context(serving(f"{folder}/{n}", *upstream, most))
            for n in range(options.relays)
        ]
        asyncio.run(measure(options, store, [relay.url for relay in relays]))
        print("Each relay's peak, in MB:", *(f"{peak_megabytes(one):.0f}" for one in relays))


if __name__ == "__main__":
    main()
