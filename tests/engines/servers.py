"""Starts a live server on loopback, and calls it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def call(url, route, body=None, key=None):
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json"} | {"Authorization": f"Bearer {key}"}
    request = urllib.request.Request(url + route, data, headers)
    with urllib.request.urlopen(request, timeout=300) as answer:
        text = answer.read()
        return json.loads(text) if text.startswith((b"{", b"[")) else text


@contextlib.contextmanager
def running(words, environment, is_up):
    """Until the end of the block, from the first time that `is_up` raises no OSError."""
    server = subprocess.Popen(words, env=os.environ | environment, start_new_session=True)
    try:
        end = time.monotonic() + 600
        while True:
            assert server.poll() is None
            assert time.monotonic() < end
            with contextlib.suppress(OSError):
                is_up()
                break
            time.sleep(0.5)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def status_of(store, url, engine):
    """The row that `sparsesync status` has for the server."""
    words = ["status", store, url, f"--engine={engine}", "--timeout=60", "--max-age=1e6", "--json"]
    done = subprocess.run([sys.executable, "-m", "sparsesync", *words], stdout=subprocess.PIPE)
    return json.loads(done.stdout)["servers"][0]
