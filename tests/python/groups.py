from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta


def gloo_groups(size):
    """Each rank's end of one real gloo group, all within this process."""
    import torch
    import torch.distributed as dist

    board = dist.HashStore()

    def join(rank):
        group = dist.ProcessGroup(board, rank, size)
        kind = dist.ProcessGroup.BackendType.GLOO
        backend = dist.ProcessGroupGloo(board, rank, size, timedelta(seconds=60))
        group._set_default_backend(kind)
        group._register_backend(torch.device("cpu"), kind, backend)
        return group

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(join, range(size)))


def on_ranks(size, act):
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(act, gloo_groups(size)))


def broadcast_stores(size, **options):
    """The trainer's store, and then each worker's."""
    from sparsesync.torch import broadcast_store

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(lambda group: broadcast_store(group, **options), gloo_groups(size)))
