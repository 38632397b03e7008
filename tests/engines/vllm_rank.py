"""One rank of vLLM's real models and loaders, without its kernels. It writes what it found."""

import copy
import json
import sys
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace

import no_kernels  # noqa: F401

# isort: split
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.platforms.interface import PlatformEnum
from vllm.v1.worker.worker_base import WorkerBase

import sparsesync
from sparsesync.torch._layers import slots_of
from vllm_worker import LoadingWorker


def lay_out_fp8_as_for_cuda():
    """vLLM's own post-processing for two of its GPU kernels, which then never run."""
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    kernels = {"fp8": linear.CutlassFp8LinearKernel, "fp8_block": linear.TritonFp8BlockLinearKernel}
    for kind, kernel in kernels.items():
        kernel.is_supported = classmethod(lambda *_: (True, None))
        linear.register_linear_kernel(kernel, PlatformEnum.OOT, kind)
    TritonExperts._supports_current_device = staticmethod(lambda: True)
    TritonExperts._supports_quant_scheme = staticmethod(lambda *_: True)


def configure(checkpoint, size, draft=None, **options):
    if draft:
        own = (
            {"model": str(checkpoint.parent / "draft" / checkpoint.name)} if draft != "mtp" else {}
        )
        options["speculative_config"] = {"method": draft, "num_speculative_tokens": 1} | own
    return EngineArgs(
        model=str(checkpoint),
        tensor_parallel_size=size,
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=128,
        **options,
    ).create_engine_config()


def load(config):
    """The model, and its draft if it has one."""
    with set_current_vllm_config(config):
        models = torch.nn.ModuleDict({"target": get_model(vllm_config=config)})
        if speculation := config.speculative_config:
            own = copy.copy(config)
            if speculation.method != "mtp":
                own.model_config = speculation.draft_model_config
            with set_current_vllm_config(own):
                models["draft"] = get_model(
                    vllm_config=own,
                    model_config=speculation.draft_model_config,
                    prefix="" if speculation.method == "mtp" else "draft_model",
                )
    return models


def bits_of(model):
    """Of every tensor that a module holds, so of derived copies too."""
    return {
        str(slot): tensor.detach().reshape(-1).contiguous().view(torch.uint8).clone()
        for slot, tensor in slots_of(model)
    }


def load_for_following(chain, size, options, store="store", **settings):
    config = configure(
        chain / "step-0",
        size,
        weight_transfer_config={"backend": "sparsesync"},
        additional_config={"sparsesync": {"store": str(chain / store), **settings}},
        **options,
    )
    model = load(config)
    worker = LoadingWorker.__new__(LoadingWorker)
    WorkerBase.__init__(worker, config, 0, 0, "")
    worker.device = config.device_config.device
    return model, lambda: worker.make_transfer_engine(model.target)


def refusal_of_a_repack_that_no_reload_repeats(chain, size):
    model, make_engine = load_for_following(chain, size, {})
    weight = model.target.model.layers[0].mlp.down_proj.weight.data
    weight.copy_(weight.flip(0))
    try:
        make_engine()
    except sparsesync.UnsupportedError as error:
        return str(error)


def follow(chain, size, options, store="store"):
    checkpoints, cache = sorted(chain.glob("step-*")), tempfile.mkdtemp(dir=chain)
    model, make_engine = load_for_following(chain, size, options, store, cache_dir=cache)
    calls, load_weights = [], model.target.load_weights
    model.target.load_weights = lambda pairs: calls.append(1) or load_weights(pairs)
    engine = make_engine()
    engine.rank.worker = SimpleNamespace(get_draft_model=lambda: getattr(model, "draft", None))
    versions, before = [], bits_of(model)
    for version, checkpoint in enumerate(checkpoints):
        calls.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            engine.start_weight_update()
            engine.update_weights({"version": version})
            engine.finish_weight_update()
        held, cold = bits_of(model), bits_of(load(configure(checkpoint, size, **options)))
        versions.append(
            {
                "changed": [name for name in cold if not torch.equal(before[name], cold[name])],
                "wrong": [name for name in cold if not torch.equal(held[name], cold[name])],
                "loads": len(calls),
                "has_mirror": any(Path(cache).iterdir()),
                "warnings": [str(w.message) for w in caught if "sparsesync" in str(w.message)],
            }
        )
        before = cold
    routes = {name: [one.kind, one.reason] for name, one in engine._weights.target.routes.items()}
    memory = {str(slot): tensor.untyped_storage().data_ptr() for slot, tensor in slots_of(model)}
    engine.shutdown()
    return {"versions": versions, "routes": routes, "memory": memory}


def main():
    folder, rank, size = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    cases = json.loads(sys.argv[4])
    if any("fp8" in case for case in cases):
        lay_out_fp8_as_for_cuda()
    # Only for such a model does vLLM make every group.
    with set_current_vllm_config(configure(folder / "moe/step-0", size)):
        meeting = f"file://{folder}/meeting-{size}"
        init_distributed_environment(size, rank, meeting, rank, backend="gloo")
        initialize_model_parallel(size)
    found = {case: follow(folder / kind, size, options) for case, (kind, options) in cases.items()}
    for case, (kind, options) in cases.items():
        found[f"{case}, cut"] = follow(folder / kind, size, options, "cut-store")
    found["refusal"] = refusal_of_a_repack_that_no_reload_repeats(folder / "dense", size)
    (folder / f"found-{size}-{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
