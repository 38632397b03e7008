"""Synthetic weights before and after an optimizer step on FP32 master weights.

The model is that of a pretrained BF16 checkpoint some way into training: normal weights, each
moved off its BF16 value by earlier updates, and a normal update. bench.py checks it against a run.
"""

import functools
import math
import sys

import ml_dtypes
import numpy as np

Weights = dict[str, np.ndarray]

TENSOR_SHAPE = (2048, 4096)
WEIGHT_SCALE = 0.02
# How far the earlier updates have moved a weight, in updates.
DRIFT_STEPS = 33
DTYPES = {
    "BF16": ml_dtypes.bfloat16,
    "FP16": np.float16,
    "FP8": ml_dtypes.float8_e4m3fn,
    "FP32": np.float32,
}
# Puts the largest weights near the top of FP8's range, as a tensor's scale does.
FP8_SCALE, FP8_LARGEST = 4096, 448


def bits_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(f"u{array.itemsize}")


def count_changed(old: Weights, new: Weights) -> int:
    return sum(int(np.count_nonzero(bits_of(old[name]) != bits_of(new[name]))) for name in old)


def count_elements(weights: Weights) -> int:
    return sum(array.size for array in weights.values())


def count_bytes(weights: Weights) -> int:
    return sum(array.nbytes for array in weights.values())


def are_equal(one: Weights, other: Weights) -> bool:
    return one.keys() == other.keys() and count_changed(one, other) == 0


def require_equal(found: Weights, wanted: Weights, what: str) -> None:
    if not are_equal(found, wanted):
        sys.exit(f"{what} did not give the same bits")


def copy_of(weights: Weights) -> Weights:
    return {name: array.copy() for name, array in weights.items()}


def copy_into(target: Weights, source: Weights) -> None:
    for name, array in source.items():
        np.copyto(bits_of(target[name]), bits_of(array))


def cast(master: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "FP8":
        master = np.clip(FP8_SCALE * master, -FP8_LARGEST, FP8_LARGEST)
    return master.astype(DTYPES[dtype])


def draw_noise(rng: np.random.Generator, shape: tuple[int, ...]) -> list[np.ndarray]:
    return [rng.standard_normal(shape, dtype=np.float32) for _ in range(3)]


def take_step(noise: list[np.ndarray], step: float, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    start, earlier, update = noise
    drift = min(DRIFT_STEPS * step, WEIGHT_SCALE / 10)
    master = cast(WEIGHT_SCALE * start, "BF16").astype(np.float32) + drift * earlier
    return cast(master, dtype), cast(master + step * update, dtype)


@functools.cache
def find_step(share: float, dtype: str) -> float:
    """The update's size at which this share changes. It is at most that of the weights."""
    noise = draw_noise(np.random.default_rng(0), (1 << 21,))
    low, high = WEIGHT_SCALE * 2**-30, WEIGHT_SCALE
    for _ in range(14):
        middle = math.sqrt(low * high)
        old, new = take_step(noise, middle, dtype)
        low, high = (
            (middle, high) if np.mean(bits_of(old) != bits_of(new)) < share else (low, middle)
        )
    return high


def training_step(
    total_bytes: int,
    *,
    share: float = 0.01,
    dtype: str = "BF16",
    shape: tuple[int, ...] = TENSOR_SHAPE,
    seed: int = 0,
) -> tuple[Weights, Weights]:
    """No FP32 update rounds away, so there a random `share` of the weights gets one."""
    rng = np.random.default_rng(seed)
    step = find_step(0.01, "BF16") if dtype == "FP32" else find_step(share, dtype)
    old, new = {}, {}
    for layer in range(-(-total_bytes // (np.dtype(DTYPES[dtype]).itemsize * math.prod(shape)))):
        noise = draw_noise(rng, shape)
        if dtype == "FP32":
            noise[2] *= rng.random(shape, dtype=np.float32) < share
        name = f"layers.{layer}.weight"
        old[name], new[name] = take_step(noise, step, dtype)
    return old, new
