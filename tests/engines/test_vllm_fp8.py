"""The FP8 codes and scales are those of vLLM's own quantizers."""

import sys
from pathlib import Path

import no_kernels  # noqa: F401

# isort: split
import pytest
import torch
from vllm.model_executor.layers.quantization.online import fp8 as online
from vllm.model_executor.layers.quantization.utils.mxfp8_utils import _mxfp8_e4m3_quantize_torch
from vllm.utils.deep_gemm import per_block_cast_to_fp8

import sparsesync

sys.path.append(str(Path(__file__).parents[1] / "python"))
import fp8


def as_vllm_does(weight, scheme):
    weight = weight.bfloat16()
    if scheme == "mxfp8":
        return _mxfp8_e4m3_quantize_torch(weight)
    if scheme == "fp8-channel":
        scales = online._fp8_channel_scale(online.weight_amax(weight, dim=-1, keepdim=True))
        return online._fp8_quant_per_channel(weight, scales), scales
    with torch.compiler.set_stance("force_eager"):
        return per_block_cast_to_fp8(weight, use_ue8m0="ue8m0" in scheme)


@pytest.mark.parametrize("scheme", fp8.SCHEMES)
@pytest.mark.parametrize("seed", range(4))
def test_with_ragged_edges_zero_blocks_and_any_sharding(scheme, seed, tmp_path):
    weights = fp8.awkward_weights(scheme, seed)
    wanted = sparsesync.digest(fp8.expected(weights, scheme, as_vllm_does))
    shards = {name: fp8.cut_up(tensor, seed) for name, tensor in weights.items()}
    with sparsesync.Publisher(tmp_path, quantize=scheme) as publisher:
        assert [publisher.publish(given).digest for given in (weights, shards)] == [wanted] * 2
    assert sparsesync.digest(fp8.expected(weights, scheme)) == wanted
