"""Checkpoints of small models that have really been trained, and a stream of them."""

import json
import shutil
import subprocess
import sys

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import sparsesync

SIZES = {
    "vocab_size": 250,  # vLLM pads it.
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
# Each of two ranks gets whole blocks of 128 by 128.
WIDE = SIZES | {"hidden_size": 256, "num_key_value_heads": 4, "head_dim": 64}
CONFIGS = {
    # Two ranks share its one key head.
    "dense": lambda: transformers.Qwen3Config(
        **SIZES, num_key_value_heads=1, head_dim=32, tie_word_embeddings=True
    ),
    "biased": lambda: transformers.Qwen2Config(**SIZES, num_key_value_heads=2),
    "moe": lambda: transformers.Qwen3MoeConfig(
        **SIZES, **EXPERTS, num_key_value_heads=2, head_dim=32, num_experts=4
    ),
    "wide": lambda: transformers.Qwen3Config(**WIDE),
    "wide moe": lambda: transformers.Qwen3MoeConfig(
        **WIDE, num_experts_per_tok=2, moe_intermediate_size=256, num_experts=4
    ),
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=250, n_embd=128, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
    ),
    "mla": lambda: transformers.DeepseekV3Config(
        **SIZES,
        **EXPERTS,
        num_key_value_heads=4,
        n_routed_experts=4,
        n_group=1,
        topk_group=1,
        first_k_dense_replace=1,
        moe_layer_freq=1,
        q_lora_rank=64,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 2.0,
            "original_max_position_embeddings": 256,
        },
    ),
}
# GPT-2 keeps its matrices transposed, and its query, key and value in one.
SPLITS = {
    "gpt2": {
        "*.c_attn.weight": (1, 6),
        "*.c_attn.bias": (6,),
        "*.c_fc.weight": (1, 2),
        "*.c_proj.weight": (2,),
        "*": 2,
    }
}
VERSIONS = 4
QUANTIZED = {
    "fp8-block": ("wide", "fp8-block"),
    "fp8-block moe": ("wide moe", "fp8-block"),
    "fp8-channel": ("wide", "fp8-channel"),
    "fp8-channel moe": ("wide moe", "fp8-channel"),
}


def make_tokenizer():
    words = tokenizers.models.WordLevel({str(number): number for number in range(250)}, "0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="0")


def make_chain(kind, folder):
    """The stream has no copy of the first checkpoint, so a worker must use its own."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]())
    served = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind](), dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    checkpoints = [folder / f"step-{version}" for version in range(VERSIONS)]
    for checkpoint in checkpoints:
        tokens = torch.randint(250, (4, 32))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        served.load_state_dict(model.state_dict())
        served.save_pretrained(checkpoint)
        make_tokenizer().save_pretrained(checkpoint)
    publish(checkpoints, SPLITS.get(kind, 2))


def publish(checkpoints, split):
    for store, ways in (("store", None), ("cut-store", split)):
        options = {"base": checkpoints[0], "upload_base": False, "split": ways}
        with sparsesync.Publisher(checkpoints[0].with_name(store), **options) as publisher:
            for checkpoint in checkpoints[1:]:
                publisher.publish(checkpoint)


def make_quantized_chain(plain, scheme, folder):
    """Its checkpoints are mirrors of what the publisher has quantized."""
    first, *rest = sorted(plain.glob("step-*"))
    for store, split in (("store", None), ("cut-store", 2)):
        with sparsesync.Publisher(folder / store, base=first, quantize=scheme, split=split) as one:
            for checkpoint in rest:
                one.publish(checkpoint)
    for version in range(VERSIONS):
        words = ["pull", folder / "store", folder / f"step-{version}", f"--version={version}"]
        subprocess.run([sys.executable, "-m", "sparsesync", *words], check=True)


def make_mtp_chain(plain, folder):
    """DeepSeek-V3's layer for one more token, which transformers does not build."""
    for checkpoint in plain.glob("step-*"):
        shutil.copytree(checkpoint, copy := folder / checkpoint.name)
        weights = load_file(checkpoint / "model.safetensors")
        last = {n.partition(".layers.1.")[2]: t for n, t in weights.items() if ".layers.1." in n}
        embedding = weights["model.embed_tokens.weight"]
        more = {name: tensor.flip(0) for name, tensor in last.items()} | {
            "eh_proj.weight": last["self_attn.o_proj.weight"][:, :256],
            "embed_tokens.weight": embedding,
            "shared_head.head.weight": weights["lm_head.weight"],
            "shared_head.norm.weight": embedding[1],
            "enorm.weight": embedding[2],
            "hnorm.weight": embedding[3],
        }
        weights |= {f"model.layers.2.{n}": t.contiguous().clone() for n, t in more.items()}
        save_file(weights, copy / "model.safetensors")
        config = json.loads((copy / "config.json").read_text())
        (copy / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    publish(sorted(folder.glob("step-*")), 2)


def make_drafted_chain(target, draft, folder):
    """The stream has a second model's tensors too. Its checkpoints are under `draft`."""
    steps = []
    for checkpoint in sorted(target.glob("step-*")):
        shutil.copytree(checkpoint, folder / checkpoint.name)
        shutil.copytree(draft / checkpoint.name, folder / "draft" / checkpoint.name)
        second = load_file(draft / checkpoint.name / "model.safetensors")
        steps.append(load_file(checkpoint / "model.safetensors"))
        steps[-1] |= {f"draft.{name}": tensor for name, tensor in second.items()}
    for store, split in (("store", None), ("cut-store", 2)):
        with sparsesync.Publisher(folder / store, split=split) as publisher:
            for weights in steps:
                publisher.publish(weights)


def make_chains(folder):
    for kind in CONFIGS:
        make_chain(kind, folder / kind)
    for kind, (plain, scheme) in QUANTIZED.items():
        make_quantized_chain(folder / plain, scheme, folder / kind)
    make_mtp_chain(folder / "mla", folder / "mtp")
    make_drafted_chain(folder / "dense", folder / "biased", folder / "drafted")
