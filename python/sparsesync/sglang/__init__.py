"""The plug-in that SGLang finds by itself. It does nothing until a follower calls."""

import importlib
import json
from typing import Any

_HANDLER = "sparsesync"
_FRONT_END = "sglang.srt.managers.tokenizer_control_mixin.TokenizerControlMixin"
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_OTHER_WRITERS = ["begin_weight_update", "update_weights_from_disk", "update_weights_from_ipc"]


def _register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    if not hasattr(_messages(), "PluginWeightUpdateReqInput"):
        return  # This SGLang is too old, and the follower has it reload a mirror.
    hooks = {
        "sglang.srt.model_loader.loader._initialize_model": _initialize_model,
        f"{_FRONT_END}.get_internal_state": _announce,
        f"{_FRONT_END}.plugin_weight_update": _ask_replicas,
        f"{_UPDATER}.plugin_weight_update": _ask_ranks,
        f"{_UPDATER}.release_memory_occupation": _release_memory,
        **{f"{_UPDATER}.{name}": _overwrite for name in _OTHER_WRITERS},
    }
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)


def _messages() -> Any:
    return importlib.import_module("sglang.srt.managers.io_struct")


def _reply(answer: object) -> Any:
    return _messages().PluginWeightUpdateReqOutput(success=True, message=json.dumps(answer))


def _initialize_model(original: Any, *arguments: Any, **options: Any) -> Any:
    from sparsesync.sglang._layers import note_layers

    note_layers(model := original(*arguments, **options))
    return model


async def _announce(original: Any, manager: Any) -> Any:
    return [state | {_HANDLER: True} for state in await original(manager)]


async def _ask_replicas(original: Any, manager: Any, message: Any, *more: Any) -> Any:
    """SGLang's own route waits until no request runs, and refuses a server that has replicas."""
    if message.handler != _HANDLER:
        return await original(manager, message, *more)
    ranks = []
    if "request" in message.payload:
        manager.auto_create_handle_loop()
        for reply in await manager.plugin_weight_update_communicator(message):
            if not reply.success:
                return reply
            ranks += json.loads(reply.message)
    return _reply({"ranks": ranks, "is_paused": manager.is_pause})


def _ask_ranks(original: Any, updater: Any, message: Any) -> Any:
    """SGLang's own method needs an open update, which post-processes every layer when it ends."""
    if message.handler != _HANDLER:
        return original(updater, message)
    from sglang.srt.distributed.communication_op import control_request_all_gather_object

    answer: object
    try:
        answer = _rank_of(updater).answer(message.payload)
    except Exception as error:  # It would end the scheduler.
        answer = f"{type(error).__name__}: {error}"
    answers = control_request_all_gather_object(answer)
    if errors := [one for one in answers if isinstance(one, str)]:
        return _messages().PluginWeightUpdateReqOutput(success=False, message=errors[0])
    return _reply(answers)


def _rank_of(updater: Any) -> Any:
    from sparsesync.sglang._rank import SchedulerRank

    if _HANDLER not in updater._plugin_state:
        updater._plugin_state[_HANDLER] = SchedulerRank(updater)
    return updater._plugin_state[_HANDLER]


def _overwrite(original: Any, updater: Any, message: Any) -> Any:
    if _HANDLER in updater._plugin_state:
        _rank_of(updater).rank.forget_weights()
    return original(updater, message)


def _release_memory(original: Any, updater: Any, message: Any) -> Any:
    # Nothing shows whether the weights come back.
    drops_weights = not message.tags or "weights" in message.tags
    return _overwrite(original, updater, message) if drops_weights else original(updater, message)
