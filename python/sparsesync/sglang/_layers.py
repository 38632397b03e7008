"""Lets a layer whose weights SGLang has post-processed be loaded again.

Post-processing replaces parameters with others that have another layout and no loader, and SGLang
can undo that for few kinds of layer. So each layer is noted as it is built, and is given that form
again for a load. The results go into the memory that it serves from, which CUDA graphs point to.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from sparsesync._errors import UnsupportedError

_NOTE = "_sparsesync_layer"
_LOADERS = ("weight_loader", "_weight_loader")
_MOST_KEPT_ELEMENTS = 4096  # Scales may have first values that no checkpoint replaces.


class _BuiltParameter:
    def __init__(self, parameter: Any) -> None:
        self._kind, self.attributes = type(parameter), dict(vars(parameter))
        self.form = _form_of(parameter)
        self._shape, self._strides = parameter.shape, parameter.stride()
        is_small = parameter.numel() <= _MOST_KEPT_ELEMENTS
        self._first = parameter.detach().clone() if is_small else parameter.new_zeros(())
        self._object: Any = weakref.ref(parameter)

    def object(self) -> Any:
        """Always the same one, since a model may keep its parameters in a table."""
        parameter = self._object()
        if parameter is None:
            parameter = torch.Tensor._make_subclass(self._kind, self._first.new_empty(0), False)
            self._object = lambda: parameter
        return parameter

    def fits(self, live: Any) -> bool:
        """Whether it can be loaded straight into the memory of what it became."""
        return bool(
            live is not None
            and (live.dtype, live.numel()) == (self._first.dtype, self._shape.numel())
            and (live.is_contiguous() or live.mT.is_contiguous() if live.dim() > 1 else True)
        )

    def memory(self, live: Any) -> Any:
        if self.fits(live):
            return live.as_strided(self._shape, self._strides)
        return self._first.new_empty_strided(self._shape, self._strides).copy_(self._first)


class Layer:
    """A module that has a quantization method, if only the one that quantizes nothing."""

    def __init__(self, module: Any) -> None:
        self.module = module
        vars(module)[_NOTE] = (self,)  # In a tuple, where the trace does not look for tensors.
        self._attributes = {n: value for n, value in vars(module).items() if n != "_parameters"}
        self._attributes["_buffers"] = dict(module._buffers)
        self._parameters = {
            name: None if parameter is None else _BuiltParameter(parameter)
            for name, parameter in module._parameters.items()
        }
        self._built = {name: one for name, one in self._parameters.items() if one is not None}
        self.is_loaded = False

    def needs_room(self) -> bool:
        return not all(one.fits(self.module._parameters.get(n)) for n, one in self._built.items())

    def _is_as_built(self) -> bool:
        live = {name: one for name, one in self.module._parameters.items() if one is not None}
        return (
            vars(self.module).keys() == {*self._attributes, "_parameters"}
            and live.keys() == self._built.keys()
            and all(
                _form_of(live[name]) == one.form
                and vars(live[name]).keys() == one.attributes.keys()
                for name, one in self._built.items()
            )
        )

    def as_built(self) -> contextlib.AbstractContextManager[None]:
        """Sets is_loaded once a loader writes to it. It must then be post-processed.

        Layers may share a parameter, so call this for all of them before entering any.
        """
        live = {name: tensor.data for name, tensor in _tensors_of(self.module).items()}
        return self._as_built(live, is_plain=self._is_as_built())

    @contextlib.contextmanager
    def _as_built(self, live: dict[str, Any], *, is_plain: bool) -> Iterator[None]:
        module = self.module
        objects = {name: one.object() for name, one in self._built.items()}
        before = [(one, one.data, dict(vars(one))) for one in objects.values()]
        attributes, self.is_loaded = dict(vars(module)), False

        def load(loader: Any, *arguments: Any, **options: Any) -> Any:
            if not self.is_loaded:
                self.is_loaded = True
                for name, one in self._built.items():
                    objects[name].data = one.memory(live.get(name))
            return loader(*arguments, **options)

        try:
            for name, parameter in objects.items():
                is_shared = _NOTE in vars(parameter)
                built = dict(vars(parameter)) if is_shared else self._built[name].attributes
                loaders = {n: functools.partial(load, built[n]) for n in _LOADERS if built.get(n)}
                _replace(vars(parameter), built | loaders | {_NOTE: True})
                if not is_plain:  # Anything that goes round the loaders then fails.
                    parameter.data = parameter.new_empty(0)
            registries = {
                "_parameters": dict.fromkeys(self._parameters) | objects,
                "_buffers": dict(self._attributes["_buffers"]),
            }
            _replace(vars(module), self._attributes | registries)
            yield
            if self.is_loaded:
                _copy_results(module, live)
        finally:
            _replace(vars(module), attributes)
            for parameter, data, own in before:
                parameter.data = data
                _replace(vars(parameter), own)


def note_layers(model: Any) -> None:
    for module in model.modules():
        if getattr(module, "quant_method", None) is not None:
            Layer(module)


def noted_layer(module: Any) -> Layer:
    if _NOTE not in vars(module):
        raise UnsupportedError(
            f"SGLang built a {type(module).__name__} where the plug-in cannot see it. Start it "
            "with --load-format auto or dummy."
        )
    layer: Layer = vars(module)[_NOTE][0]
    return layer


def _form_of(tensor: Any) -> object:
    with torch._C.DisableTorchFunction():  # The trace would take data_ptr() for a kernel's.
        return type(tensor), tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _tensors_of(module: Any) -> dict[str, Any]:
    members = vars(module) | module._buffers | module._parameters
    return {name: one for name, one in members.items() if isinstance(one, torch.Tensor)}


def _replace(contents: dict[str, Any], others: dict[str, Any]) -> None:
    contents.clear()
    contents.update(others)


def _copy_results(module: Any, live: dict[str, Any]) -> None:
    for name, result in _tensors_of(module).items():
        if name not in live or _form_of(result.data) == _form_of(live[name]):
            continue
        if (result.dtype, result.shape) != (live[name].dtype, live[name].shape):
            raise UnsupportedError(
                f"a reload gives {name!r} of a {type(module).__name__} another layout than "
                "SGLang's first load did. Choose other kernels."
            )
        live[name].copy_(result)
