"""A live vLLM server and the follower.

It needs a vLLM that can serve on this machine, with sparsesync beside it. SPARSESYNC_VLLM names
its `vllm` command.
"""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import sparsesync
from servers import call, free_port, running

VLLM = os.environ.get("SPARSESYNC_VLLM")
pytestmark = pytest.mark.skipif(not VLLM, reason="SPARSESYNC_VLLM names no vLLM that can serve")
PROMPT = [number % 249 + 1 for number in range(300)]  # Longer than a block of the prefix cache.


@contextlib.contextmanager
def serving(checkpoint, option, store=None):
    url = f"http://127.0.0.1:{(port := free_port())}"
    words = [VLLM, "serve", checkpoint, "--host=127.0.0.1", f"--port={port}", "--enforce-eager"]
    words += [option, "--max-logprobs=250", "--enable-prefix-caching"]
    words += ["--enable-prompt-tokens-details", "--kv-cache-memory-bytes=67108864"]
    words += ["--gpu-memory-utilization=0.2"]
    if store:
        words += ["--weight-transfer-config", '{"backend": "sparsesync"}']
        words += ["--additional-config", json.dumps({"sparsesync": {"store": str(store)}})]
    environment = {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
    }
    with running(words, environment, lambda: call(url, "/health")):
        yield url


def ask(url):
    """The whole distribution of the next token, and how much of the prompt came from the cache."""
    body = {"prompt": PROMPT, "max_tokens": 1, "logprobs": 250, "return_tokens_as_token_ids": True}
    answer = call(url, "/v1/completions", body)
    (distribution,) = answer["choices"][0]["logprobs"]["top_logprobs"]
    assert len(distribution) == 250
    return distribution, (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        ("dense", "--dtype=bfloat16"),
        ("moe", "--dtype=bfloat16"),
        ("dense", "--dtype=float32"),  # Every tensor is cast, and on a CPU repacked too.
        ("dense", "--tensor-parallel-size=2"),
    ],
)
def test_the_logits_equal_a_cold_loads_and_no_cached_prefix_outlives_an_update(
    chains, kind, option
):
    chain, outputs = chains / kind, []
    with serving(chain / "step-0", option, chain / "store") as url, ThreadPoolExecutor() as pool:
        follower = sparsesync.Follower(chain / "store", [url])
        ask(url)
        long = {"prompt": [1], "max_tokens": 500, "ignore_eos": True}
        request = pool.submit(call, url, "/v1/completions", long)
        for version in range(4):
            assert follower.ready == (version > 0)
            follower.sync(version=version, timeout=300)
            assert call(url, "/weight_info") == {"weight_version": str(version)}
            if version == 2:
                assert request.result()["usage"]["completion_tokens"] == 500
            distribution, cached = ask(url)
            assert cached == 0 < ask(url)[1]
            assert distribution not in outputs
            outputs.append(distribution)
    with serving(chain / "step-3", option) as url:
        assert outputs[-1] == ask(url)[0]
