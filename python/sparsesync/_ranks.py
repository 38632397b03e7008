"""The ranks that make a call together."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from sparsesync import _core


def join(group: Any, timeout: float | None) -> _core.Group | None:
    """Collective."""
    if group is None:
        return None
    from sparsesync.torch._group import Exchange

    return _core.open_group(Exchange(group, timeout))


@contextlib.contextmanager
def failing_together(group: Any, call: Callable[[_core.Source], object]) -> Iterator[None]:
    """Surrounds the preparation for a collective call, which the other ranks are waiting in."""
    try:
        yield
    except Exception as error:
        if group is not None:
            with contextlib.suppress(Exception):
                call(_core.failed_source(f"{type(error).__name__}: {error}"))
        raise
