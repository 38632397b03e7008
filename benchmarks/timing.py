"""Times that can be compared on a noisy machine."""

import statistics
import sys
import time
from collections import defaultdict

from data import Weights, are_equal


class Timings:
    """Rounds time every side in turn, and a ratio is the median of the rounds' own ratios."""

    def __init__(self) -> None:
        self._seconds = defaultdict(list)

    def run(self, label, call, *arguments, **options):
        start = time.perf_counter()
        result = call(*arguments, **options)
        self._seconds[label].append(time.perf_counter() - start)
        return result

    def seconds(self, label) -> float:
        return statistics.median(self._seconds[label])

    def speedup(self, label, other) -> float:
        """How many times as fast as `other` it is."""
        rounds = zip(self._seconds[other], self._seconds[label], strict=True)
        return statistics.median(slow / fast for slow, fast in rounds)


def require_equal(found: Weights, wanted: Weights, what: str) -> None:
    if not are_equal(found, wanted):
        sys.exit(f"{what} did not give the same bits")
