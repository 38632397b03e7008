"""Buckets broadcast over real gloo groups."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import forks
import sparsesync
from groups import broadcast_stores, gloo_groups
from helpers import bits_of, make_weights, trained, wait_until


def run_ranks(tmp_path, *, fallback="", dies_after=-1):
    """What each of three processes prints, and the trainer's warnings."""
    ranks = forks.run_ranks("broadcast_rank.py", tmp_path, 3, fallback, dies_after)
    last_status = -signal.SIGKILL if dies_after >= 0 else 0
    assert [rank.status for rank in ranks] == [0, 0, last_status], ranks
    return [rank.output.splitlines() for rank in ranks], ranks[0].errors


@pytest.mark.slow
def test_worker_processes_hold_the_trainers_bits_at_every_version(tmp_path):
    (trainer, first, second), warnings = run_ranks(tmp_path)
    assert len(set(trainer)) == 4
    assert (first, second, warnings) == (trainer, trainer, "")


@pytest.mark.slow
def test_a_worker_that_dies_gives_the_others_a_clear_error(tmp_path):
    (trainer, survivor, _), _ = run_ranks(tmp_path, dies_after=1)
    assert survivor[:2] == trainer[:2]
    assert (len(trainer), len(survivor)) == (3, 3)
    assert all("give the broadcast a fallback store" in lines[2] for lines in (trainer, survivor))


@pytest.mark.slow
def test_with_a_fallback_the_others_go_on_when_a_worker_dies(tmp_path, store):
    (trainer, survivor, _), warnings = run_ranks(tmp_path, fallback=store, dies_after=1)
    assert len(set(trainer)) == 4
    assert survivor == trainer
    assert warnings.count("Workers use the fallback store from here on.") >= 1


def publish_steps(store, count):
    publisher, weights = sparsesync.Publisher(store), make_weights()
    for step in range(count):
        publisher.publish(weights := trained(weights, seed=step))
    return publisher, weights


def test_a_worker_that_has_missed_too_much_is_told_and_a_full_version_mends_it():
    sending, receiver = broadcast_stores(2, keep=2)
    publisher, weights = publish_steps(sending, 4)
    live = make_weights(7)
    subscriber = sparsesync.Subscriber(receiver, live)
    wait_until(lambda: receiver._get("manifests/000000000003") is not None)
    with pytest.raises(sparsesync.NotFoundError, match="the broadcast of the newest 2 versions"):
        subscriber.sync()
    assert (subscriber.version, bits_of(live)) == (None, bits_of(make_weights(7)))
    publisher.publish(weights, full=True)
    subscriber.sync(version=4)
    assert bits_of(live) == bits_of(weights)


def test_only_what_a_worker_has_missed_comes_from_the_fallback(store):
    sending, receiver = broadcast_stores(2, keep=2, fallback=store)
    _, weights = publish_steps(sending, 4)
    wait_until(lambda: receiver._get("manifests/000000000003") is not None)
    for path in store.glob("data/00000000000[23]-*"):
        path.unlink()
    live = make_weights(7)
    sparsesync.Subscriber(receiver, live).sync()
    assert bits_of(live) == bits_of(weights)


def test_the_last_version_outlives_the_trainer_and_then_silence_is_an_error():
    stores = broadcast_stores(2)
    weights = publish_steps(stores.pop(0), 2)[1]
    live = make_weights(7)
    subscriber = sparsesync.Subscriber(stores[0], live)
    subscriber.sync(version=1)
    assert bits_of(live) == bits_of(weights)
    with pytest.raises(sparsesync.StoreError, match="no later version can come"):
        subscriber.sync(version=2, timeout=60)


def test_a_group_that_cannot_carry_host_tensors_serves_as_nccl_would():
    import torch.distributed as dist

    from sparsesync.torch import broadcast_store

    board = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        sending, receiver = pool.map(
            lambda rank: broadcast_store(dist.ProcessGroup(board, rank, 2)), range(2)
        )
    _, weights = publish_steps(sending, 2)
    live = make_weights(7)
    sparsesync.Subscriber(receiver, live).sync(version=1)
    assert bits_of(live) == bits_of(weights)


def test_a_rank_that_does_not_join_hangs_nobody():
    from sparsesync.torch import broadcast_store

    groups = gloo_groups(2)
    with pytest.raises(sparsesync.StoreError, match="not every rank"):
        broadcast_store(groups[0], timeout=0.3)
    with pytest.raises(ValueError, match="source must be"):
        broadcast_store(groups[0], source=2)
