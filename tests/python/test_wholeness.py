"""A module is synced whole, or refused. tests/models has the real libraries."""

import numpy as np
import pytest
import torch

import sparsesync


class Scaled(torch.nn.Linear):
    """It keeps its scale as bitsandbytes does."""

    def _save_to_state_dict(self, out, prefix, keep_vars):
        super()._save_to_state_dict(out, prefix, keep_vars)
        out[prefix + "weight.absmax"] = torch.ones(2)


class WithExtraState(torch.nn.Linear):
    extra = None

    def get_extra_state(self):
        return self.extra


def with_extra(state):
    module = WithExtraState(2, 2)
    module.extra = state
    return module


def partitioned():
    module = torch.nn.Linear(2, 2)
    module.weight.ds_shape = module.weight.shape
    module.weight.data = torch.empty(0)
    return module


REFUSED = {
    "'weight.absmax' outside": lambda: Scaled(2, 2),
    "'_extra_state' outside": lambda: with_extra({"amax": [torch.ones(1)]}),
    "ZeRO-3": partitioned,
    "offloaded": lambda: torch.nn.Linear(2, 2, device="meta"),
}


@pytest.mark.parametrize("words", REFUSED)
def test_neither_side_takes_a_part_for_the_whole(words, store):
    model = torch.nn.Sequential(REFUSED[words]())
    with pytest.raises(sparsesync.UnsupportedError, match=words):
        sparsesync.Publisher(store).publish(model)
    with pytest.raises(sparsesync.UnsupportedError, match=words):
        sparsesync.Subscriber(store, model)


@pytest.mark.parametrize("state", [None, torch.empty(0), {"mode": "fast"}])
def test_extra_state_without_values_is_no_obstacle(state):
    module = with_extra(state)
    assert sparsesync.digest(module) == sparsesync.digest(dict(module.named_parameters()))


FORMS = {
    "module": lambda module: module,
    "state_dict": lambda module: module.state_dict(),
    "shards": lambda module: {n: [sparsesync.Shard(t)] for n, t in module.state_dict().items()},
}


@pytest.mark.parametrize("form", FORMS)
def test_autograd_sees_a_commit_and_an_undo(form, store):
    worker = torch.nn.Linear(8, 8)
    sparsesync.Publisher(store).publish(torch.nn.Linear(8, 8))
    update = sparsesync.Subscriber(store, FORMS[form](worker)).prepare()
    for write in (update.commit, update.undo):
        loss = worker(torch.ones(1, 8, requires_grad=True)).sum()
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_tensors_made_for_inference_are_still_patched(store):
    with torch.inference_mode():
        worker = {"w": torch.zeros(4), "n": np.zeros(4)}
    sparsesync.Publisher(store).publish({"w": torch.ones(4), "n": np.ones(4)})
    sparsesync.Subscriber(store, worker).sync()
    assert worker["w"].all()
