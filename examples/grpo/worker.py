"""A rollout worker in a process of its own.

Workers never write to the store. A trainer that must know who holds a version asks them, as this
one does through a pipe.
"""

import hashlib
import multiprocessing
import time
from multiprocessing.connection import Connection

import safetensors.torch
import torch
import transformers

import sparsesync
from policy import load_config, sample_group


def fingerprint(tensors: dict[str, torch.Tensor]) -> str:
    """SHA-256 of the BF16 bits, by PyTorch's own cast. It owes nothing to sparsesync."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        served = tensor.to(torch.bfloat16) if tensor.is_floating_point() else tensor
        digest.update(name.encode())
        digest.update(served.reshape(-1).view(torch.uint8).cpu().numpy())
    return digest.hexdigest()


def serve(trainer: Connection, store: str, model_name: str | None, seed: int, device: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    # It starts with random weights, and gets the real ones from the stream.
    config = load_config(model_name)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    subscriber = sparsesync.Subscriber(store, model.to(device))
    for request, argument in iter(trainer.recv, None):
        if request == "generate":
            trainer.send([sample_group(model, question) for question in argument])
            continue
        if request == "load":
            start = time.perf_counter()
            safetensors.torch.load_model(model, argument)
            trainer.send((time.perf_counter() - start, fingerprint(model.state_dict())))
            continue
        update = subscriber.prepare(version=argument)  # An engine would go on serving meanwhile.
        start = time.perf_counter()
        update.commit()
        trainer.send((time.perf_counter() - start, fingerprint(model.state_dict())))


class Workers:
    def __init__(self, count: int, store: str, model_name: str | None, device: str = "cpu") -> None:
        context = multiprocessing.get_context("spawn")
        self._pipes, self._processes = [], []
        for seed in range(1, count + 1):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=serve, args=(theirs, store, model_name, seed, device), daemon=True
            )
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def ask(self, request: str, arguments: list) -> list:
        """Gives each worker its argument, and returns their answers."""
        for pipe, argument in zip(self._pipes, arguments, strict=True):
            pipe.send((request, argument))
        return [pipe.recv() for pipe in self._pipes]

    def stop(self) -> None:
        for pipe in self._pipes:
            pipe.send(None)
        for process in self._processes:
            process.join()
