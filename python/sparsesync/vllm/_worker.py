"""What the plug-in adds to vLLM's worker class, in a process that has selected it.

Trainers need worker_extension_cls for themselves, and a transfer engine is told of nothing else.
"""

import functools
import json
import pkgutil
from collections.abc import Callable
from typing import Any

from sparsesync import _errors
from sparsesync.adapters import EngineRank

_TAGS = {"weights", "kv_cache"}


class WorkerRank:
    """An EngineRank in vLLM's terms. It needs nothing of vLLM."""

    def __init__(
        self,
        rank: EngineRank,
        *,
        has_replicas: bool = False,
        after_commit: Callable[[], object] = lambda: None,
    ) -> None:
        self.rank, self._has_replicas, self._after_commit = rank, has_replicas, after_commit
        self.unmapped: set[str] = set()
        self.worker: Any = None  # Known from its first call on.

    def ask(self, **request: Any) -> dict[str, Any]:
        status: dict[str, Any] = json.loads(self.rank.answer(json.dumps(request)))
        if request.get("commits"):
            self._after_commit()
        return status | {"has_replicas": self._has_replicas}

    def commit(self, version: int | None, digest: str | None, *, raises: bool) -> None:
        if self.ask(version=version, digest=digest, commits=True)["error"] and raises:
            self.ask(is_updating=False)  # As vLLM does after an error.
            status = self.ask()
            raise getattr(_errors, status["error_kind"], ValueError)(status["error"])

    def set_unmapped(self, tags: set[str]) -> None:
        self.unmapped = tags
        self.rank.set_memory(
            "no_weights" if "weights" in tags else "weights_only" if tags else "all"
        )


def add_hooks(worker_class: str | type) -> None:
    worker: Any = (
        pkgutil.resolve_name(worker_class) if isinstance(worker_class, str) else worker_class
    )
    if hasattr(worker, "sparsesync"):
        return
    worker.sparsesync = _status  # For /collective_rpc.
    hooks: dict[str, Callable[..., Any]] = {
        "start_weight_update": _start_weight_update,
        "sleep": _sleep,
        "discard": _discard,
        "wake_up": _wake_up,
        "reload_weights": _overwrite,
        "reset_weights": _overwrite,
    }
    for name, hook in hooks.items():
        if hasattr(worker, name):
            setattr(worker, name, functools.partialmethod(hook, getattr(worker, name)))


def _rank_of(worker: Any) -> WorkerRank:
    rank: WorkerRank = worker.weight_transfer_engine.rank
    return rank


def _status(worker: Any, request: str) -> dict[str, Any]:
    _rank_of(worker).worker = worker
    return _rank_of(worker).ask(**json.loads(request))


def _start_weight_update(worker: Any, original: Any, *arguments: Any, **options: Any) -> Any:
    _rank_of(worker).worker = worker
    return original(worker, *arguments, **options)


def _sleep(worker: Any, original: Any, level: int = 1, *more: Any, **options: Any) -> Any:
    if level >= 2:
        _rank_of(worker).rank.forget_weights()
    _rank_of(worker).set_unmapped(_TAGS)
    return original(worker, level, *more, **options)


def _discard(worker: Any, original: Any, tags: Any, *more: Any, **options: Any) -> Any:
    if "weights" in tags:
        _rank_of(worker).rank.forget_weights()
    _rank_of(worker).set_unmapped(_rank_of(worker).unmapped.union(tags))
    return original(worker, tags, *more, **options)


def _wake_up(worker: Any, original: Any, tags: Any = None, *more: Any, **options: Any) -> Any:
    result = original(worker, tags, *more, **options)
    _rank_of(worker).set_unmapped(set() if tags is None else _rank_of(worker).unmapped - set(tags))
    return result


def _overwrite(worker: Any, original: Any, *arguments: Any, **options: Any) -> Any:
    _rank_of(worker).rank.forget_weights()
    return original(worker, *arguments, **options)
