"""A group whose ranks each hand over a generator of whole tensors, as most trainers do."""

import threading

import ml_dtypes
import numpy as np
import pytest
import torch

import sparsesync
from groups import on_ranks
from helpers import bits_of, load_bits, make_weights, run, trained
from models import make_model, saved_bits, train_step
from sparsesync.torch import renamed


def from_one_buffer(weights, meeting=None):
    """Each tensor is gone once the next is asked for. A meeting stands for the gather."""
    buffer = np.empty(max(array.nbytes for array in weights.values()), np.uint8)
    for name, array in weights.items():
        if meeting:
            meeting.wait(30)
        view = buffer[: array.nbytes].view(array.dtype).reshape(array.shape)
        view[...] = array
        yield name, view
        buffer.fill(0xFF)


def large_weights():
    rng = np.random.default_rng(0)
    shapes = {"rows": (3001, 1100), "experts": (2, 1500, 1200), "none": (0, 4)}
    large = {n: rng.normal(0, 0.02, s).astype(ml_dtypes.bfloat16) for n, s in shapes.items()}
    return make_weights() | large


@pytest.mark.parametrize("call", ["publish", "publish_async"])
def test_the_ranks_share_out_the_work_and_send_what_one_rank_would(call, store, tmp_path):
    versions = [large_weights()]
    versions += [trained(versions[0], seed) for seed in (1, 2)]
    meeting = threading.Barrier(3)

    def act(group):
        with sparsesync.Publisher(store, group=group) as publisher:
            reports = [getattr(publisher, call)(from_one_buffer(w, meeting)) for w in versions]
            reports = [one if call == "publish" else one.result() for one in reports]
        assert sparsesync.digest(from_one_buffer(versions[2]), group=group) == reports[2].digest
        return reports

    reports = on_ranks(3, act)[0]
    with sparsesync.Publisher(tmp_path / "alone") as alone:
        for weights, report in zip(versions, reports, strict=True):
            expected = alone.publish(weights)
            assert (report.digest, report.changed) == (expected.digest, expected.changed)
            assert report.bytes < 1.02 * expected.bytes
    run("pull", store, tmp_path / "mirror")
    assert load_bits(tmp_path / "mirror") == bits_of(versions[2])


def test_each_rank_reads_only_its_rows_of_a_large_tensor(store):
    """The ranks' tensors differ here, so each row shows who sent it."""

    def act(group):
        mine = {"w": np.full((4096, 1024), group.rank(), np.uint8)}
        sparsesync.Publisher(store, group=group).publish(iter(mine.items()))

    on_ranks(4, act)
    held = {"w": np.zeros((4096, 1024), np.uint8)}
    sparsesync.Subscriber(store, held).sync()
    assert np.bincount(held["w"].ravel()).tolist() == [1024 * 1024] * 4


@pytest.mark.parametrize("options", [{}, {"quantize": "fp8-channel"}, {"split": 2}], ids=str)
def test_a_gathered_state_dict_fits_its_base_as_the_model_does(options, store, tmp_path):
    model = make_model("moe")
    make_model("moe", dtype=torch.bfloat16).save_pretrained(tmp_path / "base")
    train_step(model, torch.optim.SGD(model.parameters(), lr=1e-2), 0)
    options = options | {"base": tmp_path / "base"}

    def act(group):
        with sparsesync.Publisher(store, group=group, **options) as publisher:
            return publisher.publish(renamed(model, iter(model.state_dict().items()))).digest

    expected = sparsesync.Publisher(tmp_path / "alone", **options).publish(model).digest
    assert on_ranks(2, act) == [expected] * 2
    if "quantize" not in options:
        run("pull", store, tmp_path / "mirror")
        assert load_bits(tmp_path / "mirror") == saved_bits(model.bfloat16())


def test_a_generator_may_yield_a_ranks_own_shards(store):
    whole = make_weights()["a"]

    def act(group):
        shard = sparsesync.Shard(
            whole[32 * group.rank() :][:32], whole.shape, (32 * group.rank(), 0)
        )
        return sparsesync.Publisher(store, group=group).publish(iter([("a", shard)])).digest

    assert on_ranks(2, act) == [sparsesync.digest({"a": whole})] * 2


def test_tensors_that_only_some_ranks_yield_are_never_left_out(store):
    def act(group):
        mine = ((f"{group.rank()}.{number}", np.ones(4)) for number in range(20))
        with pytest.raises(sparsesync.MismatchError, match="cover 0 of its 4"):
            sparsesync.Publisher(store, group=group).publish(mine)

    on_ranks(2, act)


def test_a_rank_that_fails_leaves_no_other_waiting_in_a_gather(store):
    weights, meeting = make_weights(), threading.Barrier(2)

    def act(group):
        pairs = from_one_buffer(weights, meeting)
        spoilt = ((n, "no array" if (n, group.rank()) == ("b", 1) else a) for n, a in pairs)
        with sparsesync.Publisher(store, group=group) as publisher:
            with pytest.raises((TypeError, sparsesync.Error), match="not an array"):
                publisher.publish(spoilt)
            return publisher.publish(from_one_buffer(weights, meeting)).digest

    assert on_ranks(2, act) == [sparsesync.digest(weights)] * 2
