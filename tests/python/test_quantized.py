import pytest
import torch
from safetensors.torch import save_file

import sparsesync
from models import bits


def quantized(master):
    """Block-scaled FP8, NVFP4 and MXFP4, under the names that their checkpoints use."""
    blocks = master.view(len(master), -1, 16)
    scale = blocks.abs().amax(-1) / 6
    fp8 = (blocks / scale[..., None]).flatten(1).to(torch.float8_e4m3fn)
    codes = fp8.view(torch.uint8) >> 4
    fp4 = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.float4_e2m1fn_x2)
    return {
        "fp8.weight": fp8,
        "fp8.weight_scale_inv": scale,
        "nvfp4.weight": fp4,
        "nvfp4.weight_scale": scale.to(torch.float8_e4m3fn),
        "nvfp4.weight_scale_2": scale.mean(),
        "mxfp4.blocks": fp4.view(torch.uint8).clone(),
        "mxfp4.scales": scale.to(torch.float8_e8m0fnu),
        "norm.weight": master[0].clone(),
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_quantized_weights_and_their_scales_keep_every_bit_beside_a_cast(dtype, store, tmp_path):
    master = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    worker = quantized(-2 * master)
    worker["norm.weight"] = worker["norm.weight"].to(dtype)
    subscriber = sparsesync.Subscriber(store, worker)
    with sparsesync.Publisher(store, dtype=dtype) as publisher:
        for _ in range(3):
            master[:, ::50] *= 1.01
            report = publisher.publish(weights := quantized(master))
            subscriber.sync()
            weights["norm.weight"] = weights["norm.weight"].to(dtype)
            assert [bits(t) for t in worker.values()] == [bits(t) for t in weights.values()]
    assert report.bytes < report.dense_bytes / 10
    save_file(weights, tmp_path / "saved.safetensors")
    assert report.digest == sparsesync.digest(tmp_path / "saved.safetensors")
