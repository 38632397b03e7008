"""The weight-transfer engine that vLLM makes on each rank."""

import os
import shutil
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.logger import init_logger

import sparsesync
from sparsesync.torch import traced
from sparsesync.vllm import reloader
from sparsesync.vllm._rank import Rank, Wanted
from sparsesync.vllm._reload import require_faithful
from sparsesync.vllm._worker import add_hooks

_OPTIONS = {
    "store",
    "store_options",
    "base",
    "cache_dir",
    "patch_bytes",
    "threads",
    "frozen",
    "check_reload",
}
_logger = init_logger("vllm.sparsesync")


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
    supports_draft_weight_update = False

    def __init__(self, config: Any, vllm_config: Any, device: Any, model: Any) -> None:
        super().__init__(config, vllm_config, device, model)
        if self.parallel_config.enable_eplb:
            raise sparsesync.UnsupportedError(
                "expert rebalancing moves weights while they are verified. Drop --enable-eplb."
            )
        options = _options_in(vllm_config.additional_config)
        store = sparsesync.open_store(options.pop("store"), **options.pop("store_options", {}))
        if options.pop("check_reload", True):
            require_faithful(model, vllm_config)
        self._own_cache_dir: str | None = None
        if "cache_dir" not in options and self.parallel_config.world_size > 1:
            options["cache_dir"] = self._own_cache_dir = _shared_folder(vllm_config.instance_id)
        if "base" not in options:
            options["base"] = _local_checkpoint(self.model_config)
        self._target = traced(model, reloader(model, vllm_config), frozen=options.pop("frozen", ()))
        self._logged: dict[str, Any] = {}
        self.rank = Rank(
            lambda: sparsesync.Subscriber(store, self._target, **options),
            has_replicas=self.parallel_config.data_parallel_size > 1,
            enter_thread=self._use_device,
        )
        add_hooks(self.parallel_config.worker_cls)

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        pass

    def start_weight_update(self) -> None:
        self.rank.is_updating = True

    def update_weights(self, update_info: dict[str, Any]) -> None:
        # The base class then waits for an accelerator, and a commit has done so if there is one.
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: UpdateInfo) -> None:
        self.rank.commit(Wanted(update_info.version, update_info.digest), raises=update_info.raises)

    def finish_weight_update(self) -> None:
        self.rank.is_updating = False
        if self._logged != self._target.routes:
            self._logged = dict(self._target.routes)
            examples = {route: name for name, route in reversed(self._logged.items())}
            for route, count in Counter(self._logged.values()).items():
                why = f": {route.reason}" if route.reason else ""
                _logger.info(
                    "%d tensors are %s, such as %r%s", count, route.kind, examples[route], why
                )

    def shutdown(self) -> None:
        if self._own_cache_dir:
            shutil.rmtree(self._own_cache_dir, ignore_errors=True)

    def _use_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)


def _options_in(additional_config: object) -> dict[str, Any]:
    options = additional_config.get("sparsesync") if isinstance(additional_config, dict) else None
    if not isinstance(options, dict) or "store" not in options:
        raise ValueError(
            """sparsesync needs --additional-config '{"sparsesync": {"store": "PATH or URL"}}'"""
        )
    if unknown := options.keys() - _OPTIONS:
        raise ValueError(
            f"sparsesync has no option {min(unknown)!r}. It has {', '.join(sorted(_OPTIONS))}"
        )
    return dict(options)


def _shared_folder(instance: str) -> str:
    folder = os.path.join(tempfile.gettempdir(), f"sparsesync-{instance}")
    os.makedirs(folder, mode=0o700, exist_ok=True)
    return folder


def _local_checkpoint(model_config: Any) -> str | None:
    """What the server started from, so that a stream that has it as its base downloads no copy."""
    from huggingface_hub import try_to_load_from_cache

    try:
        folder = Path(model_config.model)
        if not folder.is_dir():
            cached = try_to_load_from_cache(
                str(folder), "config.json", revision=model_config.revision
            )
            if not isinstance(cached, str):
                return None
            folder = Path(cached).parent
        sparsesync._core.open_checkpoint(folder)
    except (sparsesync.Error, ValueError):
        return None
    return str(folder)
