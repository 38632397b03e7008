"""verl's whole asynchronous GRPO loop. By default, a tiny model's rollouts come from SGLang."""

import verl_run

# isort: split
import json
import os
import subprocess
import sys

import datasets
import torch
import transformers

from chains import SIZES, make_tokenizer
from helpers import run

MODEL = os.environ.get("SPARSESYNC_VERL_MODEL")
ENGINE = os.environ.get("SPARSESYNC_VERL_ENGINE", "sglang")
STEPS = 4
SETTINGS = """
    algorithm.adv_estimator=grpo data.train_batch_size=2 data.max_prompt_length=64
    data.max_response_length=16 data.dataloader_num_workers=0 reward.num_workers=1
    actor_rollout_ref.actor.ppo_mini_batch_size=2 actor_rollout_ref.hybrid_engine=false
    actor_rollout_ref.rollout.n=4 actor_rollout_ref.rollout.nnodes=1
    actor_rollout_ref.rollout.n_gpus_per_node=1 actor_rollout_ref.rollout.agent.num_workers=1
    actor_rollout_ref.rollout.calculate_log_probs=true
    actor_rollout_ref.rollout.max_num_batched_tokens=128 actor_rollout_ref.rollout.max_num_seqs=8
    trainer.nnodes=1 trainer.n_gpus_per_node=2 trainer.device=cpu trainer.val_before_train=false
    trainer.logger=[file] trainer.v1.separate_async.parameter_sync_step=1
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1
    ray_kwargs.ray_init.num_cpus=16 +ray_kwargs.ray_init.num_gpus=3
    +ray_kwargs.ray_init.include_dashboard=false +ray_kwargs.ray_init.object_store_memory=268435456
"""
REWARD = "def compute_score(solution_str, **_):\n    return float(len(solution_str))\n"


def tiny_model(folder):
    torch.manual_seed(0)
    # With such large weights, some tokens are far likelier than others.
    config = transformers.LlamaConfig(**SIZES, initializer_range=0.2)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return folder


def test_the_rollouts_follow_the_training(tmp_path):
    model = MODEL or tiny_model(tmp_path / "model")
    prompts = [[{"role": "user", "content": f"Say something about {n}."}] for n in range(32)]
    rows = [
        {"prompt": one, "data_source": "", "reward_model": {"ground_truth": ""}} for one in prompts
    ]
    datasets.Dataset.from_list(rows).to_parquet(data := tmp_path / "prompts.parquet")
    (reward := tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    words = [
        *verl_run.overrides(model, store := tmp_path / "run", ENGINE),
        *SETTINGS.split(),
        f"data.train_files={data}",
        f"data.val_files={data}",
        f"reward.custom_reward_function.path={reward}",
        f"trainer.total_training_steps={STEPS}",
    ]
    environment = {
        "HOME": str(tmp_path),
        "VERL_FILE_LOGGER_PATH": str(log := tmp_path / "log.jsonl"),
        "VERL_LOGGING_LEVEL": "WARN",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }
    command = [sys.executable, "-m", "verl.trainer.main_ppo", *words]
    subprocess.run(command, env=os.environ | environment, cwd=tmp_path, timeout=1800, check=True)

    versions = json.loads(run("log", store, "--json"))["versions"]
    assert [one["metadata"]["step"] for one in versions] == list(range(STEPS + 1))
    steps = [json.loads(line)["data"] for line in log.read_text().splitlines()]
    assert [one["sparsesync/version"] for one in steps] == list(range(1, STEPS + 1))
    for one in steps:
        print({key: value for key, value in one.items() if "sparsesync" in key or "probs" in key})
        # The replica starts from dummy weights, which would be far from the trainer's.
        assert one["training/rollout_probs_diff_mean"] < 0.02
        assert one["training/rollout_actor_probs_pearson_corr"] > 0.95
