"""Checkpoints as users really save them, and as they go wrong."""

import json
import os
import pickle
import struct

import numpy as np
import pytest
import safetensors.numpy
import torch

import sparsesync
from helpers import (
    bits_of,
    load_bits,
    make_weights,
    run,
    safetensors_bytes,
    save,
    save_sharded,
    trained,
)

INDEX = "model.safetensors.index.json"


def entry(shape, offsets, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


ODD_BUT_LEGAL = {
    "unaligned": {"byte": np.ones(3, np.uint8), "wide": np.arange(5, dtype=np.float32)},
    "out of order": {"z": np.arange(3), "a": np.arange(4)},
    "scalar": {"s": np.array(7)},
    "empty": {"e": np.ones((0, 3), np.float32), "w": np.arange(2), "f": np.ones(0, np.uint8)},
    "no tensors": {},
    "non-ASCII": {"重み.wé\n🙂": np.arange(3), "": np.arange(1)},
}


@pytest.mark.slow
@pytest.mark.parametrize("old", ODD_BUT_LEGAL.values(), ids=ODD_BUT_LEGAL)
def test_every_legal_file_goes_through_every_verb(old, tmp_path, store):
    new = trained(old, share=1)
    old_path, new_path = (
        save(tmp_path / "old.safetensors", old),
        save(tmp_path / "new.safetensors", new),
    )
    assert sparsesync.digest(new_path) == sparsesync.digest(new)
    run("diff", old_path, new_path, "-o", tmp_path / "delta")
    run("inspect", tmp_path / "delta")
    run("apply", old_path, tmp_path / "delta", "-o", tmp_path / "out.safetensors")
    assert (tmp_path / "out.safetensors").read_bytes() == new_path.read_bytes()
    for path in (old_path, new_path):
        run("publish", store, path)
        run("pull", store, tmp_path / "mirror")
    assert bits_of(safetensors.numpy.load_file(tmp_path / "mirror/model.safetensors")) == bits_of(
        new
    )


def test_the_digest_is_the_same_for_any_split_into_files(tmp_path):
    weights = make_weights()
    indexed = save_sharded(tmp_path / "indexed", weights)
    save(indexed / "optimizer.safetensors", {"moment": np.arange(3)})
    bare = save_sharded(tmp_path / "bare", weights, with_index=False)
    (bare / "._model-00001-of-00002.safetensors").write_bytes(b"macOS leaves these")
    stale = save_sharded(tmp_path / "stale", trained(weights))
    single = save(stale / "model.safetensors", weights)
    for path in (indexed, indexed / INDEX, bare, stale, single, str(single)):
        assert sparsesync.digest(path) == sparsesync.digest(weights)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows_reads_the_same(encoding, tmp_path):
    folder = save_sharded(tmp_path, make_weights())
    (folder / INDEX).write_text((folder / INDEX).read_text(), encoding=encoding, newline="\r\n")
    assert sparsesync.digest(folder) == sparsesync.digest(make_weights())


BAD_FILES = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n",
    "pickle": pickle.dumps({"w": list(range(50))}),
    "GGUF": b"GGUF" + bytes(60),
    "empty": b"",
    "not a safetensors file": b"<!DOCTYPE html><html>Sign in</html>",
    "claims 4611686018427387904 bytes": struct.pack("<Q", 2**62) + b"{}",
    "is cut short": safetensors_bytes({"w": entry([4], [0, 4])}, b"123"),
    "extra bytes": safetensors_bytes({"w": entry([4], [0, 4])}, b"12345"),
    "hole or overlaps": safetensors_bytes(
        {"a": entry([2], [0, 2]), "b": entry([2], [1, 3])}, b"123"
    ),
    "do not fit its shape": safetensors_bytes({"w": entry([2**30], [0, 1])}, b"1"),
    r"limit is 0 to 2\^40": safetensors_bytes({"w": entry([2**32, 2**32], [0, 0])}),
    "33 dimensions": safetensors_bytes({"w": entry([1] * 33, [0, 1])}, b"1"),
    "limit of 1024": safetensors_bytes({"w" * 1025: entry([1], [0, 1])}, b"1"),
    "'shape' is missing or invalid": safetensors_bytes({"w": entry([-1], [0, 1])}, b"1"),
    "unknown dtype 'F3'": safetensors_bytes({"w": entry([1], [0, 1], "F3")}, b"1"),
    "appears twice": struct.pack("<Q", 15) + b'{"w":{},"w":{}}',
    "nested too deeply": struct.pack("<Q", 100_005) + b'{"w":' + b"[" * 100_000,
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_a_bad_file_gets_a_message_that_says_what_it_is(words, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(BAD_FILES[words])
    with pytest.raises(sparsesync.Error, match=words):
        sparsesync.digest(tmp_path)


def test_a_header_above_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", 2**36) + b"{")
        file.truncate(2**36 + 8)
    with pytest.raises(sparsesync.UnsupportedError, match="limit of 100000000"):
        sparsesync.digest(tmp_path)


def test_a_torch_save_checkpoint_is_named_as_a_pickle(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "pytorch_model.bin")
    for path in (tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises(sparsesync.UnsupportedError, match="pickle"):
            sparsesync.digest(path)


@pytest.mark.parametrize("start", ["./", ".\\"])
def test_an_index_may_name_its_own_folder(start, tmp_path):
    weights = {"w": np.arange(2)}
    save(tmp_path / "part.safetensors", weights)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"w": f"{start}part.safetensors"}}))
    assert sparsesync.digest(tmp_path) == sparsesync.digest(weights)


