import pytest
import torch

import sparsesync
from data import training_step
from helpers import bits_of, copy_of
from models import bits, make_model, memory_bits, train_step


def payloads(store):
    return [path.read_bytes() for path in sorted((store / "data").iterdir())]


@pytest.mark.parametrize("kind", ["dense", "moe"])
@pytest.mark.parametrize("way", ["attach", "step", "cast"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_way_of_tracking_gives_the_snapshots_bytes(kind, way, dtype, tmp_path):
    master = make_model(kind)
    model = make_model(kind, dtype=dtype) if way == "cast" else master
    optimizer = torch.optim.AdamW(master.parameters(), lr=1e-6)
    tracker = sparsesync.Tracker(model)
    if way == "attach":
        tracker.attach(optimizer)
    tracked = sparsesync.Publisher(tmp_path / "tracked", dtype=dtype, tracker=tracker)
    plain = sparsesync.Publisher(tmp_path / "plain", dtype=dtype)
    for steps in (0, 1, 3):
        for step in range(steps):
            if way == "step":
                with tracker.step():
                    train_step(master, optimizer, step)
            else:
                train_step(master, optimizer, step)
            if way == "cast":
                tracker.cast(master)
        report = tracked.publish(model)
        assert report.digest == plain.publish(master).digest
        assert report.changed > 0
        assert tracker.missed == []
    assert payloads(tmp_path / "tracked") == payloads(tmp_path / "plain")


def test_a_write_around_the_tracker_is_caught_and_costs_only_that_tensor(store):
    model, worker = make_model("dense"), make_model("dense", 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    tracker = sparsesync.Tracker(model)
    with sparsesync.Publisher(store, tracker=tracker) as publisher:
        publisher.publish(model)
        with tracker.attach(optimizer):
            train_step(model, optimizer, seed=0)
        model.model.norm.weight.data[3] = 7
        with tracker.step({"model.embed_tokens.weight": model.lm_head.weight}):
            model.lm_head.weight.data[0, 0] = 7
        report = publisher.publish(model)
    assert (tracker.missed, report.changed, report.full) == (["model.norm.weight"], 24 + 1, False)
    assert not optimizer._optimizer_step_pre_hooks
    sparsesync.Subscriber(store, worker).sync()
    assert memory_bits(worker) == memory_bits(model)


def test_a_cast_into_tied_memory_is_noted_under_both_names(store):
    tied, master = torch.zeros(8, 8, dtype=torch.bfloat16), torch.rand(8, 8)
    weights = {"embed": tied, "head": tied}
    tracker = sparsesync.Tracker(weights)
    with sparsesync.Publisher(store, tracker=tracker) as publisher:
        publisher.publish(weights)
        tracker.cast({"embed": master})
        publisher.publish(weights)
    assert (bits(tied), tracker.missed) == (bits(master.bfloat16()), [])


def test_it_keeps_a_small_part_of_the_model_at_one_percent(store):
    old, new = training_step(1)
    live, dense_bytes = copy_of(old), sum(array.nbytes for array in old.values())
    tracker = sparsesync.Tracker(live)
    with sparsesync.Publisher(store, tracker=tracker) as publisher:
        publisher.publish(live)
        tracker.cast(new)
        assert 0.02 * dense_bytes < tracker.bytes < 0.04 * dense_bytes
        assert 0.009 < publisher.publish(live).as_dict()["changed_share"] < 0.011
    assert bits_of(live) == bits_of(new)


def test_parts_and_masters_may_go_by_the_names_in_memory(store):
    model = make_model("moe", dtype=torch.bfloat16)
    tracker = sparsesync.Tracker(model)
    with sparsesync.Publisher(store, tracker=tracker) as publisher:
        publisher.publish(model)
        tracker.cast({name: 1.003 * tensor.float() for name, tensor in model.named_parameters()})
        for layer in model.model.layers:
            with tracker.step(layer):
                layer.mlp.experts.gate_up_proj.data[2, 20, 1] = 7
        assert publisher.publish(model).changed > 0
    assert tracker.missed == []
    with pytest.raises(ValueError, match="tracked model"), tracker.step(torch.nn.Linear(2, 2)):
        pass


def test_an_optimizer_without_hooks_has_its_step_surrounded(store):
    weights = {"w": torch.zeros(64, 64)}

    class Optimizer:
        def step(self, amount):
            weights["w"][0] += amount
            return "done"

    optimizer, tracker = Optimizer(), sparsesync.Tracker(weights)
    with sparsesync.Publisher(store, tracker=tracker) as publisher:
        publisher.publish(weights)
        with tracker.attach(optimizer):
            assert [optimizer.step(1), optimizer.step(amount=2)] == ["done"] * 2
        assert (publisher.publish(weights).changed, tracker.missed) == (64, [])
        optimizer.step(1)
        publisher.publish(weights)
        assert tracker.missed == ["w"]
