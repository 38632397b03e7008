from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from sparsesync._arrays import Block, blocks_of
from sparsesync._errors import MismatchError, UnsupportedError
from sparsesync._providers import BlockProvider, WeightsView
from sparsesync.megatron._config import read_config, require_match
from sparsesync.megatron._layout import Placed, place
from sparsesync.megatron._names import EMBEDDING, HEAD, draft_copies, lookup_for
from sparsesync.torch._conversion import cut

_SPLITS = {"tp": "tensor", "pp": "pipeline", "ep": "expert"}


def weights(model: Any, config: Any) -> WeightsView:
    """This rank's part of a Megatron-Core model, in place, under its checkpoint's names.

    `model` is what the optimizer was given: a model, or its list of chunks. `config` is the Hugging
    Face checkpoint's folder, or its config. The result stays valid as the model trains.
    """
    wrapped = list(model) if isinstance(model, list | tuple) else [model]
    return _MegatronWeights(wrapped, read_config(config))


class _MegatronWeights(WeightsView):
    def __init__(self, wrapped: list[Any], config: Any) -> None:
        self._wrapped, self._chunks = wrapped, [_unwrapped(one) for one in wrapped]
        _require_all_chunks(self._chunks)
        require_match(self._chunks[0], config)
        lookup = lookup_for(config)
        self._placed = {
            f"{number}.{name}": placed
            for number, chunk in enumerate(self._chunks)
            for name, placed in place(chunk, config, lookup).items()
        }
        self._copies = draft_copies(config, self._chunks[0].config.mtp_num_layers or 0)

    def provider(self, *, is_live: bool) -> BlockProvider:
        return _Provider(self._placed, self._copies)

    def begin_read(self, group: Any) -> None:
        self._require_whole_in(group)
        # A step may still be to come, and Megatron must then gather again.
        for buckets in self._finish_gathers():
            buckets.param_gather_dispatched = False

    def finish_step(self) -> None:
        self._finish_gathers()

    def _require_whole_in(self, group: Any) -> None:
        """No rank can tell from its shards that another stage's or expert's are missing."""
        for key, kind in _SPLITS.items():
            split = getattr(self._chunks[0].pg_collection, key, None)
            if split is None or split.size() == 1:
                continue
            given = dist.get_process_group_ranks(group) if group is not None else []
            if not set(dist.get_process_group_ranks(split)).issubset(given):
                raise UnsupportedError(
                    f"{kind} parallelism has put parts of the model on ranks outside the group. "
                    "Pass group=torch.distributed.group.WORLD, and call on every rank."
                )

    def _finish_gathers(self) -> list[Any]:
        """With overlap_param_gather, a step leaves other ranks' changes to the next forward pass.

        Returns the groups of buckets whose gather Megatron had not begun.
        """
        early = []
        for wrapper, chunk in zip(self._wrapped, self._chunks, strict=True):
            if not hasattr(wrapper, "ddp_config"):
                if any(hasattr(parameter, "main_grad") for parameter in chunk.parameters()):
                    raise UnsupportedError(
                        "the model has been taken out of its DistributedDataParallel, which alone "
                        "knows whether the parameters are current. Pass it as the optimizer got it."
                    )
            elif wrapper.ddp_config.overlap_param_gather:
                groups = wrapper.bucket_groups + wrapper.expert_parallel_bucket_groups
                early += (late := [one for one in groups if not one.param_gather_dispatched])
                if late or any(one.param_gather_handle is not None for one in groups):
                    wrapper.start_param_sync(force_sync=True)
        return early


class _Provider(BlockProvider):
    def __init__(self, placed: dict[str, Placed], copies: dict[str, list[str]]) -> None:
        self._placed, self._copies = placed, copies
        self._wanted: dict[str, list[str]] = {}

    def arrays(self) -> Iterable[tuple[str, Any]]:
        return [(name, getattr(one.module, one.attribute)) for name, one in self._placed.items()]

    def blocks(self) -> list[Block]:
        # A rank has the embedding twice if two of its chunks need it.
        blocks: dict[object, Block] = {}
        for name, tensor in self.arrays():
            (whole,), placed = blocks_of(name, tensor), self._placed[name]
            if whole.extent != placed.shape:
                raise MismatchError(
                    f"{name.partition('.')[2]!r} no longer has the shape {list(placed.shape)}. "
                    "Call weights() again."
                )
            owner = EMBEDDING if name.endswith((EMBEDDING, HEAD)) else name
            for piece in placed.slices:
                for saved in (piece.name, *self._wanted.get(piece.name, ())):
                    if block := cut(whole, piece._replace(name=saved)):
                        blocks.setdefault((owner, saved, piece.offset), block)
        return list(blocks.values())

    def choose_names(self, is_known: Callable[[str], bool]) -> bool:
        before = self._wanted
        known = {name: list(filter(is_known, copies)) for name, copies in self._copies.items()}
        self._wanted = {name: copies for name, copies in known.items() if copies}
        return self._wanted != before


def _unwrapped(model: Any) -> Any:
    while not hasattr(model, "share_embeddings_and_output_weights") and hasattr(model, "module"):
        model = model.module
    if not all(hasattr(model, name) for name in ("sharded_state_dict", "pg_collection")):
        raise TypeError(
            "the model must be a Megatron-Core model or a list of them, not a "
            + type(model).__name__
        )
    return model


def _require_all_chunks(chunks: list[Any]) -> None:
    stages = (chunks and chunks[0].config.virtual_pipeline_model_parallel_size) or 1
    if sorted(getattr(chunk, "vp_stage", None) or 0 for chunk in chunks) != list(range(stages)):
        raise ValueError(f"this rank's model has {stages} chunks. Pass a list with each one once.")
