"""Stands in for SGLang's package of CUDA kernels, which it imports and, here, never calls."""

import functools
import sys


def _refuse(name, *_, **__):
    raise NotImplementedError(f"the kernel {name} needs a GPU")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return functools.partial(_refuse, name)


def copy_all_layer_kv_cache_cpu(*_):
    """A server with a draft model calls it once, to warm up."""


sys.modules[f"{__name__}.kvcacheio"] = sys.modules[__name__]  # For releases before 1.0.
