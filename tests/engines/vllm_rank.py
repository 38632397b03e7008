"""One rank of vLLM's real models and loaders, without its kernels. It writes what it found."""

import json
import sys
import tempfile
import warnings
from pathlib import Path

import no_kernels  # noqa: F401

# isort: split
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model

import sparsesync
from sparsesync.torch._layers import slots_of


def configure(checkpoint, size, **options):
    return EngineArgs(
        model=str(checkpoint),
        tensor_parallel_size=size,
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=128,
        **options,
    ).create_engine_config()


def load(config):
    with set_current_vllm_config(config):
        return get_model(vllm_config=config)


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
    arguments = config.weight_transfer_config, config, config.device_config.device, model
    return model, lambda: WeightTransferEngineFactory.create_engine(*arguments)


def refusal_of_a_repack_that_no_reload_repeats(chain, size):
    model, make_engine = load_for_following(chain, size, {})
    weight = model.model.layers[0].mlp.down_proj.weight.data
    weight.copy_(weight.flip(0))
    try:
        make_engine()
    except sparsesync.UnsupportedError as error:
        return str(error)


def follow(chain, size, options, store="store"):
    checkpoints, cache = sorted(chain.glob("step-*")), tempfile.mkdtemp(dir=chain)
    model, make_engine = load_for_following(chain, size, options, store, cache_dir=cache)
    calls, load_weights = [], model.load_weights
    model.load_weights = lambda pairs: calls.append(1) or load_weights(pairs)
    engine = make_engine()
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
                "changed": sum(not torch.equal(before[name], cold[name]) for name in cold),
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
