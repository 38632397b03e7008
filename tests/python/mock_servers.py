"""vLLM's and SGLang's routes as we read them, around the toy engine. They prove only our own side.

Their ranks are real ones.
"""

import contextlib
import json
import urllib.parse
from pathlib import Path
from types import SimpleNamespace

import safetensors.torch

import sparsesync
from mocks import http_server
from sparsesync.adapters import EngineRank
from sparsesync.torch import traced
from sparsesync.vllm._worker import WorkerRank, add_hooks
from toy_engine import Engine, cold, make_checkpoint


class Refusal(Exception):
    """Its argument is the status."""


def make_rank(store, engine):
    target = traced(engine, engine.load_weights)
    return EngineRank(lambda: sparsesync.Subscriber(store, target))


class MockServer:
    def __init__(self, store, kind, size):
        self.store, self.kind, self.size = store, kind, size
        self.routes = []
        self.faults = {}  # From a route to what answers in its place.
        self.key = None
        self.restart()

    def restart(self):
        self.engines = [cold(self.kind, make_checkpoint(9), n, self.size) for n in range(self.size)]
        self.paused, self.label, self._prefix_cache = False, "default", None

    def generate(self):
        assert not self.paused
        self._prefix_cache = self._prefix_cache or [engine() for engine in self.engines]
        return self._prefix_cache

    def would_generate(self, checkpoint):
        return [cold(self.kind, checkpoint, rank, self.size)() for rank in range(self.size)]

    def key_for(self, route):
        return self.key

    def handle(self, request):
        url = urllib.parse.urlsplit(request.path)
        text = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        route, arguments = url.path[1:], json.loads(text or "{}")
        self.routes.append(route)
        if self.key_for(route) and request.headers["Authorization"] != (
            f"Bearer {self.key_for(route)}"
        ):
            status, answer = 401, {}
        elif route in self.faults:
            status, answer = self.faults[route]()
        elif hasattr(self, route):
            query = dict(urllib.parse.parse_qsl(url.query))
            try:
                status, answer = 200, getattr(self, route)(**query, **arguments) or {}
            except Refusal as refusal:
                status, answer = refusal.args[0], {}
        else:
            status, answer = 404, {}
        request.answer(status, json.dumps(answer).encode())

    @contextlib.contextmanager
    def running(self):
        with http_server(self.handle) as self.url:
            yield self


class MockWorker:
    def __init__(self, store, engine):
        self._engine = engine
        self.weight_transfer_engine = SimpleNamespace(rank=WorkerRank(make_rank(store, engine)))
        add_hooks(f"{__name__}.MockWorker")

    def sleep(self, level=1):
        if level == 2:
            self._engine.last.weight.zero_()

    def discard(self, tags):
        pass

    def wake_up(self, tags=None):
        pass

    def reload_weights(self):
        self._engine.load_weights(make_checkpoint(8).items())


class MockVllm(MockServer):
    release, replicas = "0.36.0", 1  # Only the first replica is here, since only it answers.

    def __init__(self, store, kind=Engine, size=2):
        super().__init__(store, kind, size)

    def restart(self):
        super().restart()
        self.workers = [MockWorker(self.store, engine) for engine in self.engines]
        self.ranks = [worker.weight_transfer_engine.rank for worker in self.workers]

    def version(self):
        return {"version": self.release}

    def get_world_size(self, include_dp):
        return {"world_size": self.size * self.replicas}

    def collective_rpc(self, method, args):
        return {"results": [getattr(worker, method)(*args) for worker in self.workers]}

    def is_paused(self):
        return {"is_paused": self.paused}

    def pause(self, mode, clear_cache):
        self.paused, self.mode = True, mode

    def start_weight_update(self):
        for rank in self.ranks:
            assert not rank.ask()["is_updating"]
            rank.ask(is_updating=True)

    def update_weights(self, update_info):
        assert self.paused
        for rank in self.ranks:
            rank.commit(**update_info)

    def finish_weight_update(self):
        for rank in self.ranks:
            rank.ask(is_updating=False)

    def reset_encoder_cache(self):
        pass

    def reset_prefix_cache(self, **_):
        self._prefix_cache = None
        return {"success": True}

    def update_weight_version(self, new_version):
        self.label = new_version

    def resume(self):
        self.paused = False


class MockSglang(MockServer):
    """Without a store it has no plug-in."""

    release, admin_key = "1.0.1", None

    def __init__(self, store=None, kind=Engine, size=1):
        self.settings = {}
        super().__init__(store, kind, size)

    def restart(self):
        super().restart()
        self.ranks = [make_rank(self.store, engine) for engine in self.engines]

    def key_for(self, route):
        return self.key if route in ("server_info", "ready") else self.admin_key

    def server_info(self):
        state = {"weight_version": self.label} | ({"sparsesync": True} if self.store else {})
        facts = {"version": self.release, "tp_size": self.size, "internal_states": [state]}
        return facts | self.settings

    def ready(self):
        if self.paused:
            raise Refusal(503)

    def plugin_weight_update(self, handler, payload, flush_cache):
        asked = self.ranks if "request" in payload else []
        ranks = [json.loads(rank.answer(payload["request"])) for rank in asked]
        return {"message": json.dumps({"ranks": ranks, "is_paused": self.paused})}

    def pause_generation(self, mode):
        self.paused, self.mode = True, mode

    def abort_request(self, abort_all):
        assert self.paused

    def update_weights_from_disk(self, model_path, load_format, flush_cache):
        assert (self.paused, load_format) == (True, "auto")
        (file,) = Path(model_path).glob("*.safetensors")
        for engine in self.engines:
            engine.load_weights(safetensors.torch.load(file.read_bytes()).items())

    def weights_checker(self, action):
        return {"ranks": [{"per_gpu_checksum": str(engine())} for engine in self.engines]}

    def flush_cache(self):
        self._prefix_cache = None

    def update_weight_version(self, new_version, abort_all_requests):
        self.label = new_version

    def continue_generation(self, torch_empty_cache):
        self.paused = False
