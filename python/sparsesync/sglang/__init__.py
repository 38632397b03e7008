"""The plug-in that SGLang finds by itself. It does nothing until a follower calls."""

import importlib
import importlib.util
from typing import Any

from sparsesync.sglang import _early
from sparsesync.sglang._handler import HANDLER, ask_ranks, ask_replicas, forget_weights

_MANAGERS = "sglang.srt.managers"
_FRONT_END = f"{_MANAGERS}.tokenizer_control_mixin.TokenizerControlMixin"
_OTHER_WRITERS = [
    "begin_weight_update",
    *(f"update_weights_from_{source}" for source in ("disk", "distributed", "ipc", "tensor")),
]


def _register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    module, name = "scheduler_update_weights_mixin", "SchedulerUpdateWeightsMixin"
    if importlib.util.find_spec(f"{_MANAGERS}.{module}") is None:
        module, name = "scheduler_components.weight_updater", "SchedulerWeightUpdaterManager"
    updater = f"{_MANAGERS}.{module}.{name}"
    methods = dir(getattr(importlib.import_module(f"{_MANAGERS}.{module}"), name))
    hooks: dict[str, Any] = {
        "sglang.srt.model_loader.loader._initialize_model": _initialize_model,
        f"{_FRONT_END}.get_internal_state": _announce,
        f"{updater}.release_memory_occupation": _release_memory,
        **{f"{updater}.{name}": _overwrite for name in _OTHER_WRITERS if name in methods},
    }
    if "plugin_weight_update" in methods:
        hooks[f"{_FRONT_END}.plugin_weight_update"] = _ask_replicas
        hooks[f"{updater}.plugin_weight_update"] = _ask_ranks
    else:
        hooks[f"{_FRONT_END}.init_communicators"] = _early.add_route
        hooks[f"{updater}.{_early.CARRIER}"] = _early.unpack
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)


def _output() -> Any:
    return importlib.import_module(f"{_MANAGERS}.io_struct").PluginWeightUpdateReqOutput


def _initialize_model(original: Any, *arguments: Any, **options: Any) -> Any:
    from sparsesync.sglang._layers import note_layers

    note_layers(model := original(*arguments, **options))
    return model


async def _announce(original: Any, manager: Any) -> Any:
    return [state | {HANDLER: True} for state in await original(manager)]


async def _ask_replicas(original: Any, manager: Any, message: Any, *more: Any) -> Any:
    """SGLang's own route waits until no request runs, and refuses a server that has replicas."""
    if message.handler != HANDLER:
        return await original(manager, message, *more)
    send = manager.plugin_weight_update_communicator
    return _output()(**await ask_replicas(manager, message.payload, lambda _: send(message)))


def _ask_ranks(original: Any, updater: Any, message: Any) -> Any:
    """SGLang's own method needs an open update, which post-processes every layer when it ends."""
    if message.handler != HANDLER:
        return original(updater, message)
    from sparsesync.sglang._scheduler import Scheduler

    return _output()(**ask_ranks(Scheduler(updater), message.payload))


def _overwrite(original: Any, updater: Any, message: Any) -> Any:
    forget_weights(updater)
    return original(updater, message)


def _release_memory(original: Any, updater: Any, message: Any) -> Any:
    # Nothing shows whether the weights come back.
    drops_weights = not message.tags or "weights" in message.tags
    return _overwrite(original, updater, message) if drops_weights else original(updater, message)
