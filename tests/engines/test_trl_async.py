"""TRL's real asynchronous trainer, as far as it goes without a GPU: its weight syncs."""

import socket

import datasets
import torch
import transformers
import trl

import sparsesync
from sparsesync.trl import WeightTransfer


def test_its_weight_syncs_reach_a_worker(chains, tmp_path, monkeypatch):
    monkeypatch.setattr("trl.trainer.async_grpo_trainer.get_peak_flops_per_device", lambda *_: None)
    start, store = chains / "dense/step-0", tmp_path / "store"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        trainer = trl.AsyncGRPOTrainer(
            str(start),
            reward_funcs=len,
            args=trl.AsyncGRPOConfig(
                tmp_path / "out",
                use_cpu=True,
                vllm_server_base_url="http://{}:{}".format(*closed.getsockname()),
            ),
            train_dataset=datasets.Dataset.from_dict({"prompt": ["1 2"] * 64}),
        )
        worker = transformers.AutoModelForCausalLM.from_pretrained(start, dtype=torch.bfloat16)
        # A Subscriber has a Follower's sync().
        follower = sparsesync.Subscriber(store, worker)
        trainer.weight_transfer = WeightTransfer(trainer, store, follower=follower)
        trainer.weight_transfer.init_weight_transfer()
        for version in range(3):
            for weight in trainer.model.parameters():
                weight.data += 1e-4 * torch.randn_like(weight)
            trainer._sync_weight()
            assert follower.version == version
            for theirs, own in zip(worker.parameters(), trainer.model.parameters(), strict=True):
                assert torch.equal(theirs, own.bfloat16())
        trainer.weight_transfer.destroy()
    assert trainer._metrics["train"]["sparsesync/version"] == [2]
