"""What each storage holds of the checkpoint, as a loader copies and computes."""

import gc
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from sparsesync._arrays import hides_memory
from sparsesync.torch._pieces import Piece, Tangled, byte_range, carry, is_all_of, range_of


@dataclass
class Contents:
    storage: StorageWeakRef
    pieces: dict[Piece, range] = field(default_factory=dict)
    computed_from: set[str] = field(default_factory=set)

    def names(self) -> set[str]:
        return self.computed_from | {piece.name for piece in self.pieces}

    def near(self, view: Any) -> list[Piece]:
        seen = range_of(view)
        return [
            piece
            for piece, held in self.pieces.items()
            if seen and held.start < seen.stop and seen.start < held.stop
        ]


def storage_key(tensor: Any) -> int | None:
    """None for a tensor that has no plain memory."""
    if hides_memory(tensor) or tensor.is_meta or tensor.layout != torch.strided:
        return None
    return int(tensor.untyped_storage()._cdata)


class Provenance:
    """`live` is the model's tensors."""

    def __init__(self, live: list[Any]) -> None:
        self.doubts: dict[str, str] = {}  # Why a tensor's pieces are not the whole story.
        self.used: set[str] = set()  # Their values were read, and not just viewed.
        # A weak reference keeps a storage's key from being used again.
        self._live = {
            key: StorageWeakRef(tensor.untyped_storage())
            for tensor in live
            if (key := storage_key(tensor)) is not None
        }
        self._contents: dict[int | None, Contents] = {}

    def is_live(self, tensor: Any) -> bool:
        return storage_key(tensor) in self._live

    def survivors(self) -> dict[int | None, Contents]:
        gc.collect()
        return {key: held for key, held in self._contents.items() if not held.storage.expired()}

    def holds_any_outside_model(self) -> bool:
        return not self.survivors().keys() <= self._live.keys()

    def note_input(self, name: str, tensor: Any) -> None:
        shape = tuple(tensor.shape)
        piece = Piece(name, (0,) * len(shape), shape, 0, tensor.stride(), tensor.element_size())
        if tensor.numel():
            self._put(tensor, [piece])

    def note_copy(self, source: Any, destination: Any) -> None:
        held = self._contents.get(storage_key(source))
        if storage_key(destination) is None or source.dtype != destination.dtype:
            doubt = f"the loader converts it from {source.dtype} to {destination.dtype}"
        elif self.is_live(source):
            doubt = "the engine repacks it, or keeps a copy that is derived from it"
        elif source.numel() != destination.numel():
            doubt = "the loader repeats its elements"
        else:
            doubt = None
        names = (
            self.note_read([source], doubt) if doubt else set(held.computed_from if held else ())
        )
        carried = []
        for piece in held.near(source) if held and not doubt else ():
            self.used.add(piece.name)
            try:
                carried.append(carry(piece, source, destination.view(source.shape)))
            except (Tangled, RuntimeError):
                self.doubts.setdefault(piece.name, "the loader reorders its elements")
                names.add(piece.name)
        self.overwrite(destination, [piece for piece in carried if piece])
        self.note_computed([destination], names)

    def overwrite(self, view: Any, pieces: list[Piece]) -> None:
        key = storage_key(view)
        held = self._contents.get(key)
        # Two names that are loaded into one place of the model are tied.
        tied = {piece.place for piece in pieces} if key in self._live else set()
        for piece in held.near(view) if held else ():
            try:
                if piece.place in tied or not (lost := carry(piece, view, view)):
                    continue
                if is_all_of(lost, piece):
                    del self._contents[key].pieces[piece]
                    continue
            except Tangled:
                pass
            self.doubts.setdefault(piece.name, "the loader writes over a part of it")
        self._put(view, pieces)

    def note_read(self, tensors: list[Any], doubt: str) -> set[str]:
        """Doubts the pieces that are read, and returns the names that a result depends on."""
        names: set[str] = set()
        for tensor in tensors:
            if held := self._contents.get(storage_key(tensor)):
                read = {piece.name for piece in held.near(tensor)}
                for name in read:
                    self.doubts.setdefault(name, doubt)
                self.used |= read
                names |= read | held.computed_from
        return names

    def note_computed(self, tensors: list[Any], names: set[str]) -> None:
        for tensor in tensors if names else ():
            if storage_key(tensor) is not None:
                self._contents_of(tensor).computed_from |= names

    def _put(self, tensor: Any, pieces: list[Piece]) -> None:
        for piece in pieces:
            self._contents_of(tensor).pieces[piece] = byte_range(*piece.place, piece.width)

    def _contents_of(self, tensor: Any) -> Contents:
        if (key := storage_key(tensor)) not in self._contents:
            self._contents[key] = Contents(StorageWeakRef(tensor.untyped_storage()))
        return self._contents[key]
