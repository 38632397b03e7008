"""What holds for tensors on a device, whether kernels or the host compute on them."""

from collections import Counter

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import fp8
import sparsesync
from basic_fixtures import on_gpu, when_computing, when_moved
from models import bits, make_model, train_step
from sparsesync import _arrays
from sparsesync.torch._device import DeviceCopier

BUCKET_BYTES = 16 << 20


class Launches(TorchDispatchMode):
    """Counts what would run on a device, and the bytes of what would be copied to or from one."""

    def __init__(self):
        super().__init__()
        self.counts, self.copied_bytes = Counter(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if not func.is_view and name not in ("empty", "set_"):
            self.counts[name] += 1
        if name in ("copy_", "_to_copy"):
            self.copied_bytes += result.nbytes
        return result


def random_bits(shape, dtype, device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    raw = torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8, generator=generator)
    return raw.to(device).view(dtype).squeeze(-1)


def flip_some(weights, every=97):
    for tensor in weights.values():
        if tensor.numel():
            raw = tensor.unsqueeze(-1).view(torch.uint8)
            raw[(slice(None, None, every),) * tensor.dim()] ^= 1


def bits_by_name(weights):
    return {name: bits(tensor.cpu()) for name, tensor in weights.items()}


def awkward(device, seed):
    """Views of larger tensors, which are returned too, since their other bytes must not change."""
    storages = {
        "big": random_bits((3, 1500, 2100), torch.bfloat16, device, seed),
        "wide": random_bits((40, 30), torch.float32, device, seed),
    }
    tied = random_bits((33, 7), torch.float16, device, seed)
    weights = {
        "across buckets": storages["big"].transpose(1, 2),
        "stepped": storages["wide"][3::2, 5:20],
        "embed": tied,
        "head": tied,
        "fp8": random_bits((5,), torch.float8_e4m3fn, device, seed),
        "fp4": random_bits((3, 3), torch.float4_e2m1fn_x2, device, seed),
        "scalar": random_bits((), torch.int64, device, seed),
        "empty": torch.empty(0, 4, device=device),
        "six dimensions": random_bits((2, 3, 2, 3, 2, 3), torch.bfloat16, device, seed),
        "on the host": random_bits((9,), torch.float32, "cpu", seed),
    }
    return weights, storages


@pytest.mark.parametrize(
    ("patch_bytes", "threads"), [(None, 1), pytest.param(1, 2, marks=pytest.mark.slow)]
)
def test_every_layout_and_dtype_arrives_and_its_neighbours_stay(
    device, patch_bytes, threads, store
):
    (trainer, _), (worker, storages) = awkward(device, 0), awkward(device, 1)
    neighbours = bits(storages["wide"][::2].cpu())
    subscriber = sparsesync.Subscriber(store, worker, patch_bytes=patch_bytes, threads=threads)
    with sparsesync.Publisher(store, threads=threads) as publisher:
        for _ in range(2):
            before = bits_by_name(worker)
            flip_some({name: t for name, t in trainer.items() if name != "head"})
            publisher.publish(trainer)
            update = subscriber.sync()
            assert bits_by_name(worker) == bits_by_name(trainer) != before
    assert bits(storages["wide"][::2].cpu()) == neighbours
    assert update.undoable == (patch_bytes is None)
    if update.undoable:
        update.undo()
        assert bits_by_name(worker) == before


@when_moved
@pytest.mark.parametrize("tensors", [3, 600])
def test_copies_and_launches_are_paid_per_bucket_and_a_commit_moves_only_the_patch(
    device, tensors, store
):
    def make():
        rows = random_bits((tensors, 40_000_000 // 2 // tensors), torch.bfloat16, device)
        return {f"w{i}": row.clone() for i, row in enumerate(rows)}

    trainer, worker = make(), make()
    # Launches sees only its own thread.
    publisher = sparsesync.Publisher(store, threads=1)
    subscriber = sparsesync.Subscriber(store, worker, threads=1)
    publisher.publish(trainer)
    subscriber.sync()
    flip_some(trainer)
    with Launches() as publishing:
        report = publisher.publish(trainer)
    with Launches() as preparing:
        update = subscriber.prepare()
    with Launches() as committing:
        update.commit()
    assert bits_by_name(worker) == bits_by_name(trainer)
    for reading in (publishing, preparing):
        assert reading.copied_bytes == report.dense_bytes == report.bus_bytes
        assert reading.counts["copy_"] == -(-report.dense_bytes // BUCKET_BYTES) == 3
        assert reading.counts.total() <= 2 * 3
    assert committing.copied_bytes == 12 * report.changed
    assert committing.counts["_to_copy"] == committing.counts["index_put_"] == 1
    assert committing.counts.total() <= 8
    assert (update.backend, update.bus_bytes) == ("host", report.dense_bytes + 12 * report.changed)


@pytest.mark.slow
@when_moved
def test_a_pass_copies_each_byte_once_however_many_threads_read(device, store):
    masters = {f"w{i}": torch.ones(10_000_000, device=device) for i in range(6)}
    with sparsesync.Publisher(store, dtype=torch.bfloat16, threads=64) as publisher:
        assert [publisher.publish(masters).bus_bytes for _ in range(2)] == [240_000_000] * 2


@when_moved
def test_a_first_load_sends_no_indices(device, store):
    trainer, worker = ({"w": random_bits((2000, 5000), torch.bfloat16, device, s)} for s in (0, 1))
    dense_bytes = sparsesync.Publisher(store).publish(trainer).dense_bytes
    update = sparsesync.Subscriber(store, worker).prepare()
    with Launches() as committing:
        update.commit()
    assert bits_by_name(worker) == bits_by_name(trainer)
    assert 2 * dense_bytes < committing.copied_bytes < 2.001 * dense_bytes


@when_moved
def test_staging_is_bounded_and_pinned_for_a_gpu(device, monkeypatch):
    copiers, make = [], DeviceCopier.__init__
    monkeypatch.setattr(DeviceCopier, "__init__", lambda self: copiers.append(self) or make(self))
    sparsesync.digest({"w": torch.ones(6 * BUCKET_BYTES, dtype=torch.uint8, device=device)})
    buckets = list(copiers[0]._buckets.values())
    assert sum(bucket.nbytes for bucket in buckets) == 4 * BUCKET_BYTES
    assert {bucket.is_pinned() for bucket in buckets} == {device == "cuda"}


def test_a_write_behind_our_back_is_noticed_and_repaired(device, store):
    trainer, worker = ({"w": torch.zeros(100, device=device)} for _ in range(2))
    publisher, subscriber = sparsesync.Publisher(store), sparsesync.Subscriber(store, worker)
    publisher.publish(trainer)
    subscriber.sync()
    trainer["w"][:2] = 1
    publisher.publish(trainer)
    update = subscriber.prepare()
    worker["w"][1] = 5
    with pytest.raises(sparsesync.MismatchError, match="something else wrote"):
        update.commit()
    assert worker["w"][:3].tolist() == [0, 5, 0]
    subscriber.sync()
    worker["w"][50] = 5
    assert subscriber.sync().changed_tensors == ["w"]
    assert torch.equal(worker["w"], trainer["w"])


def test_weights_may_move_to_the_device_before_the_commit_and_are_not_held_after_it(device, store):
    trainer = {f"w{i}": torch.full((1 << 13,), i + 1.0) for i in range(200)}
    worker = {name: torch.zeros_like(tensor) for name, tensor in trainer.items()}
    sparsesync.Publisher(store).publish(trainer)
    subscriber = sparsesync.Subscriber(store, worker, threads=4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_arrays, "_device_number", lambda *_: _arrays.HOST)
        update = subscriber.prepare()
    worker |= {name: tensor.to(device, copy=True) for name, tensor in worker.items()}
    update.commit()
    assert bits_by_name(worker) == bits_by_name(trainer)
    memory = StorageWeakRef(worker.pop("w0").untyped_storage())
    assert memory.expired()


@pytest.mark.parametrize("failing", ["prepare", "commit"])
def test_weights_are_not_held_after_a_failure(device, failing, store):
    sparsesync.Publisher(store).publish({"w": torch.ones(8)})
    worker = {"w": torch.zeros(9 if failing == "prepare" else 8, device=device)}
    subscriber = sparsesync.Subscriber(store, worker)
    update = None if failing == "prepare" else subscriber.prepare()
    worker["w"][0] = 5
    with pytest.raises(sparsesync.MismatchError):
        subscriber.prepare() if update is None else update.commit()
    memory = StorageWeakRef(worker.pop("w").untyped_storage())
    assert memory.expired()


def test_a_tracked_model_feeds_an_engine_that_runs_in_inference_mode(device, store):
    trainer = make_model("moe").to(device)
    optimizer = torch.optim.AdamW(trainer.parameters(), lr=1e-5)
    tracker = sparsesync.Tracker(trainer)
    tracker.attach(optimizer)
    with torch.inference_mode():
        worker = make_model("moe", 1, torch.bfloat16).to(device)
        subscriber = sparsesync.Subscriber(store, worker)
    with sparsesync.Publisher(store, dtype=torch.bfloat16, tracker=tracker) as publisher:
        for step in range(3):
            train_step(trainer, optimizer, step)
            publisher.publish(trainer)
            with torch.inference_mode(step == 0):
                subscriber.sync()
    assert tracker.missed == []
    for mine, master in zip(worker.parameters(), trainer.parameters(), strict=True):
        assert torch.equal(mine, master.bfloat16())


@on_gpu
def test_reads_follow_the_callers_stream_and_a_commit_follows_every_stream(device, store):
    trainer, worker = ({"w": torch.zeros(1 << 20, device="cuda")} for _ in range(2))
    publisher, subscriber = sparsesync.Publisher(store), sparsesync.Subscriber(store, worker)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        trainer["w"].fill_(1)
        report = publisher.publish(trainer)
    assert report.digest == sparsesync.digest({"w": torch.ones(1 << 20)})
    update = subscriber.prepare()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        seen_by_the_engine = worker["w"].sum()
    update.commit()
    torch.cuda.synchronize()
    assert (seen_by_the_engine.item(), worker["w"].sum().item()) == (0, 1 << 20)


@pytest.mark.parametrize("scheme", fp8.SCHEMES)
def test_weights_are_quantized_where_they_lie(scheme, device, store):
    weights = {name: t.to(device) for name, t in fp8.awkward_weights(scheme).items()}
    with sparsesync.Publisher(store, quantize=scheme, snapshot="device") as publisher:
        for seed in range(3):
            given = {name: fp8.cut_up(t, seed) for name, t in weights.items()} if seed else weights
            report = publisher.publish(given)
            assert report.digest == sparsesync.digest(fp8.expected(weights, scheme))
            for tensor in weights.values():
                tensor.view(-1)[seed::61] *= 0.97


@when_computing
@pytest.mark.parametrize("scheme", ["fp8-block", "mxfp8"])
def test_quantizing_sends_only_the_change_over_the_bus(scheme, device, store):
    weights = {"layers.0.up_proj.weight": torch.randn(1024, 1024, device=device).bfloat16()}
    with sparsesync.Publisher(store, quantize=scheme, snapshot="device") as publisher:
        publisher.publish(weights)
        weights["layers.0.up_proj.weight"].view(-1)[::997] *= 0.9
        report = publisher.publish(weights)
    assert report.backend == "cuda"
    assert 0 < report.bus_bytes < report.dense_bytes / 50
