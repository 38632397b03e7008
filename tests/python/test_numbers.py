import hypothesis.extra.numpy as arrays
import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import sparsesync
from helpers import bits_of, copy_of, save

TORCH_DTYPES = [
    getattr(torch, name)
    for name in [
        "bool",
        "uint8",
        "int8",
        "uint16",
        "int16",
        "uint32",
        "int32",
        "uint64",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
        "float8_e4m3fn",
        "float8_e5m2",
        "float8_e4m3fnuz",
        "float8_e5m2fnuz",
        "float8_e8m0fnu",
        "float4_e2m1fn_x2",
    ]
]


def raw(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


def round_trip(old, new, **options):
    worker = copy_of(old)
    sparsesync.apply(worker, sparsesync.diff(old, new, **options))
    assert bits_of(worker) == bits_of(new)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("spacing", [1, 50])
def test_every_special_value_turns_into_every_other(dtype, spacing):
    bits = np.dtype(f"u{np.dtype(dtype).itemsize}")
    infinity, one = np.array([np.inf, 1], dtype).view(bits).tolist()
    sign, high_byte = 1 << 8 * bits.itemsize - 1, 1 << 8 * bits.itemsize - 8
    magnitudes = [0, 1, 2, one, one ^ high_byte, infinity - 1, infinity, infinity + 1, sign - 1]
    values = np.array(magnitudes + [sign | m for m in magnitudes], bits)
    old, new = (np.full(values.size**2 * spacing, one, bits) for _ in range(2))
    old[::spacing], new[::spacing] = np.repeat(values, values.size), np.tile(values, values.size)
    round_trip({"w": old.view(dtype)}, {"w": new.view(dtype)})


def test_a_change_is_one_of_bits_and_not_of_value(store):
    weights = np.array([0x7FC1, 0x7FC1, 0x0000], np.uint16)
    publisher = sparsesync.Publisher(store)
    publisher.publish({"w": weights.view(ml_dtypes.bfloat16)})
    assert publisher.publish({"w": weights.view(ml_dtypes.bfloat16)}).changed == 0
    weights[1:] = 0x7FC2, 0x8000
    assert publisher.publish({"w": weights.view(ml_dtypes.bfloat16)}).changed == 2


@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
def test_every_torch_dtype_round_trips_and_agrees_with_safetensors(dtype, tmp_path):
    old = torch.randint(2 if dtype == torch.bool else 256, (6, 64), dtype=torch.uint8)
    new = old.clone()
    new.view(-1)[::37] ^= 1
    old, new = old.view(dtype), new.view(dtype)
    safetensors.torch.save_file({"w": new}, tmp_path / "new.safetensors")
    sparsesync.apply({"w": old}, sparsesync.diff({"w": old}, tmp_path / "new.safetensors"))
    assert raw(old) == raw(new)


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
def test_dlpack_gives_the_same_tensor(dtype):
    tensor = torch.randint(2, (6, 64), dtype=torch.uint8).view(dtype)[:, ::2]
    assert sparsesync.digest({"w": OnlyDLPack(tensor)}) == sparsesync.digest({"w": tensor})


def test_dlpack_memory_is_patched_in_place_unless_it_is_read_only():
    old, new = np.arange(6.0), np.ones(6)
    delta = sparsesync.diff({"w": old}, {"w": new})
    frozen = old.copy()
    frozen.flags.writeable = False
    with pytest.raises(sparsesync.UnsupportedError, match="read-only"):
        sparsesync.apply({"w": OnlyDLPack(frozen)}, delta)
    sparsesync.apply({"w": OnlyDLPack(old)}, delta)
    assert old.tolist() == new.tolist()


def test_an_integer_view_with_a_dtype_is_the_same_tensor():
    tensor = torch.randn(5, 7).bfloat16()
    bits = tensor.view(torch.uint16).numpy()
    for same in (bits.view(ml_dtypes.bfloat16), sparsesync.Shard(bits, dtype="BF16")):
        assert sparsesync.digest({"w": same}) == sparsesync.digest({"w": tensor})
    with pytest.raises(sparsesync.MismatchError, match="cannot mean F32"):
        sparsesync.digest({"w": sparsesync.Shard(bits, dtype=torch.float32)})


@given(st.data(), arrays.array_shapes(min_dims=0, max_dims=4, min_side=0), st.sampled_from("248"))
def test_arbitrary_bit_patterns_round_trip(data, shape, width):
    old, new = (data.draw(arrays.arrays(f"u{width}", shape)).view(f"f{width}") for _ in range(2))
    round_trip(
        {"w": old}, {"w": new}, profile=data.draw(st.sampled_from(["smallest", "sliceable"]))
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_casting_is_bit_equal_to_pytorch(dtype):
    """Every sign, exponent and top of the mantissa, with the low bits at each rounding edge."""
    edges = {(step * 0x1000 + nudge) % 0x10000 for step in range(16) for nudge in (-1, 0, 1)}
    bits = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16) | np.array(sorted(edges), np.uint32)
    master = torch.from_numpy(bits.view(np.float32))
    store, worker = sparsesync.open_store("memory://cast"), torch.zeros(master.shape, dtype=dtype)
    publisher, subscriber = (
        sparsesync.Publisher(store, dtype=dtype),
        sparsesync.Subscriber(store, {"w": worker}),
    )
    # The first version is cast while it is copied, and the second in the scan.
    for weights in (master, master.flip(0)):
        publisher.publish({"w": weights})
        subscriber.sync()
        assert raw(worker) == raw(weights.to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_casting_reaches_the_last_elements_of_a_tensor_of_any_length(dtype):
    master = {str(size): torch.linspace(1, 2, size) for size in range(1, 70)}
    cast = {name: tensor.to(dtype) for name, tensor in master.items()}
    with sparsesync.Publisher("memory://lengths", dtype=dtype) as publisher:
        assert {publisher.publish(master).digest for _ in range(2)} == {sparsesync.digest(cast)}


def test_an_fp32_tensor_in_a_bf16_model_keeps_all_its_bits(tmp_path, store):
    rng = np.random.default_rng(0)
    master = {name: rng.normal(size=100).astype(np.float32) for name in ("w", "router")}
    worker = {"w": master["w"].astype(ml_dtypes.bfloat16), "router": master["router"].copy()}
    publisher = sparsesync.Publisher(store, base=save(tmp_path / "base.safetensors", worker))
    for full in (False, True):
        master["router"].view(np.uint32)[3] += 1
        master["w"][5] += 1
        publisher.publish(iter(master.items()), full=full)
        sparsesync.Subscriber(store, worker).sync()
        assert worker["router"].tobytes() == master["router"].tobytes()
        assert worker["w"].tobytes() == master["w"].astype(ml_dtypes.bfloat16).tobytes()


def test_nothing_is_cast_unless_a_base_or_a_dtype_asks_for_it(store):
    publisher = sparsesync.Publisher(store)
    publisher.publish({"w": torch.ones(4, dtype=torch.bfloat16)})
    with pytest.raises(sparsesync.MismatchError, match="give the publisher a dtype"):
        publisher.publish({"w": torch.ones(4)})


def test_merged_lora_weights_published_a_hundred_times_give_empty_deltas_and_do_not_drift():
    weight, down, up = torch.randn(64, 64).bfloat16(), torch.randn(4, 64), torch.randn(64, 4)
    before = raw(weight)
    publisher = sparsesync.Publisher("memory://lora", dtype="bf16")
    reports = [publisher.publish({"w": weight + up @ down, "frozen": weight}) for _ in range(101)]
    assert {(report.changed, report.digest) for report in reports[1:]} == {(0, reports[0].digest)}
    assert max(report.bytes for report in reports[1:]) < 600
    assert raw(weight) == before
