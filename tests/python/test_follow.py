"""pull --follow and publish --watch, as real processes."""

import json
import subprocess

import pytest
import torch
import transformers

import sparsesync
from helpers import (
    COMMAND,
    bits_of,
    load_bits,
    make_weights,
    run,
    run_json,
    save,
    save_sharded,
    trained,
    wait_until,
)


def lines_of(path):
    return path.read_text().splitlines() if path.exists() else []


def test_from_pretrained_loads_a_mirror_with_its_side_files(tmp_path, store):
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    trainer = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    trainer.save_pretrained(tmp_path / "base", max_shard_size="8KB")
    (tmp_path / "base/optimizer.pt").write_text("not for workers")
    publisher = sparsesync.Publisher(store, base=tmp_path / "base")
    run("pull", store, tmp_path / "mirror")
    with torch.no_grad():
        trainer.float().lm_head.weight[::5] += 0.01
    publisher.publish(trainer)
    run("pull", store, tmp_path / "mirror")

    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "mirror")
    torch.testing.assert_close(loaded.state_dict(), trainer.bfloat16().state_dict(), rtol=0, atol=0)
    assert not (tmp_path / "mirror/optimizer.pt").exists()


def test_exec_runs_after_each_version_and_gets_its_values_as_text(tmp_path, store, start):
    mirror, log = tmp_path / "a mirror; $(touch injected)", tmp_path / "log"
    command = (
        f'echo "$SPARSESYNC_VERSION $SPARSESYNC_DIGEST $({COMMAND[0]} digest "$SPARSESYNC_DIR")'
        ' $SPARSESYNC_METADATA" >> log; echo noise'
    )
    follower = start(
        "pull",
        store,
        mirror,
        "--follow",
        "--json",
        "--exec",
        command,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
    )
    publisher, weights = sparsesync.Publisher(store), make_weights()
    metadata = {"note": "'; touch injected; $(touch injected) `touch injected`"}
    for version in range(3):
        weights = trained(weights, version)
        digest = publisher.publish(weights, metadata=metadata).digest
        wait_until(lambda version=version: len(lines_of(log)) > version)
        *values, text = lines_of(log)[version].split(" ", 3)
        assert (values, json.loads(text)) == ([str(version), digest, digest], metadata)
    follower.terminate()
    printed = follower.communicate(timeout=60)[0]
    assert follower.returncode == 0
    assert [json.loads(line)["version"] for line in printed.splitlines()] == [0, 1, 2]
    assert not (tmp_path / "injected").exists()


@pytest.mark.slow
def test_the_mirror_is_held_still_until_the_command_ends(tmp_path, store, start):
    publisher, old = sparsesync.Publisher(store), make_weights()
    publisher.publish(old)
    command = "touch started; until [ -e released ]; do sleep 0.02; done"
    start("pull", store, tmp_path / "mirror", "--exec", command, cwd=tmp_path)
    wait_until((tmp_path / "started").exists)
    try:
        publisher.publish(trained(old))
        assert "release the mirror" in run(
            "pull", store, tmp_path / "mirror", "--timeout", 2, status=1
        )
        assert load_bits(tmp_path / "mirror") == bits_of(old)
    finally:
        (tmp_path / "released").touch()
    run("pull", store, tmp_path / "mirror")
    assert load_bits(tmp_path / "mirror") == bits_of(trained(old))


def test_a_command_that_fails_ends_the_follower(tmp_path, store):
    sparsesync.Publisher(store).publish(make_weights())
    assert "status 3" in run(
        "pull", store, tmp_path / "mirror", "--follow", "--exec", "exit 3", status=1
    )


@pytest.mark.slow
def test_several_followers_share_one_mirror_and_each_sees_only_whole_versions(
    tmp_path, store, start
):
    logs = [tmp_path / f"log{number}" for number in range(3)]
    for log in logs:
        command = f'echo $SPARSESYNC_DIGEST $({COMMAND[0]} digest "$SPARSESYNC_DIR") >> {log}'
        start("pull", store, tmp_path / "mirror", "--follow", "--exec", command)
    publisher, weights = sparsesync.Publisher(store), make_weights(rows=2000)
    for version in range(12):
        weights = trained(weights, version)
        digest = publisher.publish(weights).digest
        wait_until(lambda digest=digest: any(digest in "".join(lines_of(log)) for log in logs))
    wait_until(lambda: all(digest in "".join(lines_of(log)) for log in logs))
    assert all(len(set(line.split())) == 1 for log in logs for line in lines_of(log))


@pytest.mark.slow
def test_watch_takes_only_finished_checkpoints_and_goes_on_after_a_restart(tmp_path, store, start):
    def published():
        has_stream = (store / "index").exists()
        versions = run_json("log", store)[0]["versions"] if has_stream else []
        return [(version["metadata"]["checkpoint"], version["digest"]) for version in versions]

    runs, steps = tmp_path / "runs", {step: trained(make_weights(), step) for step in (9, 10, 11)}
    expected = [(f"checkpoint-{step}", sparsesync.digest(steps[step])) for step in steps]
    save_sharded(runs / "checkpoint-9", steps[9])
    content = save(tmp_path / "whole", steps[10]).read_bytes()
    (runs / "checkpoint-10").mkdir()
    with (runs / "checkpoint-10/model.safetensors").open("wb", buffering=0) as file:
        file.write(content[:1000])
        file.truncate(len(content))
        watcher = start("publish", store, runs, "--watch", "--settle", 0.1)
        wait_until(published)
        assert "waiting for version 1" in run(
            "pull", store, tmp_path / "m", "--version", 1, "--timeout", 1.5, status=1
        )
        file.write(content[1000:])
    wait_until(lambda: len(published()) == 2)
    watcher.terminate()
    assert watcher.wait(60) == 0

    save_sharded(runs / "checkpoint-11", steps[11])
    start("publish", store, runs, "--watch", "--settle", 0.1)
    wait_until(lambda: len(published()) >= 3)
    assert published() == expected
