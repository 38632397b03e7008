"""Spans, through the command and through relays."""

import json
import signal
import subprocess

import sparsesync
from helpers import bits_of, copy_of, load_bits, make_weights, run, run_json, save, wait_until
from reference import Decoder, read_spans


class Trainer:
    """The same few weights move in every step, so a span is about as large as one delta."""

    def __init__(self, store, **options):
        self.weights = make_weights(0, 2048)
        self.first = copy_of(self.weights)
        self.publisher = sparsesync.Publisher(store, **options)
        if "base" not in options:
            self.publisher.publish(self.weights)

    def step(self, count):
        largest = max(self.weights.values(), key=lambda array: array.nbytes)
        for _ in range(count):
            largest.reshape(-1).view("u1")[::64] += 1
            self.report = self.publisher.publish(self.weights)


def result_of(*words):
    (result,) = run_json(*words)
    return result


def spans_in(store):
    return read_spans(store) if (store / "spans/list").exists() else {}


def test_compact_adds_the_spans_that_the_format_page_and_the_other_verbs_describe(store, tmp_path):
    trainer = Trainer(store)
    trainer.step(16)
    added = result_of("compact", store)
    spans = read_spans(store)
    assert set(spans) == {(0, 4), (4, 8), (8, 12), (12, 16), (0, 8), (8, 16), (0, 16)}
    assert (added["added"], added["bytes"]) == (7, sum(size for _, size in spans.values()))

    decoder = Decoder()
    decoder.apply_version(store, 0)
    decoder.apply_version(store, 16, span_id=spans[0, 16][0])
    assert decoder.as_bytes() == bits_of(trainer.weights)

    logged = result_of("log", store)["versions"]
    assert {(one["from"], row["version"]) for row in logged for one in row["spans"]} == set(spans)
    assert "span from 8" in run("log", store)
    assert result_of("verify", store)["spans"] == 7
    assert any("spans" in note for note in result_of("analyze", store)["notes"])

    run("pull", store, tmp_path / "mirror", "--version", 0)
    assert result_of("pull", store, tmp_path / "mirror")["bytes"] < 4 * trainer.report.bytes
    assert load_bits(tmp_path / "mirror") == bits_of(trainer.weights)

    run("gc", store, "--keep", 6)
    assert result_of("verify", store)["spans"] == 4
    assert result_of("compact", store)["removed"] == 3


def test_compact_follows_a_live_publisher_and_stops_cleanly(store, start):
    follower = start("compact", store, "--follow", "--json", stdout=subprocess.PIPE)
    trainer = Trainer(store)
    trainer.step(8)
    wait_until(lambda: (0, 8) in spans_in(store))
    trainer.step(8)
    wait_until(lambda: (0, 16) in spans_in(store))
    follower.send_signal(signal.SIGTERM)
    lines = [json.loads(line) for line in follower.communicate()[0].splitlines()]
    assert follower.returncode == 0
    assert 3 <= sum(line["added"] for line in lines) <= 7
    assert result_of("verify", store)["spans"] == 7


def test_a_relay_builds_spans_and_serves_them_without_upstream(store, tmp_path, serve, link_to):
    base = save(tmp_path / "base.safetensors", make_weights(0, 2048))
    trainer = Trainer(store, base=base, upload_base=False)
    link = link_to(serve(store))
    relay = serve(tmp_path / "site", "--upstream", link.url, "--base", base)
    wait_until(lambda: relay.metrics().get("whole_version") == 0)
    trainer.step(16)
    wait_until(lambda: relay.metrics()["spans_built_total"] == 7)
    assert not (store / "spans").exists()
    assert relay.metrics()["upstream_bytes_total"] < 20 * trainer.report.bytes

    link.cut()
    wait_until(lambda: relay.metrics()["upstream_up"] == 0)
    update = sparsesync.Subscriber(relay.url, trainer.first).sync()
    assert bits_of(trainer.first) == bits_of(trainer.weights)
    assert update.bytes < 4 * trainer.report.bytes


def test_a_relay_that_starts_late_takes_upstreams_spans(store, tmp_path, serve):
    base = save(tmp_path / "base.safetensors", make_weights(0, 2048))
    trainer = Trainer(store, base=base, upload_base=False)
    trainer.step(32)
    run("compact", store, "--base", base)
    relay = serve(tmp_path / "site", "--upstream", serve(store).url, "--base", base)
    wait_until(lambda: relay.metrics().get("whole_version") == 32)
    assert relay.metrics()["upstream_bytes_total"] < 6 * trainer.report.bytes
