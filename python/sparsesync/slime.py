"""A weight updater for slime, which --custom-megatron-init-path switches on. See docs/slime.md."""

import importlib
import time
from typing import Any

import ray
import torch.distributed as dist

from sparsesync import megatron
from sparsesync._errors import UnsupportedError
from sparsesync._follower import Follower
from sparsesync._training import SYNC_SECONDS, RunPublisher, metrics_of, take_store

__all__ = ["install"]

# What slime's actor calls to make its updater, from the newest name to the oldest.
_MAKERS = ("create_weight_updater", "UpdateWeightFromDistributed")
_FOLLOWER_OPTIONS = ("in_flight", "max_paused", "mirror")


def install(args: Any) -> None:
    """slime calls this in each of the trainer's processes, before it makes the updater."""
    _require_suitable(args)
    actor = importlib.import_module("slime.backends.megatron_utils.actor")
    maker = next((name for name in _MAKERS if hasattr(actor, name)), None)
    if maker is None:
        raise UnsupportedError(
            f"this slime has no {_MAKERS[0]}, so sparsesync cannot replace its updater. Use "
            "--update-weight-transport disk, and publish those checkpoints."
        )
    setattr(actor, maker, _Updater)


def _require_suitable(args: Any) -> None:
    if not isinstance(getattr(args, "sparsesync", None), dict):
        raise ValueError(
            "sparsesync needs its settings. Give --custom-config-path a YAML file that has "
            "'sparsesync: {store: PATH or URL}'."
        )
    for option, is_set in {
        "--colocate": args.colocate,
        "a critic": getattr(args, "use_critic", False),
        "--offload-train": args.offload_train,
        "--update-weight-mode": getattr(args, "update_weight_mode", "full") != "full",
        "--update-weight-transport": getattr(args, "update_weight_transport", "nccl") != "nccl",
    }.items():
        if is_set:
            raise UnsupportedError(
                f"sparsesync cannot send slime's weights with {option}. Run without it."
            )


class _Updater:
    def __init__(self, args: Any, model: Any, *_: Any, **__: Any) -> None:
        settings = {"base": args.hf_checkpoint} | args.sparsesync
        self._store = take_store(settings, "sparsesync")
        self._timeout = settings.pop("sync_timeout", SYNC_SECONDS)
        given = {key: settings.pop(key) for key in _FOLLOWER_OPTIONS if key in settings}
        # slime's own updater aborts too.
        self._following = {"in_flight": "abort", "base": settings["base"]} | given
        self._publisher = RunPublisher(self._store, settings)
        # slime sets it to 0 unless it loads a checkpoint of the run's own.
        self._is_restart = args.start_rollout_id != 0
        self._weights = megatron.weights(model, args.hf_checkpoint)
        self._follower: Follower | None = None
        self._metrics: dict[str, float] = {}
        self.weight_version = 0

    def connect_rollout_engines(self, rollout_engines: Any, *_: Any, **__: Any) -> None:
        if dist.get_rank() == 0:
            # An engine that spans hosts has an actor on each, and a URL on the first.
            urls = filter(None, ray.get([engine.get_url.remote() for engine in rollout_engines]))
            self._follower = Follower(self._store, urls, engine="sglang", **self._following)

    def disconnect_rollout_engines(self) -> None:
        """There is no connection between updates."""

    def update_weights(self) -> None:
        self._publisher.open(is_restart=self._is_restart, group=dist.group.WORLD)
        report = self._publisher.publish(self._weights, step=None)
        assert report is not None
        self.weight_version, self._metrics = report.version, metrics_of(report)
        if self._follower is not None:  # slime's driver waits for every rank.
            start = time.monotonic()
            self._follower.sync(version=report.version, timeout=self._timeout)
            self._metrics["sparsesync/sync_seconds"] = time.monotonic() - start

    def pop_metrics(self) -> dict[str, float]:
        metrics, self._metrics = self._metrics, {}
        return metrics
