"""Real processes, killed at random moments. `make soak` makes 200 kills of it."""

import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from helpers import COMMAND, bits_of, load_bits, run, run_json, wait_until
from killed_trainer import weights_at

KILLS = 200 if os.environ.get("SPARSESYNC_SOAK") else 24
IN_MID_PATCH = "mirror caught in mid-patch"


class Run:
    def __init__(self, folder):
        self.store, self.mirror, self.log = (
            folder / "store",
            folder / "mirror",
            folder / "acknowledged",
        )
        self.journal = self.mirror / ".sparsesync/journal"
        self.commands = {
            "trainer": [
                sys.executable,
                Path(__file__).with_name("killed_trainer.py"),
                self.store,
                self.log,
            ],
            "follower": [*COMMAND, "pull", self.store, self.mirror, "--follow"],
            "gc": [*COMMAND, "gc", self.store, "--keep", "3"],
            "anchor": [*COMMAND, "anchor", self.store],
        }
        self.processes = {}

    def ensure_running(self, role):
        if role not in self.processes or self.processes[role].poll() is not None:
            # Only the tools end by themselves. Retention may overtake them, which is an error.
            assert role not in self.processes or role in ("gc", "anchor"), f"the {role} failed"
            self.processes[role] = subprocess.Popen(self.commands[role], stdout=subprocess.DEVNULL)

    def kill(self, role):
        process = self.processes.pop(role)
        process.kill()
        return process.wait() == -9

    def wait_for_a_patch(self):
        """Few moments fall in one by chance."""
        end = time.monotonic() + 1
        while time.monotonic() < end and not self.journal.exists():
            time.sleep(0.0005)

    def history(self):
        return run_json("log", self.store)[0]["versions"]

    def check_mirror(self):
        """Returns whether it claims a version. If it does, it must hold that."""
        state = self.mirror / ".sparsesync/state.json"
        version = json.loads(state.read_text())["version"] if state.exists() else None
        if version is not None:
            step = self.history()[version]["metadata"]["step"]
            assert load_bits(self.mirror) == bits_of(weights_at(step))
        return version is not None


@pytest.mark.slow
def test_nothing_is_lost_when_any_process_is_killed_at_any_moment(tmp_path):
    rng, tally, world = random.Random(0), Counter(), Run(tmp_path)
    try:
        world.ensure_running("trainer")
        wait_until(world.log.exists)
        while tally["kills"] < KILLS or not tally[IN_MID_PATCH]:
            assert tally["kills"] < KILLS + 100, "no kill caught the mirror in mid-patch"
            is_extra = tally["kills"] >= KILLS  # These all aim at a patch.
            roles = ["trainer", "trainer", "follower", "follower", "gc", "anchor"]
            role = "follower" if is_extra else rng.choice(roles)
            for needed in ("trainer", "follower", role):
                world.ensure_running(needed)
            time.sleep(rng.uniform(0.02, 0.25 if role in ("gc", "anchor") else 0.7))
            if role == "follower" and (is_extra or rng.random() < 0.5):
                world.wait_for_a_patch()
                time.sleep(0.005 * rng.random() ** 2)
            if world.kill(role):
                tally.update(["kills", role])
            if role == "follower":
                tally[IN_MID_PATCH] += not world.check_mirror() and world.journal.exists()
    finally:
        for role in list(world.processes):
            world.kill(role)

    history = world.history()
    acknowledged = [json.loads(line) for line in world.log.read_text().splitlines()]
    print(dict(tally), f"{len(history)} versions, {len(acknowledged)} acknowledged")
    assert len(acknowledged) >= 5
    for version, step, digest in acknowledged:
        assert (history[version]["metadata"]["step"], history[version]["digest"]) == (step, digest)
    assert run_json("verify", world.store)[0]["ok"]
    for version in (len(history) - 3, len(history) - 1):
        run("pull", world.store, world.mirror, "--version", version)
        assert world.check_mirror()
    assert len(list(tmp_path.rglob(".sparsesync-draft-*"))) <= 4 + KILLS // 20
