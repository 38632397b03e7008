"""What needs PyTorch itself. Plain tensors and modules work without this module."""

from sparsesync.torch._adapter import adapter
from sparsesync.torch._broadcast import broadcast_store
from sparsesync.torch._engine import traced
from sparsesync.torch._merged import merged
from sparsesync.torch._renamed import renamed

__all__ = ["adapter", "broadcast_store", "merged", "renamed", "traced"]
