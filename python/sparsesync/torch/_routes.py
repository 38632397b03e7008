"""Decides from a watched load which tensors can be patched in place."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from sparsesync import _core
from sparsesync.torch._layers import Slot
from sparsesync.torch._pieces import Piece, range_of
from sparsesync.torch._provenance import Provenance, storage_key


@dataclass(frozen=True)
class Route:
    """How a tensor of the stream reaches the engine.

    A "patched" one is verified in the engine's memory, and a "reloaded" one at its source only.
    The loader makes no use of a "skipped" one.
    """

    kind: Literal["patched", "reloaded", "skipped"]
    reason: str = ""


class Plan:
    def __init__(
        self, names: list[str], provenance: Provenance, slots: list[tuple[Slot, Any]]
    ) -> None:
        self.names = names
        self.doubts = dict(provenance.doubts)
        self.needs_all = False  # The loader is never to be given only some of the tensors.
        self.takes_single_groups = False
        # Each piece's start counts from its slot's tensor.
        self.pieces: dict[str, list[tuple[Slot, Piece]]] = defaultdict(list)
        self.holders: dict[str, set[Slot]] = defaultdict(set)  # Of pieces, or of what is computed.
        self._find_pieces(provenance, slots)
        for name in names:
            if name in provenance.used and name not in self.pieces:
                self.doubts.setdefault(name, "the trace lost sight of it")
            elif _overlap(piece for _, piece in self.pieces.get(name, ())):
                self.doubts.setdefault(name, "the engine holds overlapping parts of it")

    def _find_pieces(self, provenance: Provenance, slots: list[tuple[Slot, Any]]) -> None:
        holders = defaultdict(list)
        for slot, tensor in slots:
            holders[storage_key(tensor)].append((slot, tensor))
        for key, contents in provenance.survivors().items():
            for name in contents.names():
                self.holders[name].update(slot for slot, _ in holders[key])
            weights = [(slot, t, range_of(t)) for slot, t in holders[key] if slot.is_weight]
            for piece, held in contents.pieces.items():
                for slot, tensor, whole in weights:
                    is_within = whole.start <= held.start and held.stop <= whole.stop
                    if is_within and tensor.element_size() == piece.width:
                        start = piece.start - tensor.storage_offset()
                        self.pieces[piece.name].append((slot, piece._replace(start=start)))
                        break
                else:
                    self.doubts.setdefault(piece.name, "the engine keeps a copy beside its weights")

    def layers(self, name: str) -> set[str]:
        return {slot.path for slot in self.holders[name]}

    def patched(self) -> list[str]:
        return [name for name in self.pieces if name not in self.doubts]

    def doubt_all(self, reason: str) -> None:
        self.needs_all = True
        for name in self.pieces:
            self.doubts.setdefault(name, reason)

    def groups(self) -> list[set[str]]:
        """Each is a doubtful tensor, and all that share its layer or its checkpoint's module."""
        ties = {
            name: [(False, name.rpartition(".")[0]), *((True, path) for path in self.layers(name))]
            for name in self.names
        }
        members = defaultdict(list)
        for name, keys in ties.items():
            for key in keys:
                members[key].append(name)
        groups = []
        for first in (name for name in self.names if name in self.doubts):
            group: set[str] = set()
            waiting = [first]
            while waiting:
                related = {other for key in ties[waiting.pop()] for other in members.pop(key, ())}
                waiting += related - group
                group |= related
            groups.append(group)
        return [group for group in groups if group]

    def to_reload(self, changed: Iterable[str]) -> list[str]:
        if self.needs_all:
            return self.names
        wanted = set(changed if self.takes_single_groups else self.doubts)
        return self.in_order(group for group in self.groups() if not wanted.isdisjoint(group))

    def in_order(self, groups: Iterable[set[str]]) -> list[str]:
        chosen = set[str]().union(*groups)
        return [name for name in self.names if name in chosen]

    def routes(self) -> dict[str, Route]:
        return {
            name: Route("reloaded", self.doubts[name])
            if name in self.doubts
            else Route("patched" if name in self.pieces else "skipped")
            for name in self.names
        }


def _overlap(pieces: Iterable[Piece]) -> bool:
    """Equal blocks are replicas, and do not count."""
    boxes = {(piece.offset, piece.extent) for piece in pieces}
    return _core.boxes_overlap([(list(offset), list(extent)) for offset, extent in boxes])
