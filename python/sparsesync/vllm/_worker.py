"""What the plug-in adds to vLLM's worker class, in a process that has selected it.

Trainers need worker_extension_cls for themselves, and a transfer engine is told of nothing else.
"""

import functools
import json
import pkgutil
from typing import Any

from sparsesync.vllm._rank import Rank, Wanted


def add_hooks(worker_class: str | type) -> None:
    worker: Any = (
        pkgutil.resolve_name(worker_class) if isinstance(worker_class, str) else worker_class
    )
    if hasattr(worker, "sparsesync"):
        return
    worker.sparsesync = _status  # For /collective_rpc.
    for hook in (_sleep, _wake_up, _reload_weights):
        name = hook.__name__.removeprefix("_")
        if hasattr(worker, name):
            setattr(worker, name, functools.partialmethod(hook, getattr(worker, name)))


def _rank_of(worker: Any) -> Rank:
    rank: Rank = worker.weight_transfer_engine.rank
    return rank


def _status(worker: Any, request: str) -> dict[str, Any]:
    asked = json.loads(request)
    return _rank_of(worker).status(Wanted(asked["version"], asked["digest"]) if asked else None)


def _sleep(worker: Any, original: Any, level: int = 1, *more: Any, **options: Any) -> Any:
    # Reading memory that it has unmapped would end the process.
    _rank_of(worker).yield_weights(get_them_back=level < 2)
    _rank_of(worker).is_asleep = True
    return original(worker, level, *more, **options)


def _wake_up(worker: Any, original: Any, tags: Any = None, *more: Any, **options: Any) -> Any:
    result = original(worker, tags, *more, **options)
    if tags is None or "weights" in tags:
        _rank_of(worker).is_asleep = False
    return result


def _reload_weights(worker: Any, original: Any, *arguments: Any, **options: Any) -> Any:
    _rank_of(worker).yield_weights(get_them_back=False)
    return original(worker, *arguments, **options)
