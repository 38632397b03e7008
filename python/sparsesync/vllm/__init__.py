"""The plug-in that vLLM finds by itself. docs/vllm.md says how to select it."""

import contextlib
import functools
from typing import Any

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


def reloader(model: Any, vllm_config: Any) -> Any:
    """A load_weights for sparsesync.torch.traced. The model's own leaves out post-processing."""
    from sparsesync.vllm._reload import load_weights

    return functools.partial(load_weights, model, vllm_config)
