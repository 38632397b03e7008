"""A BF16 step's entropy given the old exponents, and what knowing rows or columns would save."""

from collections import Counter
from collections.abc import Callable

import numpy as np
import torch

from data import bits_of

# Of the priors that are tried. A small one says that lines differ much.
CONCENTRATIONS = (0.03, 0.1, 0.3, 1, 3, 10, 30, 100)
# Above this, changes are too common to count as rare events.
MOST_RARE_SHARE = 0.3


def table_bits(counts: np.ndarray) -> float:
    """Of each row's symbols, at that row's own frequencies."""
    rows, symbols = np.nonzero(counts)
    seen = counts[rows, symbols]
    return float(-(seen * np.log2(seen / counts.sum(axis=1)[rows])).sum())


def log_gamma(values: np.ndarray | float) -> np.ndarray:
    return torch.lgamma(torch.as_tensor(values, dtype=torch.float64)).numpy()


def best_gain(gain_in_nats: Callable[[float], np.ndarray]) -> float:
    return max(0, *(float(gain_in_nats(a).sum()) for a in CONCENTRATIONS)) / np.log(2)


def rate_gain(found: np.ndarray, expected: np.ndarray) -> float:
    """The bits saved by a rate of change for each line, less those that it takes to learn it."""
    return best_gain(
        lambda a: (
            log_gamma(found + a)
            - log_gamma(a)
            + a * np.log(a)
            - (found + a) * np.log(a + expected)
            + expected
        )
    )


def sign_gain(negative: np.ndarray, found: np.ndarray) -> float:
    """The same for a share of negative steps."""

    def log_beta(a: np.ndarray | float, b: np.ndarray | float) -> np.ndarray:
        return log_gamma(a) + log_gamma(b) - log_gamma(a + b)

    return best_gain(
        lambda a: log_beta(negative + a, found - negative + a) - log_beta(a, a) + found * np.log(2)
    )


def value_order(bits: np.ndarray) -> np.ndarray:
    signed = bits.view(np.int16).astype(np.int32)
    return signed ^ (signed >> 31 & 0x7FFF)


def measure_tensor(old: np.ndarray, new: np.ndarray) -> Counter:
    """Totals. The entropy is empirical, given the old exponent. A step's low bits go as is."""
    before, after = bits_of(old), bits_of(new)
    exponents = (before >> 7).astype(np.uint8)
    changed = np.flatnonzero(before != after)
    steps = value_order(after[changed]) - value_order(before[changed])
    widths = np.frexp(np.abs(steps))[1]
    counts = np.zeros((256, 36), np.int64)
    np.add.at(counts, (exponents[changed], 2 * widths + (steps < 0)), 1)
    cells = np.bincount(exponents, minlength=256)
    counts[:, 0] = cells - counts.sum(axis=1)
    totals = Counter(
        entropy=table_bits(counts) + int((widths - 1).sum()), single_steps=int((widths == 1).sum())
    )
    if old.ndim != 2:
        return totals
    shares = 1 - counts[:, 0] / np.maximum(cells, 1)
    is_rare = shares[exponents[changed]] < MOST_RARE_SHARE
    expected = np.where(shares < MOST_RARE_SHARE, shares, 0)[exponents].reshape(old.shape)
    for axis, lines in enumerate(np.unravel_index(changed, old.shape)):
        kind, size = ("rows", "columns")[axis], old.shape[axis]
        totals[kind] += rate_gain(
            np.bincount(lines[is_rare], minlength=size), expected.sum(axis=1 - axis)
        )
        totals[kind] += sign_gain(
            np.bincount(lines, steps < 0, size), np.bincount(lines, minlength=size)
        )
    return totals
