"""What the follower does only for vLLM, whose server is a mock here."""

import pytest

import sparsesync
from fleets import refuse
from sparsesync._follower import HostedServer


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
        assert not any(rank.ask()["is_updating"] for rank in site.servers[0].ranks)
    site.servers[0].faults.clear()
    site.follower.sync()
    site.assert_serves(1)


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


@pytest.mark.parametrize("status", [500, 502])
def test_only_an_error_within_vllm_suggests_the_plug_in(site, status):
    site = site("vllm")
    site.servers[0].faults["collective_rpc"] = lambda: (status, {"error": "status 500"})
    with pytest.raises(sparsesync.StoreError) as caught:
        site.follower.sync()
    assert ("--weight-transfer-config" in str(caught.value)) == (status == 500)


@pytest.mark.parametrize(
    "unmap",
    [lambda one: (one.sleep(), one.wake_up(["weights"])), lambda one: one.discard(["kv_cache"])],
)
def test_an_engine_without_its_kv_cache_is_switched_and_not_resumed(site, unmap):
    site = site("vllm")
    (server,) = site.servers
    server.paused = True
    unmap(server.workers[1])
    site.follower.sync()
    assert "resume" not in server.routes
    server.workers[1].wake_up(["kv_cache"])
    server.paused = False
    site.assert_serves(0)


def test_the_followers_own_pause_lasts_while_the_kv_cache_is_unmapped(site):
    site = site("vllm")
    (server,) = site.servers

    def unmap():
        server.workers[0].discard(["kv_cache"])
        return 200, server.pause("keep", "true") or {}

    server.faults["pause"] = unmap
    site.follower.sync()
    site.assert_serves("paused")
    server.workers[0].wake_up()
    site.follower.sync()
    site.assert_serves(0)


def test_replicas_that_do_not_answer_are_refused(site):
    site = site("vllm")
    site.servers[0].replicas = 2
    with pytest.raises(sparsesync.UnsupportedError, match=r"4 ranks .* only 2 answer"):
        site.follower.sync()
    assert "pause" not in site.servers[0].routes


def test_a_prefix_cache_that_is_busy_for_a_moment_is_cleared(site):
    site = site("vllm")
    (server,) = site.servers
    server.generate()
    server.faults["reset_prefix_cache"] = lambda: (server.faults.clear() or 200, {"success": False})
    site.follower.sync()
    site.assert_serves(0)


@pytest.mark.parametrize("in_flight", ["keep", "wait"])
def test_the_key_and_the_mode_reach_the_server(site, monkeypatch, in_flight):
    site = site("vllm")
    site.servers[0].key = "secret"
    with pytest.raises(sparsesync.StoreError, match="SPARSESYNC_SERVER_KEY"):
        site.follower.sync()
    monkeypatch.setenv("SPARSESYNC_SERVER_KEY", "secret\n")
    site.urls = [site.urls[0] + "/v1", site.urls[0] + "/", site.urls[0].upper()]
    site.another_follower(in_flight=in_flight).sync()
    assert (site.servers[0].mode, site.servers[0].routes.count("pause")) == (in_flight, 1)


def test_an_early_release_is_updated_without_its_update_routes(site):
    site = site("vllm")
    (server,) = site.servers
    server.release = "0.24.0"
    server.faults = dict.fromkeys(["start_weight_update", "update_weight_version"], refuse)
    for _ in range(2):
        site.publish()
        site.follower.sync()
        assert server.generate() == server.would_generate(site.versions[-1])


def test_a_trainer_pauses_and_resumes_a_server_that_it_hosts(site):
    site, calls = site("vllm"), []
    (server,) = site.servers

    class Hosted(HostedServer):
        url = server.url

        def pause(self):
            server.paused = True

        def label(self, text):
            calls.append((text, server.label, server.paused))

        def resume(self):
            server.paused = False

    sparsesync.Follower(site.store, [Hosted()]).sync()
    site.assert_serves(0)
    assert calls == [("0", "0", True)]
    assert not {"pause", "resume"} & set(server.routes)
