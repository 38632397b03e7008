"""Every method on a large BF16 model of which 1% changes, beside the machine's limits."""

import itertools

import sparsesync
from baselines import RECIPES
from data import Weights, copy_into, count_bytes, require_equal, training_step
from limits import Reader
from methods import DENSE, OURS, PATCH_FROM, SLICEABLE, Contest
from timing import Timings

THREADS = (1, 2)
READ_ONE, READ_TWO = "read one copy", "read two copies"


class Worker:
    """A stream of the two versions, and a subscriber that goes from one to the other."""

    def __init__(self, old: Weights, new: Weights, live: Weights) -> None:
        self._old, self._new, self._live = old, new, live
        self._store = sparsesync.open_store(f"memory://benchmark-{id(self)}")
        with sparsesync.Publisher(self._store) as publisher:
            publisher.publish(old)
            publisher.publish(new)

    def run_round(self, timings: Timings, threads: int, *label: int) -> None:
        copy_into(self._live, self._old)
        subscriber = sparsesync.Subscriber(self._store, self._live, threads=threads)
        subscriber.sync(version=0)
        update = timings.run(("prepare", *label), subscriber.prepare)
        timings.run(("commit", *label), update.commit)
        require_equal(self._live, self._new, "commit")


def measure_growth(contest: Contest, rounds: int) -> dict:
    """How many times as long ten times the tensors take."""
    timings, tenth = Timings(), len(contest.old) // 10
    models = {}
    for count in (tenth, 10 * tenth):
        copies = (contest.old, contest.new, contest.live)
        old, new, live = (dict(itertools.islice(copy.items(), count)) for copy in copies)
        models[count] = old, new, Worker(old, new, live)
    for _ in range(rounds):
        for count, (old, new, worker) in models.items():
            timings.run(("diff", count), sparsesync.diff, old, new)
            worker.run_round(timings, 1, count)
    stages = ("diff", "prepare", "commit")
    return {stage: timings.speedup((stage, tenth), (stage, 10 * tenth)) for stage in stages}


def ratios_of(timings: Timings) -> dict:
    def gain(*label: str) -> float:
        return timings.speedup((*label, 2), (*label, 1))

    diff = (OURS, "encode", 1)
    return {
        "diff over reading two copies": timings.speedup(diff, (READ_TWO, 1)),
        "diff over the fastest recipe": min(
            timings.speedup(diff, (recipe.name, "encode", 1)) for recipe in RECIPES
        ),
        "prepare over reading one copy": timings.speedup(("prepare", 1), (READ_ONE, 1)),
        "commit over a dense copy": timings.speedup(("commit", 1), (DENSE, "apply", 1)),
        "two threads over one: diff": gain(OURS, "encode"),
        **{f"two threads over one: {name}": gain(name) for name in ("prepare", "commit", READ_TWO)},
    }


def measure_speed(model_bytes: int, rounds: int) -> dict:
    contest = Contest(*training_step(model_bytes))
    timings, worker = contest.timings, Worker(contest.old, contest.new, contest.live)
    readers = {READ_ONE: Reader(contest.old), READ_TWO: Reader(contest.old, contest.new)}
    for _, threads in itertools.product(range(rounds), THREADS):
        contest.run_round(threads)
        for name, reader in readers.items():
            timings.run((name, threads), reader.read, threads)
        worker.run_round(timings, threads, threads)
    contest.run_patch_from()
    methods = [OURS, SLICEABLE, *(recipe.name for recipe in RECIPES), DENSE]
    growth = measure_growth(contest, rounds)
    return {
        "model_bytes": count_bytes(contest.old),
        "share_changed": contest.share_changed(),
        "rounds": rounds,
        "methods": [
            contest.row(*row) for row in [*itertools.product(methods, THREADS), (PATCH_FROM, 1)]
        ],
        "stages": [
            {"stage": stage, "threads": threads, "time_s": timings.seconds((stage, threads))}
            for stage, threads in itertools.product(("prepare", "commit", *readers), THREADS)
        ],
        "ratios": ratios_of(timings) | {f"ten times the model: {k}": v for k, v in growth.items()},
    }
