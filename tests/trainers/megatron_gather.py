"""A Megatron model's checkpoint, by gathering it. It shares nothing with sparsesync.megatron."""

import re
from collections import defaultdict

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu

RENAMES = [
    ("decoder.final_layernorm", "model.norm"),
    ("decoder.layers", "model.layers"),
    ("embedding.word_embeddings", "model.embed_tokens"),
    ("output_layer", "lm_head"),
    ("pre_mlp_layernorm", "post_attention_layernorm"),
    ("self_attention", "self_attn"),
    ("linear_proj", "o_proj"),
    ("linear_q_down_proj", "q_a_proj"),
    ("linear_q_up_proj", "q_b_proj"),
    ("linear_kv_down_proj", "kv_a_proj_with_mqa"),
    ("linear_kv_up_proj", "kv_b_proj"),
    ("kv_layernorm", "kv_a_layernorm"),
    ("k_layernorm", "k_norm"),
    ("router.expert_bias", "gate.e_score_correction_bias"),
    ("router", "gate"),
    ("local_experts.", ""),
    ("linear_fc2", "down_proj"),
]


def gather(chunks, config):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, [part for chunk in chunks for part in _parts(chunk.module)])
    found, dims = defaultdict(dict), {}
    for name, rank, dim, tensor in (part for parts in everyone for part in parts):
        assert torch.equal(found[name].setdefault(rank, tensor), tensor), name
        dims[name] = dim
    saved = {}
    for name, by_rank in found.items():
        parts, dim = [by_rank[rank] for rank in sorted(by_rank)], dims[name]
        query_norm = "q_a_layernorm" if config.model_type == "deepseek_v3" else "q_norm"
        for old, new in [*RENAMES, ("q_layernorm", query_norm)]:
            name = name.replace(old, new)
        saved |= _unfused(name, parts, dim, config)
    if config.tie_word_embeddings and "lm_head.weight" in saved:
        assert torch.equal(saved.pop("lm_head.weight"), saved["model.embed_tokens.weight"])
    return saved


def _parts(chunk):
    biases = [pair for pair in chunk.named_buffers() if pair[0].endswith("expert_bias")]
    for name, tensor in [*chunk.named_parameters(), *biases]:
        own, rank, is_split = name, mpu.get_tensor_model_parallel_rank(), False
        if layer := re.match(r"decoder\.layers\.(\d+)", name):
            number = chunk.decoder.layers[int(layer[1])].layer_number - 1
            name = name.replace(layer[0], f"decoder.layers.{number}")
        if expert := re.search(r"local_experts\.(\d+)", name):
            indices = chunk.get_submodule(own.partition(".experts.")[0]).local_expert_indices
            name = name.replace(expert[0], f"local_experts.{indices[int(expert[1])]}")
            rank, is_split = mpu.get_expert_tensor_parallel_rank(), True
        is_split = is_split or getattr(tensor, "tensor_model_parallel", False)
        dim = int(name.endswith(("linear_proj.weight", "linear_fc2.weight")))
        yield name, rank if is_split else 0, dim, tensor.detach().clone()


def _unfused(name, parts, dim, config):
    if "linear_fc1" in name:
        halves = zip(*(part.chunk(2) for part in parts), strict=True)
        names = (name.replace("linear_fc1", own) for own in ("gate_proj", "up_proj"))
        return dict(zip(names, map(torch.cat, halves), strict=True))
    whole = torch.cat(parts, dim)
    if "linear_qkv" in name:
        heads = whole.unflatten(0, (config.num_key_value_heads, -1, config.head_dim))
        picks = {"q": heads[:, :-2], "k": heads[:, -2:-1], "v": heads[:, -1:]}
        return {name.replace("linear_qkv", f"{k}_proj"): v.flatten(0, 2) for k, v in picks.items()}
    return {name: whole[: config.vocab_size] if "embed" in name or "head" in name else whole}
