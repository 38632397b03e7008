"""Checkpoints of small models that have really been trained, and a stream of them."""

import tokenizers
import torch
import transformers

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
CONFIGS = {
    # Two ranks share its one key head.
    "dense": lambda: transformers.Qwen3Config(
        **SIZES, num_key_value_heads=1, head_dim=32, tie_word_embeddings=True
    ),
    "biased": lambda: transformers.Qwen2Config(**SIZES, num_key_value_heads=2),
    "moe": lambda: transformers.Qwen3MoeConfig(
        **SIZES, **EXPERTS, num_key_value_heads=2, head_dim=32, num_experts=4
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
        q_lora_rank=64,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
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
    for store, split in (("store", None), ("cut-store", SPLITS.get(kind, 2))):
        options = {"base": checkpoints[0], "upload_base": False, "split": split}
        with sparsesync.Publisher(folder / store, **options) as publisher:
            for checkpoint in checkpoints[1:]:
                publisher.publish(checkpoint)
