"""Sizes over a chain of real checkpoints, and whether the generator's steps are like its own."""

import itertools
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import safetensors.torch
import torch

from baselines import RECIPES
from data import DTYPES, Weights, count_elements, training_step
from entropy import measure_tensor
from methods import DENSE, OURS, SLICEABLE, Contest

GENERATED_BYTES = 128 << 20


def load(path: Path) -> Weights:
    tensors = safetensors.torch.load_file(path)
    if any(tensor.dtype != torch.bfloat16 for tensor in tensors.values()):
        sys.exit(f"{path} has tensors that are not BF16")
    return {name: t.view(torch.int16).numpy().view(DTYPES["BF16"]) for name, t in tensors.items()}


def measure_steps(name: str, steps: Iterable[tuple[Weights, Weights]]) -> dict:
    totals = Counter()
    for old, new in steps:
        contest = Contest(old, new)
        contest.run_round(1)
        totals.update(contest.sizes, changed=contest.changed, elements=count_elements(old))
        for tensor in old:
            totals.update(measure_tensor(old[tensor], new[tensor]))
    changed = totals["changed"]
    if changed == 0:
        sys.exit(f"no BF16 element changes in {name}")
    return {
        "chain": name,
        "share_changed": changed / totals["elements"],
        "share_single_steps": totals["single_steps"] / changed,
        "entropy_bits": totals["entropy"] / changed,
        "bits_per_change": 8 * totals[OURS] / changed,
        "over_entropy": 8 * totals[OURS] / totals["entropy"],
        "smaller_than_dense": totals[DENSE] / totals[OURS],
        "sliceable_bits": 8 * totals[SLICEABLE] / changed,
        "recipe_bits": {recipe.name: 8 * totals[recipe.name] / changed for recipe in RECIPES},
        "rows_would_save_bits": totals["rows"] / changed,
        "columns_would_save_bits": totals["columns"] / changed,
    }


def measure_chain(folder: Path) -> dict:
    """The folder has a safetensors file for each step, and their names sort in order."""
    paths = sorted(folder.glob("*.safetensors"))
    if len(paths) < 2:
        sys.exit(f"{folder} must hold two safetensors files or more")
    return measure_steps(folder.name, itertools.pairwise(map(load, paths)))


def compare_generator(real: dict) -> dict:
    """At the same share changed."""
    made = measure_steps("generated", [training_step(GENERATED_BYTES, share=real["share_changed"])])
    keys = ("share_single_steps", "entropy_bits", "bits_per_change")
    errors = [made[key] / real[key] - 1 for key in keys]
    errors += [made["recipe_bits"][name] / bits - 1 for name, bits in real["recipe_bits"].items()]
    return made | {"furthest_from_chain": max(map(abs, errors))}
