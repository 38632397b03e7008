"""The machine's limits: reading one copy of a model, and reading two."""

import ctypes
import functools
import operator
import sys
from pathlib import Path

import numpy as np

from baselines import for_each_tensor
from data import Weights, bits_of
from timing import Timings

LIBRARY = Path(__file__).resolve().parents[1] / "build/release/libread_limit.so"


class Reader:
    """Reads the copies in whichever way is fastest here. Tensors are multiples of 256 bytes."""

    def __init__(self, *copies: Weights) -> None:
        library = ctypes.CDLL(LIBRARY)
        library.read_arrays.argtypes = [ctypes.c_size_t, *[ctypes.c_void_p] * 2, ctypes.c_size_t]
        library.read_arrays.restype = ctypes.c_uint64
        self._read_arrays, self._copies = library.read_arrays, copies
        words = (bits_of(array).view("u8") for copy in copies for array in copy.values())
        self._wanted = functools.reduce(
            operator.xor, (int(np.bitwise_xor.reduce(w)) for w in words)
        )
        timings, ways = Timings(), range(library.count_ways())
        for _ in range(5):
            for self._way in ways:
                timings.run(self._way, self.read, 1)
        self._way = min(ways, key=timings.seconds)

    def read(self, threads: int) -> None:
        def read_one(name: str) -> int:
            one, *two = (copy[name] for copy in self._copies)
            second = two[0].ctypes.data if two else None
            return self._read_arrays(self._way, one.ctypes.data, second, one.nbytes)

        found = for_each_tensor(read_one, self._copies[0], threads)
        if functools.reduce(operator.xor, found) != self._wanted:
            sys.exit("a read left out some of the bytes")
