"""What the plug-in needs of a scheduler process, in the terms of each of SGLang's releases."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch

logger = logging.getLogger("sglang.sparsesync")


class Scheduler:
    """That of SGLang 1.0, by way of its weight updater."""

    def __init__(self, updater: Any) -> None:
        self.updater, self.runner = updater, updater.tp_worker.model_runner

    def sizes(self) -> Any:
        """Has tp_size, dp_size and pp_size."""
        from sglang.srt.runtime_context import get_parallel

        return get_parallel()

    def gather(self, answer: object) -> list[Any]:
        from sglang.srt.distributed.communication_op import control_request_all_gather_object

        return list(control_request_all_gather_object(answer))

    def has_open_update(self) -> bool:
        return getattr(self.updater, "_session", None) is not None

    def rejection(self) -> str | None:
        """Why it takes no updates."""
        reason: str | None = self.updater._weight_update_error("sparsesync")
        return reason

    def wait_for_forward(self) -> None:
        self.updater.scheduler.wait_for_launched_forward()

    def draft_runners(self) -> list[Any]:
        return [runner for _, runner in self.updater._select_runners("draft")]

    @contextlib.contextmanager
    def loading(self, runner: Any) -> Iterator[None]:
        from sglang.srt.model_executor.model_runner_components import weight_updater

        with runner.weight_updater.weight_scope():
            weight_updater._discard_pending_weight_halves(runner.model)
            yield

    def load(self, runner: Any, pairs: Iterable[tuple[str, Any]]) -> None:
        from sglang.srt.model_loader.loader import DefaultModelLoader

        device = torch.device(runner.device)
        DefaultModelLoader.load_weights_only(runner.model, pairs, device, validate_complete=False)


class EarlyScheduler(Scheduler):
    """That of the releases before 1.0, which verl and slime pin."""

    def sizes(self) -> Any:
        return self.runner.server_args

    def gather(self, answer: object) -> list[Any]:
        if self.rejection():  # The other ranks may not be here.
            return [answer]
        answers = [None] * torch.distributed.get_world_size(group := self.updater.tp_cpu_group)
        torch.distributed.all_gather_object(answers, answer, group=group)
        return answers

    def rejection(self) -> str | None:
        option = "enable_dp_attention_local_control_broadcast"
        is_set = getattr(self.runner.server_args, option, False)
        return f"its ranks answer apart. Drop --{option.replace('_', '-')}." if is_set else None

    def wait_for_forward(self) -> None:
        torch.get_device_module(self.runner.device).synchronize()

    def draft_runners(self) -> list[Any]:
        if self.updater.draft_worker is not None:
            logger.warning("sparsesync updates no draft model before SGLang 1.0.")
        return []

    @contextlib.contextmanager
    def loading(self, runner: Any) -> Iterator[None]:
        yield

    def load(self, runner: Any, pairs: Iterable[tuple[str, Any]]) -> None:
        runner.model.load_weights(pairs)
