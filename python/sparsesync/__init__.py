"""Sends only the weights that changed from a trainer to its rollout workers, bit for bit."""

from sparsesync._arrays import Shard
from sparsesync._core import Store, __version__
from sparsesync._delta import apply, diff, digest
from sparsesync._errors import (
    ConflictError,
    CorruptError,
    Error,
    MismatchError,
    NotFoundError,
    StoreError,
    TimeoutError,
    UnsupportedError,
)
from sparsesync._follower import Follower
from sparsesync._publisher import PendingPublish, Publisher, Report
from sparsesync._store import open_store
from sparsesync._subscriber import Subscriber, Update
from sparsesync._tracker import Tracker

__all__ = [
    "ConflictError",
    "CorruptError",
    "Error",
    "Follower",
    "MismatchError",
    "NotFoundError",
    "PendingPublish",
    "Publisher",
    "Report",
    "Shard",
    "Store",
    "StoreError",
    "Subscriber",
    "TimeoutError",
    "Tracker",
    "UnsupportedError",
    "Update",
    "__version__",
    "apply",
    "diff",
    "digest",
    "open_store",
]
