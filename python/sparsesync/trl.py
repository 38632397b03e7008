"""Publishes from TRL's trainers. docs/trl.md has the rest."""

import inspect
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
from sparsesync._publisher import Publisher, Report
from sparsesync.torch import merged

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
        inspect.signature(Publisher).bind(store, **options)  # Now, and not when training begins.
        self._trainer, self._store, self._follower = trainer, store, follower
        has_base = options.get("base") is not None
        self._options = options if has_base else {"dtype": torch.bfloat16} | options
        self._publisher: Publisher | None = None
        self._has_begun = False

    def open(self, **more: Any) -> None:
        self.close()
        resumes = self._has_begun or self._trainer.state.global_step > 0
        options: dict[str, Any] = {"resume": resumes, **more, **self._options}
        self._publisher = Publisher(self._store, **options)
        self._has_begun = True

    def publish(self, weights: Any) -> None:
        if self._publisher is None:
            return
        step = self._trainer.state.global_step
        report = self._publisher.publish(weights, metadata={"step": step})
        if self._follower is not None and self._trainer.is_world_process_zero():
            self._follower.sync(version=report.version)
        self._log(report)

    def close(self) -> None:
        publisher, self._publisher = self._publisher, None
        if publisher is not None:
            publisher.close()

    def _log(self, report: Report) -> None:
        """What a callback adds in on_log comes too late for the loggers, which run before it."""
        figures = {
            f"sparsesync/{name}": float(value)
            for name, value in report.as_dict().items()
            if not isinstance(value, str)
        }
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
        is_sharded = any(map(is_dtensor, model.parameters()))
        is_zero3 = any(hasattr(weight, "ds_id") for weight in model.parameters())
        if is_zero3 or (self._trainer.is_fsdp_enabled and not is_sharded):
            raise UnsupportedError(
                "FSDP 1 and ZeRO-3 hide where their shards belong. Set fsdp_version to 2, or save "
                "checkpoints for 'sparsesync publish --watch'."
            )
        peft = sys.modules.get("peft")
        self._weights = merged(model) if peft and isinstance(model, peft.PeftModel) else model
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
