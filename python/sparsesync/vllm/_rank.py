"""One rank's side of the exchange with src/follow/vllm_server.cc. It needs nothing of vLLM."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from sparsesync._errors import ConflictError, MismatchError, NotFoundError, StoreError
from sparsesync._subscriber import Subscriber, Update
from sparsesync.torch._tracing import Refused

_SECONDS_FOR_STORE_TO_CATCH_UP = 30


class Wanted(NamedTuple):
    version: int | None  # None is the newest.
    digest: str | None


class Rank:
    """Only the engine's own thread calls. `enter_thread` is run first by each thread it starts."""

    def __init__(
        self,
        subscribe: Callable[[], Subscriber],
        *,
        has_replicas: bool = False,
        enter_thread: Callable[[], None] = lambda: None,
    ) -> None:
        self.is_updating = False
        self.is_asleep = False
        self._subscribe, self._subscriber = subscribe, subscribe()
        self._enter_thread, self._has_replicas = enter_thread, has_replicas
        self._job: tuple[Wanted, Future[Update | None]] | None = None
        self._digest = ""
        self._error: BaseException | None = None
        self._commits = 0
        self._is_torn = False

    def status(self, wanted: Wanted | None) -> dict[str, Any]:
        """Starts to prepare `wanted`, and returns at once. It tells of each error once."""
        prepared = wanted.digest if wanted and self._is_prepared(wanted) else ""
        error, self._error = self._error, None
        kind = MismatchError if isinstance(error, MismatchError) else type(error)
        return {
            "has_replicas": self._has_replicas,
            "holds": "" if self._subscriber.version is None else self._digest,
            "prepared": prepared,
            "error": "" if error is None else str(error) or kind.__name__,
            "error_kind": kind.__name__,
            "commits": self._commits,
            "is_torn": self._is_torn,
            "is_updating": self.is_updating,
        }

    def commit(self, wanted: Wanted, *, raises: bool) -> None:
        try:
            job, self._job = self._job, None
            is_ready = job is not None and job[1].exception() is None and job[0] == wanted
            try:
                self._write(job[1].result() if job and is_ready else self._prepare(wanted))
            except (ConflictError, MismatchError) as error:
                if not is_ready or isinstance(error, Refused):
                    raise
                # The weights or the mirror have changed since it was prepared.
                self._write(self._prepare(wanted))
        except Exception as error:
            if raises:
                self.is_updating = False
                raise
            self._error = error

    def yield_weights(self, *, get_them_back: bool) -> None:
        """Comes before vLLM unmaps or overwrites them."""
        job, self._job = self._job, None
        if job is not None:
            job[1].exception()
        if not get_them_back:
            self._subscriber = self._subscribe()

    def _is_prepared(self, wanted: Wanted) -> bool:
        if self._job is None or (self._job[0] != wanted and self._job[1].done()):
            self._job = wanted, Future()
            threading.Thread(target=self._run, args=self._job, daemon=True).start()
        asked, outcome = self._job
        if asked != wanted or not outcome.done():
            return False
        if (error := outcome.exception()) is not None:
            self._job, self._error = None, error
        return error is None

    def _run(self, wanted: Wanted, outcome: Future[Update | None]) -> None:
        try:
            self._enter_thread()
            outcome.set_result(self._prepare(wanted))
        except BaseException as error:
            outcome.set_exception(error)

    def _prepare(self, wanted: Wanted) -> Update | None:
        if self.is_asleep:
            raise StoreError("the engine is asleep, and has no weights to update. Wake it up.")
        subscriber = self._subscriber
        wait = 0 if wanted.version is None else _SECONDS_FOR_STORE_TO_CATCH_UP
        update = subscriber.prepare(version=wanted.version, wait=wait)
        if update is None and (
            subscriber.version is None or wanted.version not in (None, subscriber.version)
        ):
            which = "stream" if wanted.version is None else f"version {wanted.version}"
            raise NotFoundError(f"the server's store has no {which}. Check its configuration.")
        if wanted.digest not in (None, self._digest if update is None else update.digest):
            raise MismatchError(
                f"version {wanted.version} in the server's store is not the follower's. "
                "Give both the same stream."
            )
        return update

    def _write(self, update: Update | None) -> None:
        if update is None:
            return
        was_torn, self._is_torn = self._is_torn, True
        try:
            update.commit()
        except (ConflictError, Refused):
            self._is_torn = was_torn
            raise
        self._digest, self._is_torn = update.digest, False
        self._commits += 1
