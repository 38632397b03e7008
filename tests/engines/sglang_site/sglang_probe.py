"""A second SGLang plug-in, through which the tests look into each rank of a live server."""

import hashlib
import json

import torch

from sparsesync.torch._layers import slots_of

given = []  # The names that the models' loaders have had since the last look.


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    updater = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
    hooks = {
        "model_loader.loader._initialize_model": watch,
        f"{updater}.plugin_weight_update": look,
    }
    for target, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)


def build_as_for_a_gpu():
    """FP8 layers and drafts need kernels that a CPU lacks. This lets them load, and never run."""
    from sglang.srt.layers.quantization import fp8
    from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
    from sglang.srt.layers.quantization.compressed_tensors.schemes import (
        compressed_tensors_w8a8_fp8,
    )
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    fp8._is_cpu = compressed_tensors._is_cpu = compressed_tensors_w8a8_fp8._is_cpu = False
    compressed_tensors.CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
    DraftBackendFactory._create_backend = torch.cuda.synchronize = lambda *_, **__: None


def watch(original, *arguments, **options):
    build_as_for_a_gpu()
    model = original(*arguments, **options)
    load = model.load_weights
    model.load_weights = lambda pairs: load(given.append(pair[0]) or pair for pair in pairs)
    return model


def look(original, updater, message):
    from sglang.srt.distributed.communication_op import control_request_all_gather_object
    from sglang.srt.managers.io_struct import PluginWeightUpdateReqOutput

    if message.handler != "probe":
        return original(updater, message)
    tensors = {
        f"{role} {slot}": tensor
        for role, runner in updater._select_runners()
        for slot, tensor in slots_of(runner.model)  # So derived copies too.
    }
    if message.payload.get("spoils") and torch.distributed.get_rank() == 1:
        next(one for name, one in tensors.items() if "down_proj" in name).data.zero_()
    found = {
        "given": given.copy(),
        "bits": {name: describe(tensor) for name, tensor in tensors.items()},
        "addresses": {name: tensor.data_ptr() for name, tensor in tensors.items()},
    }
    given.clear()
    ranks = control_request_all_gather_object(found)
    return PluginWeightUpdateReqOutput(success=True, message=json.dumps(ranks))


def describe(tensor):
    bits = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype} {tensor.shape} {tensor.stride()} {hashlib.sha256(bits).hexdigest()}"
