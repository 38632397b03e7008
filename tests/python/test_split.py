"""Workers that hold a share of each tensor, on a stream that is cut for them."""

import os
import re
import tempfile
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch

import sparsesync
from basic_fixtures import COMPUTING
from helpers import run
from models import bits
from odd_engines import Computes
from sparsesync.torch import traced
from toy_engine import Engine, cold, make_checkpoint, stepped

SPLIT = {"mlp.down.weight": (1, 4), "*": 4}


@pytest.fixture(autouse=True)
def no_advice(recwarn):
    yield
    assert [str(one.message) for one in recwarn if "sparsesync" in str(one.message)] == []


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """TMPDIR, where an engine's own mirror would be."""
    folder = Path(tempfile.mkdtemp(dir=tmp_path))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def weights_of(engine):
    return {name: bits(tensor.cpu()) for name, tensor in engine.state_dict().items()}


class Run:
    def __init__(self, store, kind, place, split=SPLIT, device="cpu"):
        self.kind, self.place, self.device = kind, place, device
        self.engine, self.checkpoint = kind(*place).to(device), make_checkpoint()
        self.publisher = sparsesync.Publisher(store, split=split)
        self.version = self.publisher.publish(self.checkpoint).version
        self.subscriber = sparsesync.Subscriber(store, traced(self.engine, self.load))

    def load(self, pairs):
        self.engine.load_weights(pairs)

    def step(self):
        self.checkpoint = stepped(self.checkpoint, self.version)
        self.version = self.publisher.publish(self.checkpoint).version

    def sync(self):
        update = self.subscriber.sync()
        wanted = cold(self.kind, self.checkpoint, *self.place, device=self.device)
        assert weights_of(self.engine) == weights_of(wanted)
        return update


@pytest.mark.parametrize("place", [(0, 1), (1, 2), (2, 4)])
@pytest.mark.parametrize("device", ["host", *COMPUTING], indirect=True)
def test_a_traced_rank_that_fits_never_has_a_mirror(store, temporary, device, place):
    rank = Run(store, Engine, place, device=device)
    assert rank.sync().bytes > 1000
    rank.engine.calls.clear()
    for _ in range(2):
        rank.step()
        assert rank.sync().undoable
        assert os.listdir(temporary) == []
    rank.engine.down.weight.data[0, 0] += 1
    assert rank.sync().changed_tensors == ["mlp.down.weight"]
    assert (rank.subscriber.sync(), rank.engine.calls) == (None, [])


def test_only_what_must_be_reloaded_gets_a_private_copy(store, temporary):
    rank = Run(store, Computes, (1, 2))
    rank.sync()
    for _ in range(2):
        rank.step()
        rank.engine.calls.clear()
        rank.sync()
        assert rank.engine.calls == [["last.scale", "last.weight"]]
        assert os.listdir(temporary) == []


def test_a_reload_is_refused_once_the_private_copy_has_moved_on(store):
    rank = Run(store, Computes, (1, 2))
    rank.sync()
    rank.step()
    stale = rank.subscriber.prepare()
    rank.step()
    rank.subscriber.prepare()
    with pytest.raises(sparsesync.ConflictError, match="private copy has moved on"):
        stale.commit()
    rank.sync()


def test_a_reload_never_reads_a_private_copy_that_was_replaced(store):
    rank = Run(store, Computes, (1, 2))
    rank.sync()
    rank.step()
    stale = rank.subscriber.prepare()
    rank.step()
    rank.subscriber.prepare()
    rank.publisher = sparsesync.Publisher(store, resume=True, split=2)
    rank.step()
    with pytest.warns(RuntimeWarning):
        rank.subscriber.prepare()
    rank.subscriber.prepare(version=1)
    with pytest.raises(sparsesync.ConflictError, match="private copy has moved on"):
        stale.commit()


