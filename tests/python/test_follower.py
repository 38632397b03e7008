"""The servers here are mocks. tests/engines drives a live vLLM server, where there is one."""

import contextlib
import json
import signal
import subprocess
import threading
import time

import pytest

import sparsesync
from helpers import run, wait_until
from mock_servers import MockSglang, MockVllm
from toy_engine import make_checkpoint, stepped

PAUSE = {"vllm": "pause", "sglang": "pause_generation"}
RESUME = {"vllm": "resume", "sglang": "continue_generation"}
LOAD = {"vllm": "update_weights", "sglang": "update_weights_from_disk"}
both = pytest.mark.parametrize("engine", ["vllm", "sglang"])


def refuse():
    return 500, {"error": "on purpose"}


class Site:
    def __init__(self, engine, servers, store, mirror):
        self.servers, self.store, self.urls = servers, store, [one.url for one in servers]
        self.options = {"engine": engine} | ({"mirror": mirror} if engine == "sglang" else {})
        self.publisher, self.versions = sparsesync.Publisher(store), []
        self.follower = self.another_follower()
        self.publish()

    def another_follower(self, **options):
        return sparsesync.Follower(self.store, self.urls, **self.options, **options)

    def publish(self):
        self.versions.append(stepped([make_checkpoint(), *self.versions][-1], len(self.versions)))
        self.publisher.publish(self.versions[-1])

    def served(self):
        """By what each server generates, which must agree with its label."""
        return [
            "paused"
            if server.is_paused
            else server.generate() == server.would_generate(self.versions[int(server.label)])
            and int(server.label)
            for server in self.servers
        ]

    def assert_serves(self, *versions):
        assert json.dumps(self.served()) == json.dumps(versions)  # False must not pass for 0.


@pytest.fixture
def site(store, tmp_path):
    def make_site(engine, count=1):
        mocks = [MockVllm(store) if engine == "vllm" else MockSglang() for _ in range(count)]
        servers = [stack.enter_context(mock.running()) for mock in mocks]
        return Site(engine, servers, store, tmp_path / "mirror of the 'run'")

    with contextlib.ExitStack() as stack:
        yield make_site


@both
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


def test_vllm_has_prepared_before_it_is_paused(site):
    site = site("vllm")
    site.follower.sync()
    site.publish()
    (server,), hidden = site.servers, site.store.with_name("hidden")

    def pause_without_a_store():
        site.store.rename(hidden)
        return 200, server.pause("keep", "true") or {}

    server.faults["pause"] = pause_without_a_store
    site.follower.sync()
    site.assert_serves(1)


@both
def test_a_pause_that_fails_on_one_of_three_leaves_none_paused(site, engine):
    site = site(engine, 3)
    site.follower.sync()
    site.publish()
    failing = site.servers[1]

    def pause_and_fail():
        failing.is_paused = True
        return refuse()

    failing.faults[PAUSE[engine]] = pause_and_fail
    with pytest.raises(sparsesync.StoreError, match=f"{failing.url}.*on purpose"):
        site.follower.sync()
    site.assert_serves(1, 0, 1)
    assert site.follower.ready
    failing.faults.clear()
    site.follower.sync()
    site.assert_serves(1, 1, 1)


@pytest.mark.parametrize("route", ["start_weight_update", "update_weights"])
def test_vllm_is_resumed_after_an_error_that_changed_nothing(site, route):
    site = site("vllm")
    site.follower.sync()
    site.publish()
    site.servers[0].faults[route] = refuse
    for _ in range(2):
        with pytest.raises(sparsesync.StoreError, match=route):
            site.follower.sync()
        site.assert_serves(0)
        assert not any(rank.is_updating for rank in site.servers[0].ranks)
    site.servers[0].faults.clear()
    site.follower.sync()
    site.assert_serves(1)


