"""The Python layer: its arguments, threads, signals and exit."""

import asyncio
import concurrent.futures
import gc
import json
import logging
import math
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

import sparsesync
from helpers import bits_of, copy_of, make_weights, run, run_python, save, trained


def test_importing_it_imports_neither_torch_nor_numpy():
    run_python("import sys, sparsesync; assert not {'torch', 'numpy'} & set(sys.modules)")


def test_reports_and_updates_describe_the_version(store):
    old, new = make_weights(), trained(make_weights())
    worker = copy_of(old)
    with sparsesync.Publisher(store) as publisher:
        publisher.publish(old)
        report = publisher.publish_async(new, metadata={"step": np.int64(7), "é": [1.5]}).result()
    assert json.loads(json.dumps(report.as_dict()))["ratio_to_dense"] > 10
    subscriber = sparsesync.Subscriber(store, worker)
    update = subscriber.prepare()
    assert (update.version, update.digest) == (1, report.digest)
    assert update.metadata == {"step": 7, "é": [1.5]}
    update.commit()
    assert (subscriber.version, bits_of(worker)) == (1, bits_of(new))
    assert subscriber.sync() is None
    update.undo()
    assert (subscriber.version, bits_of(worker)) == (0, bits_of(old))


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: sparsesync.digest(np.ones(3)), TypeError, "not a ndarray"),
        (lambda: sparsesync.digest([np.ones(2)]), TypeError, r"\(name, array\)"),
        (lambda: sparsesync.digest({"w": [1.0]}), TypeError, "'w' is a float"),
        (lambda: sparsesync.digest({1: np.ones(1)}), TypeError, "must be a str"),
        (lambda: sparsesync.digest({"w": []}), sparsesync.MismatchError, "'w' has no shards"),
        (lambda: sparsesync.digest({}, threads=0), ValueError, "threads"),
        (lambda: sparsesync.digest({}, timeout=-1), ValueError, "timeout"),
        (lambda: sparsesync.diff({}, {}, profile="tiny"), ValueError, "'sliceable'"),
        (lambda: sparsesync.apply("folder", b""), TypeError, "in place"),
        (lambda: sparsesync.apply({}, "path"), TypeError, "delta must be"),
        (lambda: sparsesync.Publisher("memory://", base={}), TypeError, "base must be a path"),
        (
            lambda: sparsesync.Publisher("memory://").publish({}, metadata={"loss": {1}}),
            TypeError,
            "no set",
        ),
        (lambda: sparsesync.Publisher("memory://", bucket_bytes="8Mb"), ValueError, "8MiB"),
        (lambda: sparsesync.open_store("folder", token="x"), ValueError, "no option 'token'"),
        (lambda: sparsesync.Publisher("memory://", keep=-1), ValueError, "keep"),
        (lambda: sparsesync.Publisher("memory://", dtype="int8"), ValueError, "BF16 or F16"),
        (lambda: sparsesync.Subscriber({}, "folder"), TypeError, "store must be a path"),
        (lambda: sparsesync.Subscriber("memory://", {}, only="w"), TypeError, "list of names"),
        (lambda: sparsesync.Subscriber("memory://", {}).sync(version=-1), ValueError, "version"),
        (
            lambda: sparsesync.Subscriber("memory://", {}).sync(version=1, timeout=0.1),
            TimeoutError,
            "timed out",
        ),
    ],
)
def test_a_misused_argument_is_named(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


def test_weights_that_hold_their_own_subscriber_can_be_collected(store):
    class Weights(dict):
        pass

    weights = Weights(make_weights())
    weights.subscriber = sparsesync.Subscriber(store, weights)
    array = weakref.ref(weights["a"])
    del weights
    gc.collect()
    assert array() is None


def test_a_tilde_means_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert sparsesync.open_store("~/run").name == str(tmp_path / "run")
    save(tmp_path / "model/model.safetensors", weights := make_weights())
    (tmp_path / "model/config.json").write_text("{}")
    assert sparsesync.digest("~/model/model.safetensors") == sparsesync.digest(weights)
    sparsesync.Publisher("~/run").publish(Path("~/model"))
    run("pull", tmp_path / "run", tmp_path / "mirror")
    assert (tmp_path / "mirror/config.json").read_text() == "{}"


def test_a_loss_that_is_not_finite_does_not_fail_a_publish(store):
    metadata = {"loss": np.float32("nan"), "norms": [math.inf, -math.inf], "text": "NaN, é"}
    sparsesync.Publisher(store).publish(make_weights(), metadata=metadata)
    stored = sparsesync.Stream(store).find(loss=math.nan).metadata
    assert stored == {"loss": "NaN", "norms": ["Infinity", "-Infinity"], "text": "NaN, é"}


def test_versions_repairs_and_retries_are_logged(store, caplog):
    caplog.set_level(logging.INFO, "sparsesync")
    worker = make_weights(1)
    subscriber = sparsesync.Subscriber(store, worker)
    with sparsesync.Publisher(store) as publisher:
        publisher.publish(make_weights())
        subscriber.prepare().commit()
        publisher.publish_async(trained(make_weights()))  # Nobody asks for its result.
    worker["b"].fill(0)
    subscriber.sync()
    max(store.glob("manifests/*")).write_text("100%s damaged")
    with pytest.raises(sparsesync.CorruptError):
        subscriber.sync()
    events = [
        (one.levelname, *map(one.sparsesync.get, ("event", "version"))) for one in caplog.records
    ]
    assert events == [
        ("INFO", "published", 0),
        ("INFO", "committed", 0),
        ("INFO", "published", 1),
        ("WARNING", "committed", 1),
        ("WARNING", "retry", None),
    ]
    assert "overwritten 'b'" in caplog.messages[3]


def test_a_pending_publish_can_be_awaited(store):
    async def main(publisher):
        pending = publisher.publish_async({"w": np.arange(5_000_000)})
        waiting = asyncio.ensure_future(pending)
        await asyncio.sleep(0)
        waiting.cancel()
        assert (await pending).version == 0
        sparsesync.Publisher(store, resume=True)
        with pytest.raises(sparsesync.ConflictError):
            await publisher.publish_async({"w": np.arange(1, 5_000_001)})

    with sparsesync.Publisher(store) as publisher:
        asyncio.run(main(publisher))


def test_closing_a_subscriber_ends_the_waits_of_other_threads(store):
    sparsesync.Publisher(store).publish(make_weights())
    with (
        concurrent.futures.ThreadPoolExecutor() as pool,
        sparsesync.Subscriber(store, make_weights(1)) as subscriber,
    ):
        subscriber.sync()
        waits, insists = (
            pool.submit(subscriber.sync, wait=500),
            pool.submit(subscriber.sync, version=9),
        )
        assert not concurrent.futures.wait([waits, insists], 0.5).done
    assert (waits.result(), subscriber.version) == (None, 0)
    with pytest.raises(sparsesync.TimeoutError, match="closed"):
        insists.result()
    with pytest.raises(ValueError, match="closed"):
        subscriber.sync()


def test_a_waiting_worker_lets_other_threads_run(store):
    subscriber = sparsesync.Subscriber(store, make_weights(1))
    waiter = threading.Thread(target=subscriber.sync, kwargs={"wait": 200})
    waiter.start()
    sparsesync.Publisher(store).publish(make_weights())
    waiter.join()
    assert subscriber.version == 0


@pytest.mark.parametrize(
    "call",
    [
        "sparsesync.Subscriber('memory://', {}).sync(wait=1000)",
        "sparsesync.digest({'w': numpy.broadcast_to(numpy.ones(1), (2**20, 2**20))}, threads=2)",
    ],
)
def test_ctrl_c_ends_a_long_call(call):
    code = f"""
import os, signal, threading, numpy, sparsesync
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    {call}
except KeyboardInterrupt:
    print("interrupted")
"""
    assert run_python(code).stdout == "interrupted\n"


def test_a_script_that_ends_without_close_still_commits_its_version(store):
    code = """
import sys, numpy, sparsesync
publisher = sparsesync.Publisher(sys.argv[1])
publisher.publish_async({"w": numpy.arange(5_000_000)})
"""
    assert run_python(code, store).stderr == ""
    assert sparsesync.Subscriber(store, {"w": np.zeros(5_000_000, int)}).sync().version == 0


@pytest.mark.slow
def test_a_daemon_thread_inside_the_library_does_not_spoil_the_exit():
    code = """
import threading, time, numpy, sparsesync
subscriber = sparsesync.Subscriber("memory://", {"w": numpy.ones(3)})
def follow():
    while True:
        subscriber.sync(wait=0.001)
threading.Thread(target=follow, daemon=True).start()
time.sleep(0.05)
"""
    for _ in range(5):
        assert run_python(code).stderr == ""


def test_a_child_forked_during_an_upload_can_compute_and_exit(store):
    code = """
import os, sys, numpy, sparsesync
weights = {"w": numpy.arange(5_000_000)}
expected = sparsesync.digest(weights, threads=2)
publisher = sparsesync.Publisher(sys.argv[1], threads=2)
pending = publisher.publish_async(weights)
if os.fork() == 0:
    sys.exit(sparsesync.digest(weights, threads=2) != expected)
assert os.wait()[1] == 0 and pending.result().digest == expected
"""
    run_python(code, store)
