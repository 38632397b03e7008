import subprocess

import hypothesis
import pytest

from helpers import COMMAND

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def start():
    """Starts the command in the background, and kills it at the end of the test."""
    processes = []

    def start_command(*words, **options):
        processes.append(subprocess.Popen([*COMMAND, *map(str, words)], text=True, **options))
        return processes[-1]

    yield start_command
    for process in processes:
        process.kill()
        process.wait()
