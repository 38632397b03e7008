"""Synthetic BF16 weights before and after an optimizer step on FP32 master weights."""

import ml_dtypes
import numpy as np

Weights = dict[str, np.ndarray]

TENSOR_SHAPE = (2048, 4096)
WEIGHT_SCALE = 0.02
STEP_FOR_ONE_PERCENT = 2.4e-7


def training_step(
    total_bytes: int,
    *,
    step_size: float = STEP_FOR_ONE_PERCENT,
    shape: tuple[int, ...] = TENSOR_SHAPE,
    seed: int = 0,
) -> tuple[Weights, Weights]:
    """Normal weights and normal updates, so small weights change more often, as in real runs."""
    rng = np.random.default_rng(seed)
    old, new = {}, {}
    for layer in range(-(-total_bytes // (2 * int(np.prod(shape))))):
        master = WEIGHT_SCALE * rng.standard_normal(shape, dtype=np.float32)
        name = f"layers.{layer}.weight"
        old[name] = master.astype(ml_dtypes.bfloat16)
        master += step_size * rng.standard_normal(shape, dtype=np.float32)
        new[name] = master.astype(ml_dtypes.bfloat16)
    return old, new
