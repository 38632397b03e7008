"""Weights as they lie in memory."""

import numpy as np
import pytest
import torch

import sparsesync
from helpers import bits_of, copy_of, make_weights, trained

VIEWS = {
    "transposed": lambda memory: memory[:96, :64].T,
    "stepped": lambda memory: memory[0:128:2, 0:192:2],
    "offset": lambda memory: memory[3:67, 5:101],
    "reversed": lambda memory: memory[63::-1, 95::-1],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_serves_as_source_and_target_and_its_neighbours_stay(view):
    memory = np.random.default_rng(0).normal(size=(200, 200)).astype(np.float32)
    wanted = memory.copy()
    view(wanted)[::3, ::5] += 1
    delta = sparsesync.diff({"w": view(memory)}, {"w": view(wanted)})
    assert delta == sparsesync.diff({"w": view(memory).copy()}, {"w": view(wanted).copy()})
    sparsesync.apply({"w": view(memory)}, delta)
    assert memory.tobytes() == wanted.tobytes()


def test_torch_views_of_one_fused_parameter_are_patched_in_place():
    fused, wanted = torch.nn.Parameter(torch.randn(30, 20)), torch.randn(30, 20)

    def split(tensor):
        return {"q": tensor[:, :8].T, "k": tensor[:, 8:]}

    sparsesync.apply(split(fused), sparsesync.diff(split(fused), split(wanted)))
    assert torch.equal(fused, wanted)


@pytest.mark.parametrize(
    "array",
    [np.frombuffer(bytes(16), np.float32), torch.zeros(1).expand(4)],
    ids=["read-only", "broadcast"],
)
def test_a_target_that_cannot_be_written_is_refused(array):
    delta = sparsesync.diff({"w": array}, {"w": np.arange(4, dtype=np.float32)})
    with pytest.raises(sparsesync.UnsupportedError, match="'w' is read-only"):
        sparsesync.apply({"w": array}, delta)
    assert not array.any()


def test_shards_split_one_way_feed_shards_split_another(store):
    def split(weights, axis, cut):
        return {
            name: [
                sparsesync.Shard(part, shape=array.shape, offset=np.roll([start, 0], axis))
                for part, start in zip(np.split(array, [cut], axis), (0, cut), strict=True)
            ]
            if array.ndim == 2
            else array
            for name, array in weights.items()
        }

    trainer, worker = make_weights(), make_weights(5)
    publisher, subscriber = (
        sparsesync.Publisher(store),
        sparsesync.Subscriber(store, split(worker, 1, 7)),
    )
    for cut in (10, 0, 33):
        trainer = trained(trainer, cut)
        assert publisher.publish(split(trainer, 0, cut)).digest == sparsesync.digest(trainer)
        subscriber.sync()
        assert bits_of(worker) == bits_of(trainer)


@pytest.mark.parametrize("method", ["publish", "publish_async"])
def test_the_caller_may_reuse_one_buffer_and_change_it_as_soon_as_publish_returns(method, store):
    buffer = np.empty(5000, np.float32)

    def pairs(step):
        for number in range(4):
            buffer[:] = number
            buffer[step] = -1
            yield f"w{number}", buffer

    with sparsesync.Publisher(store) as publisher:
        for step in range(4):
            getattr(publisher, method)(pairs(step))
            buffer[:] = np.nan
    worker = {f"w{number}": np.zeros_like(buffer) for number in range(4)}
    for step in range(4):
        sparsesync.Subscriber(store, worker).sync(version=step)
        assert bits_of(worker) == {name: array.tobytes() for name, array in pairs(step)}


def test_a_generator_that_raises_halfway_loses_no_change(store):
    weights, publisher = make_weights(), sparsesync.Publisher(store)
    worker = copy_of(weights)
    publisher.publish(weights)
    weights = trained(weights)

    def halfway():
        yield "a", weights["a"]
        raise KeyError("out of patience")

    with pytest.raises(KeyError, match="patience"):
        publisher.publish(halfway())
    assert publisher.publish(weights).version == 1
    sparsesync.Subscriber(store, worker).sync()
    assert bits_of(worker) == bits_of(weights)


def test_a_parameter_that_the_engine_moved_is_patched_where_it_now_is(store):
    trainer, worker = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    sparsesync.Publisher(store).publish(trainer)
    update = sparsesync.Subscriber(store, worker).prepare()
    worker.weight.data = worker.weight.data.clone()
    update.commit()
    assert torch.equal(worker.weight, trainer.weight)


def test_a_mapping_that_hands_out_copies_is_no_target(tmp_path, store):
    np.savez(tmp_path / "weights.npz", w=np.ones(3))
    with (
        np.load(tmp_path / "weights.npz") as lazy,
        pytest.raises(sparsesync.UnsupportedError, match="new copy"),
    ):
        sparsesync.Subscriber(store, lazy)


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (torch.empty(3, device="meta"), "on meta"),
        (torch.eye(3).to_sparse(), "not dense"),
        (torch.ones(2, dtype=torch.complex64).conj(), "not dense"),
        (np.ones(3, ">f4"), "big-endian"),
        (np.array(["text"]), "safetensors lacks"),
        (np.ones(3, np.complex128), "safetensors lacks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_memory_that_cannot_be_read_as_it_is_gets_a_clear_error(array, words):
    with pytest.raises(sparsesync.UnsupportedError, match=f"'w' .*{words}"):
        sparsesync.digest({"w": array})
