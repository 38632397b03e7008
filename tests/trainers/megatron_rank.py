"""What each rank does in test_megatron.py."""

import megatron_models as models

# isort: split

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file

import sparsesync
import sparsesync.megatron
from launch import traffic
from megatron_gather import gather


def worker_for(config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for module in model.modules():  # As from_pretrained leaves it.
        if hasattr(module, "e_score_correction_bias"):
            module.e_score_correction_bias.data = module.e_score_correction_bias.float()
    return model.eval()


def assert_holds(worker, expected, folder):
    worker.save_pretrained(folder)
    saved = load_file(folder / "model.safetensors")
    assert saved.keys() == expected.keys()
    for name, tensor in saved.items():
        assert torch.equal(tensor.view(torch.uint8), expected[name].contiguous().view(torch.uint8))


def logit_error(worker, logits):
    with torch.no_grad():
        return float((worker(models.tokens(0)).logits - logits).norm() / logits.norm())


def follow(folder, kinds, layout):
    options = models.split(**layout)
    if "mistral" in kinds:
        import bridge_names  # noqa: F401
    for kind in kinds:
        config, store = models.config_of(kind), folder / kind
        chunks = models.build(config, **options)
        model, optimizer = models.wrap(chunks)
        weights, worker = sparsesync.megatron.weights(model, config), worker_for(config)
        subscriber = sparsesync.Subscriber(store, worker)
        with sparsesync.Publisher(store, group=dist.group.WORLD) as publisher:
            for step in range(4):
                if step:
                    models.train_step(model, optimizer, step)
                with traffic() as seen:
                    report = publisher.publish(weights)
                assert seen.collectives == []
                assert 0 < seen.bytes < report.dense_bytes / 30
                assert step == 0 or 0 < report.bytes < report.dense_bytes / 10
                assert step == 0 or report.changed > 0
                assert subscriber.sync().version == step
                assert_holds(worker, gather(chunks, config), folder / f"saved-{dist.get_rank()}")
        if (logits := models.run(model, models.tokens(0), trains=False)) is not None:
            # BF16 arithmetic alone makes 1 to 3%. Two swapped heads make far more.
            assert logit_error(worker, logits) < 0.05, (kind, logit_error(worker, logits))
            columns = worker.model.layers[0].self_attn.o_proj.weight.data
            columns[:, :32] = columns[:, :32].roll(16, 1)
            assert logit_error(worker, logits) > 0.1


def overlap(folder):
    """Two data-parallel ranks, each of which steps half of the parameters."""
    options, config, group = models.split(), models.config_of("qwen3_moe"), dist.group.WORLD

    def train(act):
        chunks = models.build(config, **options)
        model, optimizer = models.wrap(chunks, overlaps=act is not None)
        weights = sparsesync.megatron.weights(model, config)
        return (act or untracked)(model, optimizer, weights), act or gather(chunks, config)

    def untracked(model, optimizer, weights):
        store = folder / f"overlaps-{model[0].ddp_config.overlap_param_gather}"
        with sparsesync.Publisher(store, group=group) as publisher:
            digests = []
            for step in range(4):
                models.backward(model, optimizer, step)
                publisher.publish(weights)  # This must not keep Megatron from gathering.
                optimizer.step()
                if step % 2:
                    digests.append(publisher.publish(weights).digest)
        return digests

    def tracked(model, optimizer, weights):
        tracker, digests = sparsesync.Tracker(weights), []
        publisher = sparsesync.Publisher(folder / "tracked", group=group, tracker=tracker)
        with publisher, tracker.attach(optimizer):
            publisher.publish(weights)
            for step in range(4):
                models.train_step(model, optimizer, step)
                if step % 2:
                    with traffic() as seen:
                        digests.append(publisher.publish(weights).digest)
                    assert (tracker.missed, seen.collectives) == ([], [])
        models.train_step(model, optimizer, 4)
        assert tracker.bytes == 0
        return digests

    plain, gathered = train(None)
    assert plain[-1] == sparsesync.digest(gathered) != plain[0]
    assert train(untracked)[0] == plain
    assert train(tracked)[0] == plain


def with_a_base(folder):
    """The checkpoint has both names of a tied head, and the workers run FP8 on two ranks."""
    config, group = models.config_of("qwen2"), dist.group.WORLD
    chunks = models.build(config, **models.split(tp=2, pp=2))
    model, optimizer = models.wrap(chunks)

    def saved():
        tensors = {name: one.contiguous() for name, one in gather(chunks, config).items()}
        return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}

    base = folder / f"base-{dist.get_rank()}"
    config.save_pretrained(base)
    save_file(saved(), base / "model.safetensors")
    weights = sparsesync.megatron.weights(model, base)
    for number, more in enumerate([{}, {"quantize": "fp8-block", "split": 2}]):
        models.train_step(model, optimizer, number)
        with sparsesync.Publisher(folder / str(number), base=base, group=group, **more) as together:
            report = together.publish(weights)
        with sparsesync.Publisher(base / str(number), base=base, **more) as alone:
            assert (report.digest, report.full) == (alone.publish(saved()).digest, False)


