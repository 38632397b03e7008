"""Where a model chunk's parameters lie in the checkpoint, by Megatron's own sharded state."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from sparsesync import _core
from sparsesync._arrays import hides_memory
from sparsesync._errors import MismatchError, UnsupportedError
from sparsesync.megatron._names import EMBEDDING, HEAD, Lookup, Rule
from sparsesync.torch._conversion import Slice

_GATHER = "Publish a generator of gathered tensors instead."
_LAYER = re.compile(r"(?<![^.])layers\.\d+\.")
_EXPERT = re.compile(r"(?<=\.local_experts\.)\d+|(?:(?<=\.weight)|(?<=\.bias))\d+$")


class Placed(NamedTuple):
    """A parameter or a buffer. It is looked up at each read, since offloading replaces it."""

    module: Any
    attribute: str
    shape: tuple[int, ...]
    slices: list[Slice]


class _Band(NamedTuple):
    """Neighbouring rows of the whole parameter that are so in a checkpoint's tensor too."""

    first: int
    rows: int
    name: str
    first_saved: int
    rows_saved: int


def place(chunk: Any, config: Any, lookup: Lookup) -> dict[str, Placed]:
    """By the names in `chunk`. `config` is the checkpoint's."""
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

    for name, parameter in chunk.named_parameters():
        if hides_memory(parameter):
            raise UnsupportedError(
                f"{name!r} is a {type(parameter).__name__}, as with FP8 parameters or FSDP, and "
                f"not plain memory. {_GATHER}"
            )
    placed = {}
    # With that, a key has its layer's number in the whole model.
    for name, entry in chunk.sharded_state_dict(metadata={"non_homogeneous_layers": True}).items():
        if not isinstance(entry, ShardedTensor | ShardedTensorFactory) or "_extra_state" in name:
            continue
        parts = [entry] if isinstance(entry, ShardedTensor) else entry.build()
        path, _, attribute = name.rpartition(".")
        module = chunk.get_submodule(path)
        tensor = getattr(module, attribute)
        if not isinstance(parts, list) or not all(_is_rows_of(one.data, tensor) for one in parts):
            raise UnsupportedError(f"Megatron rearranges {name!r} to save it. {_GATHER}")
        own = _whole_model_name(name, parts[0])
        if own == HEAD and chunk.share_embeddings_and_output_weights:
            own = EMBEDDING
        rule = lookup(own) or lookup(parts[0].key)
        if rule is None or (rule.kind == "gated" and len(parts) != 2):
            raise UnsupportedError(
                f"{own!r} has no place in a {config.model_type!r} checkpoint. Check that the "
                "config is this model's. A model with parameters of its own must be passed as "
                "Shards."
            )
        rows = parts[0].global_shape[parts[0].prepend_axis_num]
        if own in (EMBEDDING, HEAD):
            rows = _vocabulary(own, rows, config)
        bands = list(_bands(own, rule, rows, chunk.config))
        slices = [piece for part in parts for piece in _slices(part, tensor, bands)]
        placed[name] = Placed(module, attribute, tuple(tensor.shape), slices)
    if left := [name for name, _ in chunk.named_parameters() if name not in placed]:
        raise UnsupportedError(
            f"the model's sharded_state_dict() does not say where {_core.quote_some(left)} belong. "
            + _GATHER
        )
    return placed


def _is_rows_of(part: Any, tensor: Any) -> bool:
    return bool(
        part.untyped_storage()._cdata == tensor.untyped_storage()._cdata
        and part.dim() > 0
        and (part.shape[1:], part.stride()) == (tensor.shape[1:], tensor.stride())
    )


def _whole_model_name(name: str, part: Any) -> str:
    if layer := _LAYER.search(part.key):
        name = _LAYER.sub(layer[0], name, count=1)
    if part.prepend_axis_num:
        name = _EXPERT.sub(str(part.global_offset[0]), name)
    return name


def _vocabulary(name: str, padded: int, config: Any) -> int:
    size: int = config.get_text_config().vocab_size
    if padded < size:
        raise MismatchError(
            f"{name!r} has {padded} rows, and the config's vocab_size is {size}. Pass the config "
            "of the checkpoint that the model was built from."
        )
    return size


def _bands(name: str, rule: Rule, rows: int, model: Any) -> Iterator[_Band]:
    """`model` is Megatron's config. Rows beyond `rows` are padding."""
    groups, sizes = 1, [rows // len(rule.names)] * len(rule.names)
    if rule.kind == "qkv":
        groups, head = model.num_query_groups, model.kv_channels
        sizes = [model.num_attention_heads // groups * head, head, head]
    if groups * sum(sizes) != rows:
        raise UnsupportedError(
            f"{name!r} has {rows} rows, which are not just those of "
            f"{_core.quote_some(list(rule.names))}. {_GATHER}"
        )
    first = 0
    for group in range(groups):
        for saved, size in zip(rule.names, sizes, strict=True):
            yield _Band(first, size, saved, group * size, groups * size)
            first += size


def _slices(part: Any, tensor: Any, bands: list[_Band]) -> Iterator[Slice]:
    first, *offset = part.global_offset[part.prepend_axis_num :]
    _, *shape = part.global_shape[part.prepend_axis_num :]
    rows, *extent = part.local_shape
    first_local = (part.data.storage_offset() - tensor.storage_offset()) // tensor.stride(0)
    for band in bands:
        start, end = max(first, band.first), min(first + rows, band.first + band.rows)
        if start < end:
            yield Slice(
                band.name,
                (band.rows_saved, *shape),
                (band.first_saved + start - band.first, *offset),
                (end - start, *extent),
                (first_local + start - first, *[0] * len(extent)),
                tuple(range(tensor.dim())),
            )
