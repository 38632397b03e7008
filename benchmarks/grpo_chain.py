"""Trains a pretrained model with GRPO, and saves its last few steps as BF16 checkpoints."""

import argparse
import random
import sys
from pathlib import Path

import safetensors.torch
import torch
import transformers

import sparsesync

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples" / "grpo"))
import policy

GROUPS = 2


def weights_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor.detach().bfloat16() for name, tensor in model.named_parameters()}


def save(model: torch.nn.Module, out: Path, step: int) -> Path:
    out.mkdir(parents=True, exist_ok=True)
    path = out / f"{step:04}.safetensors"
    safetensors.torch.save_file(weights_of(model), path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lr", type=float, default=1e-5)
    # Master weights start in the middle of their BF16 values, so the first steps change too few.
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--saved", type=int, default=4, help="how many of the last steps to save")
    parser.add_argument("--stream", type=Path, help="publish every step, with its base beside it")
    options = parser.parse_args()
    if not 2 <= options.saved <= options.steps:
        parser.error("--saved must be 2 or more, and at most --steps")
    transformers.logging.disable_progress_bar()

    torch.manual_seed(0)
    rng = random.Random(0)
    model = policy.load_trainer_model(options.model)
    tokenizer = policy.load_tokenizer(options.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, weight_decay=0)
    publisher = None
    if options.stream:
        base = save(model, options.stream, 0)
        publisher = sparsesync.Publisher(options.stream / "store", base=base, upload_base=False)
    for step in range(1, options.steps + 1):
        questions = [policy.draw_question(tokenizer, rng) for _ in range(GROUPS)]
        groups = [policy.sample_group(model, question) for question in questions]
        reward = policy.grpo_step(model, optimizer, tokenizer, groups)
        print(f"step {step}: reward {reward:.3f}", flush=True)
        if publisher:
            publisher.publish(weights_of(model))
        if step > options.steps - options.saved:
            save(model, options.out, step)


if __name__ == "__main__":
    main()
