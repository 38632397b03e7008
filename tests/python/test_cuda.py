"""The CUDA back end through PyTorch: on the emulated driver, and on a GPU under the mark `gpu`."""

import subprocess
import sys
import threading
import warnings

import pytest
import torch

import sparsesync
from basic_fixtures import on_gpu, when_computing
from sparsesync.torch import _backend

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2]


def on_host(weights):
    """A copy that the host back end computes on."""
    return {
        name: sparsesync.Shard(bits_in(tensor).cpu().numpy().copy(), dtype=tensor.dtype)
        for name, tensor in weights.items()
    }


def bits_in(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


def are_equal(one, other):
    return all(torch.equal(bits_in(one[name]), bits_in(other[name])) for name in one)


class Masters:
    def __init__(self, device, shapes, seed=0):
        self.random = torch.Generator(device).manual_seed(seed)
        self.tensors = {
            f"w{i}": 0.02 * torch.randn(shape, device=device, generator=self.random)
            for i, shape in enumerate(shapes)
        }

    def step(self, size=2.4e-7):
        """The default changes about 1% of the BF16 values."""
        for tensor in self.tensors.values():
            tensor += torch.empty_like(tensor).normal_(0, size, generator=self.random)

    def cast(self, dtype=torch.bfloat16):
        return {name: tensor.to(dtype, copy=True) for name, tensor in self.tensors.items()}


def data_in(store):
    return [path.read_bytes() for path in sorted((store / "data").rglob("*")) if path.is_file()]


@when_computing
@pytest.mark.parametrize("profile", ["smallest", "sliceable"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_deltas_are_the_hosts_from_no_change_to_all(device, dtype, profile):
    def views(weights):
        strided = {"w1": weights["w1"].T, "w2": weights["w2"][1:, 3:90]}
        return weights | strided

    masters = Masters(device, [(300, 500), (70, 90), (64, 128), (7,)])
    for size in (0, 1e-9, 2e-7, 2e-5, 1e-3, 1):
        old = views(masters.cast(dtype))
        masters.step(size)
        new = views(masters.cast(dtype))
        delta = sparsesync.diff(old, new, profile=profile)
        assert delta == sparsesync.diff(on_host(old), on_host(new), profile=profile)
        sparsesync.apply(old, delta)
        assert are_equal(old, new)


@when_computing
@pytest.mark.parametrize("baseline", ["host", "device", "step", "cast"])
def test_a_run_is_the_hosts_and_only_deltas_cross_the_bus(device, baseline, tmp_path):
    masters = Masters(device, [(900, 1000), (256, 1024), (1024,)])
    trainer = masters.cast() if baseline == "cast" else masters.tensors
    tracker = sparsesync.Tracker(trainer) if baseline in ("step", "cast") else None
    options = {"tracker": tracker} if tracker else {"snapshot": baseline}
    publisher = sparsesync.Publisher(tmp_path / "ours", dtype=torch.bfloat16, **options)
    reference = sparsesync.Publisher(tmp_path / "reference")
    worker = {name: torch.zeros_like(tensor) for name, tensor in masters.cast().items()}
    late = masters.cast()
    subscriber = sparsesync.Subscriber(tmp_path / "ours", worker)
    for version in range(4):
        report = publisher.publish(trainer)
        assert report.digest == reference.publish(on_host(masters.cast())).digest
        update = subscriber.sync()
        assert are_equal(worker, masters.cast())
        assert (report.backend, update.backend) == ("cuda", "cuda")
        if version:
            assert 0.008 < report.changed / report.elements < 0.015
            assert report.bytes < update.bus_bytes < 0.03 * report.dense_bytes
            share = report.bus_bytes / report.dense_bytes
            assert 1 < share < 1.07 if baseline == "host" else 0 < share < 0.03
        if baseline == "step":
            with tracker.step():
                masters.step()
        else:
            masters.step()
        if baseline == "cast":
            tracker.cast(masters.tensors)
    assert data_in(tmp_path / "ours") == data_in(tmp_path / "reference")
    assert (
        sparsesync.Subscriber(tmp_path / "ours", late).sync().bus_bytes < 0.05 * report.dense_bytes
    )
    assert are_equal(late, worker)


@pytest.mark.slow
@when_computing
@pytest.mark.parametrize("snapshot", ["host", "device"])
def test_a_model_of_many_waves_arrives(device, snapshot, tmp_path):
    masters = Masters(device, [(300,)] * 2100 + [(9000, 4096)])
    publisher = sparsesync.Publisher(tmp_path / "ours", snapshot=snapshot, threads=2)
    reference = sparsesync.Publisher(tmp_path / "reference", threads=2)
    worker = {name: torch.zeros_like(tensor) for name, tensor in masters.cast().items()}
    subscriber = sparsesync.Subscriber(tmp_path / "ours", worker, patch_bytes=1 << 26, threads=2)
    for _ in range(2):
        masters.step(3e-6)
        weights = masters.cast()
        assert publisher.publish(weights).digest == reference.publish(on_host(weights)).digest
        subscriber.sync()
        assert are_equal(worker, weights)
    assert data_in(tmp_path / "ours") == data_in(tmp_path / "reference")


@when_computing
def test_tensors_may_come_from_a_generator_that_reuses_its_buffer(device, store):
    masters = Masters(device, [(200, 300)] * 3)
    buffer = torch.empty(200, 300, device=device)
    with sparsesync.Publisher(store, dtype=torch.bfloat16, snapshot="device") as publisher:
        for _ in range(2):
            masters.step()
            report = publisher.publish((n, buffer.copy_(t)) for n, t in masters.tensors.items())
            assert report.digest == sparsesync.digest(on_host(masters.cast()))
    assert (report.full, report.backend) == (False, "cuda")


@when_computing
def test_a_full_device_costs_only_time(device, store, monkeypatch):
    masters = Masters(device, [(300, 500)])
    worker = {"w0": torch.zeros(300, 500, dtype=torch.bfloat16, device=device)}
    make_empty = torch.empty

    def make_all_but_bytes(*shape, **options):
        if options.get("dtype") == torch.uint8:
            raise torch.OutOfMemoryError
        return make_empty(*shape, **options)

    monkeypatch.setattr(torch, "empty", make_all_but_bytes)
    publisher = sparsesync.Publisher(store, dtype=torch.bfloat16, snapshot="device")
    subscriber = sparsesync.Subscriber(store, worker)
    with pytest.warns(RuntimeWarning, match="no room for all of the snapshot"):
        publisher.publish(masters.tensors)
    subscriber.sync()
    before = masters.cast()
    masters.step()
    publisher.publish(masters.tensors)
    update = subscriber.sync()
    assert update.backend == "cuda"
    assert are_equal(worker, masters.cast())
    update.undo()
    assert are_equal(worker, before)


def test_a_device_that_cannot_be_used_gives_one_warning_or_an_error(monkeypatch):
    absent = torch.device("cuda", 99)
    monkeypatch.setenv("SPARSESYNC_BACKEND", "auto")
    with pytest.warns(RuntimeWarning, match=r"cannot compute on GPU 99: .*(libcuda|CUDA error)"):
        assert _backend.open_backend(absent) is None
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert _backend.open_backend(absent) is None
        monkeypatch.setenv("SPARSESYNC_BACKEND", "host")
        assert _backend.open_backend(torch.device("cuda", 98)) is None
    monkeypatch.setenv("SPARSESYNC_BACKEND", "cuda")
    with pytest.raises(sparsesync.UnsupportedError, match="cannot compute on GPU 99"):
        _backend.open_backend(absent)


def test_misuses_are_named(store, monkeypatch):
    with pytest.raises(ValueError, match="snapshot must be 'host' or 'device'"):
        sparsesync.Publisher(store, snapshot="gpu")
    with pytest.raises(ValueError, match="a tracker takes the place of the snapshot"):
        sparsesync.Publisher(store, snapshot="device", tracker=sparsesync.Tracker({}))
    monkeypatch.setenv("SPARSESYNC_BACKEND", "gpu")
    with pytest.raises(ValueError, match="SPARSESYNC_BACKEND must be auto, host, cuda or emulated"):
        sparsesync.digest({"w": torch.ones(1)})


@pytest.mark.gpu
def test_device_memory_is_pytorchs_and_is_given_back(store):
    weights = Masters("cuda", [(4096, 4096)]).cast()
    before = torch.cuda.memory_allocated()
    with sparsesync.Publisher(store, snapshot="device") as publisher:
        report = publisher.publish(weights)
        assert torch.cuda.memory_allocated() - before == report.dense_bytes
    assert torch.cuda.memory_allocated() == before


@pytest.mark.gpu
def test_prepare_leaves_another_threads_graph_capture_alone(store):
    masters = Masters("cuda", [(900, 1000)])
    worker, publisher = masters.cast(), sparsesync.Publisher(store)
    subscriber = sparsesync.Subscriber(store, worker)
    for _ in range(2):
        publisher.publish(masters.cast())
        masters.step()
    updates, graph, count = [], torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph):
        count += 1
        thread = threading.Thread(target=lambda: updates.append(subscriber.prepare()))
        thread.start()
        thread.join()
    graph.replay()
    assert (count.item(), updates[0].version) == (1, 1)


@on_gpu
def test_threads_make_no_context_on_another_gpu(device):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    script = """
import torch, sparsesync
torch.cuda.set_device(1)
sparsesync.digest({"w": torch.ones(1 << 26, device="cuda:1")}, threads=4)
assert not torch._C._cuda_hasPrimaryContext(0)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=200)
