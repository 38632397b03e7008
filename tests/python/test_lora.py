import json

import peft
import pytest
import torch

import sparsesync
from helpers import load_bits, run
from models import make_model, memory_bits, saved_bits, train_step
from sparsesync.torch import adapter, merged

PROJECTIONS = {"target_modules": ["q_proj", "o_proj"]}
VARIANTS = {
    "plain": ("dense", PROJECTIONS),
    "dora": ("dense", PROJECTIONS | {"use_dora": True}),
    "trained-norm": (
        "dense",
        PROJECTIONS | {"modules_to_save": ["model.norm"], "use_rslora": True},
    ),
    "embedding": ("moe", {"target_modules": ["embed_tokens", "v_proj"]}),
    "experts": ("moe", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
}


def adapted(variant="plain", *, base_seed=0, seed=1, dtype=torch.bfloat16, **options):
    kind, targets = VARIANTS[variant]
    model = make_model(kind, base_seed, dtype)
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, init_lora_weights=False, **targets, **options)
    return peft.get_peft_model(model, config)


def train(model):
    train_step(model, torch.optim.SGD(model.parameters(), lr=0.1), seed=0)


def test_a_bare_peft_model_gets_an_error_that_names_both_ways(store):
    for use in (sparsesync.Publisher(store).publish, lambda m: sparsesync.Subscriber(store, m)):
        with pytest.raises(sparsesync.UnsupportedError, match=r"adapter\(model\).*merged\(model\)"):
            use(adapted())
    with pytest.raises(ValueError, match="no LoRA layers"):
        merged(make_model("dense"))
    with pytest.raises(TypeError, match="only be read"):
        sparsesync.Subscriber(store, merged(adapted()))


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_merged_weights_are_those_of_peft_and_never_drift(variant, store):
    trainer, worker = adapted(variant), make_model(VARIANTS[variant][0], 5, torch.bfloat16)
    with sparsesync.Publisher(store) as publisher:
        publisher.publish(merged(trainer))
        train(trainer)
        before = memory_bits(trainer)
        assert publisher.publish(merged(trainer)).changed > 0
        repeats = 100 if variant == "plain" else 1
        assert {publisher.publish(merged(trainer)).changed for _ in range(repeats)} == {0}
    assert memory_bits(trainer) == before
    sparsesync.Subscriber(store, worker).sync()
    assert saved_bits(worker) == saved_bits(trainer.merge_and_unload())


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_adapter_stream_is_the_saved_adapter(variant, store, tmp_path):
    trainer, worker = adapted(variant), adapted(variant, seed=2)
    subscriber = sparsesync.Subscriber(store, adapter(worker))
    with sparsesync.Publisher(store) as publisher:
        for step in range(2):
            train(trainer)
            publisher.publish(adapter(trainer), metadata={"step": step})
            metadata = subscriber.sync().metadata
            assert memory_bits(worker) == memory_bits(trainer)
    base = make_model(VARIANTS[variant][0], 0, torch.bfloat16)
    assert metadata["step"] == 1
    assert metadata["peft_adapter"]["base_digest"] == sparsesync.digest(base)

    trainer.save_pretrained(tmp_path / "saved", save_embedding_layers=False)
    run("pull", store, tmp_path / "mirror")
    assert load_bits(tmp_path / "mirror") == load_bits(tmp_path / "saved")
    assert json.loads((tmp_path / "mirror/adapter_config.json").read_text())["r"] == 2
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "mirror")
    assert memory_bits(loaded) == memory_bits(trainer)


@pytest.mark.parametrize(
    ("options", "words"), [({"base_seed": 9}, "wrong base"), ({"lora_alpha": 99}, "lora_alpha=8")]
)
def test_a_worker_refuses_the_adapter_of_another_base_or_config(options, words, store):
    sparsesync.Publisher(store).publish(adapter(adapted()))
    worker = adapted(seed=2, **options)
    before = memory_bits(worker)
    subscriber = sparsesync.Subscriber(store, adapter(worker))
    with pytest.raises(sparsesync.MismatchError, match=words):
        subscriber.sync()
    assert (subscriber.version, memory_bits(worker)) == (None, before)


def test_a_base_in_more_bits_passes_with_a_dtype(store):
    trainer = adapted(dtype=torch.float32)
    sparsesync.Publisher(store).publish(adapter(trainer, dtype=torch.bfloat16))
    assert sparsesync.Subscriber(store, adapter(adapted(seed=2))).sync().version == 0


@pytest.mark.filterwarnings("ignore:Model has `tie_word")
def test_what_would_not_reach_the_worker_is_refused(store):
    on_tied = peft.get_peft_model(
        make_model("dense"), peft.LoraConfig(target_modules=["embed_tokens"])
    )
    with pytest.raises(sparsesync.UnsupportedError, match="is tied"):
        sparsesync.digest(merged(on_tied))
    thawed = adapted()
    thawed.get_base_model().model.norm.weight.requires_grad_()
    with pytest.raises(sparsesync.UnsupportedError, match="modules_to_save"):
        sparsesync.Publisher(store).publish(adapter(thawed))


def test_a_worker_that_has_merged_its_adapter_takes_no_update(store):
    trainer, worker = adapted(), adapted(seed=2)
    sparsesync.Publisher(store).publish(adapter(trainer))
    subscriber = sparsesync.Subscriber(store, adapter(worker))
    worker.merge_adapter()
    with pytest.raises(sparsesync.UnsupportedError, match="is merged into"):
        subscriber.sync()
    assert subscriber.version is None
