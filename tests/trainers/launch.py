"""Runs a function of a module in this folder on several gloo ranks, each a process."""

import contextlib
import importlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock


def on_ranks(size, function, folder, **arguments):
    """`function` is "module.name". Every rank calls it with the folder and the arguments."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(size)}
    words = [sys.executable, "-W", "ignore", __file__, function, folder, json.dumps(arguments)]
    ranks = [
        subprocess.Popen(words, env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in map(str, range(size))
    ]
    try:
        end = time.monotonic() + 600
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            assert time.monotonic() < end
            time.sleep(0.1)
        assert codes == [0] * size
    finally:
        for rank in ranks:
            rank.kill()


@contextlib.contextmanager
def traffic():
    """Notes the trainer's collectives meanwhile, and the bytes of sparsesync's own messages."""
    from torch.utils._python_dispatch import TorchDispatchMode

    from sparsesync.torch._group import Exchange

    class Traffic(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.collectives, self.bytes = [], 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "c10d" in func.namespace:
                self.collectives.append(str(func))
            return func(*args, **(kwargs or {}))

    def send_each(exchange, messages, original=Exchange.send_each):
        seen.bytes += sum(map(len, messages))
        original(exchange, messages)

    with Traffic() as seen, mock.patch.object(Exchange, "send_each", send_each):
        yield seen


if __name__ == "__main__":
    import torch.distributed as dist

    module, name = sys.argv[1].split(".")
    act = getattr(importlib.import_module(module), name)
    dist.init_process_group("gloo")
    act(Path(sys.argv[2]), **json.loads(sys.argv[3]))
    dist.barrier()
    dist.destroy_process_group()
