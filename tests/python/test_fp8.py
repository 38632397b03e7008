"""Quantizing at the trainer."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sparsesync
from fp8 import FP8, SCHEMES, awkward_weights, cut_up, expected, quantize
from groups import on_ranks
from helpers import run, run_json
from models import bits, make_model

each_scheme = pytest.mark.parametrize("scheme", SCHEMES)
UP = "model.layers.0.mlp.up_proj.weight"


def step(weights):
    for tensor in weights.values():
        tensor.view(-1)[::61] *= 0.97


def mirror_of(store):
    run("pull", store, store.parent / "mirror")
    return store.parent / "mirror"


def assert_holds(store, tensors):
    worker = {name: torch.zeros(t.shape, dtype=t.dtype) for name, t in tensors.items()}
    sparsesync.Subscriber(store, worker).sync()
    assert [name for name in tensors if bits(worker[name]) != bits(tensors[name])] == []


@each_scheme
def test_each_version_is_the_quantized_bf16_rounding(scheme, store):
    weights = awkward_weights(scheme)
    with sparsesync.Publisher(store, quantize=scheme) as publisher:
        for form in (dict, dict, iter):
            report = publisher.publish(form(weights.items()))
            assert_holds(store, expected(weights, scheme))
            step(weights)
    assert not report.full
    assert report.bytes < report.dense_bytes / 10


@each_scheme
@pytest.mark.parametrize("size", [1, 3])
def test_any_sharding_gives_the_same_codes(scheme, size, store):
    weights = awkward_weights(scheme)
    versions = [weights, {name: tensor * 0.99 for name, tensor in weights.items()}]

    def act(group):
        with sparsesync.Publisher(store, quantize=scheme, group=group) as publisher:
            for seed, whole in enumerate(versions):
                mine = {name: cut_up(t, seed)[group.rank() :: size] for name, t in whole.items()}
                yield publisher.publish({name: s for name, s in mine.items() if s}).digest

    wanted = [sparsesync.digest(expected(whole, scheme)) for whole in versions]
    assert on_ranks(size, lambda group: [*act(group)]) == [wanted] * size


def test_a_block_that_is_not_finite_stays_so(store):
    weight = torch.ones(256, 128)
    weight[200, 3] = float("inf")
    sparsesync.Publisher(store, quantize="fp8-block").publish({UP: weight})
    saved = load_file(mirror_of(store) / "model.safetensors")
    assert saved[UP + "_scale_inv"].isnan().flatten().tolist() == [False, True]
    assert saved[UP].float().isnan().sum(1).tolist() == [0] * 128 + [128] * 128


def test_a_generator_must_not_part_a_block(store):
    halves = [sparsesync.Shard(torch.ones(100, 8), (200, 8), (top, 0)) for top in (0, 100)]
    with sparsesync.Publisher(store, quantize="fp8-block") as publisher:
        with pytest.raises(sparsesync.UnsupportedError, match="together, as a list"):
            publisher.publish((UP, half) for half in halves)
        publisher.publish(iter([(UP, halves)]))
    assert_holds(store, expected({UP: torch.ones(200, 8)}, "fp8-block"))


def test_only_linear_layers_are_quantized_and_the_config_names_the_others(store):
    model = make_model("moe")
    options = {"quantize": "fp8-block", "quantize_skip": ["*.1.self_attn.*"]}
    sparsesync.Publisher(store, **options).publish(model)
    saved = load_file(mirror_of(store) / "model.safetensors")
    quantized = {name for name, tensor in saved.items() if tensor.dtype == FP8}
    assert quantized == {
        name for name in saved if name.endswith("_proj.weight") and ".1.self_attn." not in name
    }
    assert len(quantized) == 4 + 2 * 5 * 3
    config = json.loads((store.parent / "mirror/config.json").read_text())
    assert config["dtype"] == "bfloat16"
    assert set(config["quantization_config"]["ignored_layers"]) == {
        "lm_head",
        "model.embed_tokens",
        *(f"model.layers.{layer}.mlp.gate" for layer in (0, 1)),
        *(f"model.layers.1.self_attn.{kind}_proj" for kind in "qkvo"),
    }


@pytest.mark.parametrize("scheme", SCHEMES[:2])
@pytest.mark.parametrize("kind", ["dense", "moe"])
def test_transformers_loads_a_mirror(scheme, kind, store, tmp_path):
    make_model(kind, dtype=torch.bfloat16).save_pretrained(tmp_path / "base")
    trainer = make_model(kind, seed=1)
    sparsesync.Publisher(store, base=tmp_path / "base", quantize=scheme).publish(trainer)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(mirror_of(store)).state_dict()
    for name, tensor in trainer.state_dict().items():
        torch.testing.assert_close(loaded[name].float(), tensor, rtol=0.07, atol=1e-4)


LAYOUTS = {
    "DeepSeek-V3": ("fp8-block", ".weight_scale_inv", torch.float32),
    "DeepSeek-V3.1": ("fp8-block-ue8m0", ".weight_scale_inv", torch.float32),
    "DeepSeek-V4": ("fp8-block-ue8m0", ".scale", torch.float8_e8m0fnu),
    "compressed-tensors": ("fp8-channel", ".weight_scale", torch.float32),
    "SGLang's MXFP8": ("mxfp8", ".weight_scale_inv", torch.uint8),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_quantized_base_sets_the_scheme_the_names_and_the_layers(layout, store, tmp_path):
    scheme, ending, dtype = LAYOUTS[layout]

    def saved(weights):
        codes, scales = quantize(weights["a.weight"], scheme)
        plain = weights["b_proj.weight"].bfloat16()
        return {"a.weight": codes, "a" + ending: scales.to(dtype), "b_proj.weight": plain}

    weights = {name: torch.randn(200, 160) for name in ("a.weight", "b_proj.weight")}
    (base := tmp_path / "base").mkdir()
    save_file(saved(weights), base / "model.safetensors")
    config = {"quantization_config": {"scale_fmt": "ue8m0"} if "3.1" in layout else {"x": 1}}
    (base / "config.json").write_text(json.dumps(config | {"limit": [0, float("inf")]}))
    with sparsesync.Publisher(store, base=base, upload_base=False) as publisher:
        assert publisher.publish(weights).changed == 0
        step(weights)
        assert publisher.publish(weights).digest == sparsesync.digest(saved(weights))
        assert publisher.publish(saved(weights)).changed == 0
    other = "mxfp8" if scheme != "mxfp8" else "fp8-block"
    with pytest.raises(sparsesync.MismatchError, match=f"quantized already, as {scheme}"):
        sparsesync.Publisher(store, base=base, resume=True, quantize=other)


def test_codes_are_made_for_the_scale_as_a_base_rounds_it(store, tmp_path):
    weight = torch.randn(4, 64).bfloat16()
    codes, scales = quantize(weight, "fp8-channel")
    scales = scales.bfloat16()
    save_file({UP: codes, UP + "_scale": scales}, tmp_path / "base.safetensors")
    sparsesync.Publisher(store, base=tmp_path / "base.safetensors").publish({UP: weight})
    codes = (weight.float() / scales.float()).clamp(-448, 448).to(FP8)
    assert_holds(store, {UP: codes, UP + "_scale": scales})


def test_new_codes_never_get_the_scales_of_the_base(store, tmp_path):
    tensors = expected({UP: torch.randn(4, 64)}, "fp8-block")
    save_file(tensors, tmp_path / "base.safetensors")
    publisher = sparsesync.Publisher(store, base=tmp_path / "base.safetensors")
    with pytest.raises(sparsesync.MismatchError, match=r"Only in the stream: .*_scale_inv"):
        publisher.publish({UP: tensors[UP]})


def test_a_resumed_stream_needs_the_option_and_its_config_follows_it(store):
    model = make_model("dense")
    sparsesync.Publisher(store, quantize="fp8-block-ue8m0").publish(model)
    with pytest.raises(sparsesync.MismatchError, match="give it quantize"):
        sparsesync.Publisher(store, resume=True, dtype="BF16").publish(model)
    assert "ue8m0" in (mirror_of(store) / "config.json").read_text()
    assert not sparsesync.Publisher(store, resume=True, quantize="fp8-block").publish(model).full
    assert "ue8m0" not in (mirror_of(store) / "config.json").read_text()
    sparsesync.Publisher(store, resume=True).publish(model.state_dict(), full=True)
    assert "quant" not in (mirror_of(store) / "config.json").read_text()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"quantize": "int4"}, ValueError, "one of .*mxfp8"),
        ({"quantize_skip": ["*"]}, ValueError, "without quantize"),
        ({"quantize": "mxfp8"}, ValueError, "nothing to quantize.*multiple of 32"),
        ({"quantize": "fp8-block", "quantize_skip": ["up_proj"]}, ValueError, "whole name"),
        ({"quantize": "fp8-block", "tracker": True}, sparsesync.UnsupportedError, "tracker"),
    ],
)
def test_what_cannot_be_quantized_is_refused_and_commits_nothing(options, error, words, store):
    weights = {UP: torch.ones(8, 8)}
    more = {"tracker": sparsesync.Tracker(weights)} if "tracker" in options else {}
    with pytest.raises(error, match=words):
        sparsesync.Publisher(store, **options | more).publish(weights)
    assert sparsesync.Publisher(store, resume=True).publish(weights).version == 0


@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-channel"])
def test_a_worker_that_holds_half_needs_no_mirror(scheme, store):
    weights = {UP: torch.randn(512, 256), UP.replace("up_", "down_"): torch.randn(256, 512)}
    sparsesync.Publisher(store, quantize=scheme, split=2).publish(weights)
    worker, wanted = {}, {}
    for name, tensor in expected(weights, scheme).items():
        dim = int("down" in name)
        wanted[name] = tensor.chunk(2, dim)[-1]
        offset = [
            whole - part for whole, part in zip(tensor.shape, wanted[name].shape, strict=True)
        ]
        worker[name] = sparsesync.Shard(torch.zeros_like(wanted[name]), tensor.shape, offset)
    sparsesync.Subscriber(store, worker).sync()
    assert all(bits(worker[name].array) == bits(wanted[name]) for name in wanted)


def test_the_command_quantizes_and_analyze_measures_what_it_sends(store, tmp_path):
    weights = awkward_weights("fp8-block")
    for number in range(3):
        (folder := tmp_path / f"run/step-{number}").mkdir(parents=True)
        save_file(weights, folder / "model.safetensors")
        (folder / "config.json").write_text('{\r\n"limit": Infinity, "torch_dtype": "float32"\r\n}')
        last = expected(weights, "fp8-block")
        step(weights)
    saved = sorted((tmp_path / "run").iterdir())
    sent = run_json("publish", store, *saved, "--quantize", "fp8-block")
    plain = run_json("publish", tmp_path / "plain", *saved, "--dtype", "BF16")
    assert_holds(store, last)
    config = json.loads((mirror_of(store) / "config.json").read_text())
    assert (config["limit"], config["torch_dtype"]) == (float("inf"), "bfloat16")
    assert config["quantization_config"]["weight_block_size"] == [128, 128]
    for source in (tmp_path / "run", tmp_path / "plain"):
        (summary,) = run_json("analyze", source, "--quantize", "fp8-block")
        found = summary["quantized"]
        # A stored version also has a manifest.
        for key, reports in (("bytes", sent), ("plain_bytes", plain)):
            assert 0 <= sum(one["bytes"] for one in reports[1:]) / 2 - found[key] < 600
        assert 0 < found["layer_bytes"] < found["plain_layer_bytes"] < found["plain_bytes"]
