"""What needs PyTorch itself. Plain tensors and modules work without this module."""

from sparsesync.torch._broadcast import broadcast_store

__all__ = ["broadcast_store"]
