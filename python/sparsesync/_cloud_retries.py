"""Keeps a request to an object store going through throttling, silence and passing faults."""

import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")

_PATIENCE_SECONDS = 120
_LONGEST_PAUSE_SECONDS = 8
_SILENT = re.compile("TimedOut|operation timed out")
# S3 answers 400 to a slow upload, and 409 to two creates of which neither has won yet.
_REFUSED_FOR_NOW = re.compile(
    r"status code: (408|429|500|502|503|504)|<Code>(RequestTimeout|ConditionalRequestConflict)<"
    "|IncompleteMessage|ConnectionReset|BrokenPipe"
)
# A service that is not there is a mistake, and the caller should hear of it at once.
_UNREACHABLE = re.compile(r"kind: Connect\b|Connect,|/latest/api/token|/computeMetadata/|/oauth2/")


def is_passing(error: Exception) -> bool:
    text = str(error)
    return not _UNREACHABLE.search(text) and bool(
        _SILENT.search(text) or _REFUSED_FOR_NOW.search(text)
    )


def persist(request: Callable[[int], _Result]) -> _Result:
    """`request` is told how many of its tries have timed out, so that it can allow more time."""
    end, silences, pause = None, 0, 0.5
    while True:
        try:
            return request(silences)
        except Exception as error:
            end = end or time.monotonic() + _PATIENCE_SECONDS
            if not is_passing(error) or time.monotonic() > end:
                raise
            silences += bool(_SILENT.search(str(error)))
        time.sleep(random.uniform(pause / 2, pause))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
