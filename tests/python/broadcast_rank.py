"""One rank of test_broadcast. Rank 0 trains, and each rank prints the digest of each version."""

import os
import signal
import sys

import torch.distributed as dist

import sparsesync
import sparsesync.torch
from helpers import make_weights, trained

meeting, rank, fallback, dies_after = sys.argv[1], int(sys.argv[2]), sys.argv[3], int(sys.argv[4])
dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=3)
store = sparsesync.torch.broadcast_store(fallback=fallback or None, timeout=20)
weights = make_weights(rank, rows=512)
side = sparsesync.Subscriber(store, weights) if rank else sparsesync.Publisher(store)
try:
    for version in range(4):
        if rank:
            side.sync(version=version, timeout=200)
        else:
            input()
            side.publish(weights := trained(weights, seed=version))
        print(sparsesync.digest(weights), flush=True)
        if rank == 2 and version == dies_after:
            os.kill(os.getpid(), signal.SIGKILL)
except sparsesync.StoreError as error:
    print(error)
