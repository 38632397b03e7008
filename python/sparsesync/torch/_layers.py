"""The tensors that an engine's modules hold, registered or not."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch

from sparsesync.torch._wholeness import own_tensors

_REGISTRIES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
_NOT_HELPERS = (torch.Tensor, torch.nn.Module, ModuleType, type, dict)


class Slot(NamedTuple):
    """Where a tensor is kept. An engine may put another tensor there at any time."""

    path: str
    module: Any
    attribute: str
    is_weight: bool  # A parameter or a persistent buffer.

    @property
    def is_parameter(self) -> bool:
        return self.attribute in self.module._parameters

    def weight(self) -> Any:
        found = self.module._parameters.get(self.attribute)
        return self.module._buffers.get(self.attribute) if found is None else found

    def __str__(self) -> str:
        return f"{self.path}.{self.attribute}".removeprefix(".")


def slots_of(model: Any) -> list[tuple[Slot, Any]]:
    found = []
    for path, module in model.named_modules():
        weights = dict(own_tensors(module, ""))
        found += [(Slot(path, module, name, True), tensor) for name, tensor in weights.items()]
        found += [(Slot(path, module, name, False), tensor) for name, tensor in extras_of(module)]
    return found


def extras_of(module: Any) -> Iterator[tuple[str, Any]]:
    """The tensors that are not weights. The engine may be adding to them on another thread."""
    for name in tuple(module._non_persistent_buffers_set):
        if (buffer := module._buffers.get(name)) is not None:
            yield name, buffer
    yield from _tensors_among(vars(module), "")
    for name, helper in _helpers_of(module):
        yield from _tensors_among(vars(helper), f"{name}.")


def _helpers_of(module: Any) -> list[tuple[str, Any]]:
    """Plain objects, such as the kernels and quantization methods of a layer."""
    return [
        (name, value)
        for name, value in tuple(vars(module).items())
        if type(value).__dictoffset__ and not isinstance(value, _NOT_HELPERS)
    ]


def _tensors_among(attributes: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in tuple(attributes.items()):
        if isinstance(value, torch.Tensor):
            yield prefix + name, value
        elif type(value) in (list, tuple, dict) and value and name not in _REGISTRIES:
            for item in tuple(value.values() if isinstance(value, dict) else value):
                if isinstance(item, torch.Tensor):
                    yield prefix + name, item


def lineage(path: str) -> list[str]:
    """A module's path, and then those of the modules around it."""
    return [path, *lineage(path.rpartition(".")[0])] if path else [""]


def layout_of(tensor: Any) -> object:
    return None if tensor is None else (tensor.dtype, tensor.shape, tensor.stride())


def remember(model: Any) -> Callable[[], None]:
    """Returns what puts back the modules' attributes, and the memory that each tensor uses."""
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    attributes += [
        (held[name], held[name].copy()) for held, _ in attributes for name in _REGISTRIES
    ]
    helpers = [helper for module in model.modules() for _, helper in _helpers_of(module)]
    attributes += [(vars(helper), dict(vars(helper))) for helper in helpers]
    memory = [(tensor, tensor.data) for _, tensor in slots_of(model)]

    def restore() -> None:
        for container, contents in attributes:
            container.clear()
            container.update(contents)
        for tensor, data in memory:
            tensor.data = data

    return restore
