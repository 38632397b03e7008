"""Which tensors of a Hugging Face checkpoint each of Megatron's parameters holds."""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

from sparsesync._errors import UnsupportedError


class Rule(NamedTuple):
    kind: Literal["plain", "gated", "qkv"]
    names: tuple[str, ...]


# From a parameter's name, with the numbers that its layer and its expert have in the whole model.
Lookup: TypeAlias = Callable[[str], Rule | None]

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"

_KNOWN_TYPES = {"deepseek_v3", "llama", "qwen2", "qwen3", "qwen3_moe"}
_OUTSIDE_LAYERS = {
    EMBEDDING: "model.embed_tokens.weight",
    HEAD: "lm_head.weight",
    "decoder.final_layernorm.weight": "model.norm.weight",
}
# Transformer Engine keeps a norm in the linear layer that follows it.
_FUSED_NORMS = {
    "self_attention.linear_qkv": "input_layernorm",
    "self_attention.linear_q_up_proj": "self_attention.q_layernorm",
    "self_attention.linear_kv_up_proj": "self_attention.kv_layernorm",
    "mlp.linear_fc1": "pre_mlp_layernorm",
}
_MODULES = {
    "input_layernorm": "input_layernorm",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "self_attention.linear_proj": "self_attn.o_proj",
    "self_attention.q_layernorm": "self_attn.q_norm",
    "self_attention.k_layernorm": "self_attn.k_norm",
    "mlp.router": "mlp.gate",
}
_LATENT_MODULES = _MODULES | {
    "self_attention.linear_q_proj": "self_attn.q_proj",
    "self_attention.linear_q_down_proj": "self_attn.q_a_proj",
    "self_attention.q_layernorm": "self_attn.q_a_layernorm",
    "self_attention.linear_q_up_proj": "self_attn.q_b_proj",
    "self_attention.linear_kv_down_proj": "self_attn.kv_a_proj_with_mqa",
    "self_attention.kv_layernorm": "self_attn.kv_a_layernorm",
    "self_attention.linear_kv_up_proj": "self_attn.kv_b_proj",
    # Of an MTP layer.
    "enorm": "enorm",
    "hnorm": "hnorm",
    "eh_proj": "eh_proj",
    "final_layernorm": "shared_head.norm",
}
_IN_LAYER = re.compile(
    r"(decoder|mtp)\.layers\.(\d+)\.(?:mtp_model_layer\.|transformer_layer\.)?(.+)\.(\w+?)(\d*)"
)
_MLP = re.compile(r"mlp(\.shared_experts|\.experts)?(?:\.local_experts\.(\d+))?\.linear_fc([12])")


def lookup_for(config: Any) -> Lookup:
    if config.model_type in _KNOWN_TYPES:
        return lambda name: _known_rule(config, name)
    return _bridge_lookup(config)


def options_that_change_values(config: Any) -> list[str]:
    """With one of these set, Megatron computes something else from the checkpoint's values."""
    known = config.model_type in _KNOWN_TYPES
    return ["layernorm_zero_centered_gamma", "rotary_interleaved"] if known else []


def draft_copies(config: Any, layers: int) -> dict[str, list[str]]:
    """DeepSeek's checkpoints repeat the embedding and the head in each MTP layer."""
    first = getattr(config, "num_hidden_layers", 0)
    paths = [f"model.layers.{first + number}" for number in range(layers)]
    return {
        _OUTSIDE_LAYERS[EMBEDDING]: [f"{path}.embed_tokens.weight" for path in paths],
        _OUTSIDE_LAYERS[HEAD]: [f"{path}.shared_head.head.weight" for path in paths],
    }


def _known_rule(config: Any, name: str) -> Rule | None:
    if name in _OUTSIDE_LAYERS:
        return Rule("plain", (_OUTSIDE_LAYERS[name],))
    if not (found := _IN_LAYER.fullmatch(name)):
        return None
    block, number, module, leaf, grouped_expert = found.groups()
    is_latent = config.model_type == "deepseek_v3"
    if block == "mtp" and not is_latent:
        return None
    layer = f"model.layers.{int(number) + (config.num_hidden_layers if block == 'mtp' else 0)}"
    if leaf == "layer_norm_weight":
        module, leaf = _FUSED_NORMS.get(module, ""), "weight"
    if (module, leaf) == ("mlp.router", "expert_bias") and is_latent:
        return Rule("plain", (f"{layer}.mlp.gate.e_score_correction_bias",))
    if leaf != "weight" and not (leaf == "bias" and _has_bias(config, module)):
        return None
    if module == "self_attention.linear_qkv" and not is_latent:
        return Rule("qkv", tuple(f"{layer}.self_attn.{letter}_proj.{leaf}" for letter in "qkv"))
    if mlp := _MLP.fullmatch(module):
        expert = mlp[2] or grouped_expert
        if (mlp[1] == ".experts") != bool(expert):
            return None
        path = f"{layer}.mlp{mlp[1] or ''}{expert and '.'}{expert}"
        if mlp[3] == "2":
            return Rule("plain", (f"{path}.down_proj.{leaf}",))
        return Rule("gated", (f"{path}.gate_proj.{leaf}", f"{path}.up_proj.{leaf}"))
    own = (_LATENT_MODULES if is_latent else _MODULES).get(module)
    if own is None or (own.endswith("_norm") and not config.model_type.startswith("qwen3")):
        return None
    return Rule("plain", (f"{layer}.{own}.{leaf}",))


def _has_bias(config: Any, module: str) -> bool:
    if "linear_fc" in module:
        return bool(getattr(config, "mlp_bias", False))
    if config.model_type == "qwen2":
        return module == "self_attention.linear_qkv"
    return "self_attention.linear_" in module and bool(getattr(config, "attention_bias", False))


def _bridge_lookup(config: Any) -> Lookup:
    remedy = "Publish a generator of gathered tensors, such as its export_hf_weights()."
    try:
        from megatron.bridge import AutoBridge
        from megatron.bridge.models.conversion.model_bridge import MegatronModelBridge
    except ImportError as error:
        raise UnsupportedError(
            f"the names of a {config.model_type!r} model come from Megatron-Bridge, which cannot "
            f"be imported ({error}). Install it."
        ) from error
    bridge = AutoBridge.from_hf_config(config)._model_bridge
    hook = "maybe_modify_converted_hf_weight"
    if getattr(type(bridge), hook, None) is not getattr(MegatronModelBridge, hook, None):
        raise UnsupportedError(
            f"Megatron-Bridge may change a {config.model_type!r} model's values as it exports "
            f"them. {remedy}"
        )
    registry = bridge.mapping_registry()

    def lookup(name: str) -> Rule | None:
        if (mapping := registry.megatron_to_hf_lookup(name)) is None:
            return None
        # Not isinstance(): a subclass may convert in any way.
        kind, names = type(mapping).__name__.removesuffix("Mapping"), mapping.hf_param
        if kind == "QKV":
            return Rule("qkv", (names["q"], names["k"], names["v"]))
        if kind == "GatedMLP":
            return Rule("gated", (names["gate"], names["up"]))
        is_plain = kind in ("Auto", "ColumnParallel", "Direct", "Replicated", "RowParallel")
        if is_plain and getattr(mapping, "permute_dims", None) is None:
            return Rule("plain", (names,))
        raise UnsupportedError(
            f"Megatron-Bridge does more to {name!r} than cut it ({type(mapping).__name__}). "
            + remedy
        )

    return lookup
