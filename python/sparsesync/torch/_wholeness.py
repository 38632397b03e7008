"""A module's own tensors, and the refusal of one for which they are not all it computes with."""

import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from sparsesync import _core
from sparsesync._arrays import require_gathered
from sparsesync._errors import UnsupportedError


def own_tensors(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    # Not state_dict(): its hooks may return copies, and a patch to a copy is lost.
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield prefix + name, tensor


def require_whole(module: Any, path: str, *, takes_flat_ranges: bool = False) -> None:
    """Of one module, without its children."""
    kind: type = type(module)
    if not _is_special(kind):
        return
    what = f"{path!r}, a {type(module).__name__}," if path else f"the {type(module).__name__}"
    if _is_fsdp1(type(module)) and not takes_flat_ranges:
        _require_summoned(module, what)
    elif _is_megatron(type(module)):
        _require_unsplit(module, what)
    if hidden := _other_state(module):
        raise UnsupportedError(
            f"{what} keeps {_core.quote_some(hidden)} outside its parameters and buffers, where no "
            "update would reach it. Publish its saved checkpoints and pull them, or sync only an "
            "adapter. If that state never changes, pass a dict of the other tensors."
        )


def require_no_flat_pieces(root: Any) -> None:
    for module in root.modules() if "torch.distributed.fsdp" in sys.modules else ():
        if _is_fsdp1(type(module)):
            _require_summoned(module, "the model")
    for name, parameter in root.named_parameters() if "deepspeed" in sys.modules else ():
        require_gathered(name, parameter)


@cache
def _is_special(kind: type[Any]) -> bool:
    plain = torch.nn.Module
    return (
        kind._save_to_state_dict is not plain._save_to_state_dict
        or kind.get_extra_state is not plain.get_extra_state
        or _is_fsdp1(kind)
        or _is_megatron(kind)
    )


def _is_fsdp1(kind: type[Any]) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and issubclass(kind, fsdp.FullyShardedDataParallel)


def _is_megatron(kind: type[Any]) -> bool:
    return any(base.__module__.startswith("megatron.core.") for base in kind.__mro__)


def _require_summoned(module: Any, what: str) -> None:
    handle = module._handle
    if handle is None or module.training_state.name == "SUMMON_FULL_PARAMS":
        return
    if handle.uses_sharded_strategy or not module._use_orig_params:
        raise UnsupportedError(
            f"{what} holds flat pieces of its weights, which cannot be patched or used with LoRA. "
            "Use FSDP2 (fully_shard) with a group, or call within "
            "FullyShardedDataParallel.summon_full_params(model)."
        )


def _require_unsplit(module: Any, what: str) -> None:
    config = getattr(module, "config", None)
    for kind in ("tensor_model", "pipeline_model", "expert_model", "expert_tensor"):
        if (ways := getattr(config, f"{kind}_parallel_size", None) or 1) > 1:
            raise UnsupportedError(
                f"{what} holds only this rank's part of the model, since {kind}_parallel_size is "
                f"{ways}. Pass sparsesync.megatron.weights(model, config), with a group."
            )


def _other_state(module: Any) -> list[str]:
    saved: dict[str, Any] = {}
    module._save_to_state_dict(saved, "", True)
    own = module._parameters.keys() | module._buffers.keys()
    return [name for name, value in saved.items() if name not in own and _holds_values(value)]


def _holds_values(state: object) -> bool:
    """Names and counts are no weights, nor is the empty tensor that Transformer Engine saves."""
    if isinstance(state, dict):
        return any(map(_holds_values, state.values()))
    if isinstance(state, list | tuple):
        return any(map(_holds_values, state))
    if isinstance(state, torch.Tensor):
        return bool(state.numel())
    return not isinstance(state, str | int | torch.dtype | None)
