"""Each CUDA kernel's registers and memory, as the compiler reports them. It needs no GPU."""

import argparse
import ctypes
import re
import sys
from pathlib import Path
from typing import NamedTuple

from sparsesync import _core


class Kernel(NamedTuple):
    name: str
    registers: int
    shared_bytes: int
    stack_bytes: int
    spilled_bytes: int  # With those of the functions that it calls.


def load_compiler(cuda: int) -> Path | None:
    """From one of NVIDIA's wheels. With none, the library path must have it."""
    for folder in sys.path:
        for path in Path(folder).glob(f"nvidia/*/lib/libnvrtc.so.{cuda}"):
            ctypes.CDLL(str(path))
            return path
    return None


def measure(architecture: int, cuda: int) -> list[Kernel]:
    load_compiler(cuda)
    log, shared_bytes = _core.compile_kernels(architecture, cuda)
    kernels = []
    for section in log.split("Compiling entry function '")[1:]:
        name = section.partition("'")[0]
        (registers,), stacks, spills = (
            list(map(int, re.findall(pattern, section)))
            for pattern in (r"(\d+) registers", r"(\d+) bytes stack", r"(\d+) bytes spill stores")
        )
        kernels.append(Kernel(name, registers, shared_bytes[name], sum(stacks), sum(spills)))
    return sorted(kernels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", type=int, nargs="*", default=[80, 90, 100])
    parser.add_argument("--cuda", type=int, default=13, help="the major version of NVRTC")
    options = parser.parse_args()
    row = "{:<8}{:<16}{:>10}{:>14}{:>13}{:>15}"
    print(row.format("", "kernel", "registers", "shared bytes", "stack bytes", "spilled bytes"))
    for architecture in options.architectures:
        for kernel in measure(architecture, options.cuda):
            print(row.format(f"sm_{architecture}", *kernel))


if __name__ == "__main__":
    main()
