"""verl's real FSDP engine and checkpoint manager, with the overrides of docs/verl.md."""

import verl_run

# isort: split
import asyncio
import contextlib
import json
import shutil
from unittest import mock

import pytest
import ray
import torch
import transformers
from safetensors.torch import save_file
from verl.checkpoint_engine import CheckpointEngineManager
from verl.checkpoint_engine.delta_sync.encode import DeltaFlush
from verl.checkpoint_engine.delta_sync.sparse_gather import shard_delta_indices
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import CheckpointEngineConfig
from verl.workers.rollout.replica import RolloutMode, get_rollout_replica_class

import sparsesync
from chains import make_chain
from helpers import run, run_python
from mock_sglang import ServedModel
from servers import call
from sparsesync.verl import _manager
from test_vllm_replicas import bits_of_replicas


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    config = verl_run.configure(verl_run.overrides(home, home, "vllm"))
    with verl_run.cluster(home, config, verl_run.TESTS / "engines/vllm_site"):
        yield


@pytest.fixture
def start_trainer(cluster):
    """One that a failed test leaves would keep the cluster's GPUs."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments: verl_run.Trainer(*arguments, stack)


def start_replica(config, number):
    config = config.actor_rollout_ref
    kind = get_rollout_replica_class(config.rollout.name)
    replica = kind(number, config.rollout, config.model, gpus_per_node=1)
    asyncio.run(replica.init_standalone())
    return replica


def step_of(replica):
    return ray.get(replica.server_handle.__ray_call__.remote(lambda server: server.global_steps))


def bytes_of_verls_delta(old, new):
    """Its own diff, in the flush that delta_sharded sends. That leaves out its list of tensors."""
    found = [shard_delta_indices(new[name].flatten(), old[name].flatten(), 0) for name in new]
    positions, values = map(torch.cat, zip(*found, strict=True))
    return DeltaFlush("indices", [], positions.int().view(torch.uint8), values, 0).wire_bytes


def test_a_vllm_replica_follows_a_trainer_through_its_restart(start_trainer, tmp_path):
    make_chain("moe", tmp_path)
    model, store, out = tmp_path / "step-0", tmp_path / "run", tmp_path / "bits"
    words = verl_run.overrides(model, store, "vllm")
    config = verl_run.configure(words)
    out.mkdir()
    replica = start_replica(config, 0)
    url, held = f"http://{replica.server_address}", []

    def sync(step):
        metrics = trainer.manager.update_weights(step)
        assert (metrics["sparsesync/version"], step_of(replica)) == (len(held), step)
        assert 0 < metrics["sparsesync/pause_seconds"] < metrics["sparsesync/sync_seconds"]
        assert not call(url, "/is_paused")["is_paused"]
        held.append(bits_of_replicas(url, out))
        return metrics

    trainer = start_trainer(config, [replica])
    sync(0)
    for step in (1, 2):
        before = trainer.gathered()
        trainer.step(step)
        metrics = sync(step)
        theirs = bytes_of_verls_delta(before, trainer.gathered())
        print(f"Step {step}: {metrics['sparsesync/bytes']:.0f} bytes, and verl's {theirs}")
        assert theirs == 6 * metrics["sparsesync/changed"] > 0
        if step == 1:
            trainer.workers.save_checkpoint(str(tmp_path / "saved"), None, step)
    trainer.kill()

    trainer = start_trainer(config, [replica])
    trainer.workers.load_checkpoint(str(tmp_path / "saved"))
    assert not sync(1)["sparsesync/full"]
    trainer.step(7)
    sync(2)
    assert held[3] == held[1]
    assert len(set(map(str, held))) == 4
    versions = json.loads(run("log", store, "--json"))["versions"]
    assert [one["metadata"]["step"] for one in versions] == [0, 1, 2, 1, 2]

    shutil.copytree(model, last := tmp_path / "last")
    save_file(trainer.gathered(), last / "model.safetensors")
    trainer.kill()
    more = [f"actor_rollout_ref.model.path={last}", "actor_rollout_ref.rollout.load_format=auto"]
    cold = start_replica(verl_run.configure(words + more), 1)
    assert bits_of_replicas(f"http://{cold.server_address}", out) == held[4]


class StandInReplica:
    """One of verl's, in front of a mock of SGLang."""

    def __init__(self, config, server=None, mode=RolloutMode.STANDALONE):
        self.config = omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
        self.model_config, self.rollout_mode = config.actor_rollout_ref.model, mode
        self.server_address = server.url.removeprefix("http://") if server else "127.0.0.1:1"
        self._server, self.servers = server, []

    async def abort_all_requests(self):
        self._server.paused = True

    async def resume_generation(self):
        self._server.paused = False


