"""test_broadcast's three ranks. Rank 0 trains, and each rank prints the digest of each version."""

import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

import sparsesync
import sparsesync.torch
from forks import fork_ranks, status_of
from helpers import make_weights, trained, wait_until

folder, fallback, dies_after = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
rank = fork_ranks(folder, 3)
dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=3)
store = sparsesync.torch.broadcast_store(fallback=fallback or None, timeout=20)
weights = make_weights(rank, rows=512)
side = sparsesync.Subscriber(store, weights) if rank else sparsesync.Publisher(store)
try:
    for version in range(4):
        if rank:
            side.sync(version=version, timeout=200)
        else:
            if 0 <= dies_after < version:
                wait_until(lambda: status_of(folder, 2) is not None, 300)
            side.publish(weights := trained(weights, seed=version))
        print(sparsesync.digest(weights), flush=True)
        if rank == 2 and version == dies_after:
            os.kill(os.getpid(), signal.SIGKILL)
except sparsesync.StoreError as error:
    print(error)
