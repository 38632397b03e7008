import dataclasses
import json
import os
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

from sparsesync import _core
from sparsesync._dtypes import dtype_name
from sparsesync._options import Profile, count, path, profile_named
from sparsesync._store import as_store
from sparsesync._weights import Path, Weights, open_source


@dataclasses.dataclass(frozen=True)
class Report:
    """A committed version."""

    version: int
    digest: str
    full: bool
    changed: int
    elements: int
    bytes: int
    dense_bytes: int
    anchor_bytes: int
    encode_seconds: float
    upload_seconds: float

    def as_dict(self) -> dict[str, int | float | str]:
        """The fields, and two ratios of them, flat for loggers."""
        return dataclasses.asdict(self) | {
            "changed_share": self.changed / max(self.elements, 1),
            "ratio_to_dense": self.dense_bytes / self.bytes,
        }


class PendingPublish:
    """A version on its way to the store."""

    def __init__(self, pending: _core.PendingPublish, publisher: "Publisher") -> None:
        self._pending = pending
        self._publisher = publisher  # Dropping the publisher would wait for the upload.

    def done(self) -> bool:
        return self._pending.done()

    def result(self, timeout: float | None = None) -> Report:
        """Waits for the commit, and raises what made it fail."""
        return _report_from(self._pending.result(timeout))


class Publisher:
    """Appends versions to a stream. It holds one copy of the weights.

    `base` is a checkpoint that becomes version 0, and sets the names, shapes and dtypes. `resume`
    continues an existing stream and fences out its earlier publisher. docs/library.md has the rest.
    """

    def __init__(
        self,
        store: Path | _core.Store,
        *,
        base: Path | None = None,
        upload_base: bool = True,
        resume: bool = False,
        dtype: object = None,
        profile: Profile = "smallest",
        keep: int | None = None,
        bucket_bytes: int | None = None,
        snapshot_dir: Path | None = None,
        threads: int = 1,
        timeout: float | None = None,
    ) -> None:
        options = _core.PublisherOptions()
        options.base = path("base", base)
        options.upload_base = bool(upload_base)
        options.resume = bool(resume)
        options.profile = profile_named(profile)
        options.keep = count("keep", keep)
        options.snapshot_dir = path("snapshot_dir", snapshot_dir)
        options.threads = threads
        if (size := count("bucket_bytes", bucket_bytes)) is not None:
            options.bucket_bytes = size
        if dtype is not None:
            if (name := dtype_name(dtype)) is None:
                raise ValueError(f"dtype must be BF16 or F16, not {dtype!r}")
            options.cast_to(name)
        self._core = _core.Publisher(as_store(store), options, timeout)
        # Without it, a script that ends after publish_async would lose the version in silence.
        weakref.finalize(self, self._core.close, None)

    def publish(
        self,
        weights: Weights,
        *,
        metadata: Mapping[str, Any] | None = None,
        full: bool = False,
        timeout: float | None = None,
    ) -> Report:
        """Returns once the version is committed. After a failure, the next carries the change."""
        return _report_from(self._core.publish(*_request(weights, metadata, full), timeout))

    def publish_async(
        self,
        weights: Weights,
        *,
        metadata: Mapping[str, Any] | None = None,
        full: bool = False,
        timeout: float | None = None,
    ) -> PendingPublish:
        """Returns once the weights have been read, and blocks while two versions are in flight.

        A failure that result() has not raised is raised by the next publish, or by close().
        """
        pending = self._core.publish_async(*_request(weights, metadata, full), timeout)
        return PendingPublish(pending, self)

    def close(self, timeout: float | None = None) -> None:
        """Waits for uploads, and frees the copy of the weights."""
        self._core.close(timeout)

    def __enter__(self) -> "Publisher":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _request(
    weights: Weights, metadata: Mapping[str, Any] | None, full: bool
) -> tuple[_core.Source, str, bool, Path | None]:
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"metadata must be a mapping, not a {type(metadata).__name__}")
    try:
        text = json.dumps(
            {**(metadata or {})}, allow_nan=False, default=_plain, separators=(",", ":")
        )
    except ValueError as error:
        raise ValueError(
            f"metadata must be JSON, which has no NaN or infinity: {metadata}"
        ) from error
    folder = weights if isinstance(weights, str | os.PathLike) and os.path.isdir(weights) else None
    return open_source(weights), text, bool(full), folder


def _plain(value: Any) -> object:
    if not hasattr(value, "tolist"):
        raise TypeError(f"metadata must be JSON, which has no {type(value).__name__}")
    return value.tolist()


def _report_from(fields: dict[str, Any]) -> Report:
    if warning := fields.pop("warning"):
        message = f"version {fields['version']} is committed, but upkeep failed: {warning}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return Report(**fields)
