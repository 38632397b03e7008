"""A live server of the makers' vLLM, with real replicas that load a model but cannot generate."""

import contextlib
import importlib.metadata
import json
import sys
from pathlib import Path

import pytest

import sparsesync
from servers import call, free_port, running, status_of

HERE = Path(__file__).parent


@contextlib.contextmanager
def serving(checkpoint, store, *options):
    url = f"http://127.0.0.1:{(port := free_port())}"
    words = [Path(sys.executable).with_name("vllm"), "serve", checkpoint, *options]
    # In FP16 every update goes through the loader, where a test can make it fail.
    words += ["--host=127.0.0.1", f"--port={port}", "--enforce-eager", "--dtype=float16"]
    words += ["--no-enable-prefix-caching"]  # Its workers have no KV cache.
    words += ["--weight-transfer-config", '{"backend": "sparsesync"}']
    words += ["--additional-config", json.dumps({"sparsesync": {"store": str(store)}})]
    environment = {
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": f"{HERE}:{HERE / 'vllm_site'}",
        "VLLM_SERVER_DEV_MODE": "1",
    }
    with running(words, environment, lambda: call(url, "/health")):
        yield url


def bits_of_replicas(url, folder):
    call(url, "/collective_rpc", {"method": "write_bits", "args": [str(folder)]})
    return [json.loads(path.read_text()) for path in sorted(folder.iterdir())]


def assert_state(url, label, is_paused):
    assert call(url, "/is_paused")["is_paused"] == is_paused
    if not importlib.metadata.version("vllm").startswith("0.24"):  # That has no label.
        assert call(url, "/weight_info")["weight_version"] == label


def test_a_failure_on_one_replica_of_a_dense_model_keeps_the_server_paused(chains, tmp_path):
    chain = chains / "dense"
    with serving(chain / "step-3", chain / "store") as url:
        [cold] = bits_of_replicas(url, tmp_path)
    options = "--data-parallel-size=2", "--api-server-count=1", "--load-format=dummy"
    with serving(chain / "step-0", chain / "store", *options) as url:
        follower = sparsesync.Follower(chain / "store", [url])
        follower.sync(version=1, timeout=300)
        assert_state(url, "1", False)

        call(url, "/collective_rpc", {"method": "break_loader", "args": ["1"]})
        with pytest.raises(sparsesync.StoreError, match=r"device has failed.*stays paused"):
            follower.sync(version=2, timeout=300)
        first, second = bits_of_replicas(url, tmp_path)
        assert first != second
        assert_state(url, "unverified", True)
        assert not follower.ready
        row = status_of(chain / "store", url, "vllm")
        assert (row["version"], row["paused"]) == (None, True)
        assert "device has failed" in row["error"]

        sparsesync.Follower(chain / "store", [url]).sync(version=2, timeout=300)
        assert_state(url, "2", False)
        row = status_of(chain / "store", url, "vllm")
        assert (row["version"], row["lag"], row["problem"]) == (2, 1, None)

        call(url, "/pause?mode=keep", {})
        follower.sync(version=3, timeout=300)
        assert_state(url, "3", True)
        assert bits_of_replicas(url, tmp_path) == [cold, cold]
