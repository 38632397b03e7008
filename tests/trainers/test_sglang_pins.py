"""Live servers of the SGLang releases that verl and slime pin."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "engines"))
import sparsesync
from chains import make_chain
from sglang_server import ENVIRONMENT, KEYS, serving


@pytest.mark.parametrize(
    ("release", "kind", "size"), [("0.5.12", "moe", 2), ("0.5.15", "dense", 1)]
)
def test_deltas_give_a_cold_servers_outputs(release, kind, size, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSESYNC_SERVER_KEY", KEYS["USER_KEY"])
    monkeypatch.setenv("SPARSESYNC_ADMIN_KEY", KEYS["ADMIN_KEY"])
    make_chain(kind, tmp_path)
    store, options, held = tmp_path / "cut-store", f"--tp-size {size}", []
    settings = {
        "PYTHONPATH": f"{ENVIRONMENT['PYTHONPATH']}:{sys.prefix}/sglang-{release}",
        "SGLANG_CPU_OMP_THREADS_BIND": "|".join(map(str, range(size))),
        "SGLANG_PLUGINS": "sparsesync",
    }
    with (
        serving(tmp_path / "step-0", f"{options} --load-format dummy", **settings) as server,
        ThreadPoolExecutor() as pool,
    ):
        assert server.call("/server_info")["version"] == release
        with pytest.raises(OSError, match=r"40[13]"):
            server.call("/plugin_weight_update", {"payload": {}})
        with pytest.raises(sparsesync.UnsupportedError, match="--in-flight abort"):
            sparsesync.Follower(store, [server.url], engine="sglang").sync()
        follower = sparsesync.Follower(
            store, [server.url], engine="sglang", in_flight="abort", base=tmp_path / "step-0"
        )
        for version in range(4):
            running = server.start_a_request(pool) if version else None
            follower.sync(version=version, timeout=300)
            assert not running or running.result()["finish_reason"]["type"] == "abort"
            distribution, cached = server.next_token()
            assert cached == 0 < server.next_token()[1]
            assert server.label() == str(version)
            assert distribution not in held
            held.append(distribution)

        other = {"model_path": str(tmp_path / "step-1"), "load_format": "auto"}
        server.order("/update_weights_from_disk", **other)
        assert server.next_token()[0] == held[1]
        follower.sync(version=3, timeout=300)
        assert server.next_token()[0] == held[3]
    with serving(tmp_path / "step-3", options, **settings) as cold:
        assert cold.next_token()[0] == held[3]
