"""The ranks of a script, as processes that share its imports. Those take most of a rank's time."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from helpers import wait_until


class Outcome(NamedTuple):
    status: int | None  # None if it was still running when another rank failed.
    output: str
    errors: str


def run_ranks(script, folder, count, *arguments):
    """Runs a script that calls fork_ranks, until all of its ranks have ended or one has failed."""
    words = [sys.executable, Path(__file__).with_name(script), folder, *arguments]
    with subprocess.Popen([*map(str, words)], start_new_session=True) as parent:
        try:
            wait_until(lambda: parent.poll() is not None, 600)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)
    assert parent.returncode == 0
    return [
        Outcome(status_of(folder, n), *((folder / f"{n}.{fd}").read_text() for fd in (1, 2)))
        for n in range(count)
    ]


def status_of(folder, rank):
    path = folder / f"{rank}.status"
    return int(path.read_text()) if path.exists() else None


def fork_ranks(folder, count):
    """Returns in each rank, which later ends as any script does. It must come before any thread."""
    ranks = {}
    for rank in range(count):
        with (folder / f"{rank}.1").open("w") as output, (folder / f"{rank}.2").open("w") as errors:
            if (pid := os.fork()) == 0:
                os.dup2(output.fileno(), 1)
                os.dup2(errors.fileno(), 2)
                return rank
        ranks[pid] = rank
    for _ in ranks:
        pid, status = os.wait()
        (folder / "draft").write_text(str(code := os.waitstatus_to_exitcode(status)))
        (folder / "draft").rename(folder / f"{ranks[pid]}.status")
        if code > 0:
            break  # The others might wait for it for ever.
    os._exit(0)
