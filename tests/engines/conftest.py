import os

import pytest

# No test may report usage, or look for this host's address on a network.
os.environ |= {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "no_proxy": "127.0.0.1",
}


@pytest.fixture(scope="session")
def chains(tmp_path_factory):
    """A folder for each kind of model, with its checkpoints and their stream."""
    from chains import make_chains

    make_chains(folder := tmp_path_factory.mktemp("chains"))
    return folder