@pytest.mark.parametrize("name", ["../outside.safetensors", "/outside.safetensors", "..\\outside"])
def test_an_index_may_not_name_a_file_outside_its_folder(name, tmp_path):
    save(tmp_path / "outside.safetensors", {"w": np.arange(2)})
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / INDEX).write_text(json.dumps({"weight_map": {"w": name}}))
    with pytest.raises(sparsesync.CorruptError, match="outside its folder"):
        sparsesync.digest(tmp_path / "model")


@pytest.mark.parametrize("with_index", [False, True])
def test_a_missing_shard_is_not_a_smaller_model(with_index, tmp_path):
    save_sharded(tmp_path, make_weights(), with_index=with_index)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(sparsesync.NotFoundError, match="-of-00002"):
        sparsesync.digest(tmp_path)


def test_two_checkpoints_in_one_folder_are_not_mixed(tmp_path):
    for step in (1, 2):
        save(tmp_path / f"step{step}.safetensors", make_weights(step))
    with pytest.raises(sparsesync.CorruptError, match=r"in both .*step1.* and .*step2"):
        sparsesync.digest(tmp_path)


@pytest.fixture
def delta(tmp_path):
    path = tmp_path / "delta"
    path.write_bytes(sparsesync.diff(make_weights(), trained(make_weights())))
    return path


def test_apply_keeps_the_split_and_the_side_files_or_joins_them_into_one_file(delta, tmp_path):
    base = save_sharded(tmp_path / "base", make_weights())
    (base / "config.json").write_text("{}")
    for out in (tmp_path / "out", tmp_path / "out.safetensors"):
        run("apply", base, delta, "-o", out)
        assert load_bits(out) == bits_of(trained(make_weights()))
    assert sorted(os.listdir(tmp_path / "out")) == sorted(os.listdir(base))


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_an_output_that_is_the_input_and_a_link_leaves_the_shared_file_alone(
    link, name, delta, tmp_path
):
    shared = save(tmp_path / "blobs/shared", make_weights())
    (tmp_path / "snapshot").mkdir()
    link(shared, tmp_path / "snapshot/model.safetensors")
    run("apply", tmp_path / "snapshot" / name, delta, "-o", tmp_path / "snapshot" / name)
    assert load_bits(tmp_path / "snapshot") == bits_of(trained(make_weights()))
    assert load_bits(shared) == bits_of(make_weights())


def test_what_we_write_respects_the_umask(delta, tmp_path):
    base, out = save_sharded(tmp_path / "base", make_weights()), tmp_path / "out"
    run("diff", base, base, "-o", out / "delta", umask=0o002)
    run("apply", base, delta, "-o", out / "applied", umask=0o002)
    run("publish", out / "store", base, umask=0o002)
    run("pull", out / "store", out / "mirror", umask=0o002)
    for path in out.rglob("*"):
        assert path.stat().st_mode & 0o777 == (0o775 if path.is_dir() else 0o664), path
