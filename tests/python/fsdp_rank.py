"""test_fsdp's four processes. Each is a trainer's rank, and then a rank of some workers."""

import importlib
import json
import os
import signal
import sys
from pathlib import Path

import peft
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import sparsesync
import sparsesync.torch
from forks import fork_ranks
from helpers import allowance
from models import bits, make_model, memory_bits, train_step
from sparsesync.torch._group import Exchange

# transformers would import these late, once in each rank.
for family in ("qwen3", "qwen3_moe"):
    importlib.import_module(f"transformers.models.{family}.modeling_{family}")

ROOT = Path(sys.argv[1])
RANK = fork_ranks(ROOT, 4)
BF16 = torch.bfloat16
torch.set_num_threads(1)
dist.init_process_group("gloo", init_method=f"file://{ROOT}/meeting", rank=RANK, world_size=4)
WORLD = dist.group.WORLD
MESHES = {
    "fsdp": init_device_mesh("cpu", (4,)),
    "tp": init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor")),
    "hsdp": init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards")),
}
# The ranks of each group of workers, and the dimension along which they split.
WORKERS = [(dist.new_group([0, 1]), 0), (dist.new_group([1, 2, 3]), -1)]


def shard(model, layout):
    mesh = MESHES[layout]
    layers = [
        module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")
    ]
    for layer in layers if layout == "tp" else ():
        plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
        plan["self_attn.o_proj"] = RowwiseParallel()
        if hasattr(layer.mlp, "up_proj"):
            plan |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
            plan["mlp.down_proj"] = RowwiseParallel()
        parallelize_module(layer, mesh["tensor"], plan)
    for module in [*layers, model]:
        data = mesh["data"] if layout == "tp" else mesh
        fully_shard(module, mesh=data, mp_policy=MixedPrecisionPolicy(param_dtype=BF16))
    return model


def gather_into(plain, model):
    whole = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    plain.load_state_dict(whole)
    return plain


def save_and_load(model, folder):
    model.save_pretrained(folder)  # Only rank 0 writes.
    dist.barrier()
    return load_file(folder / "model.safetensors")


def slices_of(tensors, group, dim):
    shards = {}
    for name, tensor in tensors.items():
        pieces = tensor.tensor_split(group.size(), dim)
        offset = [0] * tensor.dim()
        offset[dim] = sum(piece.shape[dim] for piece in pieces[: group.rank()])
        shards[name] = sparsesync.Shard(pieces[group.rank()].clone(), tensor.shape, offset)
    return shards


