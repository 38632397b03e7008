from typing import Any

from sparsesync import _core
from sparsesync._options import Profile, cast_dtype, profile_named, thread_count
from sparsesync._providers import WeightsView
from sparsesync._ranks import failing_together, join
from sparsesync._weights import LiveTarget, MutableWeights, Weights, open_source


def digest(
    weights: Weights,
    *,
    dtype: object = None,
    group: Any = None,
    threads: int | None = None,
    timeout: float | None = None,
) -> str:
    """32 hex digits, the same for any sharding, file split or order.

    `dtype` and `group` are as for a Publisher.
    """
    ranks, name = join(group, timeout), cast_dtype(dtype)

    def of(source: _core.Source) -> str:
        return _core.digest(source, ranks, name, thread_count(threads), timeout)

    with failing_together(group, of):
        if isinstance(weights, WeightsView):
            weights.begin_read(group)
        source = open_source(weights)
    return of(source)


def diff(
    old: Weights,
    new: Weights,
    *,
    threads: int | None = None,
    profile: Profile = "smallest",
    timeout: float | None = None,
) -> bytes:
    """The delta between two sets of weights that have the same names, dtypes and shapes."""
    return _core.diff(
        open_source(old), open_source(new), profile_named(profile), thread_count(threads), timeout
    )


def apply(
    weights: MutableWeights,
    delta: bytes | bytearray | memoryview,
    *,
    threads: int | None = None,
    timeout: float | None = None,
) -> None:
    """Patches the weights in place. A wrong base or a damaged delta changes nothing."""
    if not isinstance(delta, bytes | bytearray | memoryview):
        raise TypeError(f"delta must be the bytes that diff gave, not a {type(delta).__name__}")
    target = LiveTarget(weights)
    # bytes() copies a buffer that can change, so that what is verified is what is applied.
    _core.apply(target.core, bytes(delta), thread_count(threads), timeout)
