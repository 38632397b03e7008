"""A mirror loads as its source does, and a hub id stands for a folder."""

import json
import os
import subprocess

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import sparsesync
from helpers import COMMAND, load_bits, run, run_json, run_python

W = np.ones((4, 4), np.float32)


def write(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        save_file(content, path) if isinstance(content, dict) else path.write_text(content)
    return folder


def files_in(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {str(path) for path in paths if path.parts[0] != ".sparsesync"}


def warnings_of(*words):
    done = subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, check=True)
    return done.stderr


def test_subfolders_that_loaders_read_arrive_and_the_others_are_named(store, tmp_path):
    read = {
        "model.safetensors": {"w": W},
        "additional_chat_templates/tool_use.jinja": "tools",
        "1_Pooling/config.json": "{}",
    }
    others = {"2_Dense/model.safetensors": {"d": W}, "onnx/config.json": "{}", "logs/x.bin": ""}
    base = write(tmp_path / "base", read | others)
    assert "subfolders '2_Dense', 'onnx' of" in warnings_of("publish", store, base)
    run("pull", store, tmp_path / "mirror")
    assert files_in(tmp_path / "mirror") == read.keys()
    run("diff", base, base, "-o", tmp_path / "delta")
    run("apply", base, tmp_path / "delta", "-o", tmp_path / "out")
    assert files_in(tmp_path / "out") == read.keys()
    plain = {"model.safetensors": {"w": W}, "config.json": "{}"}
    run("publish", store, write(tmp_path / "plain", plain), "--full")
    run("pull", store, tmp_path / "mirror")
    assert files_in(tmp_path / "mirror") == plain.keys()


@pytest.mark.parametrize("path", ["", "diffusion_pytorch_model.safetensors"])
def test_a_mirror_has_the_file_name_and_the_header_metadata(path, store, tmp_path):
    name = "diffusion_pytorch_model.safetensors"
    (tmp_path / "unet").mkdir()
    for number, words in enumerate([[], ["--full"]]):
        notes = {"format": "pt", "layer.weight": json.dumps({"_type": f"Int8é{number}"})}
        save_file({"w": W}, tmp_path / "unet" / name, notes)
        run("publish", store, tmp_path / "unet" / path, *words)
        run("pull", store, tmp_path / "mirror")
        assert files_in(tmp_path / "mirror") == {name}
        assert safe_open(tmp_path / "mirror" / name, "np").metadata() == notes


@pytest.mark.parametrize("words", [[], ["--watch"]])
def test_a_pipeline_is_not_taken_for_a_series(words, store, tmp_path):
    parts = {f"{part}/diffusion_pytorch_model.safetensors": {part: W} for part in ("unet", "vae")}
    pipeline = write(tmp_path / "pipe", parts | {"model_index.json": "{}"})
    assert "diffusers pipeline" in run("publish", store, pipeline, *words, status=1)


@pytest.mark.parametrize(
    "others",
    [
        {"consolidated.safetensors": {"tok": W}},
        {"model.fp16.safetensors": {"w": W.astype(np.float16)}},
        {"value_head.safetensors": {"v": W}, "config.json": "{}"},
    ],
)
def test_only_what_a_loader_would_read_is_the_checkpoint(others, store, tmp_path):
    base = write(tmp_path / "base", {"model.safetensors": {"w": W}} | others)
    assert f"'{next(iter(others))}': left out" in warnings_of("publish", store, base)
    assert run_json("pull", store, tmp_path / "mirror")[0]["digest"] == sparsesync.digest({"w": W})


def test_a_stream_that_has_both_files_tensors_goes_on_with_both(store, tmp_path):
    files = {"model.safetensors": {"w": W}, "value_head.safetensors": {"v": W}}
    run("publish", store, write(tmp_path / "base", files))
    write(tmp_path / "base", {"config.json": "{}"})
    later = write(
        tmp_path / "later", files | {"value_head.safetensors": {"v": 2 * W}, "config.json": "{}"}
    )
    for more in ([], ["--base", tmp_path / "base"]):
        assert run_json("publish", store, later, *more)[0]["digest"] == sparsesync.digest(
            {"w": W, "v": 2 * W}
        )
    for words in ([tmp_path / "base"], [tmp_path / "base"], [tmp_path / "new", "--base", later]):
        run("pull", store, *words)
    assert load_bits(tmp_path / "base/value_head.safetensors") == {"v": (2 * W).tobytes()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The real client's cache, which it reads while it is offline, with the model team/tiny."""
    files = {"model.safetensors": {"w": W}, "config.json": "{}"}
    commit, model = "c" * 40, tmp_path / "hub/models--team--tiny"
    write(model, {"refs/main": commit, "refs/v1": commit})
    write(model / "snapshots" / commit, files)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)
    save_file({"w": 2 * W}, "next.safetensors")
    return sparsesync.digest({"w": W})


def test_the_command_takes_a_hub_id(hub, store, tmp_path):
    assert run("digest", "team/tiny@v1").strip() == hub
    run("diff", "team/tiny", "next.safetensors", "-o", "delta")
    run("apply", "team/tiny", "delta", "-o", "out")
    assert run_json("analyze", "team/tiny", "next.safetensors")[0]["changed_share"] == 1
    assert run_json("publish", "other", "team/tiny")[0]["checkpoint"] == "team/tiny"
    run("publish", store, "next.safetensors", "--base", "team/tiny", "--no-upload-base")
    run("pull", store, "mirror", "--base", "team/tiny")
    assert load_bits(tmp_path / "mirror") == load_bits(tmp_path / "out") == {"w": (2 * W).tobytes()}
    assert "No such file" in run("digest", "team/other", status=1)
    os.mkdir("team")
    assert "Hub" not in run("digest", "team/tiny", status=1)


def test_python_takes_a_hub_id(hub, store):
    run_python(
        """
import sys, numpy, sparsesync
_, store, digest = sys.argv
assert sparsesync.digest("team/tiny") == digest
with sparsesync.Publisher(store, base="team/tiny", upload_base=False) as publisher:
    assert publisher.publish("team/tiny").changed == 0
worker = {"w": numpy.zeros((4, 4), "f")}
assert sparsesync.Subscriber(store, worker, base="team/tiny").sync().digest == digest
""",
        store,
        hub,
    )
