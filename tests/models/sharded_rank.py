"""One of two ranks whose real framework hides half of the model. It exits 0 if that is refused."""

import sys

import pytest
import torch
import torch.distributed as dist

import sparsesync


def layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))


def assert_refused(model, words):
    for group in (None, dist.group.WORLD):
        with pytest.raises(sparsesync.UnsupportedError, match=words):
            sparsesync.digest(model, group=group)


def assert_only_read_together(model, words):
    with pytest.raises(sparsesync.MismatchError, match="a group"):
        sparsesync.digest(model)
    assert sparsesync.digest(model, group=dist.group.WORLD) == sparsesync.digest(layers())
    with pytest.raises(sparsesync.UnsupportedError, match=words):
        sparsesync.apply(model, sparsesync.diff(layers(), layers()))


def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel

    for keeps_names in (False, True):
        model = FullyShardedDataParallel(
            layers(), device_id=torch.device("cpu"), use_orig_params=keeps_names
        )
        assert_only_read_together(model, "summon_full_params")
        with FullyShardedDataParallel.summon_full_params(model):
            assert sparsesync.digest(model) == sparsesync.digest(layers())


def zero3():
    import deepspeed

    deepspeed.comm.torch.build_shm_op = lambda: None
    config = {
        "train_batch_size": 2,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    }
    model = layers()
    deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config
    )
    assert_only_read_together(model, "GatheredParameters")
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        assert sparsesync.digest(model) == sparsesync.digest(layers())


def megatron():
    if not hasattr(torch.jit, "script"):
        torch.jit.script = lambda function: function
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=16,
        num_attention_heads=2,
        tensor_model_parallel_size=2,
        use_cpu_initialization=True,
    )
    model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=32, max_sequence_length=8)
    assert_refused(model, "tensor_model_parallel_size is 2")


if __name__ == "__main__":
    framework, meeting, rank = sys.argv[1:]
    dist.init_process_group("gloo", f"file://{meeting}", rank=int(rank), world_size=2)
    {"fsdp1": fsdp1, "zero3": zero3, "megatron": megatron}[framework]()
    dist.destroy_process_group()
