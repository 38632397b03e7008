"""The plug-in that vLLM finds by itself. docs/vllm.md says how to select it."""

import contextlib
import functools
import importlib
import inspect
from typing import Any

from sparsesync.vllm._early import note_workers
from sparsesync.vllm._front_end import gather_replicas

__all__ = ["reloader"]


def _register() -> None:
    try:
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
    except ImportError:
        return  # This vLLM is too old, and must still start.
    with contextlib.suppress(ValueError):  # vLLM may load its plug-ins twice.
        WeightTransferEngineFactory.register_engine(
            "sparsesync", "sparsesync.vllm._transfer", "TransferEngine"
        )
    with contextlib.suppress(ImportError, AttributeError):
        create = WeightTransferEngineFactory.create_engine
        if "vllm_config" not in inspect.signature(create).parameters:
            note_workers(importlib.import_module("vllm.v1.worker.worker_base").WorkerBase)
    # Without it, the follower refuses a server that has replicas.
    with contextlib.suppress(ImportError, AttributeError):
        client = importlib.import_module("vllm.v1.engine.core_client").AsyncMPClient
        gather_replicas(client)


def reloader(model: Any, vllm_config: Any) -> Any:
    """A load_weights for sparsesync.torch.traced. The model's own leaves out post-processing."""
    from sparsesync.vllm._reload import load_weights

    return functools.partial(load_weights, model, vllm_config)
