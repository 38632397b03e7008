"""Lets verl run on the CPU. Each of its processes imports this by VERL_USE_EXTERNAL_MODULES."""

import sys
import types

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA


class _Cpu(str):
    """verl uses it as a device, and also formats it as a device's number."""

    def __format__(self, _):
        return "0"


_ANSWERS = {"mem_get_info": (1, 1), "get_device_name": "CPU", "current_device": _Cpu("cpu")}


class _Device(types.ModuleType):
    def __getattr__(self, name):
        if name in ("get_rng_state", "set_rng_state"):
            return getattr(torch, name)
        return lambda *_, **__: _ANSWERS.get(name, 0)


class _Platform(PlatformCUDA):
    device_name = "cpu"
    device_module = property(lambda _: _Device("cpu"))

    def current_device(self):
        return _Cpu("cpu")

    def communication_backend_name(self):
        return "gloo"

    def set_device(self, _):
        pass

    def set_allocator_settings(self, _):
        pass

    def empty_cache(self):
        pass


def _init_group(backend=None, original=torch.distributed.init_process_group, **options):
    return original(backend.replace("cpu:gloo,cpu:gloo", "gloo"), **options)


def _init_fsdp1(*arguments, original=FullyShardedDataParallel.__init__, **options):
    original(*arguments, **options | {"sync_module_states": False})


torch.distributed.init_process_group = _init_group
FullyShardedDataParallel.__init__ = _init_fsdp1
set_platform(_Platform())
sys.modules["trl"] = None  # verl wants an older one, and only for value heads.
