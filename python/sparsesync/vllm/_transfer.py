"""The weight-transfer engine that vLLM makes on each rank."""

import functools
import re
from dataclasses import dataclass
from typing import Any

from packaging.version import Version
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.logger import init_logger
from vllm.version import __version__

import sparsesync
from sparsesync._serving._models import Draft, ServedModels
from sparsesync._serving._options import VARIABLE, local_checkpoint, read_options
from sparsesync._serving._weights import ServedWeights, use_device
from sparsesync.adapters import EngineRank
from sparsesync.vllm import reloader
from sparsesync.vllm._early import in_full
from sparsesync.vllm._worker import WorkerRank, add_hooks

_logger = init_logger("vllm.sparsesync")

# Here, since earlier releases differ in what is imported and called next. A build from a checkout
# with no tags calls itself 0.1.dev, or just dev.
if __version__ != "dev" and (0, 2) <= Version(__version__).release < (0, 24):
    raise sparsesync.UnsupportedError(
        f"sparsesync cannot drive vLLM {__version__}. It needs 0.24.0 or later."
    )


@dataclass
class InitInfo:
    """Empty: whoever can reach the server's port must not choose where its weights come from."""


@dataclass
class UpdateInfo:
    version: int | None = None
    digest: str | None = None
    raises: bool = True


class TransferEngine(WeightTransferEngine):  # type: ignore[misc]
    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False  # The draft changes in the target's update.

    def __init__(self, config: Any, *arguments: Any) -> None:
        from sparsesync.vllm._reload import require_faithful

        super().__init__(config, *arguments)
        vllm_config, device, model = in_full(*arguments)
        self.model_config = vllm_config.model_config
        _require_weights_in_place(vllm_config)
        options = _options_in(vllm_config.additional_config)
        if options.pop("check_reload", True):
            require_faithful(model, vllm_config)
        if "base" not in options:
            options["base"] = local_checkpoint(self.model_config.model, self.model_config.revision)
        server, is_replica = re.subn(r"_dp\d+$", "", vllm_config.instance_id)
        layers = getattr(self.model_config.hf_text_config, "num_hidden_layers", 0)
        self._vllm_config = vllm_config
        self._models = ServedModels(model, reloader(model, vllm_config), layers)
        self._weights = ServedWeights(
            self._models,
            options,
            server if is_replica or self.parallel_config.world_size > 1 else None,
        )
        self.rank = WorkerRank(
            EngineRank(self._subscribe, enter_thread=lambda: use_device(device)),
            has_replicas=self.parallel_config.data_parallel_size > 1,
            after_commit=functools.partial(self._weights.log_new_routes, _logger),
        )
        add_hooks(self.parallel_config.worker_cls)

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        pass

    def start_weight_update(self) -> None:
        self.rank.ask(is_updating=True)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        # The base class then waits for an accelerator, and a commit has done so if there is one.
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: UpdateInfo) -> None:
        self.rank.commit(update_info.version, update_info.digest, raises=update_info.raises)

    def finish_weight_update(self) -> None:
        self.rank.ask(is_updating=False)

    def shutdown(self) -> None:
        """vLLM also calls this on a server that goes on serving, and taking updates."""

    @staticmethod
    def trainer_send_weights(*_: Any, **__: Any) -> None:
        raise NotImplementedError("A trainer sends its weights with a sparsesync.Publisher.")

    def _subscribe(self) -> sparsesync.Subscriber:
        self._models.drafts = self._drafts()
        return self._weights.subscribe()

    def _drafts(self) -> list[Draft]:
        from sparsesync.vllm._reload import load_weights

        speculation, worker = self._vllm_config.speculative_config, self.rank.worker
        if speculation and worker and not hasattr(worker, "get_draft_model"):
            _logger.warning("No draft model is updated: vLLM %s cannot.", __version__)
            return []
        model = speculation and worker and worker.get_draft_model()
        if not model:
            return []
        for option in ("draft_lm_head_quantization", "prefill_context_kv_only"):
            if getattr(speculation, option, None):
                _logger.warning("The draft model is not updated: with %s, vLLM cannot.", option)
                return []
        config = speculation.draft_model_config
        load = functools.partial(load_weights, model, self._vllm_config, model_config=config)
        return [Draft(model, load, config.model == self.model_config.model)]


def _require_weights_in_place(vllm_config: Any) -> None:
    if vllm_config.parallel_config.enable_eplb:
        raise sparsesync.UnsupportedError(
            "expert rebalancing moves weights while they are verified. Drop --enable-eplb."
        )
    offload = vllm_config.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise sparsesync.UnsupportedError(
            "vLLM cannot reload weights that it offloads. Drop --cpu-offload-gb and "
            "--offload-group-size."
        )


def _options_in(additional_config: object) -> dict[str, Any]:
    given = additional_config.get("sparsesync") if isinstance(additional_config, dict) else None
    given = given if isinstance(given, dict) else {}
    if given.get("store_options"):
        _logger.warning(
            "vLLM logs --additional-config. If store_options has a key, move it to %s.", VARIABLE
        )
    options = read_options(given, "check_reload")
    if "store" not in options:
        raise ValueError(
            """sparsesync needs --additional-config '{"sparsesync": {"store": "PATH or URL"}}', """
            f"or that inner object in {VARIABLE}"
        )
    return options
