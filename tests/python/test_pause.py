"""What a commit may skip to be quick, and what it must still notice."""

import os

import numpy as np
import pytest
import torch

import sparsesync
from sparsesync import _weights


def prepared(store, live, **options):
    """An update from zeros to a ramp."""
    publisher = sparsesync.Publisher(store)
    publisher.publish({"w": np.zeros((4, 4), np.float32)})
    publisher.publish({"w": np.arange(16, dtype=np.float32).reshape(4, 4)})
    subscriber = sparsesync.Subscriber(store, live, **options)
    return subscriber, subscriber.prepare()


@pytest.mark.parametrize("library", [np, torch])
def test_arrays_that_have_not_moved_are_not_listed_again(store, library, monkeypatch):
    live = {"w": library.zeros((4, 4), dtype=library.float32)}
    subscriber, update = prepared(store, live)
    monkeypatch.setattr(_weights, "blocks_of", None)
    update.commit()
    assert live["w"][3, 2] == 14
    subscriber.sync(version=0)
    assert not live["w"].any()


def test_a_shard_that_takes_another_place_between_syncs_is_noticed(store):
    sparsesync.Publisher(store, split=2).publish({"w": np.arange(4.0).reshape(2, 2)})
    row, offset = np.zeros((1, 2)), [0, 0]
    subscriber = sparsesync.Subscriber(store, {"w": sparsesync.Shard(row, (2, 2), offset)})
    subscriber.sync()
    offset[0] = 1
    subscriber.sync()
    assert row.tolist() == [[2, 3]]


def transpose(live):
    live["w"].t_()


def reallocate(live):
    live["w"].data = live["w"].clone()


def replace(live):
    live["w"] = live["w"].clone()


@pytest.mark.parametrize("move", [transpose, reallocate, replace])
def test_a_tensor_that_moves_before_the_commit_gets_its_values(store, move):
    live = {"w": torch.zeros(4, 4)}
    _, update = prepared(store, live)
    move(live)
    update.commit()
    assert live["w"].flatten().tolist() == list(range(16))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("field", "value"), [("dtype", np.int32), ("shape", (2, 8))])
def test_an_array_that_changes_in_place_is_refused(store, field, value):
    live = {"w": np.zeros((4, 4), np.float32)}
    _, update = prepared(store, live)
    setattr(live["w"], field, value)
    with pytest.raises(sparsesync.MismatchError, match="changed names, shapes"):
        update.commit()


def test_weights_that_were_refused_do_not_pass_for_the_ones_before(store):
    live = {"w": np.zeros((4, 4), np.float32)}
    subscriber, update = prepared(store, live)
    live["w"] = sparsesync.Shard(np.zeros((4, 4), np.float32), (4, 4), (2, 0))
    for call in (update.commit, subscriber.sync):
        with pytest.raises(sparsesync.MismatchError, match="does not fit"):
            call()


def test_a_forked_child_does_not_share_the_snapshot(store):
    def anonymous_bytes():
        with open("/proc/self/smaps_rollup") as lines:
            return 1024 * next(int(one.split()[1]) for one in lines if "Anonymous" in one)

    publisher, weights = sparsesync.Publisher(store), np.ones(64 << 20, np.uint8)
    publisher.publish({"w": weights})
    in_parent = anonymous_bytes()
    if (child := os.fork()) == 0:
        os._exit(int(in_parent - anonymous_bytes() < 0.9 * weights.nbytes))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(("ranks", "share"), [("1", 1), ("2", 2), ("1000", 1000)])
def test_the_default_threads_are_a_share_of_the_allowed_cores(monkeypatch, ranks, share):
    allowed = os.sched_getaffinity(0)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert 1 <= sparsesync._core.default_threads() <= max(1, len(allowed) // share)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert sparsesync._core.default_threads() == 1
    finally:
        os.sched_setaffinity(0, allowed)
