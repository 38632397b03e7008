"""verl's own workers and manager on a Ray cluster whose GPUs exist only in its books."""

import contextlib
import os
import shlex
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
sys.path += [str(TESTS / "python"), str(TESTS / "engines")]
os.environ |= {
    "PYTHONPATH": ":".join(
        str(TESTS / one) for one in ("trainers", "engines", "engines/sglang_site")
    ),
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # With that, Ray stays on loopback.
    "RAY_USAGE_STATS_ENABLED": "0",
    "SGLANG_CPU_OMP_THREADS_BIND": "0",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_NCCL_SO_PATH": "none",
    "SGLANG_PLUGINS": "sparsesync",
    "SGLANG_USE_CPU_ENGINE": "1",
    "VERL_ENGINE_DEVICE": "cuda",
    "VERL_USE_EXTERNAL_MODULES": "verl_cpu",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}

import hydra  # noqa: E402
import ray  # noqa: E402
import torch  # noqa: E402
from tensordict import TensorDict  # noqa: E402
from verl.checkpoint_engine import CheckpointEngineManager  # noqa: E402
from verl.single_controller.ray import (  # noqa: E402
    RayClassWithInitArgs,
    RayResourcePool,
    RayWorkerGroup,
)
from verl.utils import tensordict_utils  # noqa: E402
from verl.utils.config import omega_conf_to_dataclass  # noqa: E402
from verl.workers.engine_workers import ActorRolloutRefWorker  # noqa: E402
from verl.workers.utils.padding import left_right_2_no_padding  # noqa: E402

from pages import examples_in  # noqa: E402

ON_THE_CPU = """
    model.use_remove_padding=false +model.override_config.attn_implementation=sdpa
    actor.strategy=fsdp2 actor.fsdp_config.use_torch_compile=false actor.use_torch_compile=false
    actor.ppo_micro_batch_size_per_gpu=2 rollout.log_prob_micro_batch_size_per_gpu=2
    rollout.tensor_model_parallel_size=1 rollout.enforce_eager=true rollout.max_model_len=128
    +rollout.enable_sleep_mode=false rollout.enable_prefix_caching=false
"""
SGLANG_ON_THE_CPU = """
    device=cpu attention_backend=torch_native sampling_backend=pytorch grammar_backend=none
    disable_overlap_schedule=true max_total_tokens=2048 enable_memory_saver=false
"""


def overrides(model, store, engine):
    """Those of docs/verl.md, and what a CPU needs."""
    examples = examples_in("verl")[: 2 if engine == "vllm" else 1]
    words = shlex.split(" ".join(examples).replace("\\\n", "").replace("/shared/run", str(store)))
    for word in [*ON_THE_CPU.split(), f"model.path={model}", f"rollout.name={engine}"]:
        words.append("+" * word.startswith("+") + "actor_rollout_ref." + word.lstrip("+"))
    for word in SGLANG_ON_THE_CPU.split() if engine == "sglang" else ():
        words.append(f"+actor_rollout_ref.rollout.engine_kwargs.sglang.{word}")
    return words


def configure(words):
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose("ppo_trainer", words)


@contextlib.contextmanager
def cluster(home, config, *paths):
    variables = {**config.ray_kwargs.ray_init.runtime_env.env_vars}
    variables["PYTHONPATH"] = ":".join([*map(str, paths), os.environ["PYTHONPATH"]])
    # Without this file, Ray asks three clouds' metadata addresses where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        ray.init(
            "local",
            num_cpus=8,
            num_gpus=4,
            include_dashboard=False,
            object_store_memory=2**28,
            runtime_env={"env_vars": variables},
        )
    try:
        yield
    finally:
        ray.shutdown()


class Trainer:
    """Two FSDP ranks, and the manager that the asynchronous trainer makes for them."""

    def __init__(self, config, replicas, stack):
        config = config.actor_rollout_ref
        self._pool = RayResourcePool([2], max_colocate_count=1, name_prefix=os.urandom(4).hex())
        worker = RayClassWithInitArgs(
            ray.remote(ActorRolloutRefWorker), config=config, role="actor"
        )
        self.workers = RayWorkerGroup(self._pool, worker, device_name="cpu")
        stack.callback(self.kill)
        self.workers.init_model()
        settings = omega_conf_to_dataclass(config.rollout.checkpoint_engine)
        self.manager = CheckpointEngineManager(settings, self.workers, replicas)

    def step(self, seed):
        """A PPO update on made-up rollouts."""
        torch.manual_seed(seed)
        ids, ones = torch.randint(250, (4, 16)), torch.ones(4, 16, dtype=torch.long)
        batch = {
            "input_ids": ids,
            "attention_mask": ones,
            "position_ids": torch.arange(16).expand(4, 16),
            "prompts": ids[:, :8],
            "responses": ids[:, 8:],
            "response_mask": ones[:, 8:],
            "old_log_probs": torch.full((4, 8), -5.5),
            "advantages": torch.randn(4, 8),
        }
        data = left_right_2_no_padding(TensorDict(batch, batch_size=4))
        tensordict_utils.assign_non_tensor(
            data,
            calculate_entropy=False,
            global_batch_size=4,
            mini_batch_size=4,
            epochs=1,
            seed=seed,
            temperature=1.0,
            dataloader_kwargs={"shuffle": False},
        )
        self.workers.update_actor(data)

    def gathered(self):
        """By verl's own gather, as its other backends send it."""

        def gather(worker):
            pairs, _ = worker.actor.engine.get_per_tensor_param()
            return {name: tensor.detach().bfloat16().view(torch.int16) for name, tensor in pairs}

        first, _ = ray.get([one.__ray_call__.remote(gather) for one in self.workers.workers])
        return {name: bits.view(torch.bfloat16) for name, bits in first.items()}

    def kill(self):
        for worker in self.workers.workers:
            ray.kill(worker)
        for group in self._pool.pgs:
            ray.util.remove_placement_group(group)
