"""NVIDIA's own compiler on the kernels, which needs no GPU."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from registers import load_compiler, measure
from sparsesync import UnsupportedError, _core

# A driver reserves this much for each thread, and finds more only by stopping the device.
STACK_BYTES = 1024


@pytest.mark.slow
@pytest.mark.parametrize(("cuda", "architecture"), [(12, 80), (13, 90), (13, 100)])
def test_every_kernel_compiles_with_no_spills(cuda, architecture):
    # In a process of its own, since a compiler that hangs cannot be interrupted.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        kernels = pool.apply_async(measure, (architecture, cuda)).get(300)
    assert len(kernels) == 10
    for kernel in kernels:
        assert 0 < kernel.registers <= 128
        assert kernel.spilled_bytes == 0
        assert kernel.stack_bytes <= STACK_BYTES


def test_an_unknown_architecture_is_a_reason_and_no_crash():
    with pytest.raises(UnsupportedError, match=r"NVRTC 12\.\d+ cannot compile for sm_100"):
        measure(100, 12)


@pytest.mark.slow
def test_the_first_use_compiles_and_later_processes_use_the_cache_if_it_is_sound(tmp_path):
    """The emulated driver stands in under the real one's name, so that it is given a real image."""
    emulator = Path(_core.__file__).with_name("libsparsesync_emulator.so")
    shutil.copy(emulator, tmp_path / "libcuda.so.1")
    # NVRTC 13 would call into the driver too, for more than the emulated one has.
    script = f"""
import ctypes, sparsesync
ctypes.CDLL({str(load_compiler(12))!r})
sparsesync._core.open_device(0, lambda *_: None)
"""
    environment = os.environ | dict.fromkeys(("LD_LIBRARY_PATH", "XDG_CACHE_HOME"), str(tmp_path))

    def open_device():
        subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=300)

    open_device()
    (cached,) = (tmp_path / "sparsesync").iterdir()
    sound, inode = cached.read_bytes(), cached.stat().st_ino
    open_device()
    assert cached.stat().st_ino == inode
    cached.write_bytes(b"\0" + sound[1:-100])
    open_device()
    assert (cached.read_bytes()[:4], cached.stat().st_size) == (b"\x7fELF", len(sound))
