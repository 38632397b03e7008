"""Shows that time grows linearly with the number of small tensors."""

import numpy as np

import sparsesync
from timing import Timings

COUNTS = (2_000, 20_000, 200_000)
ROUNDS = 5


def seconds_per_version(count: int) -> float:
    trainer = np.random.default_rng(0).integers(1 << 16, size=(count, 256), dtype=np.uint16)
    worker = trainer.copy()
    weights, live = ({f"w{i}": row for i, row in enumerate(rows)} for rows in (trainer, worker))
    store = sparsesync.open_store("memory://many")
    publisher, subscriber = (
        sparsesync.Publisher(store, threads=1),
        sparsesync.Subscriber(store, live, threads=1),
    )
    timings = Timings()
    for step in range(ROUNDS + 1):
        trainer[:, step::100] += 1
        with timings.measure("delta" if step else "anchor"):
            publisher.publish(weights)
            subscriber.sync()
    if not np.array_equal(trainer, worker):
        raise SystemExit("the worker's bits differ")
    return timings.seconds("delta")


def main() -> None:
    print(f"{'tensors':>8} {'ms from publish to commit':>26} {'us per tensor':>14}")
    for count in COUNTS:
        seconds = seconds_per_version(count)
        print(f"{count:>8} {1e3 * seconds:>26.0f} {1e6 * seconds / count:>14.1f}")


if __name__ == "__main__":
    main()
