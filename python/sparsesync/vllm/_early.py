"""vLLM 0.24, which verl pins, tells a transfer engine neither its whole config nor its device."""

import functools
import weakref
from typing import Any

_workers: weakref.WeakSet[Any] = weakref.WeakSet()


def note_workers(worker_class: Any) -> None:
    original = worker_class.__init__

    @functools.wraps(original)
    def __init__(worker: Any, *arguments: Any, **options: Any) -> None:
        original(worker, *arguments, **options)
        _workers.add(worker)

    worker_class.__init__ = __init__


def in_full(*arguments: Any) -> tuple[Any, ...]:
    """The config, the device and the model, from what any release passes."""
    if len(arguments) == 3:
        return arguments
    parallel_config, model = arguments
    (worker,) = (one for one in _workers if one.vllm_config.parallel_config is parallel_config)
    return worker.vllm_config, worker.device, model
