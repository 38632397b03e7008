"""What an operator sees: status, the metrics, and the example's alerts in a real Prometheus."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.parse
import urllib.request
import warnings

import pytest

import services
import sparsesync
from fleets import STATUS, each_engine, refuse
from helpers import COMMAND, ROOT, make_weights, run, save, trained, wait_until
from mocks import http_server

EXAMPLE = ROOT / "examples/monitoring"
TRAINER = """
import itertools, sys, time, torch, sparsesync
model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 256))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-6)
publisher = sparsesync.Publisher(sys.argv[1], dtype="BF16")
for step in itertools.count():
    model(torch.randn(8, 256)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    publisher.publish(model, metadata={"step": step})
    time.sleep(0.5)
"""


def status(*words):
    command = [*COMMAND, "status", *map(str, words), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    found = json.loads(done.stdout)
    assert done.returncode == (0 if found["healthy"] else 1)
    assert all(problem in done.stderr for problem in found["problems"])
    return found


def watched(start, *words):
    """Starts follow or pull with --metrics. Returns the process and that address."""
    process = start(*words, "--metrics", "127.0.0.1:0", "--json", stdout=subprocess.PIPE)
    return process, json.loads(process.stdout.readline())["metrics"]


def metrics(url):
    with urllib.request.urlopen(f"{url}/metrics", timeout=60) as answer:
        samples = re.findall(r"^sparsesync_(.+) (\S+)$", answer.read().decode(), re.MULTILINE)
    return {name: float(value) for name, value in samples}


@contextlib.contextmanager
def prometheus(folder, targets):
    """With the example's files, at a faster pace. Yields a function that runs a query."""
    shutil.copytree(EXAMPLE, folder)
    addresses = json.dumps([url.removeprefix("http://") for url in targets])
    settings, alerts = folder / "prometheus.yml", folder / "alerts.yml"
    text = re.sub(r"targets: .*", f"targets: {addresses}", settings.read_text())
    settings.write_text(text.replace(": 5s", ": 1s"))
    alerts.write_text(re.sub(r"for: \d+s", "for: 1s", alerts.read_text()))
    [port] = services.free_ports()
    words = [services.program("prometheus"), f"--web.listen-address=127.0.0.1:{port}"]

    def query(expression):
        url = f"http://127.0.0.1:{port}/api/v1/query?query={urllib.parse.quote(expression)}"
        with urllib.request.urlopen(url, timeout=60) as answer:
            return [one["metric"] for one in json.load(answer)["data"]["result"]]

    with services.running(words, port, folder / "log"):
        wait_until(lambda: "ready to receive" in (folder / "log").read_text())
        yield query


@pytest.mark.slow
def test_a_stalled_worker_overwritten_weights_and_a_dead_trainer_are_named(
    store, tmp_path, serve, start
):
    mirrors = [tmp_path / name for name in ("sound", 'stalls "here"', "overwritten")]
    hook = f"flock '{tmp_path}/stall' true"
    relay = serve(tmp_path / "relay", "--upstream", serve(store).url)
    urls = [
        watched(start, "pull", relay.url, mirror, "--follow", "--exec", command)[1]
        for mirror, command in zip(mirrors, ["true", hook, "true"], strict=True)
    ]
    with contextlib.ExitStack() as stack:
        trainer = subprocess.Popen([sys.executable, "-c", TRAINER, store])
        stack.callback(trainer.kill)
        query = stack.enter_context(prometheus(tmp_path / "prometheus", [relay.url, *urls]))

        def look():
            return status(store, *urls, relay.url)

        def firing(alert):
            return query(f'ALERTS{{alertname="{alert}", alertstate="firing"}}')

        def expect(event, shows, alert):
            began = time.monotonic()
            wait_until(lambda: shows(look()))
            shown = time.monotonic()
            wait_until(lambda: firing(alert))
            print(f"{event}: status {shown - began:.1f} s, alert {time.monotonic() - began:.1f} s")
            return [one.get("instance", "") for one in firing(alert)]

        def is_all_well():
            return look()["healthy"] and not query("ALERTS")

        wait_until(lambda: (look()["version"] or 0) > 5, 120)
        wait_until(lambda: len(query("rate(sparsesync_connections[1m])")) == 4 and is_all_well())
        for panel in json.loads((EXAMPLE / "dashboard.json").read_text())["panels"]:
            for target in panel["targets"]:
                assert query(target["expr"].replace("$job", "sparsesync")), panel["title"]

        def is_stalled(found):
            return [bool(one["problem"]) for one in found["servers"]] == [False, True, False, False]

        holder = ["flock", tmp_path / "stall", "cat"]
        with subprocess.Popen(holder, stdin=subprocess.PIPE):
            [instance] = expect("A stalled worker", is_stalled, "WorkerUnhealthy")
            assert (f"http://{instance}", firing("TrainerSilent")) == (urls[1], [])
            assert firing("WorkerUnhealthy")[0]["worker"] == str(mirrors[1])
            assert f"'{urls[1]}/' is stuck at version" in look()["problems"][0]
        wait_until(is_all_well)

        trainer.kill()
        expect("A dead trainer", lambda found: "trainer" in str(found["problems"]), "TrainerSilent")

        # No new version will bring this to light.
        with (mirrors[2] / "model.safetensors").open("r+b") as file:
            file.seek(-2, os.SEEK_END)
            file.write(b"no")
        [instance] = expect(
            "Overwritten weights",
            lambda found: "overwritten '1.weight'" in str(found["servers"][2]["error"]),
            "WeightsOverwritten",
        )
        assert f"http://{instance}" == urls[2]
        assert [one["repairs"] for one in look()["servers"]] == [0, 0, 1, 0]
        assert [sparsesync.Stream(store).compare(mirror) for mirror in mirrors] == [[]] * 3


def test_it_tells_of_the_stream(store, serve):
    assert "no stream" in status(store)["problems"][0]
    publisher, weights = sparsesync.Publisher(store), make_weights()
    publisher.publish(weights)
    reports = [publisher.publish(trained(weights, n), metadata={"é": "\x1b"}) for n in (1, 2)]
    assert status(store)["max_age_seconds"] is None  # A burst at the start is no pace.
    found = status(store, "--max-age", 600)
    assert (found["version"], found["healthy"], found["servers"]) == (2, True, [])
    assert 0 < found["age_seconds"] < 600
    shares = [report.as_dict()["changed_share"] for report in reports]
    assert found["changed_share"] == pytest.approx(sum(shares) / 2)
    assert found["store_bytes"] == sum(one.stat().st_size for one in store.glob("data/*"))
    assert found["dense_bytes"] == reports[0].dense_bytes > 10 * found["delta_bytes"] > 0
    assert "since version 2" in status(store, "--max-age", 0)["problems"][0]
    assert status(serve(store).url)["store_bytes"] is None
    assert "\x1b" not in run("status", store, "--max-age", 600)


def test_a_mirror_that_others_meddle_with_is_not_shown_as_sound(store, tmp_path, start):
    for step in range(2):
        save(tmp_path / "saved/model.safetensors", make_weights(step))
        (tmp_path / "saved/tokenizer.json").write_text("{}")
        run("publish", store, tmp_path / "saved")
    mirror = tmp_path / "mirror"
    _, url = watched(start, "pull", store, mirror, "--follow", "--verify-every", 0.1)

    def await_row(**wanted):
        wait_until(lambda: wanted.items() <= status(store, url)["servers"][0].items())

    await_row(version=1, repairs=0)
    (mirror / "tokenizer.json").unlink()
    await_row(version=1, repairs=1)
    mirror.rename(tmp_path / "moved")
    await_row(version=1, repairs=2)
    (mirror / "tokenizer.json").write_text("[]")
    await_row(version=1, repairs=3)
    assert (mirror / "tokenizer.json").read_text() == "{}"
    assert "'tokenizer.json'" in status(store, f"{url}/metrics")["servers"][0]["error"]
    run("pull", store, mirror, "--version", 0)
    await_row(version=0, lag=1)


def test_a_pull_tells_of_the_side_files_that_it_puts_back(store, tmp_path):
    def publish(step):
        save(tmp_path / "saved/model.safetensors", make_weights(step))
        (tmp_path / "saved/config.json").write_text("{}")
        (tmp_path / "saved/vocab.txt").write_text(str(step))
        run("publish", store, tmp_path / "saved")

    mirror = sparsesync.Mirror(store, tmp_path / "mirror")
    publish(0)
    mirror.sync()
    (tmp_path / "mirror/config.json").write_text('{"mine": 1}')
    publish(1)
    with pytest.warns(RuntimeWarning, match="changed or removed 'config.json' in the mirror"):
        mirror.sync()
    publish(2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert mirror.sync().version == 2


def test_a_backlog_has_the_pace_at_which_it_was_saved(store, tmp_path):
    folders = [tmp_path / f"step-{step}" for step in range(5)]
    for step, folder in enumerate(folders):
        save(folder / "model.safetensors", make_weights(step))
        os.utime(folder / "model.safetensors", (1e9 + 600 * step,) * 2)
    run("publish", store, *folders)
    assert status(store)["interval_seconds"] == pytest.approx(600)


def test_a_relay_that_has_lost_its_upstream_is_named(store, tmp_path, serve):
    sparsesync.Publisher(store).publish(make_weights())
    upstream = serve(store)
    relay = serve(tmp_path / "relay", "--upstream", upstream.url)
    wait_until(lambda: status(relay.url, relay.url)["healthy"])
    upstream.kill()
    wait_until(lambda: "cannot reach its upstream" in str(status(relay.url, relay.url)["problems"]))
    assert "its link may be down" in status(relay.url, "--max-age", 0)["problems"][0]


def test_side_files_may_be_edited_by_the_hook(store, tmp_path, start):
    def publish(step):
        save(tmp_path / "saved/model.safetensors", make_weights(step))
        for name in ("config.json", "tokenizer.json"):
            (tmp_path / "saved" / name).write_text("{}")
        run("publish", store, tmp_path / "saved")

    def verified_at():
        began = time.time()
        age = status(store, url)["servers"][0]["verified_age_seconds"]
        return 0 if age is None else began - age

    def runs_once_idle(version):
        wait_until(lambda: status(store, url)["servers"][0]["version"] == version)
        first = verified_at()
        wait_until(lambda: verified_at() > first + 2)
        return (tmp_path / "runs").read_text().count("\n")

    publish(0)
    hook = 'cd "$SPARSESYNC_DIR" && rm tokenizer.json && echo >>config.json && echo >>../runs'
    words = "pull", store, tmp_path / "mirror", "--follow", "--verify-every", 0.1, "--exec", hook
    _, url = watched(start, *words)
    assert runs_once_idle(0) == 1
    publish(1)
    assert runs_once_idle(1) == 2
    assert status(store, url)["servers"][0]["error"] is None
    # Two pulls of one mirror must not undo each other's work for ever.
    run("pull", store, tmp_path / "mirror")
    assert runs_once_idle(1) == 2


def test_a_hook_may_leave_a_side_file_unreadable(store, tmp_path):
    save(tmp_path / "saved/model.safetensors", make_weights())
    (tmp_path / "saved/config.json").write_text("{}")
    run("publish", store, tmp_path / "saved")
    hook = 'cd "$SPARSESYNC_DIR" && rm config.json && mkdir config.json'
    run("pull", store, tmp_path / "mirror", "--exec", hook)
    assert (tmp_path / "mirror/config.json").is_dir()


def test_a_worker_in_place_of_the_store_is_pointed_out(store, tmp_path, start):
    _, url = watched(start, "pull", store, tmp_path / "mirror", "--follow")
    done = subprocess.run([*COMMAND, "status", url], capture_output=True, text=True, timeout=120)
    assert "name the store before it" in done.stderr


def test_a_mirror_that_cannot_be_verified_is_unhealthy(store, tmp_path, start):
    sparsesync.Publisher(store).publish(make_weights())
    _, url = watched(start, "pull", store, tmp_path / "mirror", "--follow", "--verify-every", 0.1)
    wait_until(lambda: status(store, url)["healthy"])
    lock = tmp_path / "mirror/.sparsesync/lock"
    (loop := tmp_path / "loop").symlink_to(lock)
    loop.replace(lock)
    wait_until(lambda: status(store, url)["servers"][0]["problem"] == "cannot verify its weights")
    lock.unlink()
    wait_until(lambda: status(store, url)["healthy"])


def test_a_released_stream_has_no_times_and_is_not_called_late():
    found = status(ROOT / "tests/golden/stream", "--max-age", 0)
    assert (found["healthy"], found["age_seconds"]) == (True, None)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_engine_tells_what_it_holds_and_what_befell_it(site, engine, tmp_path):
    site = site(engine, count=2)
    words = site.store, *site.urls, "--engine", engine, "--max-age", 600
    assert [one["problem"] for one in status(*words)["servers"]] == [
        "holds no verified version"
    ] * 2
    site.follower.sync()
    site.publish()
    site.servers[1].faults[{"vllm": "pause", "sglang": "pause_generation"}[engine]] = refuse
    with pytest.raises(sparsesync.StoreError):
        site.follower.sync()
    ahead, behind = status(*words)["servers"]
    assert (ahead["version"], ahead["lag"], ahead["kind"], ahead["error"]) == (1, 0, "delta", None)
    assert min(ahead[f"{phase}_seconds"] for phase in ("fetch", "verify", "pause")) > 0
    assert (behind["version"], behind["lag"], behind["problem"]) == (0, 1, None)
    assert "on purpose" in behind["error"]
    assert "is stuck at version 0" in status(*words[:-1], 0)["servers"][1]["problem"]
    assert "last error" in run("status", *words)
    site.assert_serves(1, 0)

    other = sparsesync.Publisher(tmp_path / "other")
    for seed in (0, 1):  # The first server is ahead of it, and then level with it.
        other.publish(make_weights(seed))
        assert "not this" in status(tmp_path / "other", *words[1:])["servers"][0]["problem"]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_follower_finds_and_repairs_idle_weights(site, engine, start):
    site = site(engine, count=2)
    _, url = watched(start, *site.command("--verify-every", 0.1, "--max-age", 600))
    look = lambda *servers: status(site.store, *servers, "--engine", engine, "--max-age", 600)  # noqa: E731
    wait_until(lambda: look(url)["healthy"])
    site.servers[1].engines[1].last.weight.zero_()
    wait_until(lambda: look(url)["servers"][1]["repairs"] == 1 and look(url)["healthy"])
    site.assert_serves(0, 0)
    for sound, repaired in (look(url)["servers"], look(*site.urls)["servers"]):
        assert (sound["error"], repaired["kind"]) == (None, "repair")
        assert "overwritten 'last.weight'" in repaired["error"]
    assert metrics(url)[f'worker_repairs_total{{worker="{site.urls[1]}/"}}'] == 1


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_engine_that_cannot_verify_its_weights_is_unhealthy(site, engine, start, tmp_path):
    site = site(engine)
    site.follower.sync()
    copy = shutil.copytree(site.store, tmp_path / "copy")  # Only the engine loses its store.
    _, url = watched(start, "follow", copy, *site.urls, "--engine", engine, "--verify-every", 0.1)

    def problems():
        found = status(copy, url, *site.urls, "--engine", engine)
        return [one["problem"] for one in found["servers"]]

    wait_until(lambda: problems() == [None, None])
    site.store.rename(tmp_path / "away")
    site.store.touch()
    wait_until(lambda: problems() == ["cannot verify its weights"] * 2)
    site.assert_serves(0)
    site.store.unlink()
    (tmp_path / "away").rename(site.store)
    wait_until(lambda: problems() == [None, None])


@each_engine
def test_a_followers_metrics_show_a_server_that_fails(site, engine, start):
    site = site(engine)
    _, url = watched(start, *site.command())
    label = f'{{worker="{site.urls[0]}/"}}'
    wait_until(lambda: metrics(url).get(f"worker_version{label}") == 0)
    site.servers[0].faults[STATUS[engine]] = refuse
    wait_until(lambda: metrics(url)[f"worker_up{label}"] == 0)
    assert metrics(url)[f"worker_errors_total{label}"] > 0
    assert "on purpose" in status(site.store, url)["servers"][0]["error"]


def test_a_frozen_process_does_not_answer_and_a_pinned_one_is_not_stuck(site, start):
    site = site("vllm")
    site.publish()
    process, url = watched(start, *site.command("--version", 0))
    wait_until(lambda: status(site.store, url)["servers"][0]["version"] == 0)
    rows = status(site.store, url, *site.urls, "--max-age", 0)["servers"]
    assert [(row["lag"], row["problem"]) for row in rows] == [(1, None)] * 2
    process.send_signal(signal.SIGSTOP)
    assert status(site.store, url, "--timeout", 0.5)["servers"][0]["problem"] == "does not answer"
    site.follower.sync(version=0)  # Which is not told to stay there.
    assert "stuck" in status(site.store, *site.urls, "--max-age", 0)["servers"][0]["problem"]


def test_the_streams_token_goes_to_no_engine(store, monkeypatch):
    monkeypatch.setenv("SPARSESYNC_TOKEN", "a" * 32)
    headers = []
    with http_server(lambda one: headers.append(str(one.headers)) or one.answer(404)) as url:
        assert "has no route" in status(store, url)["servers"][0]["error"]
    assert headers
    assert "a" * 32 not in str(headers)


def test_it_refreshes_and_notices_a_reused_location(store, start):
    sparsesync.Publisher(store).publish(make_weights())
    process = start("status", store, "--follow", "--json", stdout=subprocess.PIPE)
    lines = map(json.loads, process.stdout)
    assert next(lines)["version"] == 0
    shutil.rmtree(store)
    digest = sparsesync.Publisher(store).publish(make_weights(1)).digest
    assert any(next(lines)["digest"] == digest for _ in range(10))
    process.terminate()
    assert process.wait() == 0


def test_an_answer_that_is_nested_too_deeply_is_an_error(site):
    site = site("sglang")
    message = '{"a":' * 400_000 + "0" + "}" * 400_000
    site.servers[0].faults[STATUS["sglang"]] = lambda: (200, {"message": message})
    [row] = status(site.store, *site.urls, "--engine", "sglang")["servers"]
    assert "its plug-in answered" in row["error"]
    assert len(row["error"]) < 1000
