"""Loads tensors as SGLang's cold load does, but post-processes only the layers that get some."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from sglang.srt.model_executor.model_runner_components.weight_updater import (
    _discard_pending_weight_halves,
)
from sglang.srt.model_loader.loader import DefaultModelLoader, _modules_with_quant_method
from sglang.srt.model_loader.utils import set_default_torch_dtype

from sparsesync._serving._models import layer_of
from sparsesync.sglang._layers import Layer, noted_layer
from sparsesync.torch._tracing import LoadWeights


def reloader(runner: Any) -> LoadWeights:
    layers = [noted_layer(module) for module, _ in _modules_with_quant_method(runner.model)]
    return functools.partial(_load_weights, runner, layers)


def _load_weights(runner: Any, layers: list[Layer], pairs: Iterable[tuple[str, Any]]) -> None:
    model = runner.model
    # Where a load needs memory of its own, it takes that for one of the model's blocks at a time.
    needs_room = any(layer.needs_room() for layer in layers)
    blocks = itertools.groupby(pairs, lambda pair: needs_room and (layer_of(pair[0]),))
    with runner.weight_updater.weight_scope(), set_default_torch_dtype(runner.model_config.dtype):
        _discard_pending_weight_halves(model)
        for _, block in blocks:
            with contextlib.ExitStack() as stack:
                for context in [layer.as_built() for layer in layers]:
                    stack.enter_context(context)
                DefaultModelLoader.load_weights_only(
                    model,
                    _on_one_thread(block),
                    torch.device(runner.device),
                    validate_complete=False,
                )
                for layer in layers:
                    if layer.is_loaded:
                        layer.module.quant_method.process_weights_after_loading(layer.module)


def _on_one_thread(pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """The trace cannot follow a tensor to another thread, and SGLang keeps these on its own."""
    for name, tensor in pairs:
        tensor._sglang_runai_streamer_tensor = True
        yield name, tensor
