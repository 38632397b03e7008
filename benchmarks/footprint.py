"""How much resident memory a stretch of code adds to this process."""

import ctypes
from pathlib import Path


def _status_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def resident_bytes() -> int:
    ctypes.CDLL(None).malloc_trim(0)  # What is free, but still in the heap, is not in use.
    return _status_bytes("VmRSS")


class Footprint:
    def __init__(self) -> None:
        self._start = resident_bytes()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.

    def now(self) -> int:
        return resident_bytes() - self._start

    def peak(self) -> int:
        return _status_bytes("VmHWM") - self._start
