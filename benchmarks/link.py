"""Two network namespaces of our own, joined by a link of a chosen rate. It needs root."""

import contextlib
import ctypes
import os
import subprocess
from collections.abc import Iterator

TRAINER_ADDRESS, WORKER_ADDRESS = "10.73.30.1", "10.73.30.2"
_CLONE_NEWNET = 0x40000000


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def enter(namespace: str) -> None:
    """Moves this thread, and the threads and processes that it starts from here on."""
    with open(f"/run/netns/{namespace}") as handle:
        if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), _CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), f"cannot enter {namespace}")


class Link:
    def __init__(self) -> None:
        self.trainer, self.worker = (f"sparsesync-{os.getpid()}-{side}" for side in "tw")

    def shape(self, megabits: int) -> None:
        burst = "128kb" if megabits <= 100 else "1mb"
        for namespace in (self.trainer, self.worker):
            queue = f"tbf rate {megabits}mbit burst {burst} latency 50ms"
            _run(f"tc -n {namespace} qdisc replace dev wire root {queue}")


@contextlib.contextmanager
def open_link() -> Iterator[Link]:
    link = Link()
    with contextlib.ExitStack() as stack:
        for namespace in (link.trainer, link.worker):
            _run(f"ip netns add {namespace}")
            stack.callback(_run, f"ip netns delete {namespace}")
        _run(f"ip -n {link.trainer} link add wire type veth peer name wire netns {link.worker}")
        for namespace, address in ((link.trainer, TRAINER_ADDRESS), (link.worker, WORKER_ADDRESS)):
            _run(f"ip -n {namespace} address add {address}/30 dev wire")
            _run(f"ip -n {namespace} link set wire up")
        yield link
