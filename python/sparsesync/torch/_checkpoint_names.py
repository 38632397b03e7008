"""A Hugging Face model's tensors under the names and shapes that save_pretrained gives them."""

import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sparsesync import _core
from sparsesync._arrays import Block
from sparsesync.torch._conversion import Conversion, Signature, Slice, cut, trace

_traces: weakref.WeakKeyDictionary[Any, tuple[Signature, Conversion]] = weakref.WeakKeyDictionary()


class CheckpointNames:
    """A tensor keeps the name that it has in memory if the other side knows only that one."""

    def __init__(self, model: Any, *, keeps_ties: bool) -> None:
        self._model = model
        self._keeps_ties = keeps_ties
        self._slices: dict[str, list[Slice]] = {}
        self._unsaved: set[str] = set()
        self._wanted: set[str] = set()
        self._unconverted: set[str] = set()
        self.names_in_memory: list[str] = []
        self.rearranged: set[str] = set()
        self._origins: tuple[object, dict[str, str]] = (None, {})  # Of these slices.

    def learn(self, tensors: Sequence[tuple[str, Any]]) -> None:
        """Comes first. A tensor is anything with a shape and a dtype."""
        # ZeRO-3 empties its parameters.
        signature = [
            (n, tuple(getattr(one, "ds_shape", one.shape)), one.dtype) for n, one in tensors
        ]
        if self._model not in _traces or _traces[self._model][0] != signature:
            _traces[self._model] = (signature, trace(self._model, signature))
        self._slices, self.rearranged = _traces[self._model][1]
        self.names_in_memory = [name for name, _ in tensors]
        self._unsaved = set(self._model._keys_to_ignore_on_save or ())
        if not self._keeps_ties:
            self._unsaved |= _second_names(self._model, tensors)

    def choose(self, is_known: Callable[[str], bool]) -> bool:
        """Returns whether that changes anything."""

        def is_known_converted(name: str) -> bool:
            return any(is_known(piece.name) for piece in self._slices.get(name, ()))

        before = self._wanted, self._unconverted
        self._wanted = {n for n in self._unsaved if is_known(n) or is_known_converted(n)}
        self._unconverted = {n for n in self._slices if is_known(n) and not is_known_converted(n)}
        return before != (self._wanted, self._unconverted)

    def saved_names(self, name: str) -> list[str]:
        """What becomes of a tensor that has this name in memory."""
        if name not in self._slices or name in self._unconverted:
            return [name]
        return [piece.name for piece in self._slices[name]]

    def name_in_memory(self, saved: str) -> str:
        if self._origins[0] is not self._slices:
            pairs = ((piece.name, own) for own, pieces in self._slices.items() for piece in pieces)
            self._origins = self._slices, dict(pairs)
        return self._origins[1].get(saved, saved)

    def convert(self, block: Block) -> Iterator[Block]:
        if block.name in self._unsaved and block.name not in self._wanted:
            return
        if block.name not in self._slices or block.name in self._unconverted:
            yield block
            return
        for piece in self._slices[block.name]:
            if (part := cut(block, piece)) is not None:
                yield part


def _second_names(model: Any, tensors: Sequence[tuple[str, Any]]) -> set[str]:
    by_tensor: dict[int, list[str]] = {}
    for name, tensor in tensors:
        by_tensor.setdefault(id(tensor), []).append(name)
    shared = [sorted(names) for names in by_tensor.values() if len(names) > 1]
    patterns = [
        _core.checkpoint_name(f"{path}.{key}" if path else key)
        for path, module in (model.named_modules() if shared else ())
        for key in getattr(module, "_tied_weights_keys", None) or ()
    ]
    declared = [
        [name for name in names if any(re.search(pattern, name) for pattern in patterns)]
        for names in shared
    ]
    return {
        name
        for names, seconds in zip(shared, declared, strict=True)
        for name in seconds[: len(names) - 1]
    }
