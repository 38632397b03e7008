"""What the follower does only for SGLang, whose server is a mock here."""

import pytest

import sparsesync
from fleets import refuse
from toy_engine import make_checkpoint


@pytest.mark.parametrize("engine", ["sglang", "mirror"])
def test_each_route_gets_its_key_and_a_refusal_names_the_missing_one(site, monkeypatch, engine):
    site = site(engine)
    (server,) = site.servers
    server.key, server.admin_key = "user", "admin"
    for variable, key in (("SPARSESYNC_SERVER_KEY", "user"), ("SPARSESYNC_ADMIN_KEY", "admin")):
        with pytest.raises(sparsesync.StoreError, match=variable) as caught:
            site.another_follower().sync()
        assert "stays paused" not in str(caught.value)
        monkeypatch.setenv(variable, key)
    site.another_follower().sync()
    assert server.mode == "retract"
    site.assert_serves(0)


def test_the_plug_in_is_used_though_there_is_a_mirror(site, tmp_path):
    site = site("sglang")
    site.another_follower(mirror=tmp_path / "spare").sync()
    site.assert_serves(0)
    assert not list(tmp_path.glob("spare/*.safetensors"))


def test_a_plug_in_that_cannot_reach_the_store_gives_way_to_a_mirror(site, tmp_path):
    site = site("sglang")
    site.servers[0].store = "no-such-scheme://store"
    site.servers[0].restart()
    with pytest.warns(RuntimeWarning, match="reloads the mirror, because its plug-in failed"):
        site.another_follower(mirror=tmp_path / "spare").sync()
    site.assert_serves(0)


def test_a_new_follower_does_not_resume_a_server_whose_reload_failed(site):
    site = site("mirror")
    for route in ("update_weights_from_disk", "pause_generation"):
        site.servers[0].faults[route] = refuse
        with pytest.raises(sparsesync.StoreError, match="stays paused"):
            site.another_follower().sync()
        site.assert_serves("paused")


def test_a_rank_that_has_not_reloaded_is_noticed(site):
    site = site("mirror")
    site.servers[0].engines[1].load_weights = lambda _: None
    with pytest.raises(sparsesync.StoreError, match=r"1 of its 2 ranks.*stays paused"):
        site.follower.sync()
    site.assert_serves("paused")


def test_a_stream_with_a_part_of_the_model_is_not_reloaded(site):
    site = site("mirror")
    part = make_checkpoint()
    del part["embed.weight"]
    site.publisher.publish(part, full=True)
    with pytest.raises(sparsesync.MismatchError, match=r"lacks 'embed\.weight'"):
        site.follower.sync()
    assert "pause_generation" not in site.servers[0].routes


@pytest.mark.parametrize(
    ("setting", "reason"),
    [({"nnodes": 2}, "several hosts"), ({"speculative_draft_model_path": "eagle"}, "'eagle'")],
)
def test_what_one_mirror_cannot_serve_is_refused(site, setting, reason):
    site = site("mirror")
    site.servers[0].settings |= setting
    with pytest.raises(sparsesync.UnsupportedError, match=reason):
        site.follower.sync()
