"""What the follower does for every engine. tests/engines has live servers for these mocks."""

import functools
import json
import signal
import subprocess
import threading
import time

import pytest
import safetensors.torch
import torch

import sparsesync
from fleets import PAUSE, RESUME, STATUS, each_engine, refuse
from helpers import run, wait_until
from toy_engine import make_checkpoint


@each_engine
def test_no_cached_output_outlives_an_update(site, engine):
    site = site(engine, 2)
    assert not site.follower.ready
    for version in range(3):
        assert site.follower.sync() == version
        site.assert_serves(version, version)
        site.publish()
    assert site.follower.ready
    assert site.follower.sync(version=1) == 1
    site.assert_serves(1, 1)
    site.servers[0].routes.clear()
    site.follower.sync(version=1)
    assert PAUSE[engine] not in site.servers[0].routes


@each_engine
def test_a_server_has_prepared_before_it_is_paused(site, engine):
    site = site(engine)
    site.follower.sync()
    site.publish()
    (server,), hidden = site.servers, site.store.with_name("hidden")

    def pause_without_a_store():
        site.store.rename(hidden)
        server.paused = True
        return 200, {}

    server.faults[PAUSE[engine]] = pause_without_a_store
    site.follower.sync()
    site.assert_serves(1)


@each_engine
def test_a_pause_that_fails_on_one_of_three_leaves_none_paused(site, engine):
    site = site(engine, 3)
    site.follower.sync()
    site.publish()
    failing = site.servers[1]

    def pause_and_fail():
        failing.paused = True
        return refuse()

    failing.faults[PAUSE[engine]] = pause_and_fail
    with pytest.raises(sparsesync.StoreError, match=f"{failing.url}.*on purpose"):
        site.follower.sync()
    site.assert_serves(1, 0, 1)
    assert site.follower.ready
    failing.faults.clear()
    site.follower.sync()
    site.assert_serves(1, 1, 1)


@pytest.mark.parametrize(
    ("engine", "route", "answer"),
    [
        ("vllm", "reset_prefix_cache", (200, {"success": False})),
        ("vllm", "finish_weight_update", refuse()),
        ("vllm", "update_weight_version", refuse()),
        ("sglang", "flush_cache", refuse()),
        ("mirror", "flush_cache", refuse()),
        ("mirror", "update_weights_from_disk", (400, {"success": False, "message": "no"})),
    ],
)
def test_a_server_that_may_be_stale_stays_paused_until_it_is_repaired(site, engine, route, answer):
    site = site(engine, 2)
    site.follower.sync()
    site.assert_serves(0, 0)
    site.publish()
    faults = site.servers[0].faults
    for failing, fault in ((route, lambda: answer), (PAUSE[engine], refuse)):
        faults[failing] = fault
        with pytest.raises(sparsesync.StoreError, match="stays paused"):
            site.follower.sync()
        site.assert_serves("paused", 1)
        assert not site.follower.ready
        assert site.servers[0].label != "1"
    faults.clear()
    site.another_follower().sync()
    site.assert_serves(1, 1)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_ranks_at_two_versions_never_serve(site, engine):
    site = site(engine)
    (server,) = site.servers
    site.follower.sync()
    site.publish()

    def pause_and_break_a_rank():
        server.paused = True
        server.engines[1].last.weight = torch.nn.Parameter(server.engines[1].last.weight[:0])
        return 200, {}

    sound, server.faults[PAUSE[engine]] = server.engines[1].last.weight, pause_and_break_a_rank
    with pytest.raises(sparsesync.Error, match=r"on rank 1, .*stays paused"):
        site.follower.sync()
    assert (server.paused, server.label) == (True, "unverified")
    server.engines[1].last.weight, server.faults[PAUSE[engine]] = sound, refuse
    with pytest.raises(sparsesync.StoreError, match="stays paused"):
        site.another_follower().sync()
    site.assert_serves("paused")
    server.faults.clear()
    site.follower.sync()
    site.assert_serves(1)


@each_engine
def test_a_server_that_somebody_else_has_paused_is_switched_and_not_resumed(site, engine):
    site = site(engine, 2)
    site.follower.sync()
    site.publish()
    site.servers[0].paused = True
    for follower in (site.follower, site.follower, site.another_follower()):
        follower.sync()
        site.assert_serves("paused", 1)
    site.servers[0].paused = False
    site.assert_serves(1, 1)


