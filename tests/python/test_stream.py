"""Stream and Mirror, what an update says of itself, and the verbs beside them."""

import datetime
import shutil
import subprocess
import time

import numpy as np
import pytest
import torch

import sparsesync
from helpers import (
    COMMAND,
    ROOT,
    bits_of,
    copy_of,
    load_bits,
    make_weights,
    run,
    run_json,
    save,
    trained,
    wait_until,
)


class Run:
    def __init__(self, store):
        self.publisher, self.versions = sparsesync.Publisher(store), []

    def publish(self, count=1, **options):
        for _ in range(count):
            step = len(self.versions)
            self.versions.append(trained([make_weights(), *self.versions][-1], step))
            metadata = {"step": step, "is_odd": step % 2 == 1}
            self.publisher.publish(self.versions[-1], metadata=metadata, **options)


@pytest.fixture
def training(store):
    return Run(store)


def overwrite_the_end(mirror):
    with (mirror / "model.safetensors").open("r+b") as file:
        file.seek(-2, 2)
        file.write(b"no")


def test_a_stream_gives_its_versions(store, training):
    stream, start = sparsesync.Stream(store), time.time()
    assert (stream.newest(), stream.versions(), stream.find(step=0)) == (None, [], None)
    training.publish(70)
    versions = stream.versions()
    assert [one.metadata["step"] for one in versions] == list(range(70))
    assert [one.digest for one in versions] == list(map(sparsesync.digest, training.versions))
    assert start - 1 < versions[0].time <= versions[-1].time < time.time()
    assert 0 < 10 * versions[1].bytes < versions[0].bytes
    assert (stream.newest(), stream.versions(last=3)) == (versions[-1], versions[-3:])
    assert (stream.versions(last=0), stream.versions(last=99)) == ([], versions)
    assert stream.find(is_odd=False) == versions[68]
    assert stream.find(step=np.int64(1), is_odd=True) == versions[1]
    for absent in ({"step": 1, "is_odd": False}, {"step": "1"}, {"is_odd": 1}, {"self": None}):
        assert stream.find(**absent) is None

    [log] = run_json("log", store, "--last", 2)
    assert [one["time"] for one in log["versions"]] == [one.time for one in versions[-2:]]
    shown = datetime.datetime.fromtimestamp(versions[-1].time, datetime.timezone.utc)
    assert f"{shown:%Y-%m-%dT%H:%M:%SZ}" in run("log", store, "--last", 1).splitlines()[1]
    assert sparsesync.Stream(ROOT / "tests/golden/stream").newest().time is None


def test_a_stream_is_maintained(store, training):
    stream = sparsesync.Stream(store)
    with pytest.raises(sparsesync.NotFoundError):
        stream.verify()
    training.publish(9)
    assert stream.compact() > 0 == stream.compact()
    assert stream.anchor(7) > 0 == stream.anchor(7)
    with pytest.raises(ValueError, match="keep"):
        stream.gc(0)
    assert stream.gc(keep=2) > 0
    audit = stream.verify()
    assert (audit.oldest, audit.newest, audit.rebuilt) == (7, 8, 2)
    with pytest.raises(sparsesync.NotFoundError, match="removed"):
        stream.compare(training.versions[3], 3)
    max(store.glob("data/*8-v*.0")).write_bytes(b"damaged")
    with pytest.raises(sparsesync.CorruptError):
        stream.verify()


def test_the_tensors_that_differ_are_named(store, training, tmp_path):
    training.publish(2)
    stream, weights = sparsesync.Stream(store), copy_of(training.versions[0])
    assert stream.compare(weights, 0) == stream.compare(iter(weights.items()), 0) == []
    assert "bit for bit" in run("compare", store, save(tmp_path / "w", weights), "--version", 0)
    assert {"a", "b", "c"} <= set(stream.compare(weights))
    weights["a"][5, 5] *= -1
    weights |= {"b": weights["b"].reshape(96, 64), "other": weights.pop("c")}
    assert stream.compare(weights, 0) == ["a", "b", "c", "other"]
    assert "lacks: 4" in run(
        "compare", store, save(tmp_path / "w", weights), "--version=0", status=1
    )


def test_a_comparison_casts_only_if_asked_and_knows_ties(store):
    masters = {"w": torch.randn(9)}
    sparsesync.Publisher(store, dtype="BF16").publish(masters)
    assert sparsesync.Stream(store).compare(masters) == ["w"]
    assert sparsesync.Stream(store).compare(masters | {"head": masters["w"]}, dtype="BF16") == []


