"""One round trip by each way of sending a step, timed and checked bit for bit."""

import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import sparsesync
from baselines import RECIPES, Encoded, encoded_bytes, for_each_tensor
from data import (
    Weights,
    copy_into,
    copy_of,
    count_bytes,
    count_changed,
    count_elements,
    require_equal,
)
from timing import Timings

OURS = "sparsesync"
SLICEABLE = "sparsesync, sliceable"
PATCH_FROM = "zstd --patch-from"
DENSE = "dense copy"


class Contest:
    """Its timings are labelled (method, "encode" or "apply", threads)."""

    def __init__(self, old: Weights, new: Weights) -> None:
        self.old, self.new = old, new
        self.live = copy_of(old)
        self.changed = count_changed(old, new)
        self.timings = Timings()
        self.sizes = {}

    def run_round(self, threads: int) -> None:
        for recipe in RECIPES:
            encoded = self._round_trip(recipe.name, recipe.encode, recipe.apply, threads)
            self.sizes[recipe.name] = encoded_bytes(encoded)
        for method, profile in ((OURS, "smallest"), (SLICEABLE, "sliceable")):
            diff = functools.partial(sparsesync.diff, profile=profile)
            self.sizes[method] = len(self._round_trip(method, diff, sparsesync.apply, threads))
        copy_into(self.live, self.old)
        self.timings.run((DENSE, "apply", threads), for_each_tensor, self._copy, self.new, threads)
        require_equal(self.live, self.new, DENSE)
        self.sizes[DENSE] = count_bytes(self.new)

    def run_patch_from(self) -> None:
        """One run of the command at its default level, on files in memory."""
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            old, new, patch = (Path(folder, name) for name in ("old", "new", "patch"))
            for path, weights in ((old, self.old), (new, self.new)):
                with path.open("wb") as file:
                    file.writelines(array.view("u1") for array in weights.values())
            command = ["zstd", "-qq", "--single-thread", "--long=31", f"--patch-from={old}"]
            for stage, words in (
                ("encode", [new, "-o", patch]),
                ("apply", ["-d", patch, "-o", new]),
            ):
                self.timings.run((PATCH_FROM, stage, 1), subprocess.check_call, command + words)
                if stage == "encode":
                    new.unlink()
            copy_into(self.live, self.old)
            with new.open("rb") as file:
                for array in self.live.values():
                    file.readinto(array.view("u1"))
            require_equal(self.live, self.new, PATCH_FROM)
            self.sizes[PATCH_FROM] = patch.stat().st_size

    def share_changed(self) -> float:
        return self.changed / count_elements(self.old)

    def row(self, method: str, threads: int = 1) -> dict:
        return {
            "method": method,
            "threads": threads,
            "bytes": self.sizes[method],
            "bits_per_change": 8 * self.sizes[method] / self.changed,
            "encode_s": None
            if method == DENSE
            else self.timings.seconds((method, "encode", threads)),
            "apply_s": self.timings.seconds((method, "apply", threads)),
        }

    def _copy(self, name: str) -> None:
        np.copyto(self.live[name].view("u1"), self.new[name].view("u1"))

    def _round_trip(
        self, method: str, encode: Callable, apply: Callable, threads: int
    ) -> Encoded | bytes:
        copy_into(self.live, self.old)
        run = self.timings.run
        encoded = run((method, "encode", threads), encode, self.old, self.new, threads=threads)
        run((method, "apply", threads), apply, self.live, encoded, threads=threads)
        require_equal(self.live, self.new, method)
        return encoded