@each_engine
def test_an_operator_who_resumes_and_pauses_a_server_owns_that_pause(site, engine):
    site = site(engine)
    (server,) = site.servers
    server.faults[RESUME[engine]] = refuse
    with pytest.raises(sparsesync.StoreError):
        site.follower.sync()
    server.faults.clear()
    server.paused = False
    site.follower.sync()
    server.paused = True
    site.publish()
    site.follower.sync()
    site.assert_serves("paused")


@pytest.mark.parametrize("most", [1, 2])
def test_only_so_many_servers_are_paused_at_once(site, most):
    site, counts = site("vllm", 3), []
    site.follower.sync()
    site.publish()
    meeting = threading.Barrier(most)

    def pause(server):
        server.paused = True
        if len(counts) < most:
            meeting.wait(60)
        time.sleep(0.1)
        counts.append(sum(one.paused for one in site.servers))
        return 200, {}

    for server in site.servers:
        server.faults["pause"] = functools.partial(pause, server)
    site.another_follower(max_paused=most).sync()
    assert max(counts) == most
    site.assert_serves(1, 1, 1)


def test_weights_that_change_after_prepare_are_repaired_within_the_pause(site):
    site = site("vllm")
    site.follower.sync()
    site.publish()
    (server,) = site.servers

    def pause_and_overwrite():
        server.engines[0].gate_up.weight.fill_(3)
        return 200, server.pause("keep", "true") or {}

    server.faults["pause"] = pause_and_overwrite
    site.follower.sync()
    site.assert_serves(1)


def test_a_stream_of_another_model_leaves_vllm_serving_what_it_had(site):
    site = site("vllm")
    site.follower.sync()
    other = {"other": make_checkpoint()["last.scale"], "mlp.down.weight": torch.ones(8, 12)}
    site.publisher.publish(other, full=True)
    with pytest.raises(sparsesync.MismatchError, match=r"rank 0, .*'other'.*this model\.$"):
        site.follower.sync()
    site.assert_serves(0)


def test_vllm_must_read_the_followers_stream(site, tmp_path):
    site = site("vllm")
    sparsesync.Publisher(tmp_path / "other").publish(make_checkpoint(5))
    with pytest.raises(sparsesync.MismatchError, match="Give both the same stream"):
        sparsesync.Follower(tmp_path / "other", site.urls).sync()
    assert "pause" not in site.servers[0].routes


@each_engine
def test_one_unanswered_question_costs_no_pause(site, engine):
    site = site(engine)
    site.follower.sync()
    site.servers[0].faults[STATUS[engine]] = refuse
    with pytest.raises(sparsesync.StoreError):
        site.follower.sync()
    assert not site.follower.ready
    site.servers[0].faults.clear()
    site.follower.sync()
    assert (site.follower.ready, site.servers[0].routes.count(PAUSE[engine])) == (True, 1)


@each_engine
def test_a_failed_resume_and_a_restart_are_made_good(site, engine):
    site = site(engine)
    site.servers[0].faults[RESUME[engine]] = refuse
    with pytest.raises(sparsesync.StoreError):
        site.follower.sync()
    assert not site.follower.ready
    site.servers[0].faults.clear()
    site.follower.sync()
    site.assert_serves(0)
    site.servers[0].restart()
    site.follower.sync()
    site.assert_serves(0)


@pytest.mark.slow
@each_engine
def test_a_silent_server_holds_up_no_other(site, engine):
    site, is_over = site(engine, 2), threading.Event()
    site.servers[0].faults[STATUS[engine]] = lambda: is_over.wait() and refuse()
    # On a busy machine, the other server's first load may outlast the short one.
    for timeout in (4, 25):
        with pytest.raises(sparsesync.TimeoutError, match=site.urls[0]):
            site.follower.sync(timeout=timeout)
        if site.servers[1].label == "0":
            break
    is_over.set()
    wait_until(lambda: site.servers[1].label == "0" and not site.servers[1].paused)
    assert site.servers[1].generate() == site.servers[1].would_generate(site.versions[0])


@pytest.mark.slow
def test_a_silent_server_is_named_though_another_outlasts_the_timeout_in_its_pause(site):
    site, is_over = site("vllm", 2), threading.Event()
    silent, slow = site.servers
    silent.faults["collective_rpc"] = lambda: is_over.wait() and refuse()
    slow.faults["resume"] = lambda: (time.sleep(4) or 200, {})
    try:
        with pytest.raises(sparsesync.TimeoutError, match=silent.url):
            site.follower.sync(timeout=4)
    finally:
        is_over.set()


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
def test_a_lasting_failure_is_not_hidden_by_a_silent_server(site, order):
    site, is_over = site("vllm", 2), threading.Event()
    unknown, silent = site.servers[::order]
    unknown.faults["collective_rpc"] = lambda: (200, {"results": [{}]})
    silent.faults["collective_rpc"] = lambda: is_over.wait() and refuse()
    try:
        with pytest.raises(sparsesync.UnsupportedError, match=silent.url):
            site.follower.sync(timeout=4)
    finally:
        is_over.set()


