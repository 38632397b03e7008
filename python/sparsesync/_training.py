"""What the integrations with trainers share."""

import inspect
from collections.abc import Mapping
from typing import Any

from sparsesync import _core
from sparsesync._options import Path
from sparsesync._publisher import Publisher, Report
from sparsesync._store import open_store

# The default of the setting sync_timeout.
SYNC_SECONDS = 3600


class RunPublisher:
    """The Publisher of one training run.

    `options` are a Publisher's. Without a `base` among them, `dtype` is BF16 by default.
    """

    def __init__(self, store: Path | _core.Store, options: Mapping[str, Any]) -> None:
        inspect.signature(Publisher).bind(store, **options)  # Now, and not when training begins.
        self._store = store
        defaults = {} if options.get("base") is not None else {"dtype": "BF16"}
        self._options: dict[str, Any] = {**defaults, **options}
        self._publisher: Publisher | None = None
        self._has_begun = False

    def open(self, *, is_restart: bool, group: Any = None) -> None:
        """Only a run that has loaded a checkpoint continues a stream, so no new run joins one."""
        if self._publisher is None:
            options = {"resume": is_restart or self._has_begun, "group": group} | self._options
            self._publisher = Publisher(self._store, **options)
            self._has_begun = True

    def publish(self, weights: Any, step: int | None) -> Report | None:
        """None unless it is open."""
        if self._publisher is None:
            return None
        return self._publisher.publish(weights, metadata={} if step is None else {"step": step})

    def close(self) -> None:
        publisher, self._publisher = self._publisher, None
        if publisher is not None:
            publisher.close()


def metrics_of(report: Report) -> dict[str, float]:
    fields = report.as_dict().items()
    return {f"sparsesync/{name}": float(one) for name, one in fields if not isinstance(one, str)}


def take_store(settings: dict[str, Any], place: str) -> _core.Store:
    """Removes `store` and `store_options` from the settings that a trainer has at `place`."""
    if not settings.get("store"):
        raise ValueError(f"sparsesync needs a store. Set {place}.store to a path or a URL.")
    return open_store(settings.pop("store"), **settings.pop("store_options", {}))
