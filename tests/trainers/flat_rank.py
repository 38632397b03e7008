"""What each rank does in test_flat_ranges.py."""

import functools
import itertools
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import sparsesync
from launch import traffic
from sparsesync.torch import adapter, merged, renamed

sys.path.append(str(Path(__file__).parents[1] / "python"))
from models import bits, make_model, memory_bits, train_step

TOKENS = torch.arange(16).view(2, 8)


def follow(store, kind, model, step, gather):
    """`gather` is the framework's own way to the whole tensors."""
    worker, digests = make_model(kind, seed=1, dtype=torch.bfloat16), set()
    subscriber = sparsesync.Subscriber(store, worker)
    with sparsesync.Publisher(store, dtype=torch.bfloat16, group=dist.group.WORLD) as publisher:
        for number in range(4):
            if number:
                step(number)
            if number == 2:  # This leaves gathered copies behind.
                with torch.no_grad():
                    model(TOKENS)
            with traffic() as seen:
                report = publisher.publish(model)
            assert seen.collectives == []
            assert subscriber.sync().version == number
            assert memory_bits(worker) == {n: bits(t.bfloat16()) for n, t in gather().items()}
            digests.add(report.digest)
    assert len(digests) == 4
    assert sparsesync.digest(worker) == report.digest
    gathered = (pair for pair in gather().items() if kind == "moe" or "lm_head" not in pair[0])
    options = {"dtype": "BF16", "group": dist.group.WORLD}
    assert sparsesync.digest(renamed(model, gathered), **options) == report.digest
    with pytest.raises(sparsesync.MismatchError, match="a group"):
        sparsesync.digest(model)
    with pytest.raises(sparsesync.UnsupportedError, match=r"GatheredParameters|summon_full_params"):
        sparsesync.Subscriber(store, model)


def fsdp1(folder):
    settings = [
        {},
        {"use_orig_params": True, "mixed_precision": MixedPrecision(torch.bfloat16)},
        {"use_orig_params": True, "sharding_strategy": ShardingStrategy.SHARD_GRAD_OP},
    ]
    for kind in ("dense", "moe"):
        for number, options in enumerate(settings):
            inner = make_model(kind)
            policy = ModuleWrapPolicy([type(inner.model.layers[0])])
            model = FullyShardedDataParallel(
                inner, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options
            )
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
            step = functools.partial(train_step, model, optimizer)
            follow(folder / f"{kind}-{number}", kind, model, step, model.state_dict)
            with pytest.raises(sparsesync.UnsupportedError, match="outermost wrapper"):
                sparsesync.digest(inner, group=dist.group.WORLD)
            whole = sparsesync.digest(model, group=dist.group.WORLD)
            with FullyShardedDataParallel.summon_full_params(model):
                assert sparsesync.digest(model) == whole


def lora(folder):
    import deepspeed
    import peft

    def make():
        return peft.get_peft_model(make_model("dense"), peft.LoraConfig(target_modules=["q_proj"]))

    models = [
        FullyShardedDataParallel(make(), device_id=torch.device("cpu"), use_orig_params=True),
        deepspeed.initialize(model=make(), config=deepspeed_config())[0],
    ]
    for model, view in itertools.product(models, (merged, adapter)):
        with pytest.raises(sparsesync.UnsupportedError, match=r"summon_full|GatheredParameters"):
            sparsesync.digest(view(model), group=dist.group.WORLD)


def deepspeed_config():
    import deepspeed

    deepspeed.comm.torch.build_shm_op = lambda: None
    return {
        "train_micro_batch_size_per_gpu": 4,
        "zero_allow_untested_optimizer": True,
        # The norms stay gathered.
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 30},
    }


def zero3(folder):
    import deepspeed

    for kind, is_bf16 in (("dense", True), ("moe", True), ("dense", False)):
        model = make_model(kind)
        engine, *_ = deepspeed.initialize(
            model=model,
            optimizer=torch.optim.AdamW(model.parameters(), lr=1e-4),
            config=deepspeed_config() | {"bf16": {"enabled": is_bf16}},
        )

        def step(number, engine=engine):
            tokens = TOKENS + number + dist.get_rank()
            engine.backward(engine(tokens, labels=tokens).loss)
            engine.step()

        def gather(model=model):
            with deepspeed.zero.GatheredParameters(list(model.parameters())):
                return {name: tensor.clone() for name, tensor in model.state_dict().items()}

        follow(folder / f"{kind}-{is_bf16}", kind, engine, step, gather)
        whole = sparsesync.digest(model, group=dist.group.WORLD)
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            assert sparsesync.digest(model) == whole


def trl_with_zero3(folder):
    from grpo_trainer import make_trainer
    from sparsesync.trl import PublishCallback

    worker = make_model("dense", dtype=torch.bfloat16)  # ZeRO-3 partitions those made later.
    start = sparsesync.digest(worker)
    settings = {"deepspeed": deepspeed_config(), "save_strategy": "no"}
    trainer = make_trainer(folder / str(dist.get_rank()), settings=settings)
    trainer.add_callback(PublishCallback(trainer, folder / "run"))
    trainer.train()
    update = sparsesync.Subscriber(folder / "run", worker).sync()
    assert update.metadata == {"step": 3}
    assert sparsesync.digest(worker) != start
    with pytest.raises(sparsesync.MismatchError, match="a group"):  # It really is sharded.
        sparsesync.digest(trainer.model)
    with sys.modules["deepspeed"].zero.GatheredParameters(trainer.model.parameters()):
        assert sparsesync.digest(trainer.model, dtype="BF16") == sparsesync.digest(worker)


def trl_with_fsdp1(folder):
    """The trainer is a stand-in, since accelerate uses no FSDP on a CPU."""
    from sparsesync.trl import PublishCallback

    model = FullyShardedDataParallel(make_model("dense"), device_id=torch.device("cpu"))
    state = mock.Mock(global_step=0, is_world_process_zero=dist.get_rank() == 0)
    trainer = mock.MagicMock(model=model, is_fsdp_enabled=True, state=state)
    callback = PublishCallback(trainer, folder)
    callback.on_train_begin(None, state, None)
    train_step(model, torch.optim.AdamW(model.parameters()), 0)
    callback.on_step_end(None, state, None)
    worker = make_model("dense", dtype=torch.bfloat16)
    assert sparsesync.Subscriber(folder, worker).sync().version == 1
    assert memory_bits(worker) == {n: bits(t.bfloat16()) for n, t in model.state_dict().items()}
