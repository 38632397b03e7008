"""The plug-in that vLLM finds by itself. docs/vllm.md says how to select it."""

import contextlib
import logging
from collections.abc import Iterable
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
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import reload

    layerwise, lifecycle = reload.layerwise, getattr(reload, "lifecycle", None)

    def is_news(record: logging.LogRecord) -> bool:
        return "Failed to load weights" not in str(record.msg)  # Of each layer that is patched.

    def load_weights(pairs: Iterable[tuple[str, Any]]) -> None:
        with set_current_vllm_config(vllm_config), contextlib.ExitStack() as stack:
            layerwise.logger.addFilter(is_news)
            stack.callback(layerwise.logger.removeFilter, is_news)
            for module in model.modules():
                if hasattr(module, "validate_weight_reload"):
                    module.validate_weight_reload()
            # start_reload() sets this too, but may choose a mode that insists on every tensor.
            if lifecycle is not None:
                lifecycle._weight_update_active = True
                stack.callback(setattr, lifecycle, "_weight_update_active", False)
            layerwise.initialize_layerwise_reload(model)
            stack.callback(layerwise.finalize_layerwise_reload, model, vllm_config.model_config)
            model.load_weights(pairs)

    return load_weights
