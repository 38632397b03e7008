"""Publishes a model that is split as Megatron splits it, with no gather.

    torchrun --standalone --nproc-per-node 4 examples/megatron/shards.py /tmp/run

There are two pipeline stages of two ranks. Within a stage, attention is tensor-parallel and the
experts are expert-parallel. The parameters have Megatron's names and fused layouts, but hold random
numbers, and Megatron itself is not needed. checkpoint_shards() is the part to adapt.
"""

import sys

import torch
import torch.distributed as dist

import sparsesync
from sparsesync import Shard

LAYERS, HIDDEN, FFN, EXPERTS = 4, 64, 96, 4
GROUPS, QUERIES_PER_GROUP, HEAD = 4, 2, 8  # Each group has one key head and one value head.
STAGES, WIDTH = 2, 2


def checkpoint_shards(parameters: dict, stage: int, column: int) -> dict:
    """Views of this rank's parameters, under the names and at the offsets of the checkpoint."""
    shards = {}
    for name, weight in parameters.items():
        _, _, local_layer, kind = name.split(".", 3)
        layer = f"model.layers.{stage * LAYERS // STAGES + int(local_layer)}"
        if kind == "self_attention.linear_qkv.weight":
            # Group after group, each as its queries, its key and its value.
            sizes = [QUERIES_PER_GROUP * HEAD, HEAD, HEAD]
            groups = weight.split(sum(sizes))
            for number, group in enumerate(groups, column * len(groups)):
                for letter, block in zip("qkv", group.split(sizes), strict=True):
                    shard = Shard(block, (GROUPS * len(block), HIDDEN), (number * len(block), 0))
                    shards.setdefault(f"{layer}.self_attn.{letter}_proj.weight", []).append(shard)
        elif kind == "self_attention.linear_proj.weight":
            columns = weight.shape[1]
            shard = Shard(weight, (HIDDEN, WIDTH * columns), (0, column * columns))
            shards[f"{layer}.self_attn.o_proj.weight"] = shard
        elif kind == "mlp.router.weight":
            shards[f"{layer}.mlp.gate.weight"] = weight  # Both ranks have it, and one sends it.
        else:
            *_, local_expert, linear, _ = kind.split(".")
            expert = f"{layer}.mlp.experts.{column * EXPERTS // WIDTH + int(local_expert)}"
            parts = ["gate_proj", "up_proj"] if linear == "linear_fc1" else ["down_proj"]
            for part, block in zip(parts, weight.chunk(len(parts)), strict=True):
                shards[f"{expert}.{part}.weight"] = block
    return shards


def make_parameters(stage: int, column: int) -> dict:
    shapes = {
        "self_attention.linear_qkv": (GROUPS // WIDTH * (QUERIES_PER_GROUP + 2) * HEAD, HIDDEN),
        "self_attention.linear_proj": (HIDDEN, GROUPS // WIDTH * QUERIES_PER_GROUP * HEAD),
        "mlp.router": (EXPERTS, HIDDEN),
    }
    for expert in range(EXPERTS // WIDTH):
        shapes[f"mlp.experts.local_experts.{expert}.linear_fc1"] = (2 * FFN, HIDDEN)
        shapes[f"mlp.experts.local_experts.{expert}.linear_fc2"] = (HIDDEN, FFN)
    parameters = {}
    for layer in range(LAYERS // STAGES):
        for kind, shape in shapes.items():
            owner = 0 if kind == "mlp.router" else 1 + column
            seed = 1000 * len(parameters) + 10 * stage + owner
            weight = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 50
            parameters[f"decoder.layers.{layer}.{kind}.weight"] = weight
    return parameters


def train(store: str, group: dist.ProcessGroup) -> tuple[dict, sparsesync.Report]:
    stage, column = divmod(group.rank(), WIDTH)
    master = make_parameters(stage, column)
    working = {name: weight.bfloat16() for name, weight in master.items()}
    shards = checkpoint_shards(working, stage, column)
    tracker = sparsesync.Tracker(shards)
    with sparsesync.Publisher(store, group=group, tracker=tracker) as publisher:
        for step in range(3):
            for weight in master.values():
                weight.mul_(1 + 5e-5)  # In place of the optimizer.
            tracker.cast(checkpoint_shards(master, stage, column))
            report = publisher.publish(shards, metadata={"step": step})
            if group.rank() == 0:
                print(f"version {report.version}: {report.bytes} of {report.dense_bytes} bytes")
    return working, report


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(sys.argv[1], dist.group.WORLD)
    dist.destroy_process_group()
