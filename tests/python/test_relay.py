"""Relays as real processes, across links that can be cut."""

import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import sparsesync
from helpers import bits_of, copy_of, load_bits, make_weights, save, trained, wait_until
from mocks import http_server


class Trainer:
    def __init__(self, store, *, seed=0, rows=512, **options):
        self.store, self.rows = store, rows
        self.weights = make_weights(seed, rows)
        self.publisher = sparsesync.Publisher(store, **options)
        self.version = self.publisher.publish(self.weights).version

    def step(self, count=1, share=0.02):
        for _ in range(count):
            self.weights = trained(self.weights, seed=self.version, share=share)
            self.version = self.publisher.publish(self.weights).version

    def bytes_in(self, *folders):
        return sum(
            path.stat().st_size for name in folders for path in (self.store / name).iterdir()
        )


class Worker:
    def __init__(self, server, trainer, **options):
        self.trainer = trainer
        self.weights = make_weights(99, trainer.rows)
        self.subscriber = sparsesync.Subscriber(server.url, self.weights, **options)

    def catch_up(self):
        self.subscriber.sync(version=self.trainer.version, wait=120)
        assert bits_of(self.weights) == bits_of(self.trainer.weights)


def await_whole(relay, trainer):
    wait_until(lambda: relay.metrics().get("whole_version") == trainer.version)


@pytest.fixture
def site(tmp_path, store, serve, link_to):
    """Starts a relay behind a link to the served store, or starts it again."""
    store.mkdir()
    origin = serve(store, token="secret")

    def start_relay(*words, port=0):
        relay = serve(tmp_path / "site", "--upstream", link.url, *words, port=port, token="secret")
        return relay

    start_relay.origin = origin
    start_relay.link = link = link_to(origin)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARSESYNC_TOKEN", "secret")
        yield start_relay


@pytest.mark.slow
def test_200_followers_end_bit_identical_while_upstream_sends_each_byte_once(store, site):
    trainer, relay = Trainer(store, bucket_bytes=65536), site()
    workers = [Worker(relay, trainer) for _ in range(200)]
    with ThreadPoolExecutor(len(workers)) as pool:
        for version in range(6):
            waits = [pool.submit(w.subscriber.sync, version=version, timeout=300) for w in workers]
            trainer.step(min(version, 1))
            assert {wait.result().version for wait in waits} == {version}
    expected = bits_of(trainer.weights)
    assert all(bits_of(worker.weights) == expected for worker in workers)
    payloads = trainer.bytes_in("data", "meta")
    sent, passed_on = (server.metrics()["sent_bytes_total"] for server in (site.origin, relay))
    print(f"\nstored {payloads} bytes, upstream sent {sent}, the relay sent {passed_on}")
    # The rest is manifests: the relay reads the newest again whenever upstream is quiet.
    assert payloads <= sent < payloads + 20_000
    assert passed_on > 200 * payloads


def test_a_link_cut_in_mid_bucket_loses_nothing(store, site):
    trainer = Trainer(store, rows=8192, bucket_bytes=8 << 20)
    site.link.cut_at = 2_000_000
    relay = site()
    with ThreadPoolExecutor(1) as pool:
        joining = pool.submit(Worker(relay, trainer).catch_up)
        wait_until(lambda: relay.metrics()["upstream_up"] == 0)
        assert site.link.carried < trainer.bytes_in("data") - 1_000_000
        site.link.mend()
        joining.result()
    assert site.link.carried < trainer.bytes_in("data") + 100_000


def test_a_relay_that_is_killed_and_started_again_loses_nothing(tmp_path, store, site, start):
    trainer = Trainer(store, rows=2048, bucket_bytes=16384)
    relay = site()
    follower = start("pull", relay.url, tmp_path / "mirror", "--follow", stdout=subprocess.PIPE)
    assert follower.stdout.readline().startswith("version 0")
    worker = Worker(relay, trainer)
    for _ in range(4):
        await_whole(relay, trainer)
        site.link.cut_at = site.link.carried + 30_000
        trainer.step(share=0.3)
        wait_until(lambda: site.link.is_cut)
        relay.kill()
        site.link.mend()
        relay = site(port=relay.port)
        worker.catch_up()
    wait_until(lambda: load_bits(tmp_path / "mirror") == bits_of(trainer.weights))
    assert follower.poll() is None
    # Only the buckets that were on their way cross again.
    assert site.origin.metrics()["sent_bytes_total"] < trainer.bytes_in("data") + 4 * 250_000


@pytest.mark.slow
def test_it_serves_late_joiners_while_upstream_is_down_even_after_a_restart(store, site):
    trainer = Trainer(store, bucket_bytes=4096)
    trainer.step(12, share=0.5)
    relay = site()
    await_whole(relay, trainer)
    trainer.step(2)
    await_whole(relay, trainer)
    # The next version is announced, and its buckets never come.
    site.link.cut_at = site.link.carried + 8000
    trainer.publisher.publish(newest := trained(trainer.weights, seed=77, share=0.5))
    for restarts in (False, True):
        if restarts:
            relay.kill()
            relay = site()
        wait_until(lambda relay=relay: relay.metrics()["upstream_up"] == 0)
        await_whole(relay, trainer)
        wait_until(lambda relay=relay: relay.metrics()["version"] == trainer.version)
        worker = Worker(relay, trainer)
        assert worker.subscriber.sync().version == trainer.version
        assert bits_of(worker.weights) == bits_of(trainer.weights)
    site.link.mend()
    assert worker.subscriber.sync(wait=120).version == trainer.version + 1
    assert bits_of(worker.weights) == bits_of(newest)


