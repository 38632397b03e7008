import os
import pty
import subprocess

import numpy as np
import pytest

import sparsesync
from helpers import (
    COMMAND,
    bits_of,
    load_bits,
    make_weights,
    run,
    run_json,
    safetensors_bytes,
    save,
    trained,
)

VERBS = [
    "diff",
    "apply",
    "digest",
    "inspect",
    "publish",
    "pull",
    "log",
    "status",
    "compare",
    "verify",
    "anchor",
    "gc",
]
VERBS += ["analyze", "compact", "follow", "serve"]


@pytest.fixture
def chain(tmp_path, monkeypatch):
    """Checkpoints named 0 to 3 in the working directory, and deltas named 01 to 23."""
    monkeypatch.chdir(tmp_path)
    versions = [make_weights()]
    for step in range(3):
        versions.append(trained(versions[-1], step))
        (tmp_path / f"{step}{step + 1}").write_bytes(sparsesync.diff(*versions[-2:]))
    for number, weights in enumerate(versions):
        save(tmp_path / str(number), weights)
    save(tmp_path / "other", {"x": np.arange(3)})
    return versions


def test_diff_inspect_apply_and_digest_agree(chain, tmp_path):
    [made] = run_json("diff", 0, 1, "-o", "delta", "--threads", 2)
    [seen] = run_json("inspect", "delta")
    changed = sum(np.count_nonzero(chain[0][name] != chain[1][name]) for name in chain[0])
    assert made["changed"] == sum(tensor["changed"] for tensor in seen["tensors"]) == changed
    assert made.items() <= seen.items()
    assert (tmp_path / "delta").read_bytes() == (tmp_path / "01").read_bytes()
    assert run("digest", 1).strip() == made["to"] == sparsesync.digest(chain[1])
    assert run_json("apply", 0, "01", 12, 23, "-o", "out") == run_json("digest", 3)
    assert load_bits(tmp_path / "out") == bits_of(chain[3])


def test_a_stream_through_every_verb(chain, tmp_path):
    published = run_json("publish", "store", 0, 1, "--metadata", '{"run": 7}')
    published += run_json("publish", "store", 2, 3, "--profile", "sliceable")
    assert [(p["version"], p["full"]) for p in published] == [(v, v == 0) for v in range(4)]
    [pulled] = run_json("pull", "store", "mirror", "--version", 1)
    saved_ns = (tmp_path / "1").stat().st_mtime_ns
    assert pulled["metadata"] == {"run": 7, "checkpoint": "1", "saved_ns": saved_ns}
    assert load_bits(tmp_path / "mirror") == bits_of(chain[1])

    assert [run_json("anchor", "store")[0]["added"] for _ in range(2)] == [True, False]
    assert run_json("gc", "store", "--keep", 2)[0]["removed_objects"] == 4
    versions = run_json("log", "store")[0]["versions"]
    assert [(v["retained"], v["anchor"]) for v in versions] == [(False,) * 2] * 2 + [
        (True,) * 2
    ] * 2
    assert [v["digest"] for v in versions] == [sparsesync.digest(weights) for weights in chain]
    assert run_json("verify", "store")[0]["rebuilt"] == 2
    assert run_json("pull", "store", "mirror")[0]["bytes"] < 5000
    assert load_bits(tmp_path / "mirror") == bits_of(chain[3])

    bucket = next((tmp_path / "store/data").glob("*3-v*.0"))
    bucket.write_bytes(bucket.read_bytes()[:-1])
    assert bucket.name in run("verify", "store", status=1)


def test_verbs_that_rebuild_weights_take_a_base_that_was_not_uploaded(chain, tmp_path):
    run("publish", "store", 1, 2, "--base", 0, "--no-upload-base")
    assert not run_json("publish", "store", 3, "--base", 0)[0]["full"]
    assert run_json("verify", "store")[0]["checksummed"] == 4
    assert run_json("verify", "store", "--base", 0)[0]["rebuilt"] == 4
    for words in (["pull", "store", "mirror"], ["anchor", "store"], ["gc", "store", "--keep", 2]):
        assert "as the base" in run(*words, status=1)
        run(*words, "--base", 0)
    assert load_bits(tmp_path / "mirror") == bits_of(chain[3])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("digest absent", "'absent': No such file"),
        ("digest 01", "is a delta, not a checkpoint"),
        ("inspect 0", "is a safetensors file, not a delta"),
        ("diff 0 other -o out", "Only in the new weights: 'x'"),
        ("diff 0 1 -o 0", "one of the inputs"),
        ("diff 0 1 -o .", "is a folder"),
        ("apply 01 0 -o out", "order of the arguments"),
        ("apply 2 01 -o out", "wrong base"),
        ("apply 1 01 -o 1", "already"),
        ("apply other 01 -o out", "model that it was made from"),
        ("apply 0 01 23 -o out", "'23' does not follow '01'"),
        ("apply 0 01 -o 01", "one of the deltas"),
        ("publish 0 1", "a store is a folder"),
        ("publish store 0 absent", "'absent'"),
        ("publish store 0 --base other", "started from as --base"),
        ("publish ftp://host/run 0", "'ftp://'"),
        ("pull store mirror", "no stream at 'store'"),
        ("log store", "no stream at 'store'"),
        ("gc store --keep 1", "no stream at 'store'"),
    ],
)
def test_an_ordinary_mistake_names_its_cause_and_changes_nothing(line, words, chain, tmp_path):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert words in run(*line.split(), status=1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["unknown"],
        ["diff", 0, 1],
        ["diff", 0, 1, 2, "-o", "out"],
        ["digest", 0, "--threads", 0],
        ["gc", "store", "--keep", 0],
        ["pull", "store", ""],
        ["pull", "store", "mirror", "--version", -1],
        ["pull", "store", "mirror", "--version", 1, "--follow"],
        ["publish", "store", 0, "--metadata", "step=7"],
        ["publish", "store", 0, "--no-upload-base"],
    ],
    ids=str,
)
def test_a_mistake_in_usage_exits_with_two(words, chain):
    assert run(*words, status=2)


