"""A server's model and its draft models, traced as one so that they change in the same commit."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from sparsesync.torch._tracing import LoadWeights

DRAFT_PREFIX = "draft."
_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.")


class Draft(NamedTuple):
    model: Any
    load_weights: LoadWeights
    shares_checkpoint: bool  # As MTP layers do. Otherwise its tensors have DRAFT_PREFIX.


class ServedModels(torch.nn.Module):  # type: ignore[misc]
    """The model's modules keep their paths, and those of the drafts lie under DRAFT_PREFIX."""

    def __init__(self, model: Any, load_weights: LoadWeights, layers: int) -> None:
        super().__init__()
        self._target = model, load_weights  # A tuple, so that it is not registered as a child.
        self._layers = layers
        self.drafts: list[Draft] = []

    def named_modules(self, *_: Any, **__: Any) -> Iterator[tuple[str, Any]]:
        seen: set[Any] = set()
        yield from self._target[0].named_modules(seen)
        yield DRAFT_PREFIX.rstrip("."), self  # Every path needs a module above it.
        for number, draft in enumerate(self.drafts):
            yield from draft.model.named_modules(seen, f"{DRAFT_PREFIX}{number}")

    def load_weights(self, pairs: Iterable[tuple[str, Any]]) -> None:
        kept: list[list[tuple[str, Any]]] = [[] for _ in self.drafts]

        def for_target() -> Iterator[tuple[str, Any]]:
            for name, tensor in pairs:
                for draft, own in zip(self.drafts, kept, strict=True):
                    if self._is_for(draft, name):
                        own.append((name.removeprefix(DRAFT_PREFIX), tensor))
                if not name.startswith(DRAFT_PREFIX):
                    yield name, tensor

        self._target[1](for_target())
        for draft, own in zip(self.drafts, kept, strict=True):
            if own:
                draft.load_weights(iter(own))

    def _is_for(self, draft: Draft, name: str) -> bool:
        if name.startswith(DRAFT_PREFIX) or not draft.shares_checkpoint:
            return name.startswith(DRAFT_PREFIX) and not draft.shares_checkpoint
        # Its loader picks what it needs, but the target's layers would fill the host's memory.
        layer = layer_of(name)
        return layer is None or layer >= self._layers or "mtp" in name


def layer_of(name: str) -> int | None:
    found = _LAYER.search(name)
    return int(found[1]) if found else None
