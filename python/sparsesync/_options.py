"""Checks of arguments that C++ could only refuse by their type."""

import operator
import os
from typing import Literal, TypeAlias

from sparsesync import _core
from sparsesync._dtypes import dtype_name

Path: TypeAlias = str | os.PathLike[str]
Profile: TypeAlias = Literal["smallest", "sliceable"]


def profile_named(name: Profile) -> _core.Profile:
    if name not in _core.Profile.__members__:
        raise ValueError(f"profile must be 'smallest' or 'sliceable', not {name!r}")
    return _core.Profile[name]


def count(name: str, value: int | None) -> int | None:
    if value is not None and not 0 <= operator.index(value) < 2**64:
        raise ValueError(f"{name} must be a whole number, zero or more, not {value}")
    return value


def path(name: str, value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not a {type(value).__name__}")
    return os.path.expanduser(os.fsdecode(value))


def cast_dtype(dtype: object) -> str | None:
    if dtype is not None and dtype_name(dtype) is None:
        raise ValueError(f"dtype must be BF16 or F16, not {dtype!r}")
    return None if dtype is None else dtype_name(dtype)