def test_a_store_and_a_checkpoint_are_not_taken_for_each_other(chain, tmp_path):
    save(tmp_path / "folder/model.safetensors", chain[0])
    run("publish", "store", 0)
    assert "Name the store first" in run("publish", "folder", 1, status=1)
    assert "is a store" in run("pull", "store", "store", status=1)
    assert "is a store" in run("pull", "folder", "store", status=1)
    assert "is a store" in run("publish", "new", "store", status=1)
    assert "pass --watch" in run("publish", "new", ".", status=1)


def test_checkpoints_in_the_shells_order_get_a_warning(chain, tmp_path):
    save(tmp_path / "10", chain[3])
    done = subprocess.run([*COMMAND, "publish", "store", "1", "10", "2"], capture_output=True)
    assert b"'2' is taken after '10'" in done.stderr


def test_a_forgotten_output_option_is_named(chain):
    assert "--output is required" in run("diff", 0, 1, "out", status=2)


@pytest.mark.slow
def test_a_wait_for_a_version_is_announced(chain):
    run("publish", "store", 0, 1)
    message = run("pull", "store", "mirror", "--version", 9, "--timeout", 1, status=1)
    assert "waiting for version 9. The newest is 1." in message


@pytest.mark.parametrize(("options", "warnings"), [([], 1), (["--dtype", "BF16"], 0)])
def test_fp32_checkpoints_get_one_hint_to_cast_them(options, warnings, tmp_path):
    paths = [save(tmp_path / str(n), {"w": np.full(99, 1 + n / 7, "f4")}) for n in range(3)]
    words = [*COMMAND, "publish", tmp_path / "store", *paths, *options]
    assert subprocess.run(words, capture_output=True).stderr.count(b"--dtype BF16") == warnings


def test_a_watcher_warns_of_a_name_outside_the_series(chain, tmp_path, start):
    for number, name in enumerate(["step-1", "step-2", "reference"]):
        os.utime(save(tmp_path / f"runs/{name}.safetensors", chain[number]), (number, number))
    watcher = start("publish", "store", "runs", "--watch", "--settle", 0, stderr=subprocess.PIPE)
    assert "'reference.safetensors' is not named like 'step-2" in watcher.stderr.readline()


def test_a_watcher_tells_of_a_wrong_folder(tmp_path, store, start):
    sparsesync.Publisher(store).publish(make_weights())
    assert "is a store" in run("publish", tmp_path / "saves", store, "--watch", status=1)
    process = start("publish", store, tmp_path / "typo", "--watch", stderr=subprocess.PIPE)
    assert "typo' does not exist" in process.stderr.readline()


def test_a_watcher_whose_output_is_gone_stops_and_repeats_no_version(chain, tmp_path):
    save(tmp_path / "runs/1.safetensors", chain[0])
    with open("/dev/full", "w") as full:
        words = [*COMMAND, "publish", "store", "runs", "--watch", "--settle", "0"]
        assert subprocess.run(words, stdout=full, timeout=60).returncode == 1
    assert run_json("log", "store")[0]["newest"] == 0


def test_another_models_checkpoint_does_not_fence_out_the_trainer(chain, tmp_path):
    publisher = sparsesync.Publisher("store")
    publisher.publish(chain[0])
    assert "--full" in run("publish", "store", "other", status=1)
    save(tmp_path / "fp32", chain[0] | {"a": chain[0]["a"].astype(np.float32)})
    assert "--dtype" in run("publish", "store", "fp32", status=1)
    assert "own base" in run("publish", "store", 1, "--base", "other", status=1)
    assert publisher.publish(chain[1]).version == 1


@pytest.mark.slow
@pytest.mark.parametrize("verb", VERBS)
def test_every_verb_has_help_and_json(verb):
    text = run(verb, "--help")
    assert "--json" in text
    assert max(map(len, text.splitlines())) <= 100


def test_a_mistyped_verb_gets_the_list():
    message = run("analyse", "run", status=2)
    assert "'analyse' is not a verb" in message
    assert sorted(message.strip().rpartition(": ")[2].split(", ")) == sorted(VERBS)


def test_names_and_metadata_cannot_drive_the_terminal(tmp_path, store):
    name = "\x1b[2J\x9b\nw"
    (tmp_path / "delta").write_bytes(sparsesync.diff({name: np.zeros(2)}, {name: np.ones(2)}))
    sparsesync.Publisher(store).publish({name: np.zeros(2)}, metadata={name: name})
    for text in (run("inspect", tmp_path / "delta"), run("log", store)):
        assert "[2J" in text
        assert not {"\x1b", "\x9b"} & set(text)
    assert run_json("inspect", tmp_path / "delta")[0]["tensors"][0]["name"] == name


@pytest.mark.slow
def test_a_long_verb_shows_progress_on_a_terminal_and_stops_on_a_signal(tmp_path):
    header = {"w": {"dtype": "U8", "shape": [2**39], "data_offsets": [0, 2**39]}}
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(file.write(safetensors_bytes(header)) + 2**39)
    ours, theirs = pty.openpty()
    with subprocess.Popen([*COMMAND, "digest", tmp_path], stderr=theirs) as process:
        shown = os.read(ours, 100)
        process.terminate()
        assert process.wait(60) == 1
    assert b"%" in shown
    assert b"interrupted" in os.read(ours, 1000)
