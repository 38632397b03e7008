"""Mock servers with a stream and a follower."""

import contextlib
import json

import pytest
import safetensors.torch

import sparsesync
from mock_servers import MockSglang, MockVllm
from toy_engine import make_checkpoint, stepped

# The last is an SGLang without the plug-in.
ENGINES = ["vllm", "sglang", "mirror"]
PAUSE = {"vllm": "pause", "sglang": "pause_generation", "mirror": "pause_generation"}
RESUME = {"vllm": "resume", "sglang": "continue_generation", "mirror": "continue_generation"}
STATUS = {"vllm": "collective_rpc", "sglang": "plugin_weight_update", "mirror": "server_info"}
each_engine = pytest.mark.parametrize("engine", ENGINES)


def refuse():
    return 500, {"error": "on purpose"}


class Site:
    def __init__(self, engine, servers, store, mirror):
        self.servers, self.store, self.urls = servers, store, [one.url for one in servers]
        self.options = {"engine": engine}
        if engine == "mirror":
            self.options = {"engine": "sglang", "mirror": mirror}
        self.publisher = sparsesync.Publisher(store, split={"mlp.down.weight": (1, 2), "*": 2})
        self.versions = []
        self.follower = self.another_follower()
        self.publish()

    def another_follower(self, **options):
        return sparsesync.Follower(self.store, self.urls, **self.options | options)

    def command(self, *more):
        options = [word for name, value in self.options.items() for word in (f"--{name}", value)]
        return "follow", self.store, *self.urls, *options, *more

    def publish(self):
        self.versions.append(stepped([make_checkpoint(), *self.versions][-1], len(self.versions)))
        self.publisher.publish(self.versions[-1])

    def served(self):
        """By what each server generates, which must agree with its label."""
        return [
            "paused"
            if server.paused
            else server.generate() == server.would_generate(self.versions[int(server.label)])
            and int(server.label)
            for server in self.servers
        ]

    def assert_serves(self, *versions):
        assert json.dumps(self.served()) == json.dumps(versions)  # False must not pass for 0.


@pytest.fixture
def site(store, tmp_path):
    (started := tmp_path / "started").mkdir()
    safetensors.torch.save_file(make_checkpoint(9), started / "model.safetensors")

    def make_server(engine, size):
        if engine == "vllm":
            return MockVllm(store)
        server = MockSglang(store if engine == "sglang" else None, size=size)
        server.settings["model_path"] = str(started)
        return server

    def make_site(engine, count=1, size=2):
        servers = [stack.enter_context(make_server(engine, size).running()) for _ in range(count)]
        return Site(engine, servers, store, tmp_path / "mirror of the 'run'")

    with contextlib.ExitStack() as stack:
        yield make_site
