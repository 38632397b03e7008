"""What adapter() and merged() need to know of PEFT's modules."""

from collections.abc import Callable, Iterator
from typing import Any

from sparsesync._errors import UnsupportedError
from sparsesync.torch._module import unwrapped
from sparsesync.torch._wholeness import own_tensors

NamedTensors = Iterator[tuple[str, Any]]


def base_model(model: Any) -> Any:
    """The model that the adapters were put into, with the adapters still in it."""
    from peft import PeftModel
    from peft.tuners.lora import LoraLayer
    from peft.tuners.tuners_utils import BaseTunerLayer

    if not hasattr(model, "named_modules"):
        raise TypeError(f"the model must be a PEFT model, not a {type(model).__name__}")
    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    if not layers:
        raise ValueError("the model has no LoRA layers. Pass it as it is.")
    if others := [layer for layer in layers if not isinstance(layer, LoraLayer)]:
        raise UnsupportedError(f"the model has a {type(others[0]).__name__}, which is not LoRA.")
    model = unwrapped(model)
    return model.get_base_model() if isinstance(model, PeftModel) else model


def plain_tensors(
    module: Any,
    prefix: str,
    of_layer: Callable[[Any, str], NamedTensors],
    *,
    takes_trained_copies: bool,
) -> NamedTensors:
    """The tensors under the names they had before PEFT. `of_layer` gives a LoRA layer's."""
    from peft.tuners.lora import LoraLayer
    from peft.utils import ModulesToSaveWrapper

    if isinstance(module, ModulesToSaveWrapper):
        active = [name for name in module.active_adapters if name in module.modules_to_save]
        is_replaced = takes_trained_copies and active and not module.disable_adapters
        module = module.modules_to_save[active[0]] if is_replaced else module.original_module
    if isinstance(module, LoraLayer):
        yield from of_layer(module, prefix)
        module = module.get_base_layer()
    else:
        yield from own_tensors(module, prefix)
    for name, child in module._modules.items():
        if child is not None:
            yield from plain_tensors(
                child, f"{prefix}{name}.", of_layer, takes_trained_copies=takes_trained_copies
            )