@pytest.mark.parametrize(
    "more",
    [
        "actor.strategy=fsdp",
        "rollout.checkpoint_engine.engine_kwargs.sparsesync.gather=true",
        "model.lora_rank=4 model.lora.merge=true actor.optim.lr=1e-3",
    ],
)
def test_other_ways_to_train_reach_an_sglang_replica(more, start_trainer, tmp_path):
    make_chain("dense", tmp_path)
    model, store = tmp_path / "step-0", tmp_path / "run"
    more = [f"++actor_rollout_ref.{word}" for word in more.split()]
    config = verl_run.configure(verl_run.overrides(model, store, "sglang") + more)
    served = transformers.AutoModelForCausalLM.from_pretrained(model)
    with ServedModel(store, served).running() as server:
        trainer = start_trainer(config, [StandInReplica(config, server)])
        trainer.manager.update_weights(0)
        trainer.step(1)
        assert 0 < trainer.manager.update_weights(1)["sparsesync/changed_share"] < 1
        assert (server.label, server.paused) == ("1", False)
        assert "pause_generation" not in server.routes
        assert sparsesync.digest(served.state_dict()) == sparsesync.digest(trainer.gathered())


@pytest.mark.parametrize(
    ("setting", "remedy"),
    [
        ("rollout.name=trtllm", "name=vllm"),
        ("rollout.quantization=fp8", "Unset .*quantization"),
        ("rollout.dtype=float16", "dtype=F16"),
        ("rollout.disaggregation.enabled=true", "enabled=false"),
        ("model.lora_rank=8", "merge=true"),
        ("rollout.engine_kwargs.vllm.weight_transfer_config=null", "backend=sparsesync"),
        ("rollout.checkpoint_engine.engine_kwargs.sparsesync.store=null", "sparsesync.store"),
    ],
)
def test_a_setting_that_would_defeat_it_is_refused(setting, remedy, tmp_path):
    words = verl_run.overrides(tmp_path, tmp_path, "vllm")
    replica = StandInReplica(verl_run.configure([*words, f"++actor_rollout_ref.{setting}"]))
    with pytest.raises((sparsesync.UnsupportedError, ValueError), match=remedy):
        CheckpointEngineManager(replica.config.checkpoint_engine, None, [replica])


def test_a_trainer_that_shares_its_gpus_does_not_ignore_the_backend_in_silence(tmp_path):
    config = verl_run.configure(verl_run.overrides(tmp_path, tmp_path, "vllm"))
    replica = StandInReplica(config, mode=RolloutMode.HYBRID)
    with pytest.raises(sparsesync.UnsupportedError, match="separate_async"):
        CheckpointEngineManager(replica.config.checkpoint_engine, None, [replica])
    _manager._syncs.clear()  # Those of the other tests.
    naive = CheckpointEngineManager(CheckpointEngineConfig("naive"), mock.Mock(), [replica])
    with pytest.raises(sparsesync.UnsupportedError, match="separate_async"):
        naive.update_weights(0)

    replica.config.checkpoint_engine.backend = "naive"
    with mock.patch("ray.get"):
        assert naive.update_weights(0) == {}
    naive.actor_wg.update_weights.assert_called_once_with(global_steps=0, mode="naive")


def test_the_plug_in_adds_no_engine_to_what_verl_imports():
    modules = run_python("import sys, verl; print(*sys.modules)").stdout.split()
    assert "sparsesync.verl" in modules
    assert "vllm" not in modules
