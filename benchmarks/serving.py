import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def serving(folder: str, host: str = "127.0.0.1", token: str = "") -> Iterator[str]:
    """Yields the URL of `sparsesync serve`."""
    os.makedirs(os.path.join(folder, "manifests"))
    words = [sys.executable, "-m", "sparsesync", "serve", folder, "--listen", f"{host}:0", "--json"]
    environment = os.environ | {"SPARSESYNC_TOKEN": token}
    with subprocess.Popen(words, stdout=subprocess.PIPE, env=environment) as server:
        try:
            yield json.loads(server.stdout.readline())["url"]
        finally:
            server.terminate()
