"""A live SGLang server that generates, and the follower."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file

import sparsesync
from chains import QUANTIZED
from servers import running, status_of
from sglang_server import KEYS, serving

# isort: split
from helpers import wait_until
from pages import Reader, examples_in


@pytest.fixture(autouse=True)
def _keys(monkeypatch):
    monkeypatch.setenv("SPARSESYNC_SERVER_KEY", KEYS["USER_KEY"])
    monkeypatch.setenv("SPARSESYNC_ADMIN_KEY", KEYS["ADMIN_KEY"])


def as_a_cold_server_has_it(checkpoint, options=""):
    with serving(checkpoint, options) as cold:
        return cold.next_token()[0], [rank["bits"] for rank in cold.ranks()]


@pytest.mark.parametrize("size", [1, 2], ids="TP={}".format)
@pytest.mark.parametrize("kind", ["dense", "moe"])
def test_each_delta_is_patched_in_and_gives_a_cold_servers_outputs(chains, tmp_path, kind, size):
    chain, options, held = chains / kind, f"--tp-size {size}", []
    settings = {"SPARSESYNC_ENGINE_OPTIONS": json.dumps({"cache_dir": str(tmp_path)})}
    with serving(chain / "step-0", options, **settings) as server, ThreadPoolExecutor() as pool:
        follower = sparsesync.Follower(chain / "cut-store", [server.url], engine="sglang")
        follower.sync(version=0, timeout=300)
        server.next_token()
        first = server.ranks()
        for version in (1, 2, 3):
            request = server.start_a_request(pool)
            follower.sync(version=version, timeout=300)
            assert not request.done()
            assert request.result()["completion_tokens"] == 500
            distribution, cached = server.next_token()
            assert cached == 0 < server.next_token()[1]
            assert server.label() == str(version)
            ranks = server.ranks()
            assert [rank["given"] for rank in ranks] == [[]] * size
            assert [rank["addresses"] for rank in ranks] == [rank["addresses"] for rank in first]
            assert distribution not in [earlier for earlier, _ in held]
            held.append((distribution, [rank["bits"] for rank in ranks]))
        assert list(tmp_path.iterdir()) == []
    assert held == [as_a_cold_server_has_it(chain / f"step-{n}", options) for n in (1, 2, 3)]


def test_the_command_finds_and_repairs_overwritten_weights_while_requests_run(chains):
    store = chains / "dense/cut-store"
    with serving(chains / "dense/step-0", "--tp-size 2") as server, ThreadPoolExecutor() as pool:
        words = [sys.executable, "-m", "sparsesync", "follow", store, server.url, "--engine=sglang"]
        row = lambda: status_of(store, server.url, "sglang")  # noqa: E731
        with running(words, {}, server.label):
            wait_until(lambda: row()["version"] == 3 and not row()["paused"], 300)
            sound = server.next_token()[0], [rank["bits"] for rank in server.ranks()]
            request = server.start_a_request(pool)
            assert [rank["bits"] for rank in server.ranks(spoils=True)] != sound[1]
            wait_until(lambda: row()["repairs"] == 1 and not row()["paused"], 300)
            assert "down_proj" in row()["error"]
            assert request.result()["completion_tokens"] == 500
            assert (server.next_token()[0], [rank["bits"] for rank in server.ranks()]) == sound


def draft_options(chain, version):
    draft = chain / "draft" / f"step-{version}"
    kinds = {"mtp": "NEXTN", "drafted": f"STANDALONE --speculative-draft-model-path {draft}"}
    steps = "--speculative-num-steps 1 --speculative-eagle-topk 1 --speculative-num-draft-tokens 2"
    return f"--speculative-algorithm {kinds[chain.name]} {steps}" if chain.name in kinds else ""


@pytest.mark.parametrize(
    ("kind", "size"),
    [*((kind, 1) for kind in [*QUANTIZED, "mtp", "drafted"]), ("fp8-block moe", 2)],
)
def test_fp8_and_draft_parameters_equal_a_cold_servers(chains, kind, size):
    """These servers start and load, but lack the kernels to generate."""
    chain, held = chains / kind, []
    with serving(chain / "step-0", f"--tp-size {size} {draft_options(chain, 0)}") as server:
        follower = sparsesync.Follower(chain / "cut-store", [server.url], engine="sglang")
        for version in range(4):
            follower.sync(version=version, timeout=300)
            held.append(server.ranks())
    with serving(chain / "step-3", f"--tp-size {size} {draft_options(chain, 3)}") as server:
        cold = server.ranks()
    for first, *later, wanted in zip(*held, cold, strict=True):
        assert later[-1]["bits"] == wanted["bits"]
        assert later[-1]["addresses"] == first["addresses"]
        changed = {name for name, bits in first["bits"].items() if bits != wanted["bits"][name]}
        if kind in QUANTIZED:
            assert any("float8" in wanted["bits"][name] for name in changed)
        else:
            assert any(name.startswith("draft") for name in changed)
        # SGLang derives two matrices from MLA's kv_b_proj, and casts the router's bias.
        reloaded = {name.split(".")[4] for rank in later for name in rank["given"]}
        assert reloaded == ({"kv_b_proj", "gate"} if kind == "mtp" else set())


@pytest.fixture(scope="module")
def last(chains):
    return as_a_cold_server_has_it(chains / "dense/step-3")[0]


@pytest.mark.parametrize(("example", "plug_ins"), [(1, "sparsesync"), (2, "none")])
def test_the_docs_commands_from_dummy_weights(
    chains, last, tmp_path, monkeypatch, example, plug_ins
):
    monkeypatch.chdir(tmp_path)
    checkpoints = sorted((chains / "dense").glob("step-*"))
    with (
        serving(checkpoints[0], "--load-format dummy", SGLANG_PLUGINS=plug_ins) as server,
        sparsesync.Publisher("run") as publisher,
    ):
        reader = Reader(**KEYS, SPARSESYNC_SERVER_KEY="", SPARSESYNC_ADMIN_KEY="")
        reader.stand_ins["http://127.0.0.1:30000"] = server.url
        labels = ["default", *"0123"]

        def step():
            if server.label() == labels[0]:
                server.next_token()
                if checkpoints:
                    publisher.publish(checkpoints.pop(0))
                labels.pop(0)
            return not labels

        reader.shell(examples_in("sglang")[example], until=step, seconds=300)
        assert server.next_token()[0] == last
    assert (tmp_path / "shm").exists() == (plug_ins == "none")


@pytest.mark.parametrize("plug_ins", ["sparsesync", "none"])
def test_two_ranks_with_other_peoples_pauses_aborts_and_a_part_of_the_model(
    chains, tmp_path, plug_ins
):
    chain = chains / "dense"
    options = {"engine": "sglang", "mirror": tmp_path / "mirror", "base": chain / "step-0"}
    with (
        serving(chain / "step-0", "--tp-size 2", SGLANG_PLUGINS=f"probe,{plug_ins}") as server,
        ThreadPoolExecutor() as pool,
    ):
        follower = sparsesync.Follower(
            chain / "cut-store", [server.url], in_flight="abort", **options
        )
        follower.sync(version=0)
        request = server.start_a_request(pool)
        follower.sync(version=1)
        assert request.result()["finish_reason"]["type"] == "abort"

        server.order("/pause_generation", mode="retract")
        follower.sync(version=2)
        waiting = pool.submit(server.generate, 1)
        with pytest.raises(TimeoutError):
            waiting.result(2)
        server.order("/continue_generation")
        assert waiting.result()["weight_version"] == "2"

        before = [rank["bits"] for rank in server.ranks()]
        part = load_file(chain / "step-3/model.safetensors")
        part = {name: tensor for name, tensor in part.items() if ".layers.0." in name}
        sparsesync.Publisher(tmp_path / "part").publish(part)
        with pytest.raises(sparsesync.MismatchError):
            sparsesync.Follower(
                tmp_path / "part", [server.url], engine="sglang", mirror=tmp_path / "other"
            ).sync()
        assert server.generate(1)["completion_tokens"] == 1
        assert [rank["bits"] for rank in server.ranks()] == before


def test_a_server_without_an_admin_key_is_told_to_get_one(chains):
    with serving(chains / "dense/step-0", "--admin-api-key ''") as server:
        with pytest.raises(
            sparsesync.StoreError, match="Start SGLang with --admin-api-key"
        ) as caught:
            sparsesync.Follower(chains / "dense/store", [server.url], engine="sglang").sync()
        assert "stays paused" not in str(caught.value)
        assert server.generate(1)["weight_version"] == "default"
