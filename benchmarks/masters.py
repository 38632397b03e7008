"""FP32 master weights in PyTorch, for benchmarks that take many steps or run on a GPU."""

from collections.abc import Sequence

import torch

from data import WEIGHT_SCALE

# These never were BF16, so the step is not the one that data.py finds.
STEP_FOR_ONE_PERCENT = 2.4e-7


def draw_master(shape: Sequence[int], device: str = "cpu") -> torch.Tensor:
    return WEIGHT_SCALE * torch.randn(shape, device=device)


def draw_update(master: torch.Tensor) -> torch.Tensor:
    """Adding it changes about 1% of the BF16 values."""
    return STEP_FOR_ONE_PERCENT * torch.randn_like(master)


def wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
