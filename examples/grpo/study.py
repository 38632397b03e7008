"""The correctness study of SparseRL-Sync: one seeded GRPO run, with dense sync and with sparsesync.

A worker process writes the rollouts. It fails unless the worker has the trainer's bits at every
step, and both runs have the same weights and the same reward at every step.
"""

import argparse
import itertools
import random
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
import transformers
from matplotlib.figure import Figure

import sparsesync
from policy import draw_question, grpo_step, load_tokenizer, load_trainer_model
from worker import Workers, fingerprint

# Returns the worker's fingerprint, and the bytes sent.
Sync = Callable[[torch.nn.Module, Workers], tuple[str, int]]


class Step(NamedTuple):
    reward: float
    fingerprint: str
    bytes: int


def dense_sync(folder: Path) -> Sync:
    """The baseline: a BF16 checkpoint for each step. It does not use sparsesync."""

    def sync(model: torch.nn.Module, worker: Workers) -> tuple[str, int]:
        path = folder / "model.safetensors"
        weights = {name: tensor.bfloat16() for name, tensor in model.named_parameters()}
        safetensors.torch.save_file(weights, path)
        return worker.ask("load", [path])[0][1], path.stat().st_size

    return sync


def sparse_sync(folder: Path) -> Sync:
    publisher = sparsesync.Publisher(folder, dtype=torch.bfloat16)

    def sync(model: torch.nn.Module, worker: Workers) -> tuple[str, int]:
        report = publisher.publish(model)
        return worker.ask("sync", [report.version])[0][1], report.bytes

    return sync


def run(make_sync: Callable[[Path], Sync], options: argparse.Namespace) -> Iterator[Step]:
    """Step 0 is the first, full sync."""
    torch.manual_seed(0)
    rng = random.Random(0)
    model, tokenizer = load_trainer_model(options.model), load_tokenizer(options.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, weight_decay=0)
    with tempfile.TemporaryDirectory() as folder:
        worker, sync = Workers(1, folder, options.model), make_sync(Path(folder))
        reward = float("nan")
        for step in range(options.steps + 1):
            if step > 0:
                questions = [draw_question(tokenizer, rng) for _ in range(options.groups)]
                (groups,) = worker.ask("generate", [questions])
                reward = grpo_step(model, optimizer, tokenizer, groups)
            held, sent = sync(model, worker)
            if held != fingerprint(model.state_dict()):
                sys.exit(f"At step {step}, the worker's weights differ from the trainer's.")
            yield Step(reward, held, sent)
        worker.stop()


def plot(dense: list[Step], sparse: list[Step], title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    rewards, traffic = figure.subplots(1, 2)
    numbers = range(1, len(dense) + 1)
    for steps, style in (
        (dense, {"label": "dense", "color": "#f0b27a", "linewidth": 3}),
        (sparse, {"label": "sparsesync", "color": "#1f4e79", "linewidth": 0.8}),
    ):
        rewards.plot(numbers, [step.reward for step in steps], **style)
        totals = itertools.accumulate(step.bytes / 1e6 for step in steps)
        traffic.plot(numbers, list(totals), **style)
    rewards.set(xlabel="step", ylabel="mean reward")
    traffic.set(xlabel="step", ylabel="MB sent since the first sync", yscale="log")
    rewards.legend()
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub name or a folder (default: a small, random Llama)")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--groups", type=int, default=2, help="prompts for each step")
    parser.add_argument("--lr", type=float, default=3e-6)
    parser.add_argument("--plot", type=Path, default="study.png")
    options = parser.parse_args()
    if min(options.steps, options.groups) < 1:
        parser.error("--steps and --groups must be 1 or more")
    if not options.plot.parent.is_dir():
        parser.error(f"there is no folder {str(options.plot.parent)!r} for the plot")
    transformers.logging.disable_progress_bar()

    dense, sparse = [], []
    runs = zip(run(dense_sync, options), run(sparse_sync, options), strict=True)
    for number, (one, other) in enumerate(runs):
        if one.fingerprint != other.fingerprint or (number > 0 and one.reward != other.reward):
            sys.exit(f"The two runs part at step {number}.")
        if number > 0:
            dense.append(one)
            sparse.append(other)
            print(f"step {number}: reward {one.reward:.3f}, {other.bytes:,} bytes", flush=True)

    plot(dense, sparse, options.model or "A small Llama", options.plot)
    tenth = max(options.steps // 10, 1)
    first, last = (
        statistics.mean(step.reward for step in part) for part in (dense[:tenth], dense[-tenth:])
    )
    whole, sent = (sum(step.bytes for step in steps) for steps in (dense, sparse))
    print(f"Weights and rewards were identical at all {options.steps} steps.")
    print(f"Mean reward: {first:.3f} in the first {tenth} steps, {last:.3f} in the last {tenth}.")
    print(f"Dense sent {whole / 1e6:.0f} MB, sparsesync {sent / 1e6:.1f} MB: {whole / sent:.0f}x.")


if __name__ == "__main__":
    main()
