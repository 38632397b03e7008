"""TRL's real trainers."""

import peft
import pytest
import torch
import transformers

import sparsesync
from grpo_trainer import make_trainer
from helpers import run_json
from models import make_model, memory_bits
from sparsesync.trl import PublishCallback, WeightTransfer


class Logger(transformers.TrainerCallback):
    def __init__(self):
        self.lines = []

    def on_log(self, args, state, control, logs, **_):
        self.lines.append(dict(logs))


class Worker:
    """In a Follower's place."""

    def __init__(self, store):
        self.model = make_model("dense", 1, torch.bfloat16)
        self._subscriber, self.held = sparsesync.Subscriber(store, self.model), {}

    def sync(self, version):
        self._subscriber.sync(version=version)
        self.held[version] = tuple(memory_bits(self.model).values())


@pytest.mark.parametrize("uses_lora", [False, True])
def test_each_step_is_published_and_logged_beside_the_reward(tmp_path, store, uses_lora):
    logger, worker = Logger(), Worker(store)
    adapter = peft.LoraConfig(target_modules=["q_proj", "up_proj"]) if uses_lora else None
    trainer = make_trainer(tmp_path, callbacks=[logger], peft_config=adapter)
    trainer.add_callback(PublishCallback(trainer, store, follower=worker))
    trainer.train()
    final = trainer.model.merge_and_unload() if uses_lora else trainer.model
    assert memory_bits(worker.model) == memory_bits(final.bfloat16())
    assert len(set(worker.held.values())) == 4
    lines = [line for line in logger.lines if "reward" in line]
    assert [line["sparsesync/version"] for line in lines] == [1, 2, 3]
    assert all(0 < line["sparsesync/bytes"] < line["sparsesync/dense_bytes"] for line in lines)


def test_only_a_resumed_run_continues_the_stream(tmp_path, store):
    def train(steps, **options):
        trainer = make_trainer(tmp_path, steps)
        trainer.add_callback(PublishCallback(trainer, store))
        trainer.train(**options)

    train(3)
    with pytest.raises(sparsesync.ConflictError, match="resume"):
        train(3)
    train(4, resume_from_checkpoint=str(tmp_path / "out/checkpoint-2"))
    steps = [version["metadata"]["step"] for version in run_json("log", store)[0]["versions"]]
    assert steps == [0, 1, 2, 3, 2, 3, 4]


def test_the_stream_ends_on_the_model_that_the_trainer_keeps(tmp_path, store):
    trainer, worker = make_trainer(tmp_path), Worker(store)
    with pytest.raises(TypeError, match="kep"):
        PublishCallback(trainer, store, kep=3)
    trainer.add_callback(PublishCallback(trainer, store, follower=worker))

    class KeepsStepTwo(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **_):
            args.load_best_model_at_end = True
            state.best_model_checkpoint = str(tmp_path / "out/checkpoint-2")

    trainer.add_callback(KeepsStepTwo())
    trainer.train()
    assert worker.held[4] == worker.held[2] != worker.held[3]


@pytest.mark.parametrize("has_base", [False, True])
def test_it_sends_bf16_unless_a_base_has_other_dtypes(tmp_path, store, has_base):
    trainer = make_trainer(tmp_path)
    base = tmp_path / "start" if has_base else None
    callback = PublishCallback(trainer, store, base=base)
    callback.on_train_begin(trainer.args, trainer.state, trainer.control)
    expected = sparsesync.digest(trainer.model, dtype=None if has_base else torch.bfloat16)
    assert run_json("log", store)[0]["versions"][-1]["digest"] == expected


def test_the_weight_transfer_drains_its_iterator_even_when_it_fails(tmp_path, store):
    trainer, worker = make_trainer(tmp_path), Worker(store)
    transfer = WeightTransfer(trainer, store, follower=worker)
    transfer.init_weight_transfer()
    transfer.send_weights(trainer.model.named_parameters())
    assert memory_bits(worker.model) == memory_bits(trainer.model.bfloat16())
    pairs = iter([("bad", "not a tensor"), *trainer.model.named_parameters()])
    with pytest.raises(TypeError, match="'bad'"):
        transfer.send_weights(pairs)
    assert list(pairs) == []
    transfer.destroy()
