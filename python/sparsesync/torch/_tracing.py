"""Runs an engine's loader on a version's tensors: to try it, to learn from it, and to reload."""

import contextlib
import ctypes
import importlib
import traceback
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import torch

from sparsesync import _core
from sparsesync._dtypes import library_dtype_name
from sparsesync._errors import Error, MismatchError, Refused, UnsupportedError
from sparsesync.torch._layers import Slot, layout_of, lineage, remember, slots_of
from sparsesync.torch._observer import LoadObserver
from sparsesync.torch._routes import Plan

LoadWeights: TypeAlias = Callable[[Iterable[tuple[str, Any]]], object]


class Tracer:
    def __init__(self, model: Any, load_weights: LoadWeights, frozen: tuple[str, ...]) -> None:
        # A dispatch mode imports it on first use, which would add seconds to the pause.
        importlib.import_module("torch._dynamo")
        self._model, self._load_weights, self._frozen = model, load_weights, frozen
        self._last_given: str | None = None

    def load(
        self,
        tensors: _core.TensorReader,
        names: list[str],
        observer: LoadObserver | None = None,
        *,
        is_blank: bool = False,
    ) -> None:
        def take(name: str) -> Any:
            tensor = _read(tensors, name, is_blank)
            return observer.admit(name, tensor) if observer else tensor

        def pairs() -> Iterator[tuple[str, Any]]:
            for name in names:
                self._last_given = name
                yield name, take(name)
            self._last_given = None

        weights = list(self._model.parameters())
        devices = {tensor.device for tensor in weights if tensor.is_cuda}
        is_inference = any(tensor.is_inference() for tensor in weights)
        del weights
        self._last_given = ""
        _synchronize(devices)
        watching = observer.watching() if observer else contextlib.nullcontext()
        with torch.inference_mode(is_inference), torch.no_grad(), watching:
            self._load_weights(pairs())
        _synchronize(devices)
        if self._last_given is not None:
            raise UnsupportedError("load_weights returned before it had taken all the pairs.")

    def rehearse(self, tensors: _core.TensorReader, names: list[str], is_subset: bool) -> None:
        """Finds out whether the tensors fit the engine, before any weight is written."""
        if not tensors.is_remote():
            return self._rehearse(tensors, names, is_subset, is_blank=False)
        # Zeros save a download of the model, unless the loader looks at the values.
        try:
            self._rehearse(tensors, names, is_subset, is_blank=True)
        except MismatchError as first:
            try:
                self._rehearse(tensors, names, is_subset, is_blank=False)
            except Refused as second:
                raise type(first)(str(second)) from second.__cause__

    def _rehearse(
        self, tensors: _core.TensorReader, names: list[str], is_subset: bool, *, is_blank: bool
    ) -> None:
        restore, observer = remember(self._model), self._observer(rehearses=True)
        try:
            self.load(tensors, names, observer, is_blank=is_blank)
            if not is_subset and not observer.saw_other_threads:
                self._require_all_loaded(names, observer)
            self._require_copies_refreshed(observer)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            restore()
            if not isinstance(error, Exception):
                raise
            if isinstance(error, Error) and not isinstance(error, MismatchError):
                raise
            at = f" at {self._last_given!r}" if self._last_given else ""
            message = (
                str(error)
                if isinstance(error, MismatchError)
                else f"the engine's loader refused the stream's tensors{at}, with "
                f"{type(error).__name__}: {str(error).rstrip('.')}. Check the loader, and that "
                "the stream is of this model."
            )
            raise (MismatchError if observer.has_left_anything() else Refused)(message) from error

    def trace(self, tensors: _core.TensorReader, names: list[str], lazy_layers: set[str]) -> Plan:
        observer = self._observer()
        self.load(tensors, names, observer)
        # Again, for a copy that only the loader's first run makes.
        self._require_copies_refreshed(observer)
        plan = Plan(names, observer.provenance, slots_of(self._model))
        for name in plan.patched():
            if any(lazy_layers.intersection(lineage(path)) for path in plan.layers(name)):
                plan.doubts[name] = "its layer, or one around it, makes a value while it serves"
        if len(groups := plan.groups()) > 1:
            halves = plan.in_order(groups[::2]), plan.in_order(groups[1::2])
            plan.takes_single_groups = not any(self._try_reload(tensors, plan, s) for s in halves)
            if plan.takes_single_groups:
                return plan
            self.load(tensors, names)
        if objection := self._try_reload(tensors, plan, plan.in_order(groups)):
            plan.doubt_all(objection)
            self.load(tensors, names)
        return plan

    def _observer(self, *, rehearses: bool = False) -> LoadObserver:
        return LoadObserver([tensor for _, tensor in slots_of(self._model)], rehearses=rehearses)

    def _try_reload(self, tensors: _core.TensorReader, plan: Plan, some: list[str]) -> str | None:
        """Why the loader cannot be given only `some` of the tensors."""
        if len(some) in (0, len(plan.names)):
            return None
        rest, doubtful = set(plan.names).difference(some), plan.doubts.keys() & some
        others = {slot for name in rest for slot, _ in plan.pieces.get(name, ())}
        others |= {slot for name in rest & plan.doubts.keys() for slot in plan.holders[name]}
        layouts = {slot: layout_of(slot.weight()) for slot in others if slot.is_weight}
        observer = self._observer()
        try:
            self.load(tensors, some, observer)
        except Exception as error:
            if isinstance(error, Error) and not isinstance(error, UnsupportedError):
                raise  # The download failed, and not the loader.
            return f"given only some tensors, the loader raises {type(error).__name__}"
        for slot, layout in layouts.items():
            if layout_of(slot.weight()) != layout or not observer.is_untouched(slot.weight()):
                return f"given only other tensors, the loader also writes to {slot}"
        reached = {slot for name in doubtful for slot in plan.holders[name]}
        seen = observer.provenance.used | observer.provenance.doubts.keys()
        is_idle = not doubtful <= seen or any(
            slot in reached and observer.is_untouched(tensor)
            for slot, tensor in slots_of(self._model)
        )
        if is_idle:
            return "given only some tensors, the loader does not load them"
        return None

    def _left_alone(self, observer: LoadObserver) -> list[tuple[Slot, Any]]:
        return [
            (slot, tensor)
            for slot, tensor in slots_of(self._model)
            if tensor.numel() > 1 and observer.is_untouched(tensor) and not self._is_frozen(slot)
        ]

    def _require_all_loaded(self, names: list[str], observer: LoadObserver) -> None:
        if missing := [slot for slot, _ in self._left_alone(observer) if slot.is_parameter]:
            provenance = observer.provenance
            used = provenance.used.union(
                *(held.names() for held in provenance.survivors().values())
            )
            unused = [name for name in names if name not in used]
            raise MismatchError(
                f"the loader wrote nothing to the engine's {_some(missing)}"
                + (f", and made no use of {_some(unused)}" if unused else "")
                + ". It must take a checkpoint's names, which have no wrapper's prefix, and keep "
                "ties. Name parameters that are never trained in `frozen`."
            )

    def _require_copies_refreshed(self, observer: LoadObserver) -> None:
        """A tensor of a weight's size, in its layer or the one above, is taken to be a copy."""
        loaded = {
            (path, tensor.numel())
            for slot, tensor in slots_of(self._model)
            if slot.is_weight and not observer.is_untouched(tensor)
            for path in lineage(slot.path)[:2]
        }
        if copies := [
            slot
            for slot, tensor in self._left_alone(observer)
            if not slot.is_parameter
            and tensor.is_floating_point()
            and (slot.path, tensor.numel()) in loaded
        ]:
            raise MismatchError(
                f"{_some(copies)} may be derived from weights, and load_weights left it as it was. "
                "Have load_weights run the engine's post-processing too, or name it in `frozen`."
            )

    def _is_frozen(self, slot: Slot) -> bool:
        return any(fnmatchcase(f"{slot}.", f"{name.rstrip('.')}.*") for name in self._frozen)


def _read(tensors: _core.TensorReader, name: str, is_blank: bool) -> Any:
    """Not a mapping of the mirror, since a loader may keep what it is given."""
    dtype, cells = tensors.describe(name)
    if (known := getattr(torch, library_dtype_name(dtype), None)) is None:
        raise UnsupportedError(f"tensor {name!r} is {dtype}, which PyTorch lacks.")
    with torch._C.DisableTorchFunction():
        tensor = torch.empty(cells, dtype=known, device="cpu")
        if is_blank:
            ctypes.memset(tensor.data_ptr(), 0, tensor.nbytes)
        else:
            tensors.read(name, tensor.data_ptr())
    return tensor


def _synchronize(devices: set[Any]) -> None:
    for device in devices:
        torch.cuda.synchronize(device)


def _some(things: list[Any]) -> str:
    return _core.quote_some([str(thing) for thing in things])
