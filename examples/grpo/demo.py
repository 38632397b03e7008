"""Trains with GRPO on FP32 master weights, while two BF16 workers follow and write the rollouts."""

import argparse
import random
import sys
import tempfile

import torch
import transformers

import sparsesync
from policy import draw_question, grpo_step, load_tokenizer, load_trainer_model
from worker import Workers, fingerprint

WORKERS = 2
GROUPS_PER_WORKER = 2
ROW = "{:>4} {:>7} {:>8} {:>12} {:>9} {:>9} {:>8}  {}"
LEGEND = """\
Each row is a training step: the share of the weights that changed, the bytes that
were sent, and the workers' longest pause. On a GPU, "bus" is the share of the model
that the trainer copied to the host. The last column compares each worker with the
trainer, bit for bit. The run is too short for the reward to rise.
"""


def dense_bytes(model: transformers.PreTrainedModel) -> int:
    """In BF16, with tied tensors counted once."""
    return 2 * model.num_parameters()


def sync(
    publisher: sparsesync.Publisher,
    model: transformers.PreTrainedModel,
    workers: Workers,
    step: int,
    reward: str,
) -> sparsesync.Report:
    report = publisher.publish(model, metadata={"step": step})
    pauses, fingerprints = zip(*workers.ask("sync", [report.version] * WORKERS), strict=True)
    expected = fingerprint(model.state_dict())
    equal = [theirs == expected for theirs in fingerprints]
    row = ROW.format(
        step,
        reward,
        "(full)" if report.full else f"{report.changed / report.elements:.2%}",
        f"{report.bytes:,}",
        f"{dense_bytes(model) / report.bytes:.1f}x",
        f"{1000 * max(pauses):.1f} ms",
        f"{report.bus_bytes / dense_bytes(model):.2%}" if report.bus_bytes else "-",
        " ".join("yes" if same else "NO" for same in equal),
    )
    print(row, flush=True)
    if not all(equal):
        sys.exit("A worker's weights differ from the trainer's.")
    return report


def train(store: str, options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    try:
        model, tokenizer = load_trainer_model(options.model), load_tokenizer(options.model)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load the model {options.model!r}: {error}")
    model.to(options.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, weight_decay=0)
    workers = Workers(WORKERS, store, options.model, options.device)
    print(f"{options.model or 'A small Llama'}, {model.num_parameters():,} parameters")
    print(LEGEND)
    print(
        ROW.format(
            "step", "reward", "changed", "bytes", "vs dense", "pause", "bus", "workers equal"
        )
    )

    reports = []
    with sparsesync.Publisher(store, dtype=torch.bfloat16, snapshot="device") as publisher:
        sync(publisher, model, workers, 0, "")
        for step in range(1, options.steps + 1):
            questions = [
                [draw_question(tokenizer, rng) for _ in range(GROUPS_PER_WORKER)]
                for _ in range(WORKERS)
            ]
            groups = [group for answer in workers.ask("generate", questions) for group in answer]
            reward = grpo_step(model, optimizer, tokenizer, groups)
            reports.append(sync(publisher, model, workers, step, f"{reward:.3f}"))
    workers.stop()

    sent = sum(report.bytes for report in reports)
    dense = len(reports) * dense_bytes(model)
    print(
        f"{len(reports)} steps took {sent / 1e6:.1f} MB, {sent / dense:.2%} of sending them whole."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub name or a folder (default: a small, random Llama)")
    parser.add_argument("--device", default="cpu", help="such as cuda, for trainer and workers")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--lr", type=float, help="default: 5e-7, or 3e-6 with --model")
    options = parser.parse_args()
    if options.lr is None:
        options.lr = 3e-6 if options.model else 5e-7
    if options.steps < 1:
        parser.error("--steps must be 1 or more")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as store:
        train(store, options)


if __name__ == "__main__":
    main()
