import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple


class Server(NamedTuple):
    url: str
    pid: int


@contextlib.contextmanager
def serving(
    folder: str, *options: str, host: str = "127.0.0.1", token: str = ""
) -> Iterator[Server]:
    """Runs `sparsesync serve` on a new folder."""
    os.makedirs(folder if "--upstream" in options else os.path.join(folder, "manifests"))
    words = [sys.executable, "-m", "sparsesync", "serve", folder, "--listen", f"{host}:0", "--json"]
    environment = os.environ | {"SPARSESYNC_TOKEN": token}
    with subprocess.Popen([*words, *options], stdout=subprocess.PIPE, env=environment) as server:
        try:
            yield Server(json.loads(server.stdout.readline())["url"], server.pid)
        finally:
            server.terminate()
