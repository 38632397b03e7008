"""Megatron-Core models as weights. docs/megatron.md has the rest."""

from sparsesync.megatron._weights import weights

__all__ = ["weights"]
