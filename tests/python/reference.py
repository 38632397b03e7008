"""A decoder written from docs/format.md alone. It is for reading, not for speed."""

import itertools
import json
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np
import xxhash
import zstandard


@dataclass
class DType:
    name: str
    bits: int
    sign_magnitude: bool = False
    shift: int = 0
    mask: int = 0

    @property
    def cell(self):
        return np.dtype(f"<u{max(self.bits // 8, 1)}")


DTYPES = [
    DType("BOOL", 8),
    *(DType(f"{sign}{bits}", bits) for bits in (8, 16, 32, 64) for sign in "UI"),
    DType("F16", 16, True, 10, 0x1F),
    DType("BF16", 16, True, 7, 0xFF),
    DType("F32", 32, True, 23, 0xFF),
    DType("F64", 64, True),
    DType("C64", 64),
    DType("F8_E4M3", 8, True, 3, 0x0F),
    DType("F8_E5M2", 8, True, 2, 0x1F),
    DType("F8_E4M3FNUZ", 8, True, 3, 0x0F),
    DType("F8_E5M2FNUZ", 8, True, 2, 0x1F),
    DType("F8_E8M0", 8),
    DType("F6_E2M3", 6),
    DType("F6_E3M2", 6),
    DType("F4", 4),
]


class Reader:
    def __init__(self, data):
        self.data, self.at = data, 0

    def more(self):
        return self.at < len(self.data)

    def take(self, count):
        assert self.at + count <= len(self.data)
        self.at += count
        return self.data[self.at - count : self.at]

    def fixed(self, count):
        return int.from_bytes(self.take(count), "little")

    def varint(self):
        byte = self.fixed(1)
        return byte if byte < 128 else byte - 128 + 128 * self.varint()

    def sized(self):
        return self.take(self.varint())

    def frame(self, kinds):
        start = self.at
        magic, version, kind = self.take(4), self.fixed(1), self.take(1).decode()
        body = self.take(self.fixed(4))
        assert xxhash.xxh3_64_intdigest(self.data[start : self.at]) == self.fixed(8)
        assert (magic, version) == (b"SPSY", 1)
        assert kind in kinds
        return body


class Bits:
    def __init__(self, data):
        self.all = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little").tolist()
        self.at = 0

    def bits(self, count):
        self.at += count
        return sum(bit << i for i, bit in enumerate(self.all[self.at - count : self.at]))

    def unary(self):
        zeros = self.all.index(1, self.at) - self.at
        self.at += zeros + 1
        return zeros

    def elias(self):
        w = self.unary()
        return 2 ** (w - 1) + self.bits(w - 1) if w else 0

    def size(self, k):
        w = self.unary()
        if w <= 5:
            return w * 2**k + self.bits(k)
        return 5 * 2**k + 2 ** (k + w - 6) + self.bits(k + w - 6)

    def listed(self, total, rarity):
        has_thirds = rarity > 0 and rarity % 2 == 0
        k = rarity // 2 - 1 if has_thirds else (rarity + 1) // 2
        items, item = [], 0
        while item < total:
            if not self.bits(1):
                item += (3 if has_thirds else 1) * 2**k
                continue
            third = 1 + self.bits(1) if has_thirds and self.bits(1) else 0
            items.append(item + third * 2**k + self.bits(k))
            item = items[-1] + 1
        return items

    def subsets(self, totals, spans):
        expected = -5
        for total, span in zip(totals, spans, strict=False):
            expected, code = expected + span, self.elias()
            if code == 1:
                yield []
            else:
                expected += code // 2 if code % 2 else -(code // 2)
                items = self.listed(total, abs(expected))
                yield sorted(set(range(total)) - set(items)) if expected < 0 else items
            expected += span


