"""What each of SGLang's scheduler processes keeps for the follower."""

import json
import os
from typing import Any

import torch

import sparsesync
from sparsesync._serving._models import Draft, ServedModels
from sparsesync._serving._options import VARIABLE, local_checkpoint, read_options
from sparsesync._serving._weights import ServedWeights, use_device
from sparsesync.adapters import EngineRank
from sparsesync.sglang._reload import reloader
from sparsesync.sglang._scheduler import Scheduler, logger

_REFUSED = {
    "enable_eplb": "expert rebalancing moves weights while they are verified",
    "cpu_offload_gb": "offloaded weights move while they are verified",
}


class SchedulerRank:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._runner = scheduler, scheduler.runner
        self._from_follower: dict[str, Any] = {}
        self._weights: ServedWeights | None = None
        device = torch.device(self._runner.device, self._runner.gpu_id)
        self.rank = EngineRank(self._subscribe, enter_thread=lambda: use_device(device))

    def answer(self, payload: dict[str, Any]) -> Any:
        if (options := payload.get("options", self._from_follower)) != self._from_follower:
            self.rank.forget_weights()
            self._from_follower, self._weights = options, None
        released = self._scheduler.updater.offload_tags
        is_taken = "weights" in released or self._scheduler.has_open_update()
        self.rank.set_memory("no_weights" if is_taken else "weights_only" if released else "all")
        commits = json.loads(payload["request"]).get("commits")
        if commits:
            self._scheduler.wait_for_forward()
        status = json.loads(self.rank.answer(payload["request"]))
        if commits and status["holds"] and self._weights:
            self._weights.log_new_routes(logger)
            # SGLang sets it after a load of its own that failed, and then refuses to run.
            self._runner.model._weights_invalid_error = None
        return status

    def _subscribe(self) -> sparsesync.Subscriber:
        if self._weights is None:
            self._require_supported()
            ranks = self._scheduler.sizes().tp_size * self._scheduler.sizes().dp_size
            server = f"{os.getppid()}-{self._runner.server_args.port}" if ranks > 1 else None
            self._weights = ServedWeights(self._models(), self._options(), server)
        return self._weights.subscribe()

    def _require_supported(self) -> None:
        if self._scheduler.sizes().pp_size > 1:
            raise sparsesync.UnsupportedError(
                "only the first stage of a pipeline answers the follower. Drop --pp-size."
            )
        for option, reason in _REFUSED.items():
            if getattr(self._runner.server_args, option):
                raise sparsesync.UnsupportedError(f"{reason}. Drop --{option.replace('_', '-')}.")
        if rejection := self._scheduler.rejection():
            raise sparsesync.UnsupportedError(f"SGLang takes no updates here: {rejection}")

    def _options(self) -> dict[str, Any]:
        settings = self._runner.server_args
        options = {"base": local_checkpoint(settings.model_path, settings.revision)}
        # The follower's paths may be those of another host.
        if os.path.exists(self._from_follower.get("base", "")):
            options["base"] = self._from_follower["base"]
        options |= {"store": self._from_follower.get("store")} | read_options({})
        if options["store"] is None:
            raise ValueError(f"sparsesync needs a store in {VARIABLE}")
        return options

    def _models(self) -> ServedModels:
        target = self._runner
        models = ServedModels(
            target.model,
            reloader(self._scheduler, target),
            getattr(target.model_config.hf_text_config, "num_hidden_layers", 0),
        )
        own_checkpoints = target.server_args.model_path, target.model_config.model_path
        models.drafts = [
            Draft(
                runner.model,
                reloader(self._scheduler, runner),
                runner.model_config.model_path in own_checkpoints,
            )
            for runner in self._scheduler.draft_runners()
        ]
        return models
