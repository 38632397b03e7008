"""vLLM's and SGLang's routes as we read them, around the toy engine. They prove only our own side.

The vLLM one runs the plug-in's real ranks.
"""

import contextlib
import json
import urllib.parse
from pathlib import Path
from types import SimpleNamespace

import safetensors.torch

import sparsesync
from mocks import http_server
from sparsesync.torch import traced
from sparsesync.vllm._rank import Rank, Wanted
from sparsesync.vllm._worker import add_hooks
from toy_engine import Engine, cold, make_checkpoint


class MockServer:
    def __init__(self, kind, size):
        self.kind, self.size = kind, size
        self.routes = []
        self.faults = {}  # From a route to what answers in its place.
        self.key = None
        self.restart()

    def restart(self):
        self.engines = [cold(self.kind, make_checkpoint(9), n, self.size) for n in range(self.size)]
        self.is_paused, self.label, self._prefix_cache = False, "default", None

    def generate(self):
        assert not self.is_paused
        self._prefix_cache = self._prefix_cache or [engine() for engine in self.engines]
        return self._prefix_cache

    def would_generate(self, checkpoint):
        return [cold(self.kind, checkpoint, rank, self.size)() for rank in range(self.size)]

    def handle(self, request):
        url = urllib.parse.urlsplit(request.path)
        text = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        route, arguments = url.path[1:], json.loads(text or "{}")
        self.routes.append(route)
        if self.key and request.headers["Authorization"] != f"Bearer {self.key}":
            status, answer = 401, {}
        elif route in self.faults:
            status, answer = self.faults[route]()
        elif hasattr(self, route):
            query = dict(urllib.parse.parse_qsl(url.query))
            status, answer = 200, getattr(self, route)(**query, **arguments) or {}
        else:
            status, answer = 404, {}
        request.answer(status, json.dumps(answer).encode())

    @contextlib.contextmanager
    def running(self):
        with http_server(self.handle) as self.url:
            yield self


class MockWorker:
    def __init__(self, store, engine):
        self._engine, target = engine, traced(engine, engine.load_weights)
        rank = Rank(lambda: sparsesync.Subscriber(store, target))
        self.weight_transfer_engine = SimpleNamespace(rank=rank)
        add_hooks(f"{__name__}.MockWorker")

    def sleep(self, level=1):
        if level == 2:
            self._engine.last.weight.zero_()

    def wake_up(self, tags=None):
        pass

    def reload_weights(self):
        self._engine.load_weights(make_checkpoint(8).items())


class MockVllm(MockServer):
    def __init__(self, store, kind=Engine, size=2):
        self._store = store
        super().__init__(kind, size)

    def restart(self):
        super().restart()
        self.workers = [MockWorker(self._store, engine) for engine in self.engines]
        self.ranks = [worker.weight_transfer_engine.rank for worker in self.workers]

    def collective_rpc(self, method, args):
        return {"results": [getattr(worker, method)(*args) for worker in self.workers]}

    def pause(self, mode, clear_cache):
        self.is_paused, self.mode = True, mode

    def start_weight_update(self):
        for rank in self.ranks:
            assert not rank.is_updating
            rank.is_updating = True

    def update_weights(self, update_info):
        assert self.is_paused
        raises = update_info.pop("raises")
        for rank in self.ranks:
            rank.commit(Wanted(**update_info), raises=raises)

    def finish_weight_update(self, weight_version=None):
        self.label = weight_version or self.label
        for rank in self.ranks:
            rank.is_updating = False

    def reset_prefix_cache(self, **_):
        self._prefix_cache = None
        return {"success": True}

    def resume(self):
        self.is_paused = False


class MockSglang(MockServer):
    def __init__(self, kind=Engine):
        super().__init__(kind, 1)

    def model_info(self):
        return {"weight_version": self.label}

    def pause_generation(self, mode):
        self.is_paused, self.mode = True, mode

    def update_weights_from_disk(self, model_path, weight_version, flush_cache):
        assert self.is_paused
        (file,) = Path(model_path).glob("*.safetensors")
        self.engines[0].load_weights(safetensors.torch.load(file.read_bytes()).items())
        self.label = weight_version
        self._prefix_cache = None if flush_cache else self._prefix_cache
        return {"success": True, "message": ""}

    def continue_generation(self):
        self.is_paused = False
