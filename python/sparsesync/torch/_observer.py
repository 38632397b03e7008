"""Watches one thread run a loader, and notes what each operation does with the checkpoint."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sparsesync.torch._provenance import Provenance, storage_key

_COPIES = {
    "clone",
    "_to_copy",
    "to",
    "contiguous",
    "reshape",
    "flatten",
    "pin_memory",
    "_pin_memory",
}
_FILLS = {"fill_", "zero_"}
_READ_NO_VALUES = {"record_stream", "is_pinned", "is_same_size", "is_set_to"}
# These hand memory to code that no mode can see, such as a Triton kernel.
_ESCAPES = {"numpy", "tolist", "data_ptr", "__array__", "__dlpack__"}


class LoadObserver(TorchDispatchMode):  # type: ignore[misc]
    """`live` is the model's tensors. In a rehearsal, writes to them are left out."""

    def __init__(self, live: list[Any], *, rehearses: bool = False) -> None:
        super().__init__()
        self.provenance = Provenance(live)
        self._written: set[int | None] = set()
        self.saw_other_threads = False
        self._has_escapes = False
        self._rehearses = rehearses
        self._inputs: list[weakref.ref[Any]] = []
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with _Escapes(self), self:
                yield
        finally:
            for tensor in (alive() for alive in self._inputs):
                if tensor is not None:
                    tensor.__class__ = torch.Tensor
                    del tensor._origin

    def admit(self, name: str, tensor: Any) -> Any:
        """The tensor to give to the loader in place of this one."""
        with torch._C.DisableTorchFunction():
            self.provenance.note_input(name, tensor)
        return self.tag(name, tensor)

    def tag(self, name: str, tensor: Any) -> Any:
        tensor.__class__, tensor._origin = _Input, (self, name)
        self._inputs.append(weakref.ref(tensor))
        return tensor

    def is_untouched(self, tensor: Any) -> bool:
        return self.provenance.is_live(tensor) and storage_key(tensor) not in self._written

    def has_left_anything(self) -> bool:
        is_blind = self.saw_other_threads or self._has_escapes
        return is_blind or self.provenance.holds_any_outside_model()

    def note_thread(self, name: str) -> None:
        if threading.get_ident() != self._thread:
            self.saw_other_threads = True
            self.provenance.doubts.setdefault(name, "the loader hands it to another thread")

    def note_escape(self, tensor: Any, how: str) -> None:
        self._written.add(storage_key(tensor))
        if self.provenance.note_read([tensor], f"the loader takes its memory with {how}()"):
            self._has_escapes = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        inputs = _tensors_in((args, kwargs))
        if torch.Tag.inplace_view in func.tags or _reads_no_values(name):
            return func(*args, **kwargs)
        if changed := _changed_by(func, args, kwargs):
            self._note_write(name, inputs, changed)
            return self._write(func, args, kwargs, changed)
        result = func(*args, **kwargs)
        outputs = _tensors_in(result)
        keys = {storage_key(tensor) for tensor in inputs} - {None}
        if not outputs or not all(one.is_meta or storage_key(one) in keys for one in outputs):
            self._note_result(name, args, kwargs, inputs, outputs)
        return result

    def _write(self, func: Any, args: Any, kwargs: Any, changed: list[Any]) -> Any:
        spared = [one for one in changed if self._rehearses and self.provenance.is_live(one)]
        if spared and func is torch.ops.aten.copy_.default:
            args[1].expand(args[0].shape)  # It raises as the copy would.
            return args[0]
        if spared:
            stand_ins = {id(tensor): tensor.clone() for tensor in spared}
            args, kwargs = tree_map_only(
                torch.Tensor, lambda one: stand_ins.get(id(one), one), (args, kwargs)
            )
        return func(*args, **kwargs)

    def _note_write(self, name: str, inputs: list[Any], changed: list[Any]) -> None:
        is_copy = name == "copy_" and len(inputs) == 2
        if all(one.is_meta for one in changed) or (
            is_copy and len(set(map(_view_of, inputs))) == 1
        ):
            return
        self._written.update(map(storage_key, changed))
        if is_copy:
            self.provenance.note_copy(inputs[1], inputs[0])
        elif name in _FILLS and len(inputs) == 1:
            self.provenance.overwrite(inputs[0], [])
        else:
            self._note_computation(name, inputs, changed)

    def _note_result(
        self, name: str, args: Any, kwargs: Any, inputs: list[Any], outputs: list[Any]
    ) -> None:
        if name in _COPIES and len(inputs) == 1:
            self.provenance.note_copy(inputs[0], outputs[0])
        elif name in ("cat", "stack") and all(tensor.numel() for tensor in inputs):
            dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            sizes = [1 if name == "stack" else tensor.shape[dim] for tensor in inputs]
            for source, part in zip(inputs, outputs[0].split(sizes, dim), strict=True):
                self.provenance.note_copy(source, part)
        else:
            self._note_computation(name, inputs, outputs)

    def _note_computation(self, name: str, inputs: list[Any], outputs: list[Any]) -> None:
        read = self.provenance.note_read(inputs, f"the loader computes {name} on it")
        self.provenance.note_computed(outputs, read)


class _Escapes(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, observer: LoadObserver) -> None:
        super().__init__()
        self._observer = observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _ESCAPES:
            self._observer.note_escape(args[0], name)
        return func(*args, **(kwargs or {}))


class _Input(torch.Tensor):  # type: ignore[misc]
    """Modes see one thread only. Without this, what another thread loads would look skipped."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = _tensors_in((args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            origins = {storage_key(one): one._origin for one in given if isinstance(one, _Input)}
            for observer, name in origins.values():
                observer.note_thread(name)
            result = func(*args, **(kwargs or {}))
            for view in _tensors_in(result):
                is_new = type(view) is torch.Tensor and not any(view is one for one in given)
                if is_new and (origin := origins.get(storage_key(view))):
                    origin[0].tag(origin[1], view)
        return result

    def __deepcopy__(self, memo: object) -> Any:
        return self.clone()


def _tensors_in(values: Any) -> list[Any]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _view_of(tensor: Any) -> object:
    if (key := storage_key(tensor)) is None:
        return id(tensor)
    return key, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def _reads_no_values(name: str) -> bool:
    return name in _READ_NO_VALUES or name.endswith("_like") or name.startswith(("new_", "sym_"))


def _changed_by(func: Any, args: Any, kwargs: Any) -> list[Any]:
    return _tensors_in(
        [
            args[place] if place < len(args) else kwargs.get(argument.name)
            for place, argument in enumerate(func._schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
    )
