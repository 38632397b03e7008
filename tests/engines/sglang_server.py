"""A live SGLang server on the CPU, started with the command in docs/sglang.md."""

import contextlib
import json
import shlex
import sys
import time
from pathlib import Path

from servers import call, free_port, running

sys.path.append(str(Path(__file__).parents[1] / "python"))
from pages import examples_in, lines_of

KEYS = {"USER_KEY": "for-users", "ADMIN_KEY": "for-admins"}
PROMPT = [number % 249 + 1 for number in range(60)]
ON_THE_CPU = (
    "--host 127.0.0.1 --device cpu --attention-backend torch_native --sampling-backend pytorch "
    "--grammar-backend none --disable-overlap-schedule --max-total-tokens 2048 "
    "--max-running-requests 4 --skip-server-warmup --log-level-http warning"
)
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(Path(__file__).with_name("sglang_site")),
    "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_NCCL_SO_PATH": "none",  # It would use the NCCL that comes with PyTorch.
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
}


class Server:
    def __init__(self, url):
        self.url = url

    def call(self, route, body=None):
        return call(self.url, route, body, KEYS["USER_KEY"])

    def order(self, route, **body):
        return call(self.url, route, body, KEYS["ADMIN_KEY"])

    def label(self):
        return self.call("/model_info")["weight_version"]

    def generate(self, tokens, prompt=(7,), **more):
        sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling} | more
        return self.call("/generate", body)["meta_info"]

    def start_a_request(self, pool):
        running = pool.submit(self.generate, 500)
        while not any(load["num_running_reqs"] for load in self.call("/v1/loads")["loads"]):
            assert not running.done()
            time.sleep(0.01)
        return running

    def next_token(self):
        """Its whole distribution, and how much of the prompt came from the cache."""
        found = self.generate(1, PROMPT, return_logprob=True, top_logprobs_num=250)
        (distribution,) = found["output_top_logprobs"]
        assert len(distribution) == 250
        return distribution, found["cached_tokens"]

    def ranks(self, **payload):
        """See sglang_site/sglang_probe.py."""
        answer = self.order(
            "/plugin_weight_update", handler="probe", payload=payload, flush_cache=False
        )
        return json.loads(answer["message"])


@contextlib.contextmanager
def serving(checkpoint, options="", **environment):
    server = Server(f"http://127.0.0.1:{(port := free_port())}")
    (line,) = lines_of(examples_in("sglang")[0])
    line = line.replace("30000", str(port)).replace("Qwen/Qwen3-8B", shlex.quote(str(checkpoint)))
    words = ["bash", "-c", f'PATH="$0:$PATH" {line} {ON_THE_CPU} {options}']
    with running(
        [*words, Path(sys.executable).parent], KEYS | ENVIRONMENT | environment, server.label
    ):
        yield server
