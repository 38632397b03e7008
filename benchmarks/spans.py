"""What spans take in the store, and what they save a worker that is behind.

It needs the folder that `grpo_chain.py --stream` wrote, and compacts a copy of its store.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import safetensors.torch

import sparsesync

BEHIND, FIRST_JOIN = 32, 100


def run(*words: object) -> dict:
    command = [sys.executable, "-m", "sparsesync", *map(str, words), "--json"]
    return json.loads(subprocess.check_output(command))


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chain", type=Path)
    chain = parser.parse_args().chain
    base, store = chain / "0000.safetensors", shutil.copytree(chain / "store", folder / "store")
    anchor = sparsesync.Publisher(folder / "anchor").publish(base).bytes

    start = time.perf_counter()
    added = run("compact", store, "--base", base, "--threads", 1)
    seconds = time.perf_counter() - start
    deltas = [version["bytes"] for version in run("log", store)["versions"]]
    newest = len(deltas) - 1
    print(f"{newest} deltas of {sum(deltas) / newest / 1e6:.2f} MB, anchor {anchor / 1e6:.0f} MB")
    print(f"{added['added']} spans: {added['bytes'] / sum(deltas):.2f} times the deltas' room")
    print(f"compact: {seconds / newest:.2f} s for each version, on one thread")

    weights = safetensors.torch.load(base.read_bytes())
    worker, shares = sparsesync.Subscriber(store, weights, base=base), {}
    for first in range(newest - BEHIND + 1):
        worker.sync(version=first)
        singles = sum(deltas[first + 1 : first + BEHIND + 1])
        shares[first] = worker.sync(version=first + BEHIND).bytes / singles
    aligned = [share for first, share in shares.items() if first % BEHIND == 0]
    for name, found in {"any start": shares.values(), "an aligned start": aligned}.items():
        print(f"{BEHIND} behind, from {name}: {min(found):.2f} to {max(found):.2f} of the deltas")

    joins = []
    for version in range(FIRST_JOIN, newest + 1):
        joiner = sparsesync.Subscriber(store, safetensors.torch.load(base.read_bytes()))
        joins.append(joiner.sync(version=version).bytes / anchor)
    print(f"joining with the base: {min(joins):.3f} to {max(joins):.3f} of an anchor")
    print(f"the deltas alone would be {sum(deltas) / anchor:.2f} of it")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
