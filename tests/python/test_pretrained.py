"""Whatever from_pretrained gives publishes against its checkpoint, and follows it."""

import json
import warnings

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from transformers import core_model_loading as loading

import sparsesync
from groups import on_ranks
from helpers import load_bits, run, run_json
from models import SIZES, make_model, memory_bits, saved_bits
from sparsesync.torch import renamed

BF16 = torch.bfloat16
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CONVOLUTIONS = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [4]}
POSITIONS = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}


def respelt(tensors, *pairs):
    for old, new in pairs:
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


# Each checkpoint differs from what save_pretrained writes as the hub's one of that name does.
LOOK_ALIKES = {
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL, vocab_size=61, n_positions=8)),
        lambda saved: respelt(saved, ("transformer.", "")) | {"h.0.attn.bias": torch.ones(1, 8, 8)},
    ),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(hf.T5Config(**SMALL, vocab_size=61, d_ff=8, d_kv=8)),
        lambda saved: (
            saved
            | {
                "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight": (
                    torch.ones(32, 2)
                )
            }
        ),
    ),
    "bert": (
        lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL, vocab_size=61, intermediate_size=8)),
        lambda saved: (
            respelt(saved, ("Norm.weight", "Norm.gamma"), ("Norm.bias", "Norm.beta"))
            | {"bert.pooler.dense.bias": torch.ones(16), "cls.seq_relationship.bias": torch.ones(2)}
        ),
    ),
    "wav2vec2": (
        lambda: hf.Wav2Vec2ForCTC(
            hf.Wav2Vec2Config(**SMALL, **CONVOLUTIONS, **POSITIONS, intermediate_size=8)
        ),
        lambda saved: respelt(
            {name: tensor for name, tensor in saved.items() if "masked_spec" not in name},
            ("parametrizations.weight.original0", "weight_g"),
            ("parametrizations.weight.original1", "weight_v"),
        ),
    ),
    "qwen3": (
        lambda: make_model("dense"),
        lambda saved: (
            saved
            | {"lm_head.weight": saved["model.embed_tokens.weight"].clone()}
            | {"mtp.fc.weight": torch.ones(4, 4)}
        ),
    ),
}
each_model = pytest.mark.parametrize("kind", LOOK_ALIKES)
pytestmark = pytest.mark.filterwarnings("ignore:sparsesync")


def save_base(kind, folder):
    """Returns what loads it."""
    make, edit = LOOK_ALIKES[kind]
    (model := make()).save_pretrained(folder)
    file = folder / "model.safetensors"
    save_file(edit({n: t.clone() for n, t in load_file(file).items()}), file, {"format": "pt"})
    return type(model).from_pretrained


def nudge(model):
    for parameter in model.parameters():
        parameter.data.nan_to_num_(0, 0, 0).view(-1)[::7] *= 1.5


def pulled(store):
    run("pull", store, store.parent / "mirror")
    return store.parent / "mirror"


