"""Ranks as threads of one process, on real gloo groups."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import sparsesync
from groups import gloo_groups, on_ranks
from helpers import ROOT, make_weights, run_python


def test_tied_shards_are_sent_once_and_patched_once(store):
    whole = np.random.default_rng(0).integers(1 << 16, size=(64, 256), dtype=np.uint16)
    held = np.zeros_like(whole)

    def tied(array, rank):
        shard = sparsesync.Shard(array[32 * rank :][:32], (64, 256), (32 * rank, 0))
        return {"embed": shard, "head": shard}

    def act(group):
        with sparsesync.Publisher(store, group=group, profile="sliceable") as publisher:
            report = publisher.publish(tied(whole, group.rank()))
        worker = sparsesync.Subscriber(store, tied(held, group.rank()), group=group, patch_bytes=1)
        return report.bytes, worker.sync().changed_tensors

    for size, changed in on_ranks(2, act):
        assert whole.nbytes < size < 1.1 * whole.nbytes
        assert changed == ["embed", "head"]
    assert np.array_equal(held, whole)


def test_workers_wait_for_a_version_together(store):
    weights = make_weights()

    def act(group):
        mine = {name: np.zeros_like(array) for name, array in weights.items()}
        worker = sparsesync.Subscriber(store, mine, group=group)
        assert worker.sync(wait=0.05 * group.rank()) is None
        sparsesync.digest(mine, group=group)  # Rank 0 must not publish before the others are here.
        if group.rank() == 0:
            sparsesync.Publisher(store).publish(weights)
        return worker.sync(wait=60).digest, sparsesync.digest(mine)

    assert on_ranks(3, act) == [(sparsesync.digest(weights),) * 2] * 3


def test_a_group_must_be_one(store):
    with pytest.raises(TypeError, match=r"dist\.group\.WORLD"):
        sparsesync.Publisher(store, group=4)


@pytest.mark.slow
def test_a_process_can_end_while_its_message_waits_for_a_stalled_rank(store):
    code = f"""
import ctypes, sys; sys.path.insert(0, {str(ROOT / "tests/python")!r})
import sparsesync, torch
def keeps_the_globals_until_the_last_collection(): pass
from concurrent.futures import ThreadPoolExecutor
from groups import gloo_groups
with ThreadPoolExecutor(2) as pool:
    mine, stalled = pool.map(lambda g: sparsesync.Publisher(sys.argv[1], group=g), gloo_groups(2))
ctypes.pythonapi.Py_IncRef(ctypes.py_object(stalled))
try:
    mine.publish({{"w": torch.ones(2)}}, timeout=0.1)
except sparsesync.TimeoutError:
    print("ended")
"""
    assert run_python(code, store).stdout == "ended\n"


def test_an_argument_that_one_rank_gets_wrong_fails_that_call_on_all(store):
    def act(group):
        rank, errors = group.rank(), []
        mine = {f"w{rank}": torch.ones(2)}
        publisher = sparsesync.Publisher(store, group=group)
        for call in (
            lambda: publisher.publish(mine, metadata={"loss": {"a set"} if rank else 1}),
            lambda: sparsesync.digest(None if rank else mine, group=group),
        ):
            with pytest.raises((TypeError, ValueError)) as error:
                call()
            errors.append(str(error.value))
        assert publisher.publish(mine).version == 0
        with pytest.raises(ValueError, match="'only'"):
            sparsesync.Subscriber(store, mine, only=mine, group=group).sync()
        return errors

    assert [error[:22] for error in on_ranks(2, act)[0]] == [
        "on rank 1: TypeError: ",
        "on rank 1: TypeError: ",
    ]


def test_a_rank_that_never_came_does_not_spoil_the_next_meeting():
    groups, weights = gloo_groups(2), make_weights()
    with pytest.raises(sparsesync.TimeoutError, match="not every rank"):
        sparsesync.digest(weights, group=groups[0], timeout=0.01)
    with ThreadPoolExecutor(2) as pool:
        digests = set(pool.map(lambda group: sparsesync.digest(weights, group=group), groups))
    assert digests == {sparsesync.digest(weights)}