@pytest.mark.parametrize("worker", ["subscriber", "mirror"])
def test_an_update_says_what_it_is_and_how_long_it_took(worker, store, training, tmp_path):
    weights, folder = make_weights(9), tmp_path / "mirror"
    follower = sparsesync.Subscriber(store, weights)
    spoil = lambda: weights["c"].fill(0)  # noqa: E731
    if worker == "mirror":
        follower, spoil = sparsesync.Mirror(store, folder), lambda: overwrite_the_end(folder)

    def sync(**options):
        start = time.monotonic()
        update = follower.sync(**options)
        phases = update.fetch_seconds, update.verify_seconds, update.commit_seconds
        assert min(phases) >= 0 < update.commit_seconds <= sum(phases) < time.monotonic() - start
        held = load_bits(folder) if worker == "mirror" else bits_of(weights)
        assert held == bits_of(training.versions[follower.version])
        return update.kind, update.repaired_tensors

    for count, kind in [(1, "full"), (1, "delta"), (2, "catch-up")]:
        training.publish(count)
        assert sync() == (kind, [])
    assert follower.sync() is None
    for count in (0, 1):
        spoil()
        training.publish(count)
        assert sync() == ("repair", ["c"])
    training.publish()
    assert sync() == ("delta", [])
    training.publish(full=True)
    assert sync() == ("full", [])


def test_a_repair_stays_one_until_it_is_committed_and_a_restart_is_none(store, training):
    training.publish(3)
    weights = copy_of(training.versions[1])
    subscriber = sparsesync.Subscriber(store, weights)
    assert subscriber.sync().kind == "delta"
    weights["b"].fill(0)
    assert subscriber.prepare().kind == "repair"
    update = subscriber.prepare()
    assert (update.kind, update.repaired_tensors, update.commit_seconds) == ("repair", ["b"], 0)
    update.commit()
    assert update.commit_seconds > 0


def test_a_mirror_waits_goes_back_and_shares_its_folder(store, training, tmp_path):
    mirror = sparsesync.Mirror(store, folder := tmp_path / "mirror")
    assert (mirror.sync(wait=0.05), mirror.version, folder.exists()) == (None, None, False)
    training.publish(3)
    assert mirror.sync(wait=60).metadata["step"] == 2
    assert mirror.sync(wait=0.05) is mirror.sync(version=3, wait=0.05) is None
    with pytest.raises(sparsesync.TimeoutError):
        mirror.sync(version=3, timeout=0.05)
    run("pull", store, folder, "--version", 1)
    assert mirror.version == 1
    assert mirror.sync(version=1).changed_tensors == []
    assert mirror.sync(version=0).version == mirror.version == 0


def test_every_misses_no_version_through_failures_and_restarts(store, training, tmp_path, start):
    (seen := tmp_path / "seen").touch()
    note = f'echo $SPARSESYNC_VERSION $(sparsesync digest "$SPARSESYNC_DIR") >> "{seen}"'
    words = "pull", store, tmp_path / "mirror", "--every", 3, "--exec"
    note = note.replace("sparsesync", COMMAND[0], 1)

    def handled():
        pairs = [line.split() for line in seen.read_text().splitlines()]
        assert all(digest == sparsesync.digest(training.versions[int(n)]) for n, digest in pairs)
        return [int(number) for number, _ in pairs]

    training.publish(8)
    run(*words[:-1])  # A trial with no command.
    run(*words, f"[ $SPARSESYNC_VERSION != 3 ] && {note}", status=1)
    run(*words, note)
    run(*words, note)
    assert handled() == [0, 3, 6]
    follower = start(*words, note, "--follow", stdout=subprocess.DEVNULL)
    training.publish(6)
    wait_until(
        lambda: (tmp_path / "mirror/.sparsesync/exec-every-3.json").read_text().count('"least":13')
    )
    follower.kill()
    assert handled() == [0, 3, 6, 9, 12]

    training.publish(6)
    sparsesync.Stream(store).gc(3)
    assert "add --version 17" in run(*words, note, "--follow", status=1)
    run(*words, note, "--version", 17)
    assert handled()[5:] == [18]

    shutil.rmtree(store)
    seen.write_text("")
    training = Run(store)
    training.publish(4)
    run(*words, note)
    assert handled() == [0, 3]


def test_every_keeps_its_start_and_takes_a_restored_stores_new_versions(store, training, tmp_path):
    words = "pull", store, tmp_path / "mirror", "--every", 2, "--exec", "true"

    def pulled(*more):
        lines = run_json(*words, *more)
        assert "repair" not in [one["kind"] for one in lines]
        return [one["version"] for one in lines]

    training.publish(4)
    run(*words[:-1], "false", status=1)
    sparsesync.Stream(store).gc(3)
    assert "version 0 was removed" in run(*words, status=1)
    shutil.copytree(store, tmp_path / "backup")
    training.publish(5)
    assert pulled("--version", 1) == [2, 4, 6, 8]

    shutil.rmtree(store)
    (tmp_path / "backup").rename(store)
    assert pulled() == []
    training.publisher = sparsesync.Publisher(store, resume=True)
    training.publish(3)
    assert pulled() == [4, 6]
