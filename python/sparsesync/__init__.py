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
from sparsesync._mirror import Mirror
from sparsesync._publisher import PendingPublish, Publisher, Report
from sparsesync._store import open_store
from sparsesync._stream import Audit, Stream, VersionInfo
from sparsesync._subscriber import Subscriber
from sparsesync._tracker import Tracker
from sparsesync._update import Update, UpdateInfo

__all__ = [
    "Audit",
    "ConflictError",
    "CorruptError",
    "Error",
    "Follower",
    "Mirror",
    "MismatchError",
    "NotFoundError",
    "PendingPublish",
    "Publisher",
    "Report",
    "Shard",
    "Store",
    "StoreError",
    "Stream",
    "Subscriber",
    "TimeoutError",
    "Tracker",
    "UnsupportedError",
    "Update",
    "UpdateInfo",
    "VersionInfo",
    "__version__",
    "apply",
    "diff",
    "digest",
    "open_store",
]
