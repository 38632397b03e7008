"""The library never crashes, hangs or robs the process that it lives in."""

import contextlib
import json
import os
import resource
import socket
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
import torch

import sparsesync
import starved
from helpers import (
    bits_of,
    load_bits,
    make_weights,
    run,
    run_python,
    safetensors_bytes,
    save,
    trained,
    wait_until,
)

KILOBYTES = [0, 1200, 5000, 11_000, 400_000]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "levels"),
    [
        ("memory", KILOBYTES),
        ("descriptors", [0, 1, 3, 6, 40]),
        ("threads", [0, 1, 3]),
        pytest.param("memory", range(0, 30_000, 290), marks=pytest.mark.soak),
        pytest.param("descriptors", range(20), marks=pytest.mark.soak),
        pytest.param("threads", range(12), marks=pytest.mark.soak),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_a_starved_call_ends_in_a_result_or_one_of_our_errors(kind, levels, tmp_path, serve):
    starved.prepare(tmp_path / "start")
    words = [starved.__file__, kind, tmp_path, serve(tmp_path / "start/run").url, *levels]
    done = subprocess.run([sys.executable, *map(str, words)], stdout=subprocess.PIPE, check=True)
    *bad, counts = done.stdout.decode().splitlines()
    assert not bad, "\n".join(bad)
    succeeded, failed = json.loads(counts)
    print(f"{succeeded} results, and {failed} errors")
    # Each level has a call and a verb that fail for other reasons.
    assert succeeded > 0 < failed - 2 * len(levels)


def test_no_thread_local_has_a_destructor():
    """glibc aborts if it has no memory to record one, which starving hits once in 200 runs."""
    imported = subprocess.check_output(["nm", "-Du", sparsesync._core.__file__], text=True)
    assert "__cxa_throw" in imported
    assert "__cxa_thread_atexit" not in imported, "use make_thread_scratch"


def test_a_header_too_large_for_the_memory_is_an_error(tmp_path):
    header = {"__metadata__": {"x": [{}] * 2_000_000}}
    (file := tmp_path / "model.safetensors").write_bytes(safetensors_bytes(header))
    code = """
import resource, sys, sparsesync
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20),) * 2)
try:
    sparsesync.digest(sys.argv[1])
except MemoryError:
    print("refused")
"""
    assert run_python(code, file).stdout == "refused\n"


@pytest.mark.slow
def test_memory_that_changes_under_a_call_gives_no_crash_and_no_false_version():
    code = """
import contextlib, itertools, sys, threading, time, ml_dtypes, numpy as np, sparsesync
rng, seconds = np.random.default_rng(0), float(sys.argv[1])
first = rng.normal(0, 0.02, 1 << 19).astype(ml_dtypes.bfloat16)
def moved(share, most):
    steps = (rng.random(first.size) < share) * rng.integers(-most, most + 1, first.size)
    return (first.view("u2") + steps.astype("u2")).view(first.dtype)
states = [first, moved(0.01, 1), moved(0.05, 2000), moved(1, 3), moved(1, 30000), first * 0]
racing = {"w": first.copy()}
def write():
    for state in itertools.cycle(rng.choice(len(states), 997)):
        np.copyto(racing["w"].view("u2"), states[state].view("u2"))
        time.sleep(2e-5)
threading.Thread(target=write, daemon=True).start()
store = sparsesync.open_store("memory://")
publisher, subscriber = sparsesync.Publisher(store), sparsesync.Subscriber(store, racing)
end = time.monotonic() + seconds
while time.monotonic() < end:
    for still in ({"w": state} for state in states):
        for call in (
            lambda: sparsesync.diff(racing, still),
            lambda: sparsesync.diff(still, racing),
            lambda: sparsesync.apply(racing, sparsesync.diff({"w": first}, still)),
            lambda: publisher.publish(racing),
            lambda: subscriber.sync(timeout=0.05),
        ):
            with contextlib.suppress(sparsesync.Error):
                call()
publisher.publish({"w": first}, full=True)
sparsesync.Subscriber(store, worker := {"w": first * 0}).sync()
assert worker["w"].tobytes() == first.tobytes()
"""
    run_python(code, 6)


@pytest.mark.parametrize("left_bytes", [0, 64])
def test_memory_that_an_engine_gives_up_between_reads_is_an_error(left_bytes, store):
    publisher = sparsesync.Publisher(store)
    publisher.publish({"w": torch.zeros(2**24)})
    memory = (worker := {"w": torch.zeros(2**24)})["w"].untyped_storage()
    subscriber = sparsesync.Subscriber(store, worker)
    subscriber.sync()
    step = lambda value: {"w": torch.zeros(2**24).index_fill(0, torch.tensor(2**23), value)}  # noqa: E731
    publisher.publish(step(1))
    update = subscriber.prepare()
    memory.resize_(left_bytes)
    for call in (update.commit, subscriber.sync, lambda: publisher.publish(worker)):
        with pytest.raises(sparsesync.UnsupportedError, match="freed"):
            call()

    memory.resize_(2**26)
    subscriber.sync()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(subscriber.sync, wait=60)
        assert not wait([waiting], 1).done
        memory.resize_(left_bytes)
        publisher.publish(step(2))
        with pytest.raises(sparsesync.UnsupportedError, match="freed"):
            waiting.result()


@pytest.mark.parametrize("failing", ["prepare", "commit"])
def test_a_failed_call_lets_go_of_the_weights(failing, store):
    publisher, worker = sparsesync.Publisher(store), make_weights()
    publisher.publish(worker)
    subscriber = sparsesync.Subscriber(store, worker)
    subscriber.sync()
    publisher.publish(trained(worker))
    update, array = subscriber.prepare(), weakref.ref(worker["a"])
    worker["a"].fill(7)
    calls = {
        "prepare": lambda: subscriber.prepare(version=9, timeout=0.05),
        "commit": update.commit,
    }
    with pytest.raises(sparsesync.Error):
        calls[failing]()
    worker["a"] = worker["a"].copy()
    assert array() is None


@pytest.mark.parametrize("megabytes", [20, 60])  # The second is too large to keep in memory.
def test_a_delta_file_that_is_cut_short_while_it_is_read_is_no_crash(megabytes, tmp_path, start):
    old, new = ({"w": np.frombuffer(os.urandom(megabytes << 20), np.uint8)} for _ in range(2))
    delta = sparsesync.diff(old, new)
    save(tmp_path / "old", old)
    (file := tmp_path / "delta").write_bytes(delta)
    process = start("apply", tmp_path / "old", file, "-o", tmp_path / "new.safetensors")
    while process.poll() is None and not is_using(process, file):
        pass
    os.truncate(file, 4096)
    assert process.wait() in (0, 1)
    file.write_bytes(delta)
    run("apply", tmp_path / "old", file, "-o", tmp_path / "new.safetensors")
    assert load_bits(tmp_path / "new.safetensors") == bits_of(new)


def is_using(process, file):
    with contextlib.suppress(OSError):
        folder = Path(f"/proc/{process.pid}")
        opened = [one.readlink() for one in folder.glob("fd/*")]
        return file in opened or str(file) in (folder / "maps").read_text()


def test_a_forked_trainer_that_ends_during_an_upload_commits_its_version(store):
    code = """
import multiprocessing, sys, numpy, sparsesync
def train():
    global publisher
    publisher = sparsesync.Publisher(sys.argv[1])
    publisher.publish_async({"w": numpy.arange(5_000_000)})
multiprocessing.get_context("fork").Process(target=train).start()
"""
    assert run_python(code, store).stderr == ""
    assert sparsesync.Stream(store).newest().version == 0


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_what_exec_has_started_keeps_the_mirror_still_after_pull_ends(
    ending, store, tmp_path, start
):
    publisher, mirror = sparsesync.Publisher(store), sparsesync.Mirror(store, tmp_path / "mirror")
    publisher.publish(make_weights())
    hook = "sh -c 'echo reading; read line' && true"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    pull = start("pull", store, tmp_path / "mirror", "--follow", "--exec", hook, **pipes)
    assert "reading\n" in iter(pull.stdout.readline, "")
    getattr(pull, ending)()
    pull.wait()
    publisher.publish(trained(make_weights()))
    with pytest.raises(sparsesync.TimeoutError, match="release the mirror"):
        mirror.sync(timeout=0.3)
    pull.stdin.close()
    assert mirror.sync(timeout=60).version == 1


def test_a_server_that_exec_leaves_running_does_not_hold_the_mirror(store, tmp_path, start):
    publisher, folder = sparsesync.Publisher(store), tmp_path / "mirror"
    publisher.publish(make_weights())
    pull = start("pull", store, folder, "--exec", "exec 3<&0; cat <&3 &", stdin=subprocess.PIPE)
    assert pull.wait() == 0
    publisher.publish(trained(make_weights()))
    assert sparsesync.Mirror(store, folder).sync(timeout=20).version == 1
    pull.stdin.close()


def test_a_relay_outlasts_a_lack_of_descriptors(store, tmp_path, serve):
    publisher, weights = sparsesync.Publisher(store), make_weights()
    publisher.publish(weights)
    relay = serve(tmp_path / "relay", "--upstream", serve(store).url)
    sparsesync.Subscriber(relay.url, worker := make_weights(1)).sync(wait=60)
    resource.prlimit(relay.process.pid, resource.RLIMIT_NOFILE, (32, 32))
    clients = [socket.create_connection(("127.0.0.1", relay.port)) for _ in range(40)]
    publisher.publish(trained(weights))
    wait_until(lambda: "open files" in relay.log.read_text() or relay.process.poll())
    for client in clients:
        client.close()
    assert sparsesync.Subscriber(relay.url, worker).sync(version=1, wait=60).version == 1


def test_each_spelling_of_a_path_reaches_the_folder_that_it_means(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    save(home / "model.safetensors", make_weights())
    spellings = {
        (tmp_path / "mon modèle 50%").as_uri(): "mon modèle 50%",
        f"file://localhost{tmp_path}/a": "a",
        "~/b": "home/b",
        "c%20d": "c%20d",
    }
    for spelling, meant in spellings.items():
        run("publish", spelling, "~/model.safetensors")
        assert sparsesync.Stream(tmp_path / meant).newest() == sparsesync.Stream(spelling).newest()
    run("pull", "a", "~/mirror")
    assert {one.name for one in tmp_path.iterdir()} == {"home", "mon modèle 50%", "a", "c%20d"}
    assert sparsesync.Mirror("a", "~/mirror").version == 0
    # Release 0.1.0 would have made this folder for that URL.
    assert sparsesync.Stream(f"file://{tmp_path}/c%20d").newest().version == 0


@pytest.mark.parametrize(("text", "size"), [("2KiB", 2048), ("1.5 kB", 1500), ("3000", 3000)])
def test_a_size_may_have_a_unit(text, size, tmp_path):
    model = save(
        tmp_path / "model.safetensors", {f"{n}": make_weights(n, 2)["a"] for n in range(99)}
    )
    run("publish", tmp_path / "command", model, "--bucket-bytes", text)
    sparsesync.Publisher(tmp_path / "text", bucket_bytes=text).publish(model)
    sparsesync.Publisher(tmp_path / "number", bucket_bytes=size).publish(model)
    counts = {len(list(tmp_path.glob(f"{one}/data/*"))) for one in ("command", "text", "number")}
    assert counts == {min(counts)}
    assert min(counts) > 10
    assert "8MiB" in run("publish", tmp_path / "run", model, "--bucket-bytes", "8M", status=2)