def draft_layers(folder):
    config, group = models.config_of("deepseek_v3"), dist.group.WORLD
    (chunk,) = models.build(config, mtp_num_layers=1, **models.split(tp=2))
    # First, because Megatron takes its routers' biases back to FP32 when it lists its state.
    weights, expected = sparsesync.megatron.weights(chunk, config), {}
    for name, tensor in gather([chunk], config).items():
        name = name.replace("mtp.layers.0", "model.layers.4").replace("mtp_model_layer.", "")
        expected[name.replace("4.final_layernorm", "4.shared_head.norm")] = tensor.contiguous()
    assert "model.layers.4.eh_proj.weight" in expected
    assert sparsesync.digest(weights, group=group) == sparsesync.digest(expected)

    expected["model.layers.4.embed_tokens.weight"] = expected["model.embed_tokens.weight"]
    expected["model.layers.4.shared_head.head.weight"] = expected["lm_head.weight"]
    base = folder / f"{dist.get_rank()}.safetensors"
    save_file({name: torch.zeros_like(tensor) for name, tensor in expected.items()}, base)
    with sparsesync.Publisher(folder / "run", base=base, group=group) as publisher:
        assert publisher.publish(weights).digest == sparsesync.digest(expected)


def refusals(folder):
    options, config = models.split(pp=2, vp=2), models.config_of("qwen3")
    chunks, weights = models.build(config, **options), sparsesync.megatron.weights

    def refuses(words, model=chunks, config=config):
        with pytest.raises((sparsesync.Error, TypeError, ValueError), match=words):
            weights(model, config)

    for words, changes in {
        "num_hidden_layers=6": {"num_hidden_layers": 6},
        "num_key_value_heads=2": {"num_key_value_heads": 2},
        "tie_word_embeddings=True": {"tie_word_embeddings": True},
        "vocab_size is 300": {"vocab_size": 300},
    }.items():
        refuses(words, config=models.config_of("qwen3", **changes))
    refuses("q_layernorm.weight' has no place", config=config.to_dict() | {"model_type": "llama"})
    refuses("has 2 chunks", chunks[0])
    refuses("has 2 chunks", [chunks[0]] * 2)
    refuses("a Megatron-Core model", torch.nn.Linear(2, 2))
    refuses("not a TransformerConfig", config=chunks[0].config)
    refuses(
        "Megatron-Bridge, which cannot be imported",
        config=config.to_dict() | {"model_type": "mistral"},
    )
    for option in ("layernorm_zero_centered_gamma", "moe_mlp_glu_interleave_size"):
        setattr(chunks[0].config, option, 2)
        refuses(option)
        setattr(chunks[0].config, option, None)
    gated = models.build(config, attention_output_gate=True, **options)
    refuses("linear_qkv.weight' has 768 rows", gated)
    extended = models.build(config, **options)
    extended[0].module.decoder.layers[0].value_head = torch.nn.Linear(2, 2)
    refuses("value_head.weight' has no place", extended)

    with pytest.raises(sparsesync.UnsupportedError, match=r"pipeline parallelism.*group="):
        sparsesync.Publisher(folder / str(dist.get_rank())).publish(weights(chunks, config))
    model, _ = models.wrap(chunks)
    with pytest.raises(sparsesync.UnsupportedError, match="as the optimizer got it"):
        sparsesync.digest(weights(chunks, config), group=dist.group.WORLD)
    assert sparsesync.digest(weights(model, config), group=dist.group.WORLD) == sparsesync.digest(
        gather(chunks, config)
    )


def documented(folder):
    """The examples of docs/megatron.md."""
    sys.path.append(str(Path(__file__).parents[1] / "python"))
    from pages import examples_in

    config = models.config_of("llama")
    config.save_pretrained(checkpoint := folder / f"checkpoint-{dist.get_rank()}")
    chunks = models.build(config, **models.split(tp=2))
    model, optimizer = models.wrap(chunks)
    names = {"model": model, "optimizer": optimizer, "steps": 3}
    names["train_step"] = lambda step: models.train_step(model, optimizer, step)
    for number, example in enumerate(examples_in("megatron")):
        store = folder / str(number)
        exec(
            example.replace("s3://bucket/run", str(store)).replace(
                "/models/Qwen3-8B", str(checkpoint)
            ),
            names,
        )
        worker = worker_for(config)
        assert sparsesync.Subscriber(store, worker).sync().version == 2
        assert_holds(worker, gather(chunks, config), checkpoint / "saved")
    assert names["tracker"].missed == []
