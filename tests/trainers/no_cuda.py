"""Imported first, it lets Megatron train on the CPU: whatever asks for a GPU gets the CPU."""

import contextlib
from unittest import mock

import torch


def _is_gpu(device):
    return isinstance(device, int | str | torch.device) and str(device).startswith(("cuda", "0"))


class _CpuForCuda(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.Tensor.type and len(args) == 1:  # The optimizers go by this name.
            return func(*args).replace("torch.", "torch.cuda.")
        if func is torch.device and _is_gpu(args[0]):
            args = ["cpu"]
        if func is torch.Tensor.to and len(args) > 1 and _is_gpu(args[1]):
            args = [args[0], "cpu", *args[2:]]
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return func(*args, **kwargs)


def _backward(*arguments, original=torch.autograd._engine_run_backward, **options):
    with _CpuForCuda():  # A mode is off within the call that it handles.
        return original(*arguments, **options)


def _all_to_all(*tensors, original=torch.distributed.all_to_all_single, **options):
    for name in ("output_split_sizes", "input_split_sizes"):  # Only a GPU's are made lists.
        if torch.is_tensor(options.get(name)):
            options[name] = options[name].tolist()
    return original(*tensors, **options)


_CpuForCuda().__enter__()
torch.distributed.all_to_all_single = _all_to_all
torch.autograd._engine_run_backward = _backward
torch.cuda.current_device = lambda: 0
torch.cuda.synchronize = lambda *_: None
torch.cuda.mem_get_info = lambda *_: (1, 1)
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda.stream = lambda _: contextlib.nullcontext()
torch.cuda.current_stream = torch.cuda.default_stream = lambda *_: _stream
torch.cuda.Stream = type("Stream", (mock.Mock,), {})
_stream = torch.cuda.Stream()

from megatron.core import tensor_parallel  # noqa: E402
from megatron.core.transformer import multi_latent_attention, multi_token_prediction  # noqa: E402

tensor_parallel.get_cuda_rng_tracker = lambda: mock.Mock(fork=contextlib.nullcontext)
# These ask for classes of Transformer Engine's.
multi_latent_attention.QuantizedTensor = ()
multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
