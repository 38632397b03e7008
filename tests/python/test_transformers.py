import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import core_model_loading as loading

import sparsesync
from helpers import load_bits, run
from models import SIZES, make_model, memory_bits, saved_bits, train_step

BF16 = torch.bfloat16


def mixtral(seed):
    """Its checkpoint also calls the layer and the projections by other names."""
    torch.manual_seed(seed)
    config = transformers.MixtralConfig(**SIZES, num_local_experts=3)
    return transformers.AutoModelForCausalLM.from_config(config)


MAKERS = {
    "tied": lambda seed: make_model("dense", seed),
    "moe": lambda seed: make_model("moe", seed),
    "renamed": mixtral,
}


def wrapped(model):
    layers = model.model.layers
    layers[0], layers[1] = checkpoint_wrapper(layers[0]), torch.compile(layers[1], backend="eager")
    return torch.nn.DataParallel(torch.compile(model, backend="eager"))


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_stream_is_the_checkpoint_on_both_sides(kind, is_wrapped, store, tmp_path):
    trainer, worker = MAKERS[kind](0), MAKERS[kind](1)
    publisher = sparsesync.Publisher(store)
    copy = MAKERS[kind](0)
    subscriber = sparsesync.Subscriber(store, wrapped(worker) if is_wrapped else worker)
    published = wrapped(copy) if is_wrapped else copy
    optimizer = torch.optim.SGD(trainer.parameters(), lr=0.1)
    for step in range(2):
        train_step(trainer, optimizer, step)
        for mine, trained in zip(copy.parameters(), trainer.parameters(), strict=True):
            mine.data.copy_(trained)
        publisher.publish(published)
        subscriber.sync()
        assert all(map(torch.equal, worker.parameters(), trainer.parameters()))
    run("pull", store, tmp_path / "mirror")
    assert load_bits(tmp_path / "mirror") == saved_bits(trainer)


@pytest.mark.parametrize("kind", MAKERS)
def test_a_loaded_model_follows_its_own_checkpoint(kind, store, tmp_path):
    MAKERS[kind](0).to(BF16).save_pretrained(tmp_path / "base")
    load = transformers.AutoModelForCausalLM.from_pretrained
    trainer, worker = load(tmp_path / "base", dtype=torch.float32), load(tmp_path / "base")
    assert sparsesync.digest(worker) == sparsesync.digest(tmp_path / "base")
    with sparsesync.Publisher(store, base=tmp_path / "base", upload_base=False) as publisher:
        assert publisher.publish(trainer).changed == 0
        train_step(trainer, torch.optim.SGD(trainer.parameters(), lr=0.1), seed=0)
        publisher.publish(trainer)
    sparsesync.Subscriber(store, worker).sync()
    assert memory_bits(worker) == memory_bits(trainer.to(BF16))


@pytest.mark.parametrize("kind", MAKERS)
def test_a_model_also_goes_by_its_names_in_memory_if_the_other_side_does(kind, store):
    trainer, worker = MAKERS[kind](0), MAKERS[kind](1)
    untied = {name: tensor.clone() for name, tensor in worker.state_dict().items()}
    with sparsesync.Publisher(store) as publisher:
        publisher.publish(untied)
        assert not publisher.publish(trainer).full
    sparsesync.Subscriber(store, worker).sync()
    assert memory_bits(worker) == memory_bits(trainer)
    assert sparsesync.diff(trainer, untied) == sparsesync.diff(trainer.state_dict(), untied)
    sparsesync.apply(worker, sparsesync.diff(trainer.state_dict(), untied))
    assert all(torch.equal(worker.state_dict()[name], untied[name]) for name in untied)


def test_tensors_that_a_checkpoint_joins_or_transposes_are_found_in_place(store):
    def with_conversions(seed):
        model = make_model("dense", seed)
        model._weight_conversions = [
            loading.WeightConverter(
                "qkv.weight", [f"{letter}_proj.weight" for letter in "qkv"], [loading.Chunk(dim=0)]
            ),
            loading.WeightConverter("down_t.weight", "down_proj.weight", [loading.Transpose(0, 1)]),
        ]
        return model

    trainer, worker = with_conversions(0), with_conversions(1)
    sparsesync.Publisher(store).publish(trainer)
    changed = sparsesync.Subscriber(store, worker).sync().changed_tensors
    assert {"model.layers.0.self_attn.qkv.weight", "model.layers.1.mlp.down_t.weight"} <= {*changed}
    assert memory_bits(worker) == memory_bits(trainer)
    run("pull", store, store.parent / "mirror")
    assert load_bits(store.parent / "mirror") == saved_bits(trainer)


def test_a_worker_finds_experts_that_have_moved(store):
    trainer, worker = make_model("moe", 0), make_model("moe", 1)
    sparsesync.Publisher(store).publish(trainer)
    update = sparsesync.Subscriber(store, worker).prepare()
    for parameter in worker.parameters():
        parameter.data = parameter.data.clone()
    update.commit()
    assert memory_bits(worker) == memory_bits(trainer)
