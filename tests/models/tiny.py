"""Builds any class of transformers at a small size, as far as its config allows."""

import contextlib

import torch
import transformers

MOST_PARAMETERS = 100_000_000
SIZES = {
    64: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim "
    "intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp d_inner d_embed "
    "out_hidden_size projection_dim output_dim attention_hidden_size shared_intermediate_size "
    "expert_ffn_hidden_size dense_intermediate_size lru_width mm_hidden_size vision_output_dim "
    "text_hidden_size codebook_dim output_embedding_size input_embedding_size embedding_dim "
    "projector_input_dim projector_output_dim encoder_hash_byte_group_vocab",
    16: "head_dim d_kv d_head kv_channels kv_lora_rank q_lora_rank v_head_dim qk_head_dim "
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input global_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads "
    "encoder_attention_heads decoder_attention_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group",
}
# Their defaults leave these out, and then fail.
UNSET = ["head_dim", "num_key_value_heads", "n_routed_experts", "num_experts_per_tok"]
EXTRAS = {
    "bamba": {"mamba_n_heads": 4, "mamba_d_head": 32},
    "dots1": {"n_shared_experts": 1},
    "granitemoehybrid": {"mamba_n_heads": 4, "mamba_d_head": 32},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "reformer": {"is_decoder": True, "axial_pos_embds_dim": [32, 32]},
}
DEPTHS = [
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "encoder_layers",
    "decoder_layers",
    "depth",
]


def shrink(fields, sizes, depth):
    """A config's dict, and those of its parts. With no depth, it keeps its layers."""
    small = dict(fields)
    layers = next((fields[name] for name in DEPTHS if type(fields.get(name)) is int), None)
    for name, value in fields.items():
        if isinstance(value, dict) and name.endswith("config"):
            small[name] = shrink(value, sizes, depth)
        elif type(value) is int and name in sizes:
            small[name] = min(value, sizes[name])
        elif value is None and name in UNSET and name in sizes:
            small[name] = sizes[name]
        elif type(value) is int and name in DEPTHS and depth:
            small[name] = min(value, depth)
        elif isinstance(value, list) and len(value) == layers and depth:
            small[name] = value[:depth]
    if "qk_rope_head_dim" in small and "head_dim" in small:
        small["head_dim"] = small["qk_rope_head_dim"]
    return small | EXTRAS.get(fields.get("model_type"), {})


def configs_of(kind):
    """The likeliest to work come first."""
    sizes = {name: size for size, names in SIZES.items() for name in names.split()}
    same_heads = {n: s for n, s in sizes.items() if "head" not in n or "heads" in n}
    for chosen, depth in ((sizes, 4), (sizes, None), (same_heads, 4)):
        with contextlib.suppress(Exception):
            yield kind.from_dict(shrink(kind().to_dict(), chosen, depth))


def logits_of(model):
    """Of some text, or None if the class needs more than that, or cannot run at this size."""
    tokens = torch.arange(5, 13)[None]
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    torch.manual_seed(0)
    try:
        with torch.no_grad():
            logits = model.eval()(input_ids=tokens, use_cache=False, **more).logits
    except Exception:
        return None
    return logits if logits.isfinite().all() else None


def build(class_name):
    """One that runs if there is any, and None if none can be built."""
    built, kind = None, getattr(transformers, class_name)
    for config in configs_of(kind.config_class):
        with contextlib.suppress(Exception):
            with torch.device("meta"):
                if kind(config).num_parameters() > MOST_PARAMETERS:
                    continue
            model = kind(config)
            if logits_of(model) is not None:
                return model
            built = built or model
    return built