def training(kind, layout, profile, tracks):
    folder = ROOT / f"{kind}-{layout}"
    model = shard(make_model(kind), layout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, foreach=False)
    tracker = sparsesync.Tracker(model) if tracks else None
    if tracker:
        tracker.attach(optimizer)
    options = {"dtype": BF16, "profile": profile, "tracker": tracker, "group": WORLD}
    publisher = sparsesync.Publisher(folder / "store", **options)
    gathered, whole = make_model(kind, 1, BF16), make_model(kind, 2, BF16)
    whole_worker = sparsesync.Subscriber(folder / "store", whole)
    stranger = save_and_load(whole, folder / "stranger")
    split_workers = []
    for group, dim in (entry for entry in WORKERS if isinstance(entry[0], dist.ProcessGroup)):
        mine = slices_of(stranger, group, dim)
        cache = folder / f"cache{dim}" if profile == "smallest" else None
        worker = sparsesync.Subscriber(folder / "store", mine, group=group, cache_dir=cache)
        split_workers.append((worker, mine, group, dim))

    steps = []
    for step in range(4):
        if step:
            train_step(model, optimizer, seed=10 * step + RANK // 2)
        if step == 2:
            with torch.no_grad():
                model(torch.zeros(1, 4, dtype=torch.long))  # It leaves the root's weights gathered.
        report = publisher.publish_async(model).result() if step == 3 else publisher.publish(model)
        checkpoint = folder / f"step-{step}"
        saved = save_and_load(gather_into(gathered, model), checkpoint)
        whole_worker.sync()
        equal = {"whole": memory_bits(whole) == memory_bits(gathered)}
        for worker, mine, group, dim in split_workers:
            worker.sync()
            wanted = slices_of(saved, group, dim)
            is_equal = all(bits(mine[name].array) == bits(wanted[name].array) for name in saved)
            equal[f"{group.size()} ways"] = is_equal and worker.version == step
        missed = tracker.missed if tracker else []
        saved_digest = sparsesync.digest(checkpoint)
        steps.append(report.as_dict() | {"equal": equal, "saved": saved_digest, "missed": missed})
    publisher.close()
    sizes = [parameter.to_local().numel() for parameter in model.parameters()]
    return {
        "steps": steps,
        "sizes": sizes,
        "digest": sparsesync.digest(model, dtype=BF16, group=WORLD),
    }


def fused_shards():
    """A tensor-parallel rank holds a block of each half of a fused weight."""
    whole = torch.arange(24.0 * 6).view(24, 6)
    placements = {"strided": [_StridedShard(0, split_factor=2)], "columns": [Shard(1)]}
    weights = {
        name: distribute_tensor(whole, MESHES["fsdp"], how) for name, how in placements.items()
    }
    return [
        sparsesync.digest(weights, group=WORLD),
        sparsesync.digest(dict.fromkeys(weights, whole)),
    ]


def lora():
    def adapted():
        config = peft.LoraConfig(
            r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False
        )
        return peft.get_peft_model(make_model("dense"), config)

    model = shard(adapted(), "fsdp")
    with torch.no_grad():
        model(torch.zeros(1, 4, dtype=torch.long))
    found = {}
    for view in (sparsesync.torch.adapter, sparsesync.torch.merged):
        with sparsesync.Publisher(ROOT / view.__name__, group=WORLD) as publisher:
            report = publisher.publish(view(model))
        found[view.__name__] = [report.digest, sparsesync.digest(view(adapted()))]
    worker = sparsesync.Subscriber(ROOT / "adapter", sparsesync.torch.adapter(adapted()))
    return found | {"version": worker.sync().version}


def traffic():
    """What the ranks say to each other, for a model of the same tensors at two sizes."""
    sent, send = [], Exchange.send_each
    Exchange.send_each = lambda self, each: (sent.append(sum(map(len, each))), send(self, each))
    totals = []
    for rows in (16, 4096):
        local = {f"w{i}": torch.randn(rows, 128).to(BF16) for i in range(8)}
        weights = {
            name: DTensor.from_local(t, MESHES["fsdp"], [Shard(0)]) for name, t in local.items()
        }
        sent.clear()
        with sparsesync.Publisher(ROOT / f"traffic-{rows}", group=WORLD) as publisher:
            for _ in range(2):
                publisher.publish(weights)
                for tensor in local.values():
                    tensor.mul_(1.001)
        totals.append(sum(sent))
    Exchange.send_each = send
    return totals


def memory():
    """The kernel holds each rank to its shard and some buffers, which is half of the model."""
    local = {f"w{i}": torch.full((1 << 12, 1 << 11), i + RANK, dtype=BF16) for i in range(6)}
    weights = {name: DTensor.from_local(t, MESHES["fsdp"], [Shard(0)]) for name, t in local.items()}
    publisher = sparsesync.Publisher(ROOT / "memory", group=WORLD, profile="sliceable")
    with allowance((96 + 96) << 20):
        for _ in range(2):
            for tensor in local.values():
                tensor[:, ::100] += 1
            report = publisher.publish(weights)
    return report.dense_bytes


def error_of(call):
    try:
        call()
    except (sparsesync.Error, ValueError) as error:
        return f"{type(error).__name__}: {error}"


def without_group():
    return error_of(lambda: sparsesync.digest(shard(make_model("dense"), "fsdp")))


def stall_and_death():
    weights = {"w": sparsesync.Shard(torch.full((2, 8), float(RANK)), (8, 8), (2 * RANK, 0))}
    publisher = sparsesync.Publisher(ROOT / "death", group=WORLD)
    publisher.publish(weights)
    if RANK == 3:
        dist.barrier()
    stalled = error_of(lambda: publisher.publish(weights, timeout=120 if RANK == 3 else 0.3))
    if RANK != 3:
        dist.barrier()
    recovered = publisher.publish(weights).version
    dist.barrier()
    if RANK == 3:
        # It dies in mid-publish, once every rank has encoded its shard.
        send, sent = Exchange.send_each, []

        def send_or_die(self, message):
            sent.append(message)
            if len(sent) == 11:
                os.kill(os.getpid(), signal.SIGKILL)
            send(self, message)

        Exchange.send_each = send_or_die
    weights["w"].array.add_(1)
    return [stalled, recovered, error_of(lambda: publisher.publish(weights, timeout=120))]


def record(name, result):
    (ROOT / f"{name}.{RANK}.json").write_text(json.dumps(result))


record("dense-fsdp", training("dense", "fsdp", "smallest", tracks=False))
record("dense-tp", training("dense", "tp", "sliceable", tracks=False))
record("dense-hsdp", training("dense", "hsdp", "smallest", tracks=True))
record("moe-fsdp", training("moe", "fsdp", "sliceable", tracks=True))
record("moe-tp", training("moe", "tp", "smallest", tracks=False))
for scenario in (fused_shards, lora, traffic, memory, without_group, stall_and_death):
    record(scenario.__name__, scenario())
