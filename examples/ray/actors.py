"""One trainer actor feeds several rollout actors through Ray's object store.

Workers never write to a store, so the driver asks them which version they hold.
"""

import argparse
import sys
import uuid

import ray
import torch

import sparsesync


def make_model(seed: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    layers = (torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256))
    return torch.nn.Sequential(*layers)


@ray.remote(num_cpus=0)
class Trainer:
    def __init__(self, store: str) -> None:
        self.model = make_model(seed=0)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=3e-7)
        self.publisher = sparsesync.Publisher(store, dtype=torch.bfloat16, keep=8)

    def step(self) -> sparsesync.Report:
        inputs = torch.randn(32, 256)
        self.optimizer.zero_grad()
        torch.nn.functional.mse_loss(self.model(inputs), inputs).backward()
        self.optimizer.step()
        return self.publisher.publish(self.model)


@ray.remote(num_cpus=0)
class Rollout:
    def __init__(self, store: str, seed: int) -> None:
        self.model = make_model(seed).bfloat16()
        self.subscriber = sparsesync.Subscriber(store, self.model)

    def sync(self, version: int) -> str:
        self.subscriber.sync(version=version, timeout=120)
        return sparsesync.digest(self.model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()

    ray.init()
    name = f"example-{uuid.uuid4().hex}"
    trainer = Trainer.remote(f"ray://{name}")
    rollouts = [Rollout.remote(f"ray://{name}", seed + 1) for seed in range(options.workers)]
    for _ in range(options.steps + 1):
        report = ray.get(trainer.step.remote())
        digests = ray.get([rollout.sync.remote(report.version) for rollout in rollouts])
        if set(digests) != {report.digest}:
            sys.exit(f"a worker does not hold version {report.version}")
        print(f"version {report.version}: {report.bytes:>7} bytes, {len(digests)} workers equal")
    # The stream would outlive this job.
    ray.kill(ray.get_actor(name, namespace="sparsesync"))


if __name__ == "__main__":
    main()
