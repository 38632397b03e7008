"""Opens the CUDA back end on a tensor's device, with memory from PyTorch's allocator."""

import contextlib
import ctypes
import warnings
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from sparsesync import _core
from sparsesync._errors import UnsupportedError

_Choice = _core.BackendChoice
_warned: set[str] = set()


def open_backend(device: Any) -> _core.Device | None:
    """None if the host is to compute on the device's tensors."""
    choice = _core.backend_choice()
    if choice == _Choice.host or device.type != ("cpu" if choice == _Choice.emulated else "cuda"):
        return None
    _load_emulator() if choice == _Choice.emulated else _load_compiler()
    try:
        return _core.open_device(device.index or 0, partial(_allocate, device))
    except UnsupportedError as error:
        if choice != _Choice.auto:
            raise
        if str(error) not in _warned:
            _warned.add(str(error))
            warnings.warn(
                f"{error} Its tensors are copied to the host instead, which is slower. Set "
                "SPARSESYNC_BACKEND=host to choose that.",
                RuntimeWarning,
                stacklevel=1,
            )
        return None


def _allocate(device: Any, size: int, stream: int) -> Any:
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            # The allocator hands out memory that work on this stream may still be using.
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(stream, device)))
        try:
            return torch.empty(size, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:
            return None


@cache
def _load_compiler() -> None:
    """PyTorch's wheels bring an NVRTC that suits them, in a folder that is on no library path."""
    major = str(torch.version.cuda).partition(".")[0]
    for path in Path(torch.__file__).parents[1].glob(f"nvidia/*/lib/libnvrtc.so.{major}"):
        with contextlib.suppress(OSError):  # The back end then says that it is missing.
            ctypes.CDLL(str(path))


@cache
def _load_emulator() -> None:
    path = Path(_core.__file__).with_name("libsparsesync_emulator.so")
    if not path.exists():
        raise UnsupportedError(
            "SPARSESYNC_BACKEND is 'emulated', but only the build of `make setup` has the emulated "
            "driver. Unset the variable."
        )
    ctypes.CDLL(str(path)).sparsesync_share_host_memory()
