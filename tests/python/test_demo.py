import subprocess
import sys

import pytest

from helpers import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("backend", ["auto", pytest.param("emulated", marks=pytest.mark.soak)])
def test_two_worker_processes_stay_equal_to_a_real_trainer(backend, monkeypatch):
    monkeypatch.setenv("SPARSESYNC_BACKEND", backend)
    demo = [sys.executable, ROOT / "examples/grpo/demo.py", "--steps", "4"]
    done = subprocess.run(demo, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    steps = [line.split() for line in done.stdout.splitlines() if line.endswith("yes yes")]
    assert [step[0] for step in steps] == list("01234")
    for _, _, changed, _, ratio, _, _, bus, *_ in steps[1:]:
        assert 0.2 < float(changed.rstrip("%")) < 5
        assert float(ratio.rstrip("x")) > 50
        assert bus == "-" if backend == "auto" else float(bus.rstrip("%")) < 3


@pytest.mark.soak
def test_the_study_finds_dense_sync_and_ours_identical(tmp_path):
    plot = tmp_path / "study.png"
    study = [sys.executable, ROOT / "examples/grpo/study.py", "--steps", "3", "--plot", plot]
    done = subprocess.run(study, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "identical at all 3 steps" in done.stdout
    assert float(done.stdout.split()[-1].removesuffix("x.")) > 10
    assert plot.read_bytes().startswith(b"\x89PNG")
