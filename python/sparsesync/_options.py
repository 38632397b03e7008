"""Checks of arguments that C++ could only refuse by their type."""

import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

from sparsesync import _core
from sparsesync._dtypes import dtype_name
from sparsesync._hub import find_checkpoint

Path: TypeAlias = str | os.PathLike[str]
Profile: TypeAlias = Literal["smallest", "sliceable"]
Quantize: TypeAlias = Literal["fp8-block", "fp8-block-ue8m0", "fp8-channel", "mxfp8"]
Split: TypeAlias = int | Sequence[int] | Mapping[str, int | Sequence[int]]


def profile_named(name: Profile) -> _core.Profile:
    if name not in _core.Profile.__members__:
        raise ValueError(f"profile must be 'smallest' or 'sliceable', not {name!r}")
    return _core.Profile[name]


def count(name: str, value: int | None) -> int | None:
    if value is not None and not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not a {type(value).__name__}")
    if value is not None and not 0 <= operator.index(value) < 2**64:
        raise ValueError(f"{name} must be a whole number, zero or more, not {value}")
    return value


def size(name: str, value: int | str | None) -> int | None:
    if not isinstance(value, str):
        return count(name, value)
    if (parsed := _core.parse_size(value)) is None:
        raise ValueError(f"{name} must be a size such as 65536, '8MiB' or '1.5 GB', not {value!r}")
    return parsed


def thread_count(threads: int | None) -> int:
    return _core.default_threads() if threads is None else threads


def split_rules(split: Split | None) -> list[tuple[str, int | list[int]]]:
    rules = split if isinstance(split, Mapping) else {} if split is None else {"*": split}
    try:
        return [(str.__str__(pattern), _ways(ways)) for pattern, ways in rules.items()]
    except TypeError:
        raise TypeError(
            "split must be a number of ways, or a mapping from name patterns to such a number or "
            f"to one for each dimension, not {split!r}"
        ) from None


def _ways(ways: Any) -> int | list[int]:
    if isinstance(ways, list | tuple):
        return [_checked_ways(one) for one in ways]
    return _checked_ways(ways)


def _checked_ways(ways: Any) -> int:
    if isinstance(ways, bool):
        raise TypeError
    return max(-(2**31), min(operator.index(ways), 2**31 - 1))


def path(name: str, value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not a {type(value).__name__}")
    return os.path.expanduser(os.fsdecode(value))


def checkpoint(name: str, value: object) -> str | None:
    """A str may also be a Hugging Face Hub id."""
    place = path(name, value)
    return find_checkpoint(place) if place and isinstance(value, str) else place


def cast_dtype(dtype: object) -> str | None:
    if dtype is not None and dtype_name(dtype) is None:
        raise ValueError(f"dtype must be BF16 or F16, not {dtype!r}")
    return None if dtype is None else dtype_name(dtype)
