"""No tensor is skipped or misnamed."""

import copy

import numpy as np
import pytest
import torch

import sparsesync
from helpers import bits_of, copy_of, make_weights, save, trained


class Net(torch.nn.Module):
    def __init__(self, *, tied=False):
        super().__init__()
        self.embed = torch.nn.Embedding(100, 32)
        self.head = torch.nn.Linear(32, 100, bias=False)
        self.my_module = torch.nn.Linear(2, 2)
        self.register_buffer("router_bias", torch.zeros(4))
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("cache", torch.randn(3), persistent=False)
        if tied:
            self.head.weight = self.embed.weight
        self.requires_grad_(False)


def assert_same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_a_change_in_buffers_alone_arrives(store):
    trainer, worker = Net(), Net()
    cache = worker.cache.clone()
    publisher, subscriber = sparsesync.Publisher(store), sparsesync.Subscriber(store, worker)
    publisher.publish(trainer)
    subscriber.sync()
    trainer.router_bias[2] = 1e-30
    trainer.steps += 2**40
    assert publisher.publish(trainer).changed == 2
    assert subscriber.sync().changed_tensors == ["router_bias", "steps"]
    assert_same(worker, trainer)
    assert torch.equal(worker.cache, cache)


def test_other_names_are_an_error_that_gives_both_and_a_subset_must_be_asked_for(store):
    sparsesync.Publisher(store).publish({"a": np.ones(2), "b": np.ones(2)})
    worker = {"a": np.zeros(2), "c": np.zeros(2)}
    with pytest.raises(sparsesync.MismatchError, match=r"stream: 'b'.*worker: 'c'"):
        sparsesync.Subscriber(store, worker).sync()
    with pytest.raises(sparsesync.MismatchError, match="'b'"):
        sparsesync.Subscriber(store, {"a": worker["a"]}).sync()
    assert not worker["a"].any()
    sparsesync.Subscriber(store, worker, only=["a"]).sync()
    assert worker["a"].all()
    assert not worker["c"].any()


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        ("module.a.w", "a.w"),
        ("_orig_mod.module.a.w", "a.w"),
        ("module._orig_mod.a._checkpoint_wrapped_module.w", "a.w"),
    ],
)
def test_wrapper_prefixes_go(given, plain):
    assert sparsesync.digest({given: np.ones(2)}) == sparsesync.digest({plain: np.ones(2)})


@pytest.mark.parametrize(
    ("name", "other"), [("my_module.w", "my_w"), ("my_module.w", "w"), ("a.module.w", "a.w")]
)
def test_real_names_that_look_like_wrappers_stay(name, other):
    assert sparsesync.digest({name: np.ones(2)}) != sparsesync.digest({other: np.ones(2)})


def test_a_compiled_or_parallel_module_has_the_names_of_the_plain_one():
    net = Net()
    for wrapped in (
        torch.compile(net, backend="eager"),
        torch.nn.DataParallel(net),
        net.state_dict(),
    ):
        assert sparsesync.digest(wrapped) == sparsesync.digest(net)


@pytest.mark.parametrize("form", [dict, iter])
def test_two_names_that_map_to_one_are_an_error(form):
    pairs = [("module.w", np.ones(2)), ("w", np.ones(2))]
    with pytest.raises(sparsesync.MismatchError, match=r"'module\.w' and 'w' are both 'w'"):
        sparsesync.digest(form(pairs))


@pytest.mark.parametrize("worker_is_tied", [False, True])
@pytest.mark.parametrize("trainer_is_tied", [False, True])
def test_tied_tensors_end_up_right_in_every_view(trainer_is_tied, worker_is_tied, store):
    trainer, worker = Net(tied=trainer_is_tied), Net(tied=worker_is_tied)
    publisher, subscriber = sparsesync.Publisher(store), sparsesync.Subscriber(store, worker)
    for _ in range(3):
        trainer.embed.weight[::7] += 1
        trainer.head.weight.copy_(trainer.embed.weight)
        publisher.publish(trainer)
        before, update = copy.deepcopy(worker), subscriber.sync()
        assert_same(worker, trainer)
        assert {"embed.weight", "head.weight"} <= set(update.changed_tensors)
    update.undo()
    assert_same(worker, before)


def test_tied_tensors_are_sent_once(store):
    trainer, publisher = Net(tied=True), sparsesync.Publisher(store)
    for _ in range(2):
        trainer.embed.weight.normal_()
        assert publisher.publish(trainer).bytes < 1.1 * trainer.embed.weight.nbytes


def test_a_tied_worker_refuses_tensors_that_differ(store):
    sparsesync.Publisher(store).publish(Net())
    worker = Net(tied=True)
    before = copy.deepcopy(worker)
    with pytest.raises(sparsesync.MismatchError, match="Untie"):
        sparsesync.Subscriber(store, worker).sync()
    assert_same(worker, before)


def test_a_base_that_leaves_out_a_tied_name_serves_both_sides(tmp_path, store):
    trainer, worker = Net(tied=True), Net(tied=True)
    saved = {name: t.numpy() for name, t in trainer.state_dict().items() if name != "head.weight"}
    publisher = sparsesync.Publisher(store, base=save(tmp_path / "base.safetensors", saved))
    for full in (False, True):
        trainer.head.weight[3] += 1
        publisher.publish(trainer, full=full)
        sparsesync.Subscriber(store, worker).sync()
        assert_same(worker, trainer)


def test_views_that_overlap_are_patched_once():
    def views(fused):
        return {"fused": fused, "top": fused[:40], "turned": fused.T}

    old = make_weights()["a"]
    new = trained({"a": old})["a"]
    sparsesync.apply(views(old), sparsesync.diff(views(old), views(new)))
    assert old.tobytes() == new.tobytes()


CHANGES = {
    "'a' is F16": lambda weights: weights | {"a": weights["a"].view(np.float16)},
    r"'a' is BF16 \[96, 64\]": lambda weights: weights | {"a": weights["a"].reshape(96, 64)},
    "'added'": lambda weights: weights | {"added": np.ones(1)},
    "'b'": lambda weights: {name: array for name, array in weights.items() if name != "b"},
}


@pytest.mark.parametrize("form", [dict, iter])
@pytest.mark.parametrize("words", CHANGES)
def test_another_dtype_shape_or_set_of_names_is_an_error_or_a_full_version(words, form, store):
    old = make_weights()
    new = CHANGES[words](trained(old))
    with pytest.raises(sparsesync.MismatchError, match=words):
        sparsesync.diff(old, form(new.items()))
    publisher = sparsesync.Publisher(store)
    publisher.publish(old)
    with pytest.raises(sparsesync.MismatchError, match=words):
        publisher.publish(form(new.items()))
    assert publisher.publish(old).changed == 0
    assert publisher.publish(form(new.items()), full=True).version == 2
    worker = trained(copy_of(new), share=1)
    sparsesync.Subscriber(store, worker).sync()
    assert bits_of(worker) == bits_of(new)
