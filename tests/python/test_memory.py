"""Memory does not grow with the model. `make soak` runs this on 4 GB.

The kernel enforces each bound: RLIMIT_DATA counts a process's heap, stacks and anonymous mappings,
and not the files that it maps.
"""

import functools
import os
import resource
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import sparsesync
from data import training_step
from helpers import COMMAND, run_python, safetensors_bytes

MB = 10**6
TENSOR_BYTES = 1 << 26
# For each share of changed values, the tensors and a limit that is below their size.
CASES = {0.01: (3, 160 * MB), 1: (4, 208 * MB)}
if os.environ.get("SPARSESYNC_SOAK"):
    CASES = dict.fromkeys(CASES, (64, 512 * MB))


def write_checkpoint(path, piece, tensors):
    """Tensors that all differ, each made of one piece over and over."""
    shape = [TENSOR_BYTES // 2 // piece.shape[1], piece.shape[1]]
    header = {
        f"w{i}": {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [i * TENSOR_BYTES, (i + 1) * TENSOR_BYTES],
        }
        for i in range(tensors)
    }
    with path.open("wb") as file:
        file.write(safetensors_bytes(header))
        for i in range(tensors):
            file.write(np.roll(piece, i).tobytes() * (TENSOR_BYTES // piece.nbytes))


def run_within(limit_bytes, *words):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (limit_bytes, limit_bytes))

    peak = 0
    with subprocess.Popen([*COMMAND, *words, "--threads", "2"], preexec_fn=limit) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                peak = max(peak, int(line.split()[1]) * 1024 if line.startswith("VmData") else 0)
            time.sleep(0.005)
    assert process.returncode == 0
    print(f"{words[0]}: {peak / MB:.0f} MB allocated at most")


@pytest.mark.slow
@pytest.mark.parametrize("share", CASES)
def test_the_verbs_run_on_a_checkpoint_larger_than_their_memory(share, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tensors, limit_bytes = CASES[share]
    assert limit_bytes < tensors * TENSOR_BYTES
    run_within_limit = functools.partial(run_within, limit_bytes)
    [old], [new] = (weights.values() for weights in training_step(1))
    if share == 1:
        new = (
            old.view(np.uint16) ^ np.random.default_rng(0).integers(1, 512, old.shape, np.uint16)
        ).view(old.dtype)
    write_checkpoint(tmp_path / "old", old, tensors)
    write_checkpoint(tmp_path / "new", new, tensors)
    expected = sparsesync.digest("new")
    try:
        run_within_limit("diff", "old", "new", "-o", "delta")
        run_within_limit("apply", "old", "delta", "-o", "out")
        assert sparsesync.digest("out") == expected
        os.remove("out")
        os.remove("delta")
        for checkpoint in ("old", "new"):
            run_within_limit("publish", "store", checkpoint)
            run_within_limit("pull", "store", "mirror")
        assert sparsesync.digest("mirror") == expected
        run_within_limit("analyze", "old", "new", "old")
        run_within_limit("analyze", "store")
    finally:
        shutil.rmtree(tmp_path)


IMPORTS = f"""
import sys, numpy, sparsesync
sys.path.append({str(Path(__file__).parent)!r})
from helpers import allowance
"""


def test_one_changed_value_in_a_gibibyte_needs_no_temporary():
    code = """
old, new = ({"w": numpy.zeros(1 << 29, numpy.float16)} for _ in range(2))
new["w"][123_456_789] = 1
with allowance(16 << 20):
    delta = sparsesync.diff(old, new)
    sparsesync.apply(old, delta)
assert len(delta) < 300 and old["w"][123_456_789] == 1
"""
    run_python(IMPORTS + code)


@pytest.mark.slow
def test_a_publisher_holds_one_copy_and_a_full_load_none(store):
    code = """
weights = {f"w{i}": numpy.full(1 << 24, i, numpy.uint16) for i in range(16)}
with allowance((512 + 224) << 20), sparsesync.Publisher(sys.argv[1]) as publisher:
    for step, full in enumerate([False, False, False, True]):
        for array in weights.values():
            array[:: 100 if step == 1 else 1] += 1
        report = publisher.publish_async(weights, full=full)
for array in weights.values():
    array[:] = 999
with allowance(64 << 20):
    assert not sparsesync.Subscriber(sys.argv[1], weights).sync().undoable
    assert sparsesync.digest(weights) == report.result().digest
"""
    run_python(IMPORTS + code, store)
    shutil.rmtree(store)
