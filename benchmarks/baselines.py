"""The best published recipe: gaps between changed positions, and XORs of their bits, in zstd-1."""

import numpy as np
import zstandard

from data import Weights

# Compared a piece at a time, so that the mask stays in the cache.
PIECE_ELEMENTS = 1 << 18

Encoded = dict[str, tuple[np.dtype, bytes, bytes]]


def bits_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(f"u{array.itemsize}")


def encode_gaps_xor(old: Weights, new: Weights) -> Encoded:
    compress = zstandard.ZstdCompressor(level=1).compress
    encoded = {}
    for name in old:
        before, after = bits_of(old[name]), bits_of(new[name])
        positions, xors = [], []
        for first in range(0, before.size, PIECE_ELEMENTS):
            a, b = before[first : first + PIECE_ELEMENTS], after[first : first + PIECE_ELEMENTS]
            changed = np.flatnonzero(a != b)
            xors.append(a[changed] ^ b[changed])
            positions.append(changed + first)
        gaps = np.diff(np.concatenate(positions), prepend=0)
        gaps = gaps.astype(np.min_scalar_type(gaps.max(initial=0)))
        encoded[name] = (gaps.dtype, compress(gaps), compress(np.concatenate(xors)))
    return encoded


def apply_gaps_xor(weights: Weights, encoded: Encoded) -> None:
    for name, (gap_dtype, gaps, xors) in encoded.items():
        bits = bits_of(weights[name])
        positions = np.cumsum(np.frombuffer(zstandard.decompress(gaps), gap_dtype), dtype=np.int64)
        bits[positions] ^= np.frombuffer(zstandard.decompress(xors), bits.dtype)


def encoded_bytes(encoded: Encoded) -> int:
    return sum(len(gaps) + len(xors) for _, gaps, xors in encoded.values())