@pytest.mark.parametrize(
    ("engine", "route", "answer"),
    [
        ("vllm", "reset_prefix_cache", (200, {"success": False})),
        ("vllm", "finish_weight_update", refuse()),
        ("sglang", "update_weights_from_disk", (400, {"success": False, "message": "no"})),
        ("sglang", "update_weights_from_disk", (200, {"success": False, "message": "no"})),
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
    faults.clear()
    site.another_follower().sync()
    site.assert_serves(1, 1)


def test_ranks_at_two_versions_never_serve(site, monkeypatch):
    site = site("vllm")
    site.follower.sync()
    site.publish()
    with monkeypatch.context() as patch:
        patch.setattr(site.servers[0].ranks[1], "_write", lambda _: 1 / 0)
        with pytest.raises(sparsesync.StoreError, match=r"on rank 1, division.*stays paused"):
            site.follower.sync()
    site.assert_serves("paused")
    site.servers[0].faults["pause"] = refuse
    with pytest.raises(sparsesync.StoreError, match="stays paused"):
        site.another_follower().sync()
    site.assert_serves("paused")
    site.servers[0].faults.clear()
    site.follower.sync()
    site.assert_serves(1)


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
    site.publisher.publish({"other": make_checkpoint()["last.scale"]}, full=True)
    with pytest.raises(sparsesync.MismatchError, match=r"rank 0, .*'other'.*this model\.$"):
        site.follower.sync()
    site.assert_serves(0)


def test_vllm_must_read_the_followers_stream(site, tmp_path):
    site = site("vllm")
    sparsesync.Publisher(tmp_path / "other").publish(make_checkpoint(5))
    with pytest.raises(sparsesync.MismatchError, match="Give both the same stream"):
        sparsesync.Follower(tmp_path / "other", site.urls).sync()
    assert "pause" not in site.servers[0].routes


def test_a_sleeping_vllm_is_not_touched(site):
    site = site("vllm")
    site.servers[0].workers[1].sleep()
    site.servers[0].workers[1].wake_up(tags=["kv_cache"])
    with pytest.raises(sparsesync.StoreError, match="asleep"):
        site.follower.sync()
    assert "pause" not in site.servers[0].routes
    site.servers[0].workers[1].wake_up()
    site.follower.sync()
    site.assert_serves(0)


@pytest.mark.parametrize(
    "spoil", [lambda one: (one.sleep(level=2), one.wake_up()), lambda one: one.reload_weights()]
)
def test_weights_that_vllm_has_dropped_come_back_without_a_new_version(site, spoil):
    site = site("vllm")
    site.follower.sync()
    spoil(site.servers[0].workers[0])
    site.follower.sync()
    site.assert_serves(0)


def test_a_new_follower_does_not_resume_an_sglang_that_it_has_not_loaded(site):
    site = site("sglang")
    for route in ("update_weights_from_disk", "pause_generation"):
        site.servers[0].faults[route] = refuse
        with pytest.raises(sparsesync.StoreError, match="stays paused"):
            site.another_follower().sync()
        site.assert_serves("paused")


def test_one_unanswered_question_costs_no_reload(site):
    site = site("sglang")
    site.follower.sync()
    site.servers[0].faults["model_info"] = refuse
    with pytest.raises(sparsesync.StoreError):
        site.follower.sync()
    assert not site.follower.ready
    site.servers[0].faults.clear()
    site.follower.sync()
    assert (site.follower.ready, site.servers[0].routes.count(LOAD["sglang"])) == (True, 1)


@both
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
@both
def test_a_silent_server_holds_up_no_other(site, engine):
    site, is_over = site(engine, 2), threading.Event()
    for route in ("collective_rpc", "model_info"):
        site.servers[0].faults[route] = lambda: is_over.wait() and refuse()
    # On a busy machine, the other server's first load may outlast the short one.
    for timeout in (4, 25):
        with pytest.raises(sparsesync.TimeoutError, match=site.urls[0]):
            site.follower.sync(timeout=timeout)
        if site.servers[1].label == "0":
            break
    is_over.set()
    wait_until(lambda: site.servers[1].label == "0" and not site.servers[1].is_paused)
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


@pytest.mark.parametrize(
    ("engine", "in_flight", "mode"),
    [("vllm", "keep", "keep"), ("vllm", "wait", "wait"), ("sglang", "keep", "retract")],
)
def test_the_key_and_the_mode_reach_the_server(site, monkeypatch, engine, in_flight, mode):
    site = site(engine)
    site.servers[0].key = "secret"
    with pytest.raises(sparsesync.StoreError, match="SPARSESYNC_SERVER_KEY"):
        site.follower.sync()
    monkeypatch.setenv("SPARSESYNC_SERVER_KEY", "secret\n")
    site.urls = [site.urls[0] + "/v1", site.urls[0] + "/", site.urls[0].upper()]
    site.another_follower(in_flight=in_flight).sync()
    assert (site.servers[0].mode, site.servers[0].routes.count(LOAD[engine])) == (mode, 1)


@both
def test_the_command_is_ready_only_after_a_sync_and_never_stops_in_a_pause(
    site, start, tmp_path, engine
):
    site, ready = site(engine), tmp_path / "ready"
    (server,), may_go_on = site.servers, threading.Semaphore(0)
    ready.write_text("7\n")

    def pause_slowly():
        server.is_paused = True
        may_go_on.acquire()
        return 200, {}

    server.faults[PAUSE[engine]] = pause_slowly
    options = [word for name, value in site.options.items() for word in (f"--{name}", value)]
    words = ("follow", site.store, server.url, *options, "--ready-file", ready, "--json")
    follower = start(*words, stdout=subprocess.PIPE)
    wait_until(lambda: server.is_paused)
    assert not ready.exists()
    may_go_on.release()
    line = json.loads(follower.stdout.readline())
    assert (line["version"], line["server"], ready.read_text()) == (0, server.url + "/", "0\n")
    site.publish()
    wait_until(lambda: server.is_paused)
    follower.send_signal(signal.SIGTERM)
    may_go_on.release()
    assert follower.wait(60) == 0
    site.assert_serves(1)
    assert not ready.exists()


@pytest.mark.parametrize("status", [500, 502])
def test_only_an_error_within_vllm_suggests_the_plug_in(site, status):
    site = site("vllm")
    site.servers[0].faults["collective_rpc"] = lambda: (status, {"error": "status 500"})
    with pytest.raises(sparsesync.StoreError) as caught:
        site.follower.sync()
    assert ("--weight-transfer-config" in str(caught.value)) == (status == 500)


def test_mistakes_are_named(site, store, tmp_path):
    url = site("sglang").urls[0]
    with pytest.raises(sparsesync.StoreError, match="VLLM_SERVER_DEV_MODE=1"):
        sparsesync.Follower(store, [url]).sync()
    assert "like http://host:port" in run("follow", store, "localhost:8000", status=2)
    assert "Name a mirror" in run("follow", store, url, "--engine", "sglang", status=2)
    assert "takes no mirror" in run("follow", store, url, "--mirror", tmp_path, status=2)
    (notes := tmp_path / "notes").write_text("mine")
    assert "not a ready file" in run("follow", store, url, "--ready-file", notes, status=1)
    assert notes.read_text() == "mine"
