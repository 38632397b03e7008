"""This backend's settings, and those of verl's that would defeat it."""

from typing import Any

from omegaconf import OmegaConf

from sparsesync._errors import UnsupportedError

BACKEND = "sparsesync"
_ROLLOUT = "actor_rollout_ref.rollout"
PLACE = f"{_ROLLOUT}.checkpoint_engine.engine_kwargs.{BACKEND}"
SEPARATE = (
    "sparsesync updates only rollout replicas that have GPUs of their own. Set "
    "trainer.v1.trainer_mode=separate_async, or checkpoint_engine.backend=naive."
)


def plain(settings: Any) -> dict[str, Any]:
    nested = OmegaConf.create(dict(settings), flags={"allow_objects": True})
    return dict(OmegaConf.to_container(nested, resolve=True))


def require_drivable(replica: Any, settings: dict[str, Any]) -> None:
    config = replica.config
    if replica.rollout_mode.value != "standalone":
        raise UnsupportedError(SEPARATE)
    if config.name not in ("vllm", "sglang"):
        raise UnsupportedError(f"sparsesync cannot drive {config.name}. Set {_ROLLOUT}.name=vllm.")
    if config.disaggregation.enabled:
        raise UnsupportedError(
            "sparsesync would reach only one server of a replica that prefills and decodes apart. "
            f"Set {_ROLLOUT}.disaggregation.enabled=false."
        )
    if config.quantization or (config.qat or {}).get("enable"):
        raise UnsupportedError(
            f"verl quantizes only the weights that it sends itself. Unset {_ROLLOUT}.quantization "
            "and qat."
        )
    if config.dtype == "float16" and not settings.get("dtype"):
        raise UnsupportedError(
            "the replicas run float16, and would reload all of a BF16 stream at each step. Set "
            f"{PLACE}.dtype=F16."
        )
    if has_lora(replica.model_config) and not replica.model_config.lora.get("merge"):
        raise UnsupportedError(
            "sparsesync does not send adapters to verl's replicas. Set "
            "actor_rollout_ref.model.lora.merge=true."
        )
    transfer = (config.engine_kwargs.get("vllm") or {}).get("weight_transfer_config") or {}
    if config.name == "vllm" and BACKEND not in str(transfer):
        raise UnsupportedError(
            "vLLM runs without the plug-in. Set "
            f"{_ROLLOUT}.engine_kwargs.vllm.weight_transfer_config.backend={BACKEND}."
        )


def has_lora(model_config: Any) -> bool:
    return bool(model_config.lora_rank or model_config.lora.get("rank"))