@each_engine
def test_the_command_is_ready_only_after_a_sync_and_never_stops_in_a_pause(
    site, start, tmp_path, engine
):
    site, ready = site(engine), tmp_path / "ready"
    (server,), may_go_on = site.servers, threading.Semaphore(0)
    ready.write_text("7\n")

    def pause_slowly():
        server.paused = True
        may_go_on.acquire()
        return 200, {}

    server.faults[PAUSE[engine]] = pause_slowly
    follower = start(*site.command("--ready-file", ready, "--json"), stdout=subprocess.PIPE)
    wait_until(lambda: server.paused)
    assert not ready.exists()
    may_go_on.release()
    line = json.loads(follower.stdout.readline())
    assert (line["version"], line["server"], ready.read_text()) == (0, server.url + "/", "0\n")
    site.publish()
    wait_until(lambda: server.paused)
    follower.send_signal(signal.SIGTERM)
    may_go_on.release()
    assert follower.wait(60) == 0
    site.assert_serves(1)
    assert not ready.exists()


@pytest.mark.parametrize("route", ["collective_rpc", "pause", "update_weights"])
def test_the_command_takes_one_server_through_versions_while_another_hangs(site, start, route):
    site, is_over = site("vllm", 2), threading.Event()
    hanging, sound = site.servers
    hanging.faults[route] = lambda: is_over.wait() and refuse()
    start(*site.command())
    try:
        for label in "012":
            wait_until(lambda: (sound.label, sound.paused) == (label, False))  # noqa: B023
            site.publish()
        assert hanging.routes.count(route) == 1
    finally:
        hanging.faults.clear()
        is_over.set()
    wait_until(lambda: all((one.label, one.paused) == ("3", False) for one in site.servers))
    site.assert_serves(3, 3)


def test_the_command_keeps_servers_at_a_version_that_it_is_given(site, start):
    site = site("vllm")
    (server,) = site.servers
    site.publish()
    site.publish()
    start(*site.command("--version", 1, "--max-paused", 1))
    for _ in range(2):
        wait_until(lambda: server.label.isdigit() and not server.paused)
        site.assert_serves(1)
        server.restart()


@each_engine
def test_an_adapter_is_refused_before_any_pause(site, engine, tmp_path):
    site, adapter = site(engine), tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text("{}")
    safetensors.torch.save_file({"a.lora_A.weight": torch.ones(2)}, adapter / "a.safetensors")
    sparsesync.Publisher(tmp_path / "adapters").publish(adapter)
    with pytest.raises(sparsesync.UnsupportedError, match="holds an adapter"):
        sparsesync.Follower(tmp_path / "adapters", site.urls, **site.options).sync()
    assert PAUSE[engine] not in site.servers[0].routes


@pytest.mark.parametrize(
    ("engine", "release", "named"),
    [("vllm", "0.23.1", "vLLM 0.23.1.*0.24.0"), ("mirror", "0.5.10", "SGLang 0.5.10.*0.5.12")],
)
def test_a_release_that_is_too_old_is_refused_by_name(site, engine, release, named):
    site = site(engine)
    site.servers[0].release = release
    with pytest.raises(sparsesync.UnsupportedError, match=named):
        site.follower.sync()
    assert len(site.servers[0].routes) == 1


def test_mistakes_are_named(site, store, tmp_path):
    url = site("mirror").urls[0]
    with pytest.raises(sparsesync.StoreError, match="VLLM_SERVER_DEV_MODE=1"):
        sparsesync.Follower(store, [url]).sync()
    assert "like http://host:port" in run("follow", store, "localhost:8000", status=2)
    assert "name a mirror" in run("follow", store, url, "--engine", "sglang", status=1)
    assert "--max-paused" in run("follow", store, url, "--max-paused", "0", status=2)
    assert "takes no mirror" in run("follow", store, url, "--mirror", tmp_path, status=2)
    (notes := tmp_path / "notes").write_text("mine")
    assert "not a ready file" in run("follow", store, url, "--ready-file", notes, status=1)
    assert notes.read_text() == "mine"