def cell_shape(dtype, shape):
    if dtype.bits >= 8:
        return shape
    if shape[-1] * dtype.bits % 8:
        shape = [prod(shape)]
    return [*shape[:-1], shape[-1] * dtype.bits // 8]


def tile_ranges(shape, tile):
    steps, inner = [1] * len(shape), 1
    for d, size in reversed(list(enumerate(shape))):
        pieces = -(-size // (131072 // inner))
        steps[d] = -(-size // pieces)
        if steps[d] < size:
            break
        inner *= size
    place = np.unravel_index(
        tile, [-(-size // step) for size, step in zip(shape, steps, strict=True)]
    )
    return [(i * step, (i + 1) * step) for i, step in zip(place, steps, strict=True)]


def mix(n):
    z = (np.asarray(n, np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def tensor_sums(cells):
    words = np.frombuffer(cells.tobytes(), np.uint8 if cells.itemsize == 1 else "<i2")
    i = np.arange(words.size)
    sums = []
    for lane in range(4):
        word_key = (mix(i % 1024) >> np.uint64(16 * lane) | np.uint64(1)).astype(np.int16)
        block_key = mix(1024 + 2 * (i // 1024) + lane // 2) >> np.uint64(32 * (lane % 2))
        keys = word_key.astype(np.uint32) * (block_key.astype(np.uint32) | np.uint32(1))
        sums.append(np.sum(words.astype(np.uint32) * keys, dtype=np.uint32))
    return np.array(sums, "<u4").tobytes()


def tensor_digest(cells):
    return xxhash.xxh3_64_intdigest(tensor_sums(cells))


def decode_planes(dtype, payload, count):
    reader, cells = Reader(payload[1:]), np.zeros(count, dtype.cell)
    for p in range(cells.itemsize):
        plane = reader.sized()
        plane = plane if len(plane) == count else zstandard.decompress(plane)
        cells |= np.frombuffer(plane, np.uint8).astype(dtype.cell) << 8 * p
    return cells >> 1 | cells << 8 * cells.itemsize - 1 if dtype.sign_magnitude else cells


def read_orders(bits, exponents, width):
    return np.clip(bits.bits(9) - exponents, 0, width - 1).tolist()


def read_all_steps(bits, exponents, width):
    values = [bits.size(order) for order in read_orders(bits, exponents, width)]
    return {at: -(z + 1) // 2 if z % 2 else z // 2 for at, z in enumerate(values)}


def read_sparse_steps(bits, exponents, width):
    boundaries = []
    for _ in range(bits.bits(3)):
        boundaries.append(boundaries[-1] + bits.elias() + 1 if boundaries else bits.bits(8))
    spans = [1, *np.diff(boundaries).tolist(), 1]
    cells = np.arange(exponents.size)
    sheets = cells[: cells.size - cells.size % 512]
    sheets[:] = sheets.reshape(-1, 16, 32).transpose(0, 2, 1).flatten()
    classes = np.searchsorted(boundaries, exponents[cells], side="right")
    members = [cells[classes == number] for number in range(len(boundaries) + 1)]
    marks = bits.subsets([some.size for some in members], spans)
    changed = [some[marked] for some, marked in zip(members, marks, strict=True)]
    steps = {at: -1 if bits.bits(1) else 1 for at in np.concatenate(changed).tolist()}
    changed = changed[: bits.bits(len(members).bit_length())]
    if changed:
        marks = bits.subsets([some.size for some in changed], spans)
        large = [some[marked] for some, marked in zip(changed, marks, strict=True)]
        orders = read_orders(bits, exponents, width)
        for at in np.concatenate(large).tolist():
            steps[at] *= bits.size(orders[at]) + 2
    return steps


def decode_payload(dtype, payload, old):
    width, bits = 8 * old.itemsize, Bits(payload)
    route = bits.bits(2)
    if route == 3:
        return np.frombuffer(payload[1:], dtype.cell)
    if route == 2:
        return decode_planes(dtype, payload, old.size)
    exponents = (old >> dtype.shift & dtype.mask).astype(int) * bits.bits(1)
    steps = (read_all_steps if route == 1 else read_sparse_steps)(bits, exponents, width)
    assert -(-bits.at // 8) == len(payload)

    def ordinal(cell):
        is_negative = dtype.sign_magnitude and cell >> width - 1
        return cell ^ 2 ** (width - 1) - 1 if is_negative else cell

    new = old.copy()
    for at, step in steps.items():
        new[at] = ordinal((ordinal(int(old[at])) + step) % 2**width)
    return new


def read_spans(store: Path):
    """Each span's ID and size, by its two versions."""
    body, spans = Reader(Reader((store / "spans/list").read_bytes()).frame("P")), {}
    body.fixed(8), body.varint(), body.fixed(8)
    for _ in range(body.varint()):
        ends, attempt = (body.varint(), body.varint()), body.fixed(8)
        body.varint(), body.fixed(8)
        spans[ends] = f"{attempt:016x}", body.varint()
    assert not body.more()
    return spans


class Decoder:
    """Holds each tensor as an array of cells, and notes which parts of the format it has met."""

    def __init__(self):
        self.tensors, self.met = {}, set()

    def read_schema(self, body):
        self.schema_bytes = zstandard.decompress(body)
        reader, self.schema = Reader(self.schema_bytes), []
        for _ in range(reader.varint()):
            name, dtype = reader.sized().decode(), DTYPES[reader.varint()]
            shape = [reader.varint() for _ in range(reader.varint())]
            self.schema.append((name, dtype, cell_shape(dtype, shape)))

    def digest(self):
        digests = [tensor_digest(self.tensors[name]) for name, _, _ in self.schema]
        return xxhash.xxh3_128_digest(self.schema_bytes + np.array(digests, "<u8").tobytes())

    def apply(self, table_body, get_bucket):
        table = Reader(table_body)
        self.met.add(f"profile {table.varint()}")
        if table.varint():
            assert table.take(16) == self.digest()
        else:
            self.tensors = {name: np.zeros(shape, dtype.cell) for name, dtype, shape in self.schema}
        result = table.take(16)
        table.take(8 * len(self.schema))
        twins = [(table.varint(), table.varint()) for _ in range(table.varint())]
        for _ in range(table.varint()):
            writer, length = table.varint(), table.varint()
            table.varint(), table.take(8), table.varint(), table.varint()
            self.met.add(f"writer {writer}")
            self.apply_bucket(Reader(get_bucket(writer, length)), twins)
        assert not table.more()
        assert result == self.digest()

    def apply_bucket(self, bucket, twins):
        directory, runs = Reader(bucket.frame("D")), Reader(bucket.frame("R"))
        directory.take(8)
        for _ in range(directory.varint()):
            tensor, has_box = divmod(directory.varint(), 2)
            shape = self.schema[tensor][2]
            box = [(directory.varint(), directory.varint()) if has_box else (0, n) for n in shape]
            run, _ = runs.take(directory.varint()), directory.varint()
            self.met.add("box" if has_box else "whole tensor")
            self.apply_run(Reader(run), tensor, box)
            for twin in (twin for twin, original in twins if original == tensor):
                self.met.add("twin")
                self.apply_run(Reader(run), twin, box)

    def apply_run(self, run, tensor, box):
        name, dtype, shape = self.schema[tensor]
        tile = -1
        while run.more():
            tile += 1 + run.varint()
            payload = run.sized()
            self.met |= {f"route {payload[0] & 3}", f"tile {tile}", dtype.name}
            ranges = zip(tile_ranges(shape, tile), box, strict=True)
            where = [
                slice(max(first, at), min(end, at + size)) for (first, end), (at, size) in ranges
            ]
            chunk = self.tensors[name][(*where, ...)]
            chunk[...] = decode_payload(dtype, payload, chunk.flatten()).reshape(chunk.shape)

    def apply_file(self, delta, old_bytes):
        """`old_bytes` maps each name to its tensor's bytes."""
        reader = Reader(delta)
        self.read_schema(reader.frame("S"))
        self.tensors = {
            name: np.frombuffer(old_bytes[name], dtype.cell).reshape(shape).copy()
            for name, dtype, shape in self.schema
        }
        buckets = Reader(delta[reader.at :])
        while delta[reader.at + 5] != ord("T"):
            reader.frame("DR")
        self.apply(reader.frame("T"), lambda _, length: buckets.take(length))

    def apply_version(self, store: Path, version, *, from_side_anchor=False, span_id=None):
        """Returns the manifest, and the side files by name."""

        def body(key, kind):
            return Reader((store / key).read_bytes()).frame(kind)

        def bucket(writer, _):
            counts[writer] = counts.get(writer, -1) + 1
            return (store / f"{prefix}-{writer}.{counts[writer]}").read_bytes()

        manifest = json.loads(body(f"manifests/{version:012}", "M"))
        record = json.loads(body(f"anchors/{version:012}", "A")) if from_side_anchor else manifest
        role = "a" if from_side_anchor or span_id else "v"
        prefix, counts = f"data/{version:012}-{role}{span_id or record['payload']['attempt']}", {}
        self.read_schema(body(f"meta/{manifest['schema']['hash']}", "S"))
        self.apply(body(f"{prefix}-table", "T"), bucket)
        assert self.digest().hex() == manifest["digest"]
        listed = manifest.get("side_files")
        files = json.loads(body(f"meta/{listed['hash']}", "L")) if listed else {}
        return manifest, {
            name: zstandard.decompress(body(f"meta/{ref['hash']}", "F"))
            for name, ref in files.items()
        }

    def check_cuts(self, stored):
        """Of the version that it holds. Returns each cut tensor's number of blocks."""
        frames = Reader(stored)
        cuts, sums = Reader(frames.frame("C")), Reader(frames.frame("B"))

        def pieces():
            edges = np.cumsum([0] + [cuts.varint() for _ in range(cuts.varint())])
            return [slice(*ends) for ends in itertools.pairwise(edges)]

        grids = [[pieces() for _ in range(cuts.varint())] for _ in range(cuts.varint())]
        counts = {}
        for name, _, _ in self.schema:
            number = cuts.varint()
            for block in itertools.product(*grids[number - 1]) if number else ():
                alone = np.zeros_like(self.tensors[name])
                alone[block] = self.tensors[name][block]
                assert sums.take(16) == tensor_sums(alone)
                counts[name] = counts.get(name, 0) + 1
        assert not any(reader.more() for reader in (frames, cuts, sums))
        return counts

    def as_bytes(self):
        return {name: cells.tobytes() for name, cells in self.tensors.items()}
