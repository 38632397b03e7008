import contextlib
import dataclasses
import logging
import pathlib
import sys
import tempfile
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar

from sparsesync import _core, _log
from sparsesync._errors import advise
from sparsesync._metadata import as_json
from sparsesync._options import (
    Path,
    Profile,
    Quantize,
    Split,
    cast_dtype,
    checkpoint,
    count,
    path,
    profile_named,
    size,
    split_rules,
    thread_count,
)
from sparsesync._providers import WeightsView
from sparsesync._ranks import failing_together, join
from sparsesync._store import as_store
from sparsesync._tracker import Tracker
from sparsesync._weights import Weights, checkpoint_folder, located, open_source

_Result = TypeVar("_Result")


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
    backend: str = "host"
    bus_bytes: int = 0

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

    def __await__(self) -> Generator[Any, None, Report]:
        """Cancelling the wait leaves the upload as it is."""
        import asyncio

        while not self.done():
            yield from asyncio.sleep(0.005).__await__()
        return self.result()


class Publisher:
    """Appends versions to a stream. Without a `tracker`, it holds one copy of the weights.

    `base` is a checkpoint that becomes version 0, and sets the names, shapes and dtypes. `resume`
    continues an existing stream and fences out its earlier publisher. With a `group`, every rank
    makes every call, and passes its own shards. `split` says how many ways the workers split
    tensors, so that each of their ranks needs only its share. `quantize` sends the linear layers as
    FP8. docs/python.md has the rest.
    """

    def __init__(
        self,
        store: Path | _core.Store,
        *,
        base: Path | None = None,
        upload_base: bool = True,
        resume: bool = False,
        dtype: object = None,
        quantize: Quantize | None = None,
        quantize_skip: Iterable[str] = (),
        profile: Profile = "smallest",
        split: Split | None = None,
        keep: int | None = None,
        bucket_bytes: int | str | None = None,
        snapshot: Literal["host", "device"] = "host",
        snapshot_dir: Path | None = None,
        group: Any = None,
        tracker: Tracker | None = None,
        threads: int | None = None,
        timeout: float | None = None,
    ) -> None:
        options = _core.PublisherOptions()
        if (ranks := join(group, timeout)) is not None:
            options.group = ranks
        options.base = checkpoint("base", base)
        options.upload_base = bool(upload_base)
        options.resume = bool(resume)
        options.profile = profile_named(profile)
        options.keep = count("keep", keep)
        if snapshot not in ("host", "device"):
            raise ValueError(f"snapshot must be 'host' or 'device', not {snapshot!r}")
        options.snapshot = _core.SnapshotPlace[snapshot]
        options.snapshot_dir = path("snapshot_dir", snapshot_dir)
        options.threads = thread_count(threads)
        for pattern, ways in split_rules(split):
            options.add_split_rule(pattern, ways)
        options.bucket_bytes = size("bucket_bytes", bucket_bytes) or 0
        options.call_on_commit(_note_commit)
        if (name := cast_dtype(dtype)) is not None:
            options.cast_to(name)
        if quantize is not None:
            if quantize not in (names := _core.quantization_names()):
                raise ValueError(f"quantize must be one of {names}, not {quantize!r}")
            options.quantize_as(quantize)
        if isinstance(quantize_skip, str):
            raise TypeError(f"quantize_skip must be a list, such as [{quantize_skip!r}]")
        options.quantize_skip = list(quantize_skip)
        if isinstance(tracker, Tracker):
            options.tracker = tracker._core
        elif tracker is not None:
            raise TypeError(f"tracker must be a sparsesync.Tracker, not {tracker!r}")
        self._group, self._threads = group, options.threads
        self._stamped: tuple[object, dict[str, Any]] = (None, {})
        self._core = _core.Publisher(as_store(store), options, timeout)
        _close_at_exit(self)
        self._advise(stacklevel=3)

    def publish(
        self,
        weights: Weights,
        *,
        metadata: Mapping[str, Any] | None = None,
        full: bool = False,
        timeout: float | None = None,
    ) -> Report:
        """Returns once the version is committed. After a failure, the next carries the change."""
        return _report_from(self._send(self._core.publish, weights, metadata, bool(full), timeout))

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
        pending = self._send(self._core.publish_async, weights, metadata, bool(full), timeout)
        return PendingPublish(pending, self)

    def close(self, timeout: float | None = None) -> None:
        """Waits for uploads, and frees the copy of the weights."""
        self._core.close(timeout)

    def __enter__(self) -> "Publisher":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(
        self,
        send: Callable[[_core.Source, str, bool, Path | None, float | None], _Result],
        weights: Weights,
        metadata: Mapping[str, Any] | None,
        full: bool,
        timeout: float | None,
    ) -> _Result:
        with contextlib.ExitStack() as stack:
            with failing_together(
                self._group, lambda failed: send(failed, "{}", full, None, timeout)
            ):
                source, text, folder = stack.enter_context(
                    self._request(weights, metadata, timeout)
                )
            result = send(source, text, full, folder, timeout)
        self._advise(stacklevel=4)
        return result

    def _advise(self, stacklevel: int) -> None:
        for text in self._core.take_advice():
            advise(text, stacklevel)

    @contextlib.contextmanager
    def _request(
        self, weights: Weights, metadata: Mapping[str, Any] | None, timeout: float | None
    ) -> Iterator[tuple[_core.Source, str, Path | None]]:
        if not isinstance(metadata, Mapping | None):
            raise TypeError(f"metadata must be a mapping, not a {type(metadata).__name__}")
        if not isinstance(weights, WeightsView):
            text = as_json(metadata or {})
            weights = located(weights)
            yield open_source(weights), text, checkpoint_folder(weights)
            return
        weights.begin_read(self._group)
        if self._stamped[0] != weights.identity:
            self._stamped = weights.identity, weights.stamp(self._group, self._threads, timeout)
        stamp = self._stamped[1]
        if taken := stamp.keys() & (metadata or {}).keys():
            raise ValueError(f"the weights put {min(taken)!r} in the metadata. Use another key.")
        with tempfile.TemporaryDirectory() as folder:
            for name, content in weights.side_files().items():
                pathlib.Path(folder, name).write_text(content)
            text = as_json({**(metadata or {}), **stamp})
            yield open_source(weights), text, folder


def _close_at_exit(publisher: Publisher) -> None:
    """Without it, a process that ends after publish_async would lose the version in silence."""
    close = weakref.finalize(publisher, publisher._core.close, None)
    # A child of multiprocessing ends without running what atexit has.
    if (util := sys.modules.get("multiprocessing.util")) is not None:
        util.Finalize(publisher, close, exitpriority=0)


def _note_commit(fields: dict[str, Any]) -> None:
    text = (
        "published version %(version)d: %(changed)d elements changed, %(bytes)d bytes, "
        "encode %(encode_seconds).3f s, upload %(upload_seconds).3f s"
    )
    if fields["warning"]:
        text += ". Its upkeep failed: %(warning)s"
    _log.note("published", text, fields, logging.WARNING if fields["warning"] else logging.INFO)


def _report_from(fields: dict[str, Any]) -> Report:
    if warning := fields.pop("warning"):
        message = f"version {fields['version']} is committed, but upkeep failed: {warning}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return Report(**fields)
