"""The part that lives on each of the trainer's ranks."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch.distributed as dist
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry
from verl.utils.device import get_device_name, get_torch_device

from sparsesync import megatron
from sparsesync._errors import UnsupportedError
from sparsesync._training import RunPublisher, metrics_of, take_store
from sparsesync.verl._settings import BACKEND, PLACE, has_lora, plain


def register() -> None:
    CheckpointEngineRegistry.register(BACKEND)(PublishingEngine)


class PublishingEngine(CheckpointEngine):  # type: ignore[misc]
    """verl makes one beside each rollout rank too, which stays idle: the engines read the store."""

    def __init__(self, bucket_size: int, is_master: bool = False, **settings: Any) -> None:
        settings = plain(settings)
        self._gathers = bool(settings.pop("gather", False))
        settings.pop("sync_timeout", None)
        self._publisher = RunPublisher(take_store(settings, PLACE), settings)
        self._megatron: Any = None

    async def send_weights(self, engine: Any, global_steps: int | None = None) -> dict[str, float]:
        """`engine` is the training engine."""
        self._publisher.open(is_restart=bool(global_steps), group=dist.group.WORLD)
        with self._weights_of(engine) as weights:
            report = self._publisher.publish(weights, global_steps)
        assert report is not None
        return metrics_of(report)

    @contextlib.contextmanager
    def _weights_of(self, engine: Any) -> Iterator[Any]:
        strategy = engine.engine_config.strategy
        has_shards = not self._gathers and not has_lora(engine.model_config)
        if has_shards and strategy in ("fsdp", "fsdp2"):
            get_torch_device().synchronize()  # Shards may be on their way to the host.
            yield engine.module
            return
        only_model = {"model": True, "optimizer": False, "grad": False}
        try:
            if has_shards and strategy == "megatron":
                engine.to(get_device_name(), **only_model)
                config = engine.model_config.hf_config
                self._megatron = self._megatron or megatron.weights(engine.module, config)
                yield self._megatron
            else:
                yield iter(engine.get_per_tensor_param()[0])
        finally:
            if engine.is_param_offload_enabled:
                engine.to("cpu", **only_model)

    def prepare(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(
            "this checkpoint manager has an update_weights of its own, which sparsesync cannot "
            "take part in. Unset checkpoint_manager_class."
        )

    build_topology = init_process_group = receive_weights = finalize = prepare
