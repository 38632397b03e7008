"""Tiny Megatron-Core models that train with Megatron's own schedules and optimizers."""

import no_cuda  # noqa: F401

# isort: split
import zlib

import torch
import transformers
from megatron.core import parallel_state as mpu
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_mtp_block_spec,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.module import Float16Module

# With two ranks, the second holds a little of the vocabulary. With four, some hold only padding.
VOCABULARY, PADDED, LENGTH = 150, 256, 12
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 8,
    "num_hidden_layers": 4,
    "rms_norm_eps": 1e-6,
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": False,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 4, "norm_topk_prob": True}
LATENT = {
    "num_key_value_heads": 8,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
}
# Every token goes to all four experts, so that rounding cannot send it to another.
CONFIGS = {
    "llama": GROUPED,
    "qwen2": GROUPED | {"tie_word_embeddings": True},
    "qwen3": GROUPED | {"num_key_value_heads": 4, "head_dim": 32},
    "qwen3_moe": GROUPED | EXPERTS | {"num_experts": 4},
    "deepseek_v3": LATENT | EXPERTS,
    "mistral": GROUPED | {"architectures": ["MistralForCausalLM"]},
}


def config_of(kind, **changes):
    return transformers.AutoConfig.for_model(kind, **SIZES | CONFIGS[kind] | changes)


def split(tp=1, pp=1, vp=None, ep=1):
    """Sets up Megatron's groups, and returns the options for a model that uses them."""
    options = {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": vp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": tp if ep == 1 else 1,
    }
    mpu.initialize_model_parallel(**options)
    return options


class _LatentAttention(torch.nn.Module):
    """Megatron's own needs Transformer Engine for values that are narrower than the keys."""

    def __init__(self, softmax_scale, **_):
        super().__init__()
        self._scale = softmax_scale

    def forward(self, query, key, value, *_, **__):
        heads = (one.permute(1, 2, 0, 3) for one in (query, key, value))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*heads, is_causal=True, scale=self._scale).permute(2, 0, 1, 3).flatten(2)


def build(config, **options):
    """This rank's chunks, in BF16, with random values that differ wherever Megatron lets them."""
    own = _megatron_config(config, options)
    stages = own.virtual_pipeline_model_parallel_size
    chunks = []
    for stage in range(stages) if stages else [None]:
        place = {"ignore_virtual": False, "vp_stage": stage}
        spec = get_gpt_decoder_block_spec(own, False, normalization="RMSNorm", vp_stage=stage)
        for layer in spec.layer_specs if own.multi_latent_attention else ():
            layer.submodules.self_attention.submodules.core_attention = _LatentAttention
        chunk = GPTModel(
            own,
            spec,
            PADDED,
            LENGTH,
            pre_process=mpu.is_pipeline_first_stage(**place),
            post_process=mpu.is_pipeline_last_stage(**place),
            parallel_output=False,
            share_embeddings_and_output_weights=config.tie_word_embeddings,
            position_embedding_type="rope",
            mtp_block_spec=own.mtp_num_layers and get_gpt_mtp_block_spec(own, spec, False, stage),
            vp_stage=stage,
        )
        _randomize(chunk, stage)
        # In training mode, experts insist on sequence parallelism, which needs Transformer Engine.
        chunks.append(Float16Module(own, chunk.eval()))
    return chunks


def _megatron_config(config, options):
    kind = config.model_type
    own = {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "add_qkv_bias": kind == "qwen2",
        "qk_layernorm": kind in ("qwen3", "qwen3_moe", "deepseek_v3"),
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
        "bf16": True,
        "params_dtype": torch.bfloat16,
        "pipeline_dtype": torch.bfloat16,
        "finalize_model_grads_func": finalize_model_grads,
    }
    if hasattr(config, "moe_intermediate_size"):
        own |= {
            "num_moe_experts": 4,
            "moe_ffn_hidden_size": config.moe_intermediate_size,
            "moe_router_topk": config.num_experts_per_tok,
            "moe_router_load_balancing_type": "none",
        }
    if kind != "deepseek_v3":
        own |= {"num_query_groups": config.num_key_value_heads, "kv_channels": config.head_dim}
        return TransformerConfig(**own | options)
    own |= {
        "q_lora_rank": config.q_lora_rank,
        "kv_lora_rank": config.kv_lora_rank,
        "qk_head_dim": config.qk_nope_head_dim,
        "qk_pos_emb_head_dim": config.qk_rope_head_dim,
        "v_head_dim": config.v_head_dim,
        "rope_type": "rope",
        "rotary_scaling_factor": 1,
        "moe_layer_freq": [0, 1, 1, 1],
        "moe_shared_expert_intermediate_size": config.moe_intermediate_size,
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
    }
    return MLATransformerConfig(**own | options)


@torch.no_grad()
def _randomize(chunk, stage):
    biases = [pair for pair in chunk.named_buffers() if pair[0].endswith("expert_bias")]
    for name, tensor in [*chunk.named_parameters(), *biases]:
        seed = [name, mpu.get_pipeline_model_parallel_rank(), stage]
        is_shared = name == "output_layer.weight" and chunk.share_embeddings_and_output_weights
        if is_shared or name.startswith("embedding"):
            seed = ["embedding"]
        if ".experts." in name:
            seed += [mpu.get_expert_model_parallel_rank(), mpu.get_expert_tensor_parallel_rank()]
        elif getattr(tensor, "tensor_model_parallel", False):
            seed.append(mpu.get_tensor_model_parallel_rank())
        generator = torch.Generator().manual_seed(zlib.crc32(repr(seed).encode()))
        tensor.copy_(("norm" in name) + torch.randn(tensor.shape, generator=generator) / 12)


def wrap(chunks, overlaps=False):
    """The chunks as Megatron trains them, and their distributed optimizer."""
    options = DistributedDataParallelConfig(
        use_distributed_optimizer=True,
        grad_reduce_in_fp32=True,
        overlap_grad_reduce=overlaps,
        overlap_param_gather=overlaps,
        bucket_size=100_000,
    )
    model = [DistributedDataParallel(chunk.config, options, chunk) for chunk in chunks]
    settings = OptimizerConfig(
        lr=2e-6,
        weight_decay=0,
        clip_grad=0,
        bf16=True,
        params_dtype=torch.bfloat16,
        use_distributed_optimizer=True,
        overlap_param_gather=overlaps,
    )
    return model, get_megatron_optimizer(settings, model)


def tokens(seed):
    return torch.randint(VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(seed))


def run(model, ids, trains):
    """Returns the logits on the last stage. With `trains`, it leaves the gradients."""

    def forward(_, chunk):
        def loss(output):
            logits = output[..., :VOCABULARY].float()
            value = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), ids[:, 1:])
            return value, {"logits": logits.detach()}

        mask = torch.ones(LENGTH, LENGTH).triu(1).bool()[None, None]
        return chunk(ids, torch.arange(LENGTH).expand_as(ids), mask), loss

    for chunk in model if trains else ():
        chunk.zero_grad_buffer()
    results = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=[None] * len(model),
        model=model,
        num_microbatches=mpu.get_pipeline_model_parallel_world_size(),
        seq_length=LENGTH,
        micro_batch_size=len(ids),
        forward_only=not trains,
    )
    return results[0]["logits"] if results else None


def backward(model, optimizer, step):
    optimizer.zero_grad()
    run(model, tokens(10 * step + mpu.get_data_parallel_rank()), trains=True)


def train_step(model, optimizer, step):
    backward(model, optimizer, step)
    assert optimizer.step()[0]
