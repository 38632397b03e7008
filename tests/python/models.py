"""Small Hugging Face models of awkward sizes, and their weights as the library saves them."""

import tempfile
from pathlib import Path

import torch
import transformers

from helpers import load_bits

SIZES = {
    "vocab_size": 61,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
}


def make_model(kind, seed=0, dtype=torch.float32):
    """On four ranks, 61 rows are uneven, and five experts or six norm weights leave one empty."""
    if kind == "dense":
        config = transformers.Qwen3Config(**SIZES, tie_word_embeddings=True)
    else:
        experts = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        config = transformers.Qwen3MoeConfig(**SIZES, **experts)
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config).to(dtype)


def train_step(model, optimizer, seed):
    tokens = torch.randint(61, (2, 8), generator=torch.Generator().manual_seed(seed))
    tokens = tokens.to(next(model.parameters()).device)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def bits(tensor):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def memory_bits(model):
    return {name: bits(tensor) for name, tensor in model.state_dict().items()}


def saved_bits(model, **options):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, **options)
        return load_bits(Path(folder))
