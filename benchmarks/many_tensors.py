"""What each of many small tensors costs, when all of them change and when only one does."""

import sys

import numpy as np
import torch

import sparsesync
from timing import Timings

COUNTS = (10_000, 100_000)
ROUNDS = 7
STAGES = ("publish", "prepare", "commit", "copy")


class Model:
    def __init__(self, count: int, library: str) -> None:
        self.trainer = np.random.default_rng(0).integers(1 << 15, size=(count, 256), dtype=np.int16)
        self.worker, self.other = self.trainer.copy(), self.trainer.copy()
        wrap = torch.from_numpy if library == "torch" else np.asarray
        self.weights, live, self.copied = (
            {f"w{i}": wrap(row) for i, row in enumerate(rows)}
            for rows in (self.trainer, self.worker, self.other)
        )
        self.copy = self.copy_tensors if library == "torch" else self.copy_arrays
        store = sparsesync.open_store(f"memory://{library}-{count}")
        self.publisher = sparsesync.Publisher(store, threads=1)
        self.subscriber = sparsesync.Subscriber(store, live, threads=1)
        self.publisher.publish(self.weights)
        self.subscriber.sync()

    def copy_arrays(self) -> None:
        for name, array in self.copied.items():
            array[...] = self.weights[name]

    def copy_tensors(self) -> None:
        for name, tensor in self.copied.items():
            tensor.copy_(self.weights[name])

    def step(self, rows: slice, timings: Timings, *label: object) -> None:
        self.trainer[rows, ::100] += 1
        timings.run(("publish", *label), self.publisher.publish, self.weights)
        update = timings.run(("prepare", *label), self.subscriber.prepare)
        timings.run(("commit", *label), update.commit)
        timings.run(("copy", *label), self.copy)
        if not np.array_equal(self.trainer, self.worker):
            sys.exit("the worker's bits differ")


def main() -> None:
    torch.set_num_threads(1)
    print(f"{'ms for':<36}", *(f"{stage:>9}" for stage in STAGES), "copy over commit")
    for library in ("numpy", "torch"):
        models = {count: Model(count, library) for count in COUNTS}
        for changing, rows in (("all", slice(None)), ("one", slice(1))):
            timings = Timings()
            for _ in range(ROUNDS):
                for count, model in models.items():
                    model.step(rows, timings, count)
            for count in COUNTS:
                times = (f"{1e3 * timings.seconds((stage, count)):>9.1f}" for stage in STAGES)
                gain = timings.speedup(("commit", count), ("copy", count))
                print(
                    f"{f'{count} of {library}, {changing} changed':<36}", *times, f"{gain:>16.2f}"
                )
            growth = (timings.speedup(*((stage, count) for count in COUNTS)) for stage in STAGES)
            print(f"{'  ten times the tensors, times':<36}", *(f"{one:>9.1f}" for one in growth))


if __name__ == "__main__":
    main()
