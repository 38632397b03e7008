"""A vLLM platform on which models can be built and loaded, but not run.

The makers' wheel has kernels for CUDA only. Import this before the rest of vLLM.
"""

import torch
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import PlatformEnum


class NoKernels(CpuPlatform):
    _enum = PlatformEnum.OOT

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "vllm_worker.LoadingWorker"

    @classmethod
    def get_device_communicator_cls(cls):
        return (
            "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
        )


torch.cpu._is_amx_tile_supported = lambda: False  # With it, a load calls kernels.
vllm.platforms.current_platform = NoKernels()
