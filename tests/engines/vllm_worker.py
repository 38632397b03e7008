"""vLLM's own worker, around a runner that loads real models and never runs them."""

import hashlib
import json
from pathlib import Path
from unittest.mock import MagicMock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.model_executor.model_loader import get_model
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.worker_base import CompilationTimes
from vllm.version import __version__


class LoadingWorker(Worker):
    def _validate_triton(self):
        pass

    def init_device(self):
        self.device, size = torch.device("cpu"), self.parallel_config.world_size
        with set_current_vllm_config(self.vllm_config):
            meeting = self.distributed_init_method
            init_distributed_environment(size, self.rank, meeting, self.local_rank, backend="gloo")
            initialize_model_parallel(size)

    def load_model(self):
        config = self.vllm_config
        with set_current_vllm_config(config):
            model = get_model(vllm_config=config)
        self.model_runner = MagicMock(extensible_kv_cache=None)
        self.model_runner.get_model.return_value = model
        self.model_runner.get_supported_tasks.return_value = ("generate",)
        self.weight_transfer_engine = self.make_transfer_engine(model)

    def make_transfer_engine(self, model):
        config = self.vllm_config
        more = [config.parallel_config] if __version__.startswith("0.24") else [config, self.device]
        return WeightTransferEngineFactory.create_engine(
            config.weight_transfer_config, *more, model
        )

    def get_kv_cache_layer_configs(self):
        return {}

    get_kv_cache_spec = get_kv_cache_layer_configs

    def initialize_from_config(self, _):
        pass

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def synchronize_device(self):
        pass

    def next_kv_transfer_poll_time(self):
        return None

    # The tests call the rest through /collective_rpc.

    def break_loader(self, replica):
        """Its next load fails when it has written some of the tensors."""
        model = self.get_model()

        def load(pairs):
            del model.load_weights
            model.load_weights(pair for pair, _ in zip(pairs, range(5), strict=False))
            raise RuntimeError("the device has failed")

        if self.parallel_config.data_parallel_index == int(replica):
            model.load_weights = load

    def write_bits(self, folder):
        """To a file, since vLLM returns only the first replica's answer."""
        bits = {
            name: hashlib.sha256(tensor.detach().flatten().view(torch.uint8).numpy()).hexdigest()
            for name, tensor in self.get_model().named_parameters()
        }
        Path(folder, str(self.parallel_config.data_parallel_index)).write_text(json.dumps(bits))
