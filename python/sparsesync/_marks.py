"""Tells quickly whether many arrays still lie where they did."""

import operator
import sys
from collections.abc import Collection
from typing import Any

from sparsesync._arrays import Shard

_NUMPY_MARKS = tuple(map(operator.attrgetter, ("shape", "strides", "dtype", "flags.writeable")))
_TORCH_MARKS = (
    operator.methodcaller("data_ptr"),
    operator.methodcaller("stride"),
    operator.attrgetter("shape"),
    operator.attrgetter("dtype"),
)


class Marks:
    """Of named arrays. Looking at each in a Python loop would take longer than copying it."""

    def __init__(self, names: Collection[str], values: Collection[Any]) -> None:
        self._names, self._values = list(names), list(values)
        arrays = [value.array if type(value) is Shard else value for value in self._values]
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        tensor_types = (torch.Tensor, torch.nn.Parameter) if torch else ()
        self._tensors = [array for array in arrays if type(array) in tensor_types]
        self._arrays = [array for array in arrays if numpy and type(array) is numpy.ndarray]
        self._knows_all = len(self._tensors) + len(self._arrays) == len(arrays)
        self._marks = [[*map(mark, some)] for mark, some in self._checks()]

    def hold_for(self, names: Collection[str], values: Collection[Any]) -> bool:
        """False also if there is a kind of array that it cannot tell about."""
        return (
            self._knows_all
            and list(names) == self._names
            and all(map(operator.is_, values, self._values))
            and all(
                all(map(operator.eq, map(mark, some), marks))
                for (mark, some), marks in zip(self._checks(), self._marks, strict=True)
            )
        )

    def _checks(self) -> list[tuple[Any, list[Any]]]:
        return [(mark, self._arrays) for mark in _NUMPY_MARKS] + [
            (mark, self._tensors) for mark in _TORCH_MARKS
        ]
