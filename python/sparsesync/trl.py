"""Publishes from TRL's trainers. docs/trl.md has the rest."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from transformers import TrainerCallback

from sparsesync import _core
from sparsesync._arrays import is_dtensor
from sparsesync._errors import UnsupportedError
from sparsesync._follower import Follower
from sparsesync._options import Path
from sparsesync._publisher import Report
from sparsesync._training import RunPublisher, metrics_of
from sparsesync.torch import merged
from sparsesync.torch._module import unwrapped

__all__ = ["PublishCallback", "WeightTransfer"]


class _Feed:
    """One run's stream, and the servers that must have each version before training goes on."""

    def __init__(
        self,
        trainer: Any,
        store: Path | _core.Store,
        follower: Follower | None,
        options: dict[str, Any],
    ) -> None:
        if not hasattr(trainer, "accelerator"):
            raise TypeError(f"the first argument must be the trainer, not {type(trainer).__name__}")
        self._trainer, self._follower = trainer, follower
        self._publisher = RunPublisher(store, options)

    def open(self, group: Any = None) -> None:
        self.close()
        self._publisher.open(is_restart=self._trainer.state.global_step > 0, group=group)

    def publish(self, weights: Any) -> None:
        report = self._publisher.publish(weights, self._trainer.state.global_step)
        if report is None:
            return
        if self._follower is not None and self._trainer.is_world_process_zero():
            self._follower.sync(version=report.version)
        self._log(report)

    def close(self) -> None:
        self._publisher.close()

    def _log(self, report: Report) -> None:
        """What a callback adds in on_log comes too late for the loggers, which run before it."""
        figures = metrics_of(report)
        metrics = getattr(self._trainer, "_metrics", None)
        if metrics is None:
            self._trainer.log(figures)
            return
        # TRL logs the mean of each list, and a mean of versions would be none.
        metrics["train"].update({name: [value] for name, value in figures.items()})


class PublishCallback(TrainerCallback):  # type: ignore[misc]
    """Publishes the model when training begins, and after each step.

    With a `follower`, training goes on once its servers have the version. `options` are a
    Publisher's. Without a `base` among them, `dtype` is BF16 by default.
    """

    def __init__(
        self,
        trainer: Any,
        store: Path | _core.Store,
        *,
        follower: Follower | None = None,
        **options: Any,
    ) -> None:
        self._trainer, self._feed = trainer, _Feed(trainer, store, follower, options)
        self._weights: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        model = self._trainer.model
        is_sharded = self._trainer.is_fsdp_enabled or any(
            is_dtensor(weight) or hasattr(weight, "ds_tensor") for weight in model.parameters()
        )
        peft = sys.modules.get("peft")
        has_lora = peft and isinstance(unwrapped(model), peft.PeftModel)
        self._weights = merged(model) if has_lora else model
        if is_sharded:
            self._feed.open(group=torch.distributed.group.WORLD)
        elif state.is_world_process_zero:
            self._feed.open()
        self._feed.publish(self._weights)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._feed.publish(self._weights)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.load_best_model_at_end:
            self._feed.publish(self._weights)
        self._feed.close()


class WeightTransfer:
    """Takes the place of an AsyncGRPOTrainer's `weight_transfer`. The arguments are as above."""

    def __init__(
        self, trainer: Any, store: Path | _core.Store, *, follower: Follower, **options: Any
    ) -> None:
        if getattr(trainer, "_lora_sync", False):
            raise UnsupportedError(
                "this trainer sends its adapter through a folder, and would never publish. "
                "Start vLLM without --enable-lora."
            )
        self._feed = _Feed(trainer, store, follower, options)

    def init_weight_transfer(self) -> None:
        self._feed.open()

    def pause(self) -> None:
        """The servers go on until the version is prepared. The follower pauses them then."""

    def send_weights(self, iterator: Iterable[tuple[str, Any]]) -> None:
        pairs = iter(iterator)
        try:
            self._feed.publish(pairs)
        finally:
            # Each pair is an all-gather that the other ranks are waiting in.
            for _ in pairs:
                pass

    def resume(self) -> None:
        """The follower has."""

    def destroy(self) -> None:
        self._feed.close()