def test_restarted_without_upstream_it_takes_no_worker_back(tmp_path, store, site, serve):
    trainer = Trainer(store)
    trainer.step(5)
    relay = site()
    await_whole(relay, trainer)
    relay.kill()
    with http_server(lambda request: request.answer(403)) as refusing:
        relay = serve(tmp_path / "site", "--upstream", refusing, token="secret")
        assert sparsesync.Subscriber(relay.url, copy_of(trainer.weights)).sync().version == 5
        await_whole(relay, trainer)
        assert Worker(relay, trainer).subscriber.sync().version == 5


def test_a_bucket_reaches_the_site_before_its_version_is_committed(tmp_path, store, site):
    trainer = Trainer(tmp_path / "ahead")
    shutil.copytree(trainer.store, store, dirs_exist_ok=True)
    relay = site()
    await_whole(relay, trainer)
    trainer.step()
    [bucket] = trainer.store.glob("data/000000000001-*-0.0")
    key = f"data/{bucket.name}"
    sparsesync.open_store(store)._put(key, bucket.read_bytes())
    wait_until(lambda: sparsesync.open_store(relay.url)._get(key) == bucket.read_bytes())
    assert relay.metrics()["version"] == 0


@pytest.mark.slow
def test_it_builds_anchors_from_the_base_and_bounds_its_disk(tmp_path, store, site):
    base = save(tmp_path / "base.safetensors", make_weights(0, 512))
    trainer = Trainer(store, base=base, upload_base=False)
    relay = site("--base", base, "--keep", 3)
    anchor_bytes, largest = base.stat().st_size * 0.7, 0
    for _ in range(60):
        trainer.step(share=0.5)
        await_whole(relay, trainer)
        largest = max(largest, relay.metrics()["stored_bytes"])
    Worker(relay, trainer).catch_up()
    deltas = sum(path.stat().st_size for path in store.glob("data/*-v*"))
    assert list(store.glob("data/*-a*"))
    assert site.origin.metrics()["sent_bytes_total"] < deltas + anchor_bytes / 2
    assert relay.metrics()["anchors_built_total"] >= 5
    assert largest < 4 * anchor_bytes < deltas / 2


def test_without_any_anchor_it_says_so_and_still_bounds_its_disk(tmp_path, store, site):
    base = save(tmp_path / "base.safetensors", make_weights(0, 512))
    trainer = Trainer(store, base=base, upload_base=False)
    relay = site("--keep", 2)
    worker = Worker(relay, trainer, base=base)
    for _ in range(10):
        trainer.step()
        worker.catch_up()
    wait_until(lambda: relay.metrics()["stored_bytes"] < trainer.bytes_in("data") / 4)
    assert relay.log.read_text().count("--base") == 1
    Worker(relay, trainer, base=base).catch_up()


def test_relays_chain(tmp_path, store, site, serve):
    trainer, first = Trainer(store), site()
    last = serve(tmp_path / "edge", "--upstream", first.url, token="secret")
    workers = [Worker(relay, trainer) for relay in (first, last, last)]
    for _ in range(5):
        trainer.step()
        for worker in workers:
            worker.catch_up()
    for relay in (first, last):
        assert relay.metrics()["upstream_bytes_total"] < trainer.bytes_in("data") + 20_000


@pytest.mark.slow
def test_it_follows_a_location_that_is_reused(store, site):
    trainer, relay = Trainer(store), site()
    trainer.step(3)
    worker = Worker(relay, trainer)
    worker.catch_up()
    shutil.rmtree(store)
    trainer = Trainer(store, seed=5)
    trainer.step()
    assert worker.subscriber.sync(wait=120).version == 1
    assert bits_of(worker.weights) == bits_of(trainer.weights)


def test_it_does_not_mix_two_histories_after_upstream_is_restored(tmp_path, store, site):
    trainer, relay = Trainer(store), site()
    shutil.copytree(store, tmp_path / "backup")
    trainer.step(3)
    await_whole(relay, trainer)
    site.link.cut()
    shutil.rmtree(store)
    (tmp_path / "backup").rename(store)
    trainer.publisher, trainer.weights = (
        sparsesync.Publisher(store, resume=True),
        make_weights(0, 512),
    )
    trainer.step(6, share=0.03)
    site.link.mend()
    Worker(relay, trainer).catch_up()
    assert "another history" in relay.log.read_text()


@pytest.mark.slow
def test_a_silent_upstream_does_not_hold_up_a_late_joiner(store, site):
    trainer = Trainer(store)
    trainer.step(12, share=0.5)
    trainer.step(2)
    relay = site("--store-option", "stall_seconds=3600")
    await_whole(relay, trainer)
    site.origin.process.send_signal(signal.SIGSTOP)
    assert sparsesync.open_store(relay.url)._get("anchors/000000000001", timeout=120) is None
    Worker(relay, trainer).catch_up()


def test_a_relay_says_when_upstream_is_empty_and_clears_what_killed_ones_left(
    tmp_path, store, site, serve, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    first, _ = serve(site.origin.url), serve(site.origin.url)
    wait_until(lambda: "there is no stream at" in first.log.read_text())
    first.kill()
    serve(site.origin.url)
    assert len(list(tmp_path.glob(".sparsesync-serve-*"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["data/*-a*-0.0", "data/*-v*-0.0", "manifests/*"])
def test_it_mends_damage_to_its_own_disk(tmp_path, store, site, pattern):
    trainer, relay = Trainer(store), site("--keep", 2)
    while relay.metrics()["anchors_built_total"] == 0:
        trainer.step(share=0.5)
        await_whole(relay, trainer)
    trainer.step(3)
    await_whole(relay, trainer)
    damaged = list((tmp_path / "site").glob(pattern))
    assert damaged
    for path in damaged:
        path.write_bytes(path.read_bytes()[:-1])
    Worker(relay, trainer).catch_up()
