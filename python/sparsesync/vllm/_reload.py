"""vLLM's own reload, made to give what its cold load gives."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import get_model_loader, reload
from vllm.platforms import current_platform

import sparsesync
from sparsesync.torch._layers import layout_of


def load_weights(
    model: Any, vllm_config: Any, pairs: Iterable[tuple[str, Any]], model_config: Any = None
) -> None:
    """`model_config` is for a draft model, which has its own."""
    for module in model.modules():
        if hasattr(module, "validate_weight_reload"):
            module.validate_weight_reload()
    with (
        set_current_vllm_config(vllm_config),
        _in_part(),
        _in_one_copy(),
        _repacking_for_cpu(model),
    ):
        reload.initialize_layerwise_reload(model)
        try:
            model.load_weights(pairs)
        finally:
            reload.finalize_layerwise_reload(model, model_config or vllm_config.model_config)


def require_faithful(model: Any, vllm_config: Any) -> None:
    """Comes right after the cold load. The trace cannot see what only that does to the weights."""
    loader = get_model_loader(vllm_config.load_config)
    try:
        pairs = loader.get_all_weights(vllm_config.model_config, model)
    except (AttributeError, NotImplementedError):
        return  # This load format has no checkpoint to load again.
    cold = _digests(model)
    load_weights(model, vllm_config, pairs)
    if unlike := [name for name, digest in _digests(model).items() if cold.get(name) != digest]:
        raise sparsesync.UnsupportedError(
            f"vLLM's reload of its own checkpoint leaves {unlike[0]!r} and {len(unlike) - 1} more "
            "unlike its cold load, so updates would be wrong too. Choose other kernels, or set "
            "check_reload to false if you know the difference to be harmless."
        )


def _digests(model: Any) -> dict[str, str]:
    digests = {}
    for name, weight in model.named_parameters():
        with contextlib.suppress(sparsesync.UnsupportedError):
            digests[name] = sparsesync.digest({name: weight})
    return digests


@contextlib.contextmanager
def _in_part() -> Iterator[None]:
    """Layers that are patched get no tensors, which is no cause for a warning or an error."""

    def is_news(record: logging.LogRecord) -> bool:
        return "Failed to load weights" not in str(record.msg)

    with contextlib.ExitStack() as stack:
        reload.layerwise.logger.addFilter(is_news)
        stack.callback(reload.layerwise.logger.removeFilter, is_news)
        # start_reload() sets this too, but may choose a mode that insists on every tensor.
        if lifecycle := getattr(reload, "lifecycle", None):
            lifecycle._weight_update_active = True
            stack.callback(setattr, lifecycle, "_weight_update_active", False)
        yield


@contextlib.contextmanager
def _in_one_copy() -> Iterator[None]:
    """A reload copies its results into the parameters, but a new kernel keeps the results.

    They are made views of the parameters, or no patch could reach the scales of FP8 experts.
    """
    step = "_copy_and_restore_kernel_tensors"
    original: Any = getattr(reload.layerwise, step, None)

    def restore(layer: Any, *arguments: Any) -> None:
        results = dict(layer.named_parameters(recurse=False))
        original(layer, *arguments)
        for name, parameter in layer.named_parameters(recurse=False):
            result = results.get(name, parameter)
            if layout_of(result) == layout_of(parameter) and result.device == parameter.device:
                result.data = parameter.data

    with contextlib.ExitStack() as stack:
        if original:
            setattr(reload.layerwise, step, restore)
            stack.callback(setattr, reload.layerwise, step, original)
        yield


@contextlib.contextmanager
def _repacking_for_cpu(model: Any) -> Iterator[None]:
    """On a CPU, vLLM packs experts only as it makes their kernel, and may pass over a tied head."""
    modules = list(model.modules()) if current_platform.is_cpu() else []
    methods = {getattr(module, "quant_method", None) for module in modules}
    kernels: dict[Any, Any] = {method: getattr(method, "moe_kernel", None) for method in methods}
    kernels = {method: kernel for method, kernel in kernels.items() if kernel is not None}
    for method in kernels:
        method.moe_kernel = None
    try:
        yield
    finally:
        for method, kernel in kernels.items():
            method.moe_kernel = method.moe_kernel or kernel
    for module in modules:
        is_head = isinstance(module, ParallelLMHead) and hasattr(module, "cpu_linear")
        if is_head and not hasattr(module, "process_weights_after_loading"):
            module.quant_method.process_weights_after_loading(module)
