"""A real Megatron model inside a stand-in for slime's actor, and in verl's Megatron engine."""

import megatron_models as models

# isort: split
import asyncio
import sys
import types
from unittest import mock

import pytest
import torch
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


def verls_engine(checkpoint, config, layout):
    """verl's own, except that Megatron-Bridge would build the layers with Transformer Engine."""
    from verl.trainer.config import CheckpointConfig
    from verl.workers.config import HFModelConfig, McoreEngineConfig, McoreOptimizerConfig
    from verl.workers.engine.megatron import MegatronEngineWithLMHead

    class Engine(MegatronEngineWithLMHead):
        def _build_tf_config(self):
            self.param_dtype, self.share_embeddings_and_output_weights = torch.bfloat16, False
            self.is_value_model = False
            self.bridge, self.provider, self.peft_cls, self.tf_config = (
                mock.Mock(),
                None,
                None,
                None,
            )

        def _build_megatron_module(self):
            model, _ = models.wrap(chunks := models.build(config, **layout))
            self.chunks, self.tf_config = chunks, chunks[0].config
            return model

    engine = Engine(
        HFModelConfig(path=str(checkpoint), load_tokenizer=False),
        McoreEngineConfig(**layout, param_offload=True, sequence_parallel=False),
        McoreOptimizerConfig(lr=2e-6, clip_grad=0, total_training_steps=9),
        CheckpointConfig(),
    )
    engine.initialize()
    return engine


def verl(folder):
    from verl.checkpoint_engine import CheckpointEngineRegistry

    config = models.config_of("qwen3", architectures=["Qwen3ForCausalLM"])
    config.save_pretrained(checkpoint := folder / f"checkpoint-{dist.get_rank()}")
    engine = verls_engine(checkpoint, config, models.split(pp=2))
    sender = CheckpointEngineRegistry.new("sparsesync", bucket_size=0, store=str(folder / "run"))
    subscriber = sparsesync.Subscriber(folder / "run", worker := worker_for(config))
    memory = engine.module[0].buffers[0].param_data.untyped_storage()
    for step in range(3):
        with engine.train_mode():
            models.train_step(engine.module, engine.optimizer, step)
            expected = gather(engine.chunks, config)
        assert memory.nbytes() == 0
        metrics = asyncio.run(sender.send_weights(engine, step))
        assert memory.nbytes() == 0
        assert metrics["sparsesync/version"] == step
        assert step == 0 or 0 < metrics["sparsesync/changed_share"] < 0.5
        assert subscriber.sync().metadata == {"step": step}
        assert_holds(worker, expected, folder / f"saved-{dist.get_rank()}")
