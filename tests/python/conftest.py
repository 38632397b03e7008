import gc
import os
import secrets
import socket
import subprocess

import hypothesis
import pytest

import services
from basic_fixtures import device, store  # noqa: F401
from fleets import site  # noqa: F401
from helpers import COMMAND
from mocks import Link

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# No test may find the developer's credentials or cluster, or reach past loopback.
for name in list(os.environ):
    if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "RAY_", "SPARSESYNC_TOKEN")):
        del os.environ[name]
# A client without keys asks its host's metadata service. Here that is a port that we keep closed.
NOWHERE = socket.socket()
NOWHERE.bind(("127.0.0.1", 0))
nowhere = "{}:{}".format(*NOWHERE.getsockname())
os.environ |= {
    "AWS_METADATA_ENDPOINT": f"http://{nowhere}",
    "AZURE_MSI_ENDPOINT": f"http://{nowhere}",
    "GCE_METADATA_HOST": nowhere,
    "GCE_METADATA_IP": nowhere,
    "AWS_CONFIG_FILE": "/nonexistent",
    "AWS_SHARED_CREDENTIALS_FILE": "/nonexistent",
    "AWS_EC2_METADATA_DISABLED": "true",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    # On tensors this small, a second thread of PyTorch's only spins.
    "OMP_NUM_THREADS": "1",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # At their usual priority, Ray's workers starve beside a build.
    "RAY_worker_niceness": "0",
    "no_proxy": "127.0.0.1",
}


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if "s3" in item.fixturenames:
            item.add_marker("slow")  # SeaweedFS takes no write in its first 15 seconds.
    # An idle Ray still computes, so it is started as late as can be.
    items.sort(key=lambda item: item.get_closest_marker("ray") is not None)


@pytest.fixture(scope="module", autouse=True)
def _freeze_imports():
    """Each trace of a loader collects garbage, and would go through all of PyTorch's objects."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Or extensions report their objects as leaked.


@pytest.fixture
def start():
    """Starts the command in the background, and kills it at the end of the test."""
    processes = []

    def start_command(*words, **options):
        processes.append(subprocess.Popen([*COMMAND, *map(str, words)], text=True, **options))
        return processes[-1]

    yield start_command
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def serve(tmp_path):
    servers = []

    def start_server(*words, **options):
        servers.append(services.Served(tmp_path / f"serve-{len(servers)}.log", *words, **options))
        return servers[-1]

    yield start_server
    for server in servers:
        server.kill()


@pytest.fixture
def link_to():
    links = []

    def make_link(server):
        links.append(Link(server.port))
        return links[-1]

    yield make_link
    for link in links:
        link.close()


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with services.seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as options:
        yield options


@pytest.fixture(scope="session")
def ray_address(tmp_path_factory):
    with services.ray_cluster(tmp_path_factory.mktemp("ray")) as address:
        yield address
