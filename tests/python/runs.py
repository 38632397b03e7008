"""Short training runs, for the tests of `analyze`."""

import ml_dtypes
import numpy as np

from helpers import save, trained

# Each tensor's shape, kind and layer. The fused tensors have experts both larger and smaller than
# a tile.
MIXTURE = {
    "model.embed_tokens.weight": ((700, 200), "embedding", None),
    "model.layers.0.input_layernorm.weight": ((64,), "norm", 0),
    "model.layers.0.self_attn.q_proj.weight": ((64, 64), "attention", 0),
    "model.layers.0.mlp.gate.weight": ((20, 64), "router", 0),
    "model.layers.0.mlp.experts.0.up_proj.weight": ((96, 64), "expert", 0),
    "model.layers.0.mlp.experts.0.down_proj.weight": ((64, 96), "expert", 0),
    "model.layers.0.mlp.experts.1.up_proj.weight": ((96, 64), "expert", 0),
    "model.layers.0.mlp.shared_experts.up_proj.weight": ((96, 64), "shared expert", 0),
    "model.layers.1.post_attention_layernorm.weight": ((64,), "norm", 1),
    "model.layers.1.mlp.experts.gate_up_proj": ((3, 700, 300), "expert", 1),
    "model.layers.1.mlp.experts.down_proj": ((3, 40, 30), "expert", 1),
    "model.layers.2.mlp.up_proj.weight": ((96, 64), "mlp", 2),
    "lm_head.weight": ((50, 64), "head", None),
    "temperature": ((1, 300), "other", None),
}
FROZEN = [name for name, (_, kind, _) in MIXTURE.items() if kind == "norm"]


def mixture_run(steps=3):
    rng = np.random.default_rng(0)
    first = {
        name: rng.normal(0, 0.02, shape).astype("f4" if kind == "router" else ml_dtypes.bfloat16)
        for name, (shape, kind, _) in MIXTURE.items()
    }
    versions = [first]
    for step in range(steps):
        versions.append(trained(versions[-1], step) | {name: first[name] for name in FROZEN})
    return versions


def save_run(folder, versions):
    return [save(folder / f"step-{n}.safetensors", weights) for n, weights in enumerate(versions)]
