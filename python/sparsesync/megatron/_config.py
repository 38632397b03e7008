"""The checkpoint's config, and whether a Megatron model goes with it."""

import os
from collections.abc import Mapping
from typing import Any

from sparsesync._errors import MismatchError, UnsupportedError
from sparsesync.megatron._names import options_that_change_values

# Megatron's name, and those that checkpoints use.
_SIZES = {
    "num_layers": ["num_hidden_layers"],
    "hidden_size": ["hidden_size"],
    "num_attention_heads": ["num_attention_heads"],
    "num_query_groups": ["num_key_value_heads"],
    "num_moe_experts": ["num_experts", "num_local_experts", "n_routed_experts"],
}
# The sharded state does not show that these mix the rows of two tensors.
_INTERLEAVING = ["moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"]


def read_config(config: Any) -> Any:
    from transformers import AutoConfig, PretrainedConfig

    if isinstance(config, str | os.PathLike):
        return AutoConfig.from_pretrained(config, trust_remote_code=False)
    if isinstance(config, Mapping) and "model_type" in config:
        return AutoConfig.for_model(**config)
    if not isinstance(config, PretrainedConfig):
        raise TypeError(
            "config must be the Hugging Face checkpoint's folder or its config, not a "
            f"{type(config).__name__}"
        )
    return config


def require_match(chunk: Any, config: Any) -> None:
    model, text = chunk.config, config.get_text_config()
    for option in _INTERLEAVING + options_that_change_values(config):
        if getattr(model, option, None):
            raise UnsupportedError(
                f"with {option}, Megatron's parameters are not those of a {config.model_type!r} "
                "checkpoint. Turn it off."
            )
    facts = [
        (own, getattr(model, own), saved, getattr(text, saved))
        for own, names in _SIZES.items()
        for saved in names
        if getattr(text, saved, None)
        and not (own == "num_query_groups" and model.multi_latent_attention)
    ]
    ties = "share_embeddings_and_output_weights", "tie_word_embeddings"
    facts.append((ties[0], getattr(chunk, ties[0]), ties[1], getattr(config, ties[1], False)))
    for own, value, saved, wanted in facts:
        if value != wanted:
            raise MismatchError(
                f"the model has {own}={value}, and the config has {saved}={wanted}. Pass the "
                "config of the checkpoint that the model was built from."
            )