def test_a_store_that_fails_during_the_trace_is_not_taken_for_the_loaders_fault(store):
    class Interrupted(Computes):
        def load_weights(self, pairs):
            if len(self.calls) == 2:
                store.rename(store.with_name("away"))
            super().load_weights(pairs)

    rank = Run(store, Interrupted, (1, 2))
    with pytest.raises(sparsesync.NotFoundError):
        rank.subscriber.sync()
    assert rank.subscriber.version is None
    store.with_name("away").rename(store)
    rank.sync()
    rank.step()
    rank.sync()
    assert rank.engine.calls[-1] == ["last.scale", "last.weight"]


def test_an_engine_gets_past_lost_cuts_with_a_mirror(store):
    rank = Run(store, Engine, (0, 1))
    next(store.glob("data/*-4294967295.0")).unlink()
    rank.sync()


def test_advice_never_loses_an_update(store, recwarn):
    rank = Run(store, Engine, (1, 2), None)
    rank.sync()
    rank.step()
    warnings.simplefilter("error")
    assert rank.sync().version == 1
    assert "would spare it" in str(recwarn.pop(RuntimeWarning).message)


@pytest.mark.parametrize(
    ("split", "copy"), [(None, "a mirror of the whole model"), (2, "a private copy of 192 bytes")]
)
def test_a_rank_that_does_not_fit_says_once_which_split_would(store, temporary, split, copy):
    rank = Run(store, Engine, (1, 2), split)
    rank.sync()
    rank.step()
    with pytest.warns(RuntimeWarning, match=copy) as caught:
        rank.sync()
    rank.step()
    rank.sync()

    advice = eval(re.search(r"split=(.*) would", str(caught[0].message))[1])
    rank.publisher = sparsesync.Publisher(store, resume=True, split=advice)
    rank.step()
    rank.sync()
    assert os.listdir(temporary) == []
    joiner = Engine(0, 2)
    subscriber = sparsesync.Subscriber(store, traced(joiner, joiner.load_weights))
    subscriber.sync()
    rank.step()
    subscriber.sync()
    assert weights_of(joiner) == weights_of(cold(Engine, rank.checkpoint, 0, 2))


def test_a_loader_that_refuses_zeros_is_rehearsed_with_the_real_values(store):
    class Checks(Engine):
        def load_last(self, weight, scale):
            assert scale.abs().max() > 0
            super().load_last(weight, scale)

    Run(store, Checks, (0, 2)).sync()


def test_a_loader_that_does_not_suit_the_stream_leaves_the_engine_as_it_was(store):
    rank = Run(store, Engine, (0, 2))
    rank.publisher.publish(rank.checkpoint | {"other": torch.ones(3)}, full=True)
    before = weights_of(rank.engine)
    with pytest.raises(sparsesync.MismatchError, match="'other', with KeyError"):
        rank.subscriber.sync()
    assert weights_of(rank.engine) == before


def test_a_missing_base_shows_before_the_first_pause(store, tmp_path):
    base = tmp_path / "base.safetensors"
    safetensors.torch.save_file(make_checkpoint(), base)
    sparsesync.Publisher(store, base=base, upload_base=False, split=SPLIT)
    engine = Engine(1, 2)
    with pytest.raises(sparsesync.MismatchError, match="no base"):
        sparsesync.Subscriber(store, traced(engine, engine.load_weights)).prepare()
    sparsesync.Subscriber(store, traced(engine, engine.load_weights), base=base).sync()
    assert weights_of(engine) == weights_of(cold(Engine, make_checkpoint(), 1, 2))


def test_the_verb_cuts_as_the_publisher_does(tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file(make_checkpoint(), path)
    run("publish", "--split", "4", tmp_path / "a", "--split", "mlp.down.weight=1,4", path)
    sparsesync.Publisher(tmp_path / "b", split=SPLIT).publish(path)
    ours, theirs = (
        [one.read_bytes() for one in sorted((tmp_path / name / "data").iterdir())] for name in "ab"
    )
    assert (ours, len(ours)) == (theirs, 3)


@pytest.mark.parametrize("split", ["8", 2.0, True, {"*": "2"}, {3: 2}])
def test_a_split_of_another_type_is_refused(store, split):
    with pytest.raises(TypeError, match="split must be a number of ways"):
        sparsesync.Publisher(store, split=split)
