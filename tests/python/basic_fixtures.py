"""The fixtures that need no service. The GPU kit has only these."""

import pytest

from sparsesync import _arrays

_CUDA, _MOVED_CUDA = (pytest.param(kind, marks=pytest.mark.gpu) for kind in ("cuda", "moved-cuda"))
COMPUTING = ["emulated", _CUDA]
MOVED = ["moved-cpu", _MOVED_CUDA]

when_computing = pytest.mark.parametrize("device", COMPUTING, indirect=True)
when_moved = pytest.mark.parametrize("device", MOVED, indirect=True)
on_gpu = pytest.mark.parametrize("device", [_CUDA, _MOVED_CUDA], indirect=True)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture(params=COMPUTING + MOVED)
def device(request, monkeypatch):
    """Where to put tensors. Moved ones are copied to the host, as when the back end cannot run."""
    kind = request.param
    monkeypatch.setenv("SPARSESYNC_BACKEND", kind if kind in ("emulated", "cuda") else "host")
    if kind in ("emulated", "moved-cpu"):
        monkeypatch.setattr(_arrays, "_device_number", lambda name, _: int("host" not in name))
    return "cuda" if kind.endswith("cuda") else "cpu"
