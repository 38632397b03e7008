"""A real Megatron model inside stand-ins for slime's actor and for verl's Megatron engine."""

import megatron_models as models

# isort: split
import asyncio
import sys
import types
from unittest import mock

import pytest
import torch.distributed as dist
import yaml
from safetensors.torch import save_file

import sparsesync
from megatron_gather import gather
from megatron_rank import assert_holds, worker_for
from mock_sglang import ServedModel
from pages import examples_in


def slime(folder):
    import sparsesync.slime

    config, store = models.config_of("qwen3_moe"), folder / "run"
    chunks = models.build(config, **models.split(ep=2))
    model, optimizer = models.wrap(chunks)
    config.save_pretrained(base := folder / f"checkpoint-{dist.get_rank()}")
    save_file(
        {n: t.contiguous() for n, t in gather(chunks, config).items()}, base / "model.safetensors"
    )
    flags, settings = examples_in("slime")
    assert "--custom-megatron-init-path sparsesync.slime.install" in flags
    args = types.SimpleNamespace(
        hf_checkpoint=str(base), colocate=False, offload_train=False, start_rollout_id=0
    )
    with pytest.raises(ValueError, match="--custom-config-path"):
        sparsesync.slime.install(args)
    vars(args).update(yaml.safe_load(settings.replace("/shared/run", str(store))))
    with pytest.raises(sparsesync.UnsupportedError, match="--colocate"):
        sparsesync.slime.install(types.SimpleNamespace(**vars(args) | {"colocate": True}))

    server, version = ServedModel(store, worker_for(config)), 0
    with server.running(), mock.patch("ray.get", lambda results: results):
        engines = [mock.Mock(**{"get_url.remote.return_value": url}) for url in (server.url, None)]
        # The second start is from a checkpoint, and with a newer slime.
        for maker in ("UpdateWeightFromDistributed", "create_weight_updater"):
            actor = sys.modules["slime.backends.megatron_utils.actor"] = types.ModuleType("actor")
            setattr(actor, maker, None)
            sparsesync.slime.install(args)
            more = {"weights_getter": None, "model_name": "qwen3moe", "quantization_config": None}
            updater = getattr(actor, maker)(args, model, **more)
            updater.connect_rollout_engines(engines, None, engine_gpu_counts=[1, 1])
            for _ in range(2):
                models.train_step(model, optimizer, version := version + 1)
                updater.update_weights()
                metrics, expected = updater.pop_metrics(), gather(chunks, config)
                assert (updater.weight_version, metrics["sparsesync/full"]) == (version, 0)
                if dist.get_rank() == 0:
                    assert (server.label, server.paused) == (str(version), False)
                    assert_holds(server.model, expected, folder / "saved")
            args.start_rollout_id = None


def verl(folder):
    from verl.checkpoint_engine import CheckpointEngineRegistry

    import verl_cpu  # noqa: F401

    config, moves = models.config_of("qwen3"), []
    chunks = models.build(config, **models.split(pp=2))
    model, optimizer = models.wrap(chunks)
    engine = types.SimpleNamespace(
        module=model,
        engine_config=types.SimpleNamespace(strategy="megatron"),
        model_config=types.SimpleNamespace(hf_config=config, lora_rank=0, lora={}),
        is_param_offload_enabled=True,
        to=lambda device, **parts: moves.append(parts),
    )
    sender = CheckpointEngineRegistry.new("sparsesync", bucket_size=0, store=str(folder / "run"))
    subscriber = sparsesync.Subscriber(folder / "run", worker := worker_for(config))
    for step in range(2):
        models.train_step(model, optimizer, step)
        assert asyncio.run(sender.send_weights(engine, step))["sparsesync/version"] == step
        assert subscriber.sync().metadata == {"step": step}
        assert_holds(worker, gather(chunks, config), folder / f"saved-{dist.get_rank()}")
    assert moves == [{"model": True, "optimizer": False, "grad": False}] * 4
