"""Times that can be compared on a noisy machine."""

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any


class Timings:
    """Rounds time every side in turn, and a ratio is the median of the rounds' own ratios."""

    def __init__(self, wait: Callable[[], None] = lambda: None) -> None:
        """`wait` returns once queued work is done. It comes before each look at the clock."""
        self._wait = wait
        self._seconds: dict[Hashable, list[float]] = defaultdict(list)

    @contextlib.contextmanager
    def measure(self, label: Hashable) -> Iterator[None]:
        self._wait()
        start = time.perf_counter()
        yield
        self._wait()
        self.record(label, time.perf_counter() - start)

    def record(self, label: Hashable, seconds: float) -> None:
        self._seconds[label].append(seconds)

    def run(
        self, label: Hashable, call: Callable[..., Any], *arguments: Any, **options: Any
    ) -> Any:
        with self.measure(label):
            return call(*arguments, **options)

    def add_up(self, label: Hashable, *parts: Hashable) -> None:
        """Gives `label` each round's sum of the parts."""
        rounds = zip(*(self._seconds[part] for part in parts), strict=True)
        self._seconds[label] = list(map(sum, rounds))

    def seconds(self, label: Hashable) -> float:
        return statistics.median(self._seconds[label])

    def speedup(self, label: Hashable, other: Hashable) -> float:
        """How many times as fast as `other` it is."""
        rounds = zip(self._seconds[other], self._seconds[label], strict=True)
        return statistics.median(slow / fast for slow, fast in rounds)
