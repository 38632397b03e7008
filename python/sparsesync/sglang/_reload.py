"""Loads tensors as SGLang's cold load does, but post-processes only the layers that get some."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from sglang.srt.lora.layers import BaseLayerWithLoRA
from sglang.srt.model_loader.utils import set_default_torch_dtype

from sparsesync._serving._models import layer_of
from sparsesync.sglang._layers import Layer, noted_layer
from sparsesync.sglang._scheduler import Scheduler
from sparsesync.torch._tracing import LoadWeights


def reloader(scheduler: Scheduler, runner: Any) -> LoadWeights:
    layers = [
        noted_layer(module)
        for module in runner.model.modules()
        # A LoRA wrapper only passes on the method of its layer.
        if getattr(module, "quant_method", None) and not isinstance(module, BaseLayerWithLoRA)
    ]
    return functools.partial(_load_weights, scheduler, runner, layers)


def _load_weights(
    scheduler: Scheduler, runner: Any, layers: list[Layer], pairs: Iterable[tuple[str, Any]]
) -> None:
    # Where a load needs memory of its own, it takes that for one of the model's blocks at a time.
    needs_room = any(layer.needs_room() for layer in layers)
    blocks = itertools.groupby(pairs, lambda pair: needs_room and (layer_of(pair[0]),))
    with scheduler.loading(runner), set_default_torch_dtype(runner.model_config.dtype):
        for _, block in blocks:
            with contextlib.ExitStack() as stack:
                for context in [layer.as_built() for layer in layers]:
                    stack.enter_context(context)
                scheduler.load(runner, _on_one_thread(block))
                for layer in layers:
                    if layer.is_loaded:
                        layer.module.quant_method.process_weights_after_loading(layer.module)


def _on_one_thread(pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """The trace cannot follow a tensor to another thread, and SGLang keeps these on its own."""
    for name, tensor in pairs:
        tensor._sglang_runai_streamer_tensor = True
        yield name, tensor
