"""A module as weights."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from sparsesync import _core
from sparsesync._arrays import Block, blocks_of
from sparsesync._errors import UnsupportedError
from sparsesync._providers import BlockProvider, WeightsView
from sparsesync.torch._checkpoint_names import CheckpointNames
from sparsesync.torch._flat import FlatRanges
from sparsesync.torch._pretrained import PretrainedFacts
from sparsesync.torch._wholeness import own_tensors, require_whole


class ModuleProvider(BlockProvider):
    """`root` is the outermost module, if `module` is only a part of what the caller passed."""

    def __init__(
        self, module: Any, *, is_live: bool, root: Any = None, has_checkpoint_names: bool = True
    ) -> None:
        self.module = module
        self._root = module if root is None else root
        transformers = sys.modules.get("transformers.modeling_utils")
        model = unwrapped(module)
        is_pretrained = transformers and isinstance(model, transformers.PreTrainedModel)
        is_renamed = is_pretrained and has_checkpoint_names
        self._names = CheckpointNames(model, keeps_ties=is_live) if is_renamed else None
        self.facts = PretrainedFacts(model, self._names) if self._names else None
        self._is_live = is_live
        self._tensors: list[tuple[str, Any]] | None = None

    def tensors(self) -> Iterator[tuple[str, Any]]:
        peft = sys.modules.get("peft.tuners.tuners_utils")
        # A patch to a range would not reach the copies that have been gathered from it.
        ranges = None if self._is_live else FlatRanges(self._root)
        for path, module in self.module.named_modules(remove_duplicate=False):
            if peft and isinstance(module, peft.BaseTunerLayer):
                raise UnsupportedError(
                    f"{path!r} is a PEFT layer. Pass sparsesync.torch.adapter(model) to sync the "
                    "adapter alone, or sparsesync.torch.merged(model) for the merged weights."
                )
            require_whole(module, path, takes_flat_ranges=ranges is not None)
            if ranges is None:
                yield from own_tensors(module, f"{path}." if path else "")
            else:
                yield from ranges.own_tensors(module, path)

    def stand_ins(self, tensors: list[tuple[str, Any]]) -> Iterable[tuple[str, Any]]:
        """What to list in place of the module's tensors, under the names that those have."""
        return tensors

    def arrays(self) -> Iterable[tuple[str, Any]]:
        if self._tensors is None or self._is_live:
            reshard(self._root)
            self._tensors = list(self.tensors())
            if self._names:
                self._tensors = [(_core.checkpoint_name(name), t) for name, t in self._tensors]
                self._names.learn(self._tensors)
        return self.stand_ins(self._tensors)

    def blocks(self) -> list[Block]:
        return self.converted(self.arrays())

    def converted(self, pairs: Iterable[tuple[str, Any]]) -> list[Block]:
        blocks = [block for pair in pairs for block in blocks_of(*pair)]
        if self._names is None:
            return blocks
        return [cut for block in blocks for cut in self._names.convert(block)]

    def choose_names(self, is_known: Callable[[str], bool]) -> bool:
        return self._names is not None and self._names.choose(is_known)

    def release(self) -> None:
        self._tensors = None


class SubsetView(WeightsView):
    """Some of a module's tensors, or others in their place, cut and renamed as the module's are."""

    def __init__(self, module: Any, others: Any) -> None:
        self._module, self._others = module, others

    def provider(self, *, is_live: bool) -> BlockProvider:
        return _SubsetProvider(self._module, self._others)


class _SubsetProvider(ModuleProvider):
    def __init__(self, module: Any, others: Any) -> None:
        super().__init__(module, is_live=True)
        self._others = others

    def stand_ins(self, tensors: list[tuple[str, Any]]) -> Iterable[tuple[str, Any]]:
        if isinstance(self._others, Mapping):
            return [(_core.checkpoint_name(name), t) for name, t in self._others.items()]
        wanted = {id(tensor) for _, tensor in ModuleProvider(self._others, is_live=True).tensors()}
        if wanted - {id(tensor) for _, tensor in tensors}:
            raise ValueError("the part has tensors that the tracked model has not")
        return [(name, tensor) for name, tensor in tensors if id(tensor) in wanted]


def unwrapped(module: Any) -> Any:
    """What DDP, torch.compile and the like have wrapped."""
    while len(module._modules) == 1 and not module._parameters:
        ((name, child),) = module._modules.items()
        if _core.checkpoint_name(f"{name}.x") != "x":
            break
        module = child
    return module


def reshard(root: Any) -> None:
    """After a forward pass, FSDP2 may leave gathered copies in place of its parameters."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in root.modules() if fsdp else ():
        if isinstance(module, torch.distributed.fsdp.FSDPModule):
            module.reshard()