def said_by(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return " ".join(str(one.message) for one in caught if "sparsesync" in str(one.message))


@each_model
@pytest.mark.parametrize(
    ("trains_in", "cast", "serves_in"),
    [
        (torch.float32, None, torch.float32),
        (BF16, None, BF16),
        (torch.float32, BF16, BF16),
        (BF16, BF16, torch.float32),
    ],
)
def test_a_loaded_model_publishes_against_its_base_and_follows_it(
    kind, trains_in, cast, serves_in, store, tmp_path
):
    load = save_base(kind, base := tmp_path / "base")
    trainer, worker = load(base, dtype=trains_in), load(base, dtype=serves_in)
    subscriber = sparsesync.Subscriber(store, worker)
    with sparsesync.Publisher(store, base=base, dtype=cast) as publisher:
        if cast or serves_in == torch.float32:
            assert subscriber.sync().version == 0
        for version in (1, 2):
            nudge(trainer)
            assert publisher.publish(trainer).full == (kind == "wav2vec2" and version == 1)
            assert subscriber.sync().version == version
    wanted = memory_bits(trainer.to(cast or trains_in).to(serves_in))
    assert memory_bits(worker) == wanted
    assert subscriber.sync() is None
    assert memory_bits(load(pulled(store), dtype=serves_in)) == wanted
    assert load(pulled(store)).dtype == (cast or torch.float32)
    assert load_bits(pulled(store)).keys() >= load_bits(base).keys()


@each_model
def test_a_base_may_be_followed_by_its_own_save_pretrained(kind, tmp_path):
    load = save_base(kind, base := tmp_path / "base")
    nudge(trainer := load(base))
    trainer.save_pretrained(saved := tmp_path / "saved")
    for name, words in (("listed", [base, saved, saved]), ("based", [saved, "--base", base])):
        run("publish", tmp_path / name / "store", *words)
        assert memory_bits(load(pulled(tmp_path / name / "store"))) == memory_bits(trainer)
    (delta,) = run_json("diff", base, saved, "-o", tmp_path / "delta")
    run("apply", base, tmp_path / "delta", "-o", tmp_path / "out")
    found, wanted = memory_bits(load(tmp_path / "out")), memory_bits(trainer)
    assert {name for name in wanted if found[name] != wanted[name]} <= {
        "wav2vec2.masked_spec_embed"
    }
    (summary,) = run_json("analyze", base, saved)
    assert summary["changed_share"] == pytest.approx(delta["changed"] / delta["elements"])


def test_what_the_base_supplies_is_named_once_and_outlasts_a_full_version(store, tmp_path):
    load = save_base("qwen3", base := tmp_path / "base")
    trainer, publisher = load(base), sparsesync.Publisher(store, base=base)
    assert "'mtp.fc.weight': only in the base" in said_by(lambda: publisher.publish(trainer))
    assert said_by(lambda: publisher.publish(trainer, full=True)) == ""
    assert load_bits(pulled(store))["mtp.fc.weight"] == load_bits(base)["mtp.fc.weight"]
    subscriber = sparsesync.Subscriber(store, load(base))
    assert "'mtp.fc.weight'" in said_by(subscriber.sync)
    publisher.publish(trainer)
    assert said_by(subscriber.sync) == ""


@pytest.mark.parametrize("form", [dict, iter])
def test_a_trainer_may_publish_only_what_it_trains_but_never_less_later(form, store, tmp_path):
    (model := make_model("moe")).save_pretrained(tmp_path / "base")
    part = {name: t for name, t in model.state_dict().items() if ".layers.1." in name}
    with sparsesync.Publisher(store, base=tmp_path / "base") as publisher:
        for _ in range(2):
            nudge(model.model.layers[1])
            publisher.publish(renamed(model, form(part.items())))
        del part["model.layers.1.input_layernorm.weight"]
        with pytest.raises(
            sparsesync.MismatchError, match=r"Only in the stream: .*input_layernorm"
        ):
            publisher.publish(renamed(model, form(part.items())))
    assert load_bits(pulled(store)) == saved_bits(model)


@pytest.mark.parametrize("form", [dict, iter])
def test_names_that_do_not_fit_are_refused_and_the_base_does_not_stand_in(form, store, tmp_path):
    (model := make_model("moe")).save_pretrained(tmp_path / "base")
    publisher = sparsesync.Publisher(store, base=tmp_path / "base")
    with pytest.raises(
        sparsesync.MismatchError, match=r"experts\.(gate_up|down)_proj.*renamed\(\)"
    ) as caught:
        publisher.publish(form(model.state_dict().items()))
    assert "dtype" not in str(caught.value)
    assert "remove" not in str(caught.value)
    assert publisher.publish(renamed(model, form(model.state_dict().items()))).changed == 0


@pytest.mark.parametrize("form", [dict, iter])
def test_a_gathered_copy_of_a_tied_head_may_come_as_well(form, store, tmp_path):
    (model := make_model("dense", dtype=BF16)).save_pretrained(tmp_path / "base")
    nudge(model)
    gathered = {name: tensor.float() for name, tensor in model.state_dict().items()}
    with sparsesync.Publisher(store, base=tmp_path / "base") as publisher:
        assert publisher.publish(form(gathered.items())).digest == sparsesync.digest(model)
        gathered["lm_head.weight"][3, 3] += 1
        with pytest.raises(sparsesync.MismatchError, match=r"lm_head.*untied"):
            publisher.publish(form(gathered.items()))
        assert publisher.publish(model).changed == 0


def test_ranks_fit_their_shards_to_the_base_together(store, tmp_path):
    load = save_base("gpt2", base := tmp_path / "base")
    nudge(trainer := load(base))

    def act(group):
        halves = {}
        for name, tensor in trainer.state_dict().items():
            offset = [len(tensor) // 2 * group.rank()] + [0] * (tensor.dim() - 1)
            half = tensor[offset[0] : None if group.rank() else len(tensor) // 2].clone()
            halves[name] = sparsesync.Shard(half, tensor.shape, offset)
        with sparsesync.Publisher(store, base=base, group=group) as publisher:
            publisher.publish(halves)
        sparsesync.Subscriber(store, workers[group.rank()], group=group).sync()

    workers = [load(base), load(base)]
    on_ranks(2, act)
    assert [memory_bits(worker) for worker in workers] == [memory_bits(trainer)] * 2


def test_a_tracker_misses_nothing_under_other_names(store, tmp_path):
    trainer = save_base("gpt2", base := tmp_path / "base")(base)
    tracker = sparsesync.Tracker(trainer)
    with sparsesync.Publisher(store, base=base, tracker=tracker) as publisher:
        publisher.publish(trainer)
        with tracker.step():
            nudge(trainer)
        assert publisher.publish(trainer).changed > 0
    assert tracker.missed == []


def test_a_vocabulary_may_be_padded_with_zeros_on_one_side(store, tmp_path):
    def tensors(rows):
        return {"embed_tokens.weight": torch.ones(rows, 4), "norm.weight": torch.ones(4)}

    save_file(tensors(10), base := tmp_path / "base.safetensors")
    publisher, trainer, worker = sparsesync.Publisher(store, base=base), tensors(16), tensors(12)
    with pytest.raises(sparsesync.MismatchError, match=r"slice tensor\[:10\].*full version"):
        publisher.publish(trainer)
    for padded in (trainer, worker):
        padded["embed_tokens.weight"][10:] = 0
    trainer["embed_tokens.weight"][9] = 2
    assert publisher.publish(trainer).changed == 4
    sparsesync.Subscriber(store, worker).sync()
    assert torch.equal(worker["embed_tokens.weight"], trainer["embed_tokens.weight"][:12])
    shorter = tensors(8) | {"norm.weight": torch.zeros(4)}
    with pytest.raises(sparsesync.MismatchError, match=r"\[8, 4\] where F32 \[10, 4\]"):
        publisher.publish(shorter)  # Rows that it has trained would go back to the base's.
    publisher = sparsesync.Publisher(tmp_path / "other", base=base)
    assert publisher.publish(shorter).digest == sparsesync.digest(
        tensors(10) | {"norm.weight": torch.zeros(4)}
    )


def test_a_new_head_goes_in_a_full_version_with_a_config_that_loads_it(store, tmp_path):
    save_base("bert", base := tmp_path / "base")
    (base / "vocab.txt").write_text("words")
    load = hf.BertForTokenClassification.from_pretrained
    trainer, worker = load(base, num_labels=5), load(base, num_labels=5)
    assert sparsesync.Publisher(store, base=base).publish(trainer).full
    sparsesync.Subscriber(store, worker).sync()
    assert memory_bits(worker) == memory_bits(load(pulled(store))) == memory_bits(trainer)
    assert (pulled(store) / "vocab.txt").exists()


@pytest.mark.parametrize(("kind", "layers"), [(hf.Qwen3Config, 1), (hf.LlamaConfig, 2)])
def test_a_worker_never_passes_over_a_part_of_the_layers(kind, layers, store):
    sparsesync.Publisher(store).publish(make_model("dense"))
    config = kind(**SIZES | {"num_hidden_layers": layers}, tie_word_embeddings=True)
    with pytest.raises(sparsesync.MismatchError, match=r"Only in the stream: 'model.layers"):
        sparsesync.Subscriber(store, hf.AutoModelForCausalLM.from_config(config)).sync()


def test_only_takes_a_workers_own_names(store):
    trainer, worker = make_model("moe", 0), make_model("moe", 1)
    sparsesync.Publisher(store).publish(trainer)
    before, names = memory_bits(worker), [name for name in worker.state_dict() if ".mlp." in name]
    sparsesync.Subscriber(store, worker, only=names).sync()
    assert memory_bits(worker) == before | {name: memory_bits(trainer)[name] for name in names}


def test_a_model_in_another_half_dtype_starts_with_a_full_version(store, tmp_path):
    make_model("dense", dtype=BF16).save_pretrained(tmp_path / "base")
    trainer = make_model("dense", 1, torch.float16)
    assert sparsesync.Publisher(store, base=tmp_path / "base").publish(trainer).full
    assert memory_bits(hf.AutoModelForCausalLM.from_pretrained(pulled(store))) == memory_bits(
        trainer
    )


def test_a_cast_base_serves_workers_that_have_it_uncast(store, tmp_path):
    load = save_base("qwen3", base := tmp_path / "base")
    nudge(trainer := load(base))
    sparsesync.Publisher(store, base=base, dtype=BF16, upload_base=False).publish(trainer)
    run("pull", store, tmp_path / "mirror", "--base", base)
    assert memory_bits(load(tmp_path / "mirror")) == memory_bits(trainer.to(BF16))


def test_a_resized_model_brings_its_config_and_a_mapping_is_warned_of(store, tmp_path):
    (model := make_model("dense")).save_pretrained(tmp_path / "base")
    publisher = sparsesync.Publisher(store, base=tmp_path / "base")
    model.resize_token_embeddings(70, mean_resizing=False)
    assert "config.json" in said_by(lambda: publisher.publish(model.state_dict(), full=True))
    model.resize_token_embeddings(80, mean_resizing=False)
    publisher.publish(model, full=True)
    assert memory_bits(hf.AutoModelForCausalLM.from_pretrained(pulled(store))) == memory_bits(model)


def test_a_models_config_gives_way_to_one_that_the_folder_has(store, tmp_path):
    sparsesync.Publisher(store).publish(make_model("dense"))
    assert json.loads((pulled(store) / "config.json").read_text())["architectures"] == [
        "Qwen3ForCausalLM"
    ]
    (tmp_path / "own").mkdir()
    (tmp_path / "own/config.json").write_text("mine")
    for _ in range(2):
        run("pull", store, tmp_path / "own")
    assert (tmp_path / "own/config.json").read_text() == "mine"


def with_fp32_norm(folder):
    """As from_pretrained gives a model that keeps some modules in FP32."""
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    model._keep_in_fp32_modules_strict = {"model.norm"}
    model.model.norm.float()
    return model


@pytest.mark.parametrize("upload_base", [True, False])
def test_fp32_tensors_of_a_16_bit_model_are_not_rounded_in_silence(upload_base, store, tmp_path):
    make_model("dense", dtype=BF16).save_pretrained(base := tmp_path / "base")
    (base / "vocab.txt").write_text("words")
    trainer, worker = with_fp32_norm(base), with_fp32_norm(base)
    with sparsesync.Publisher(store, base=base, upload_base=upload_base) as publisher:
        first = publisher.publish_async(trainer)
        trainer.model.norm.weight.data += 1e-4
        said = said_by(lambda: publisher.publish_async(trainer))
        trainer.model.norm.weight.data += 1e-4
        assert [first.result().full, publisher.publish(trainer).full] == [False, False]
    assert "'model.norm.weight': FP32 in the model" in said
    assert ("rounded" in said) != upload_base
    sparsesync.Subscriber(store, worker).sync()
    assert (memory_bits(worker) == memory_bits(trainer)) == upload_base
    run("pull", store, tmp_path / "mirror", "--base", base)
    assert (tmp_path / "mirror/vocab.txt").exists()


def test_tensors_that_loading_rearranges_are_not_matched_with_a_checkpoint(store, tmp_path):
    make_model("dense").save_pretrained(tmp_path / "base")
    model = make_model("dense")
    steps = [loading.Interleave(dim=0)]
    model._weight_conversions = [loading.WeightConverter("up_proj.weight", "up_proj.weight", steps)]
    with pytest.raises(sparsesync.MismatchError, match=r"rearranges 'model.layers.0.mlp.up_proj"):
        sparsesync.Publisher(store, base=tmp_path / "base").publish(model)
    assert "for a mirror" in said_by(lambda: sparsesync.Publisher(tmp_path / "bare").publish(model))


def test_a_trainers_own_fp32_tensors_are_masters_and_are_rounded(store, tmp_path):
    (trainer := make_model("dense", dtype=BF16)).save_pretrained(tmp_path / "base")
    trainer.model.norm.float().weight.data += 1e-2
    report = sparsesync.Publisher(store, base=tmp_path / "base").publish(trainer)
    assert (report.full, report.digest) == (False, sparsesync.digest(trainer.to(BF16)))


def test_a_16_bit_model_whose_first_parameter_is_fp32_is_not_rounded(store, tmp_path):
    config = hf.XLNetConfig(vocab_size=256, d_model=8, n_layer=1, n_head=2, d_inner=8)
    hf.XLNetModel(config).to(BF16).save_pretrained(base := tmp_path / "base")
    trainer = hf.XLNetModel.from_pretrained(base)
    assert (trainer.dtype, trainer.word_embedding.weight.dtype) == (torch.float32, BF16)
    trainer.mask_emb.data += 1e-6
    sparsesync.Publisher(store, base=base).publish(trainer)
    assert memory_bits(hf.XLNetModel.from_pretrained(pulled(store))) == memory_bits(trainer)


def without_last_layer(model):
    del model.model.layers[-1]
    return model


def with_wrapped_head(model):
    model.lm_head = torch.nn.Sequential(model.lm_head)
    return model


def with_misnamed_head(model):
    tensors = model.state_dict()
    return renamed(model, respelt(tensors, ("lm_head.", "output_layer.")))


def with_a_look_alike(model):
    return {
        "lm_head.weight": model.lm_head.weight,
        "critic.model.norm.weight": model.model.norm.weight,
    }


@pytest.mark.parametrize(
    "change", [without_last_layer, with_wrapped_head, with_misnamed_head, with_a_look_alike]
)
def test_the_base_never_stands_in_for_what_the_trainer_has_otherwise(change, store, tmp_path):
    (model := make_model("moe")).save_pretrained(tmp_path / "base")
    with pytest.raises(sparsesync.MismatchError, match="Only in the stream"):
        sparsesync.Publisher(store, base=tmp_path / "base").publish(change(model))


def test_a_renamed_head_that_has_come_untied_is_refused(store, tmp_path):
    (model := make_model("dense")).save_pretrained(tmp_path / "base")
    tensors = model.state_dict() | {"lm_head.weight": model.lm_head.weight + 1}
    with sparsesync.Publisher(store, base=tmp_path / "base") as publisher:
        for _ in range(5):
            model.model.norm.weight.data += 1
            pending = publisher.publish_async(renamed(model, model.state_dict()))
            with pytest.raises(sparsesync.MismatchError, match="untied"):
                publisher.publish_async(
                    renamed(model, tensors | {"model.norm.weight": torch.rand(24)})
                )
        assert pending.result().digest == sparsesync.digest(model)


def test_a_head_that_only_starts_equal_to_the_embedding_is_not_tied(store, tmp_path):
    (base := tmp_path / "base").mkdir()
    tensors = {name: torch.ones(8, 4) for name in ("embed_tokens.weight", "lm_head.weight")}
    save_file(tensors, base / "model.safetensors")
    (base / "config.json").write_text('{"tie_word_embeddings": false}')
    trained = {"embed_tokens.weight": torch.zeros(8, 4)}
    assert sparsesync.Publisher(store, base=base).publish(trained).digest == sparsesync.digest(
        tensors | trained
    )


def test_what_has_been_trained_never_goes_back_to_the_base(store, tmp_path):
    paths = [tmp_path / f"{number}.safetensors" for number in range(3)]
    for number, names in enumerate(["ab", "ab", "a"]):
        save_file({name: torch.full((4,), 1.0 + number) for name in names}, paths[number])
    assert "'b'" in run("publish", tmp_path / "listed", *paths, status=1)
    run("publish", store, paths[1], "--base", paths[0])
    assert "lack 'b'" in run("publish", store, paths[2], "--base", paths[0], status=1)
