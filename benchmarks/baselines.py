"""Our own versions of the published recipes, in the array libraries that their authors use.

Each codes one tensor's bits, and works in pieces that stay in the cache wherever that is faster.
"""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import zstandard

from data import Weights, bits_of

PIECE_ELEMENTS = 1 << 18

Parts = tuple[bytes | np.ndarray, ...]
Encoded = dict[str, Parts]


def for_each_tensor(work: Callable[[str], object], names: Iterable[str], threads: int) -> list:
    if threads == 1:
        return [work(name) for name in names]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, names))


@dataclass(frozen=True)
class Recipe:
    name: str
    encode_tensor: Callable[[np.ndarray, np.ndarray], Parts]
    apply_tensor: Callable[..., None]

    def encode(self, old: Weights, new: Weights, threads: int = 1) -> Encoded:
        def encode_one(name: str) -> Parts:
            return self.encode_tensor(bits_of(old[name]), bits_of(new[name]))

        return dict(zip(old, for_each_tensor(encode_one, old, threads), strict=True))

    def apply(self, weights: Weights, encoded: Encoded, threads: int = 1) -> None:
        def apply_one(name: str) -> None:
            self.apply_tensor(bits_of(weights[name]), *encoded[name])

        for_each_tensor(apply_one, encoded, threads)


def encoded_bytes(encoded: Encoded) -> int:
    """Names and lengths are free."""
    return sum(memoryview(part).nbytes for parts in encoded.values() for part in parts)


def pieces(size: int) -> list[slice]:
    return [slice(first, first + PIECE_ELEMENTS) for first in range(0, size, PIECE_ELEMENTS)]


def as_tensor(bits: np.ndarray) -> Any:
    import torch  # Only this recipe needs it.

    return torch.from_numpy(bits.view(f"i{bits.itemsize}"))


def encode_indices(old: np.ndarray, new: np.ndarray) -> Parts:
    before, after = as_tensor(old), as_tensor(new)
    indices, values = [], []
    for piece in pieces(old.size):
        changed = (before[piece] != after[piece]).nonzero()[:, 0]
        values.append(after[piece].index_select(0, changed).numpy())
        indices.append((changed.int() + piece.start).numpy())
    return np.concatenate(indices), np.concatenate(values)


def apply_indices(bits: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
    as_tensor(bits)[as_tensor(indices)] = as_tensor(values)


def encode_dense_xor(old: np.ndarray, new: np.ndarray) -> Parts:
    compress = zstandard.ZstdCompressor(level=1).compress
    return tuple(compress(old[piece] ^ new[piece]) for piece in pieces(old.size))


def apply_dense_xor(bits: np.ndarray, *frames: bytes) -> None:
    decompress = zstandard.ZstdDecompressor().decompress
    for piece, frame in zip(pieces(bits.size), frames, strict=True):
        bits[piece] ^= np.frombuffer(decompress(frame), bits.dtype)


def encode_gaps(old: np.ndarray, new: np.ndarray, *, xor: bool) -> Parts:
    compress = zstandard.ZstdCompressor(level=1).compress
    positions, values = [], []
    for piece in pieces(old.size):
        before, after = old[piece], new[piece]
        changed = np.flatnonzero(before != after)
        values.append(before[changed] ^ after[changed] if xor else after[changed])
        positions.append(changed + piece.start)
    gaps = np.diff(np.concatenate(positions), prepend=0)
    gaps = gaps.astype(np.min_scalar_type(gaps.max(initial=0)))
    return bytes([gaps.itemsize]), compress(gaps), compress(np.concatenate(values))


def apply_gaps(bits: np.ndarray, width: bytes, gaps: bytes, values: bytes, *, xor: bool) -> None:
    positions = np.cumsum(np.frombuffer(zstandard.decompress(gaps), f"u{width[0]}"), dtype=np.int64)
    given = np.frombuffer(zstandard.decompress(values), bits.dtype)
    bits[positions] = bits[positions] ^ given if xor else given


def gaps_recipe(name: str, *, xor: bool) -> Recipe:
    return Recipe(
        name, functools.partial(encode_gaps, xor=xor), functools.partial(apply_gaps, xor=xor)
    )


GAPS_XOR = gaps_recipe("gaps + XOR + zstd-1", xor=True)
RECIPES = [
    Recipe("int32 index + value", encode_indices, apply_indices),
    Recipe("dense XOR + zstd-1", encode_dense_xor, apply_dense_xor),
    gaps_recipe("gaps + values + zstd-1", xor=False),
    GAPS_XOR,
]
