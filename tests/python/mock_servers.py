"""vLLM's and SGLang's routes as we read them, around the toy engine. They prove only our own side.

The vLLM one runs the plug-in's real ranks.
"""

import contextlib
import json
import urllib.parse
from pathlib import Path

import safetensors.torch

import sparsesync
from mocks import http_server
from sparsesync.torch import traced
from sparsesync.vllm._rank import Rank, Wanted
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


class MockVllm(MockServer):
    def __init__(self, store, kind=Engine, size=2, **traits):
        self._store, self._traits = store, traits
        self.is_asleep = False
        super().__init__(kind, size)

    def restart(self):
        super().restart()
        targets = [traced(engine, engine.load_weights) for engine in self.engines]
        self.ranks = [Rank(sparsesync.Subscriber(self._store, t), **self._traits) for t in targets]

    def collective_rpc(self, method, args):
        asked = json.loads(*args)
        return {"results": [rank.status(Wanted(**asked) if asked else None) for rank in self.ranks]}

    def is_sleeping(self):
        return {"is_sleeping": self.is_asleep}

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
