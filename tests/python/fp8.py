"""The FP8 schemes in plain PyTorch. tests/engines holds them, and the library, to vLLM's own."""

import itertools

import torch

import sparsesync

SCHEMES = ["fp8-block", "fp8-block-ue8m0", "fp8-channel", "mxfp8"]
FP8 = torch.float8_e4m3fn


def scale_name(name, scheme):
    return name + ("_scale_inv" if "block" in scheme else "_scale")


def quantize(weight, scheme):
    """The codes and the scales."""
    values = weight.cpu().bfloat16().float()
    rows, columns = values.shape
    high, wide = {"fp8-channel": (1, columns), "mxfp8": (1, 32)}.get(scheme, (128, 128))
    padded = torch.nn.functional.pad(values, (0, -columns % wide, 0, -rows % high))
    blocks = padded.view(len(padded) // high, high, -1, wide)
    peaks = blocks.abs().amax((1, 3), keepdim=True)
    if scheme == "fp8-channel":
        scales = (peaks / 448).clamp_min(1 / (448 * 512))
    elif scheme == "mxfp8":
        scales = (peaks.double() / 448).log2().ceil().clamp_min(-127).exp2().float()
    else:
        scales = peaks.clamp_min(1e-4) / 448
        scales = scales.double().log2().ceil().exp2().float() if "ue8m0" in scheme else scales
    scaled = blocks / scales if scheme == "fp8-channel" else blocks * (1 / scales)
    codes = scaled.clamp(-448, 448).view_as(padded)[:rows, :columns].to(FP8).contiguous()
    scales = scales[:, 0, :, 0].contiguous()
    return codes, (scales.log2() + 127).to(torch.uint8) if scheme == "mxfp8" else scales


def expected(weights, scheme, quantizer=quantize):
    """What a stream should hold. Here, the linear layers are those that end in _proj."""
    tensors = {}
    for name, tensor in weights.items():
        if name.endswith("_proj.weight"):
            tensors[name], tensors[scale_name(name, scheme)] = quantizer(tensor, scheme)
        else:
            tensors[name] = tensor.cpu().bfloat16()
    return tensors


def awkward_weights(scheme, seed=0):
    """FP32, with ragged edges, zero and tiny blocks, outliers, and every finite BF16 value."""
    generator = torch.Generator().manual_seed(seed)
    ragged = 32 if scheme == "mxfp8" else 1
    shapes = {"q": (300, 544 if ragged == 32 else 517), "k": (3, 5 * ragged), "v": (256, 384)}
    layers = {kind: torch.randn(shape, generator=generator) / 50 for kind, shape in shapes.items()}
    layers["q"][128:256, :128] = 0
    layers["q"][7] = -0.0
    layers["q"][260:, 128:256] *= 1e-7
    layers["q"][290, -1] = 3e4
    layers["v"][:128] *= 1e-38
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    layers["o"] = every.nan_to_num(0, 0, 0).view(-1, 32)
    return {f"model.layers.0.self_attn.{kind}_proj.weight": t for kind, t in layers.items()} | {
        "model.embed_tokens.weight": torch.randn(70, 64, generator=generator),
        "model.layers.0.mlp.gate.weight": torch.randn(4, 64, generator=generator),
        "model.norm.weight": torch.randn(64, generator=generator),
        "lm_head.weight": torch.randn(70, 64, generator=generator),
    }


def cut_up(tensor, seed):
    """Views that tile it, cut anywhere."""
    generator = torch.Generator().manual_seed(seed)
    edges = [
        sorted({0, size, *torch.randint(size, (2,), generator=generator).tolist()})
        for size in tensor.shape
    ]
    return [
        sparsesync.Shard(
            tensor[tuple(slice(*span) for span in box)], tensor.shape, [span[0] for span in box]
        )
        for box in itertools.product(*map(itertools.pairwise, edges))
    ]
