"""The library and a decoder written from the format's page agree, now and on the golden files."""

import json
import shutil

import numpy as np
import pytest

import sparsesync
from data import training_step
from helpers import ROOT, bits_of, load_bits, run, run_json
from reference import DTYPES, Decoder

GOLDEN = ROOT / "tests/golden"
DIGESTS = json.loads((GOLDEN / "digests.json").read_text())
VERSIONS = range(len(DIGESTS))


@pytest.fixture(scope="module")
def golden_versions():
    decoder, versions = Decoder(), []
    for version in VERSIONS:
        manifest, files = decoder.apply_version(GOLDEN / "stream", version)
        assert manifest["digest"] == DIGESTS[version]
        versions.append((decoder.as_bytes(), files))
    return versions, decoder.met


def test_the_golden_stream_has_every_part_of_the_format(golden_versions):
    parts = {"box", "whole tensor", "twin", "tile 1", "profile 0", "profile 1", "writer 2"}
    parts |= {f"route {route}" for route in range(4)} | {dtype.name for dtype in DTYPES}
    assert parts <= golden_versions[1]


def test_the_golden_stream_pulls_to_what_the_reference_decodes(golden_versions, tmp_path):
    for version, (tensors, files) in enumerate(golden_versions[0]):
        run("pull", GOLDEN / "stream", tmp_path, "--version", version)
        assert load_bits(tmp_path) == tensors
        assert sparsesync.digest(tmp_path) == DIGESTS[version]
        assert files == {"config.json": (tmp_path / "config.json").read_bytes()}
    assert run_json("verify", GOLDEN / "stream")[0]["rebuilt"] == len(VERSIONS)


def test_the_golden_side_anchor_holds_its_version(golden_versions):
    decoder = Decoder()
    decoder.apply_version(GOLDEN / "stream", 2, from_side_anchor=True)
    assert decoder.as_bytes() == golden_versions[0][2][0]


@pytest.mark.parametrize("profile", ["smallest", "sliceable"])
def test_the_golden_delta_files_apply(profile, golden_versions, tmp_path):
    delta, (old, _), (new, _) = GOLDEN / f"{profile}.delta", *golden_versions[0][:2]
    decoder = Decoder()
    decoder.apply_file(delta.read_bytes(), old)
    assert decoder.as_bytes() == new
    run("pull", GOLDEN / "stream", tmp_path / "old", "--version", 0)
    run("apply", tmp_path / "old", delta, "-o", tmp_path / "new")
    assert load_bits(tmp_path / "new") == new


def test_the_golden_mirror_finishes_its_patch_from_its_journal(golden_versions, tmp_path):
    mirror, store = tmp_path / "mirror", tmp_path / "store"
    shutil.copytree(GOLDEN / "mirror", mirror)
    shutil.copytree(GOLDEN / "stream", store, ignore=shutil.ignore_patterns("*-[0-9].[0-9]*"))
    assert load_bits(mirror) not in [tensors for tensors, _ in golden_versions[0]]
    run("pull", store, mirror, "--version", 1)
    assert load_bits(mirror) == golden_versions[0][1][0]


@pytest.mark.parametrize("profile", ["smallest", "sliceable"])
@pytest.mark.parametrize(
    "dtype",
    ["BF16", *(pytest.param(one, marks=pytest.mark.slow) for one in ("FP16", "FP8", "FP32"))],
)
@pytest.mark.parametrize("share", [0.0005, 0.01, 0.4, 0.95])
def test_the_reference_decodes_what_the_library_writes_now(profile, dtype, share):
    old, new = training_step(1, share=share, dtype=dtype, shape=(3, 211, 233))
    decoder = Decoder()
    decoder.apply_file(sparsesync.diff(old, new, profile=profile), bits_of(old))
    assert decoder.as_bytes() == bits_of(new)
    assert decoder.digest().hex() == sparsesync.digest(new)


def test_the_reference_reads_a_cut_stream_and_its_sums(store):
    steps = [
        {
            "a.o_proj.weight": one["layers.0.weight"],
            "b": one["layers.0.weight"][:7],
            "c": np.ones(3),
        }
        for one in training_step(1, shape=(300, 500))
    ]
    publisher, decoder = sparsesync.Publisher(store, split={"b": (2, 3), "*": 4}), Decoder()
    for version, weights in enumerate(steps):
        publisher.publish(weights)
        manifest, _ = decoder.apply_version(store, version)
        assert decoder.as_bytes() == bits_of(weights)
        cuts = store / f"data/{version:012}-v{manifest['payload']['attempt']}-4294967295.0"
        assert decoder.check_cuts(cuts.read_bytes()) == {"a.o_proj.weight": 4, "b": 6}


@pytest.mark.parametrize(("profile", "most_bits"), [("smallest", 6.4), ("sliceable", 10.3)])
def test_a_step_of_one_percent_stays_small(profile, most_bits):
    old, new = training_step(1, shape=(2048, 2048))
    changed = sum(np.count_nonzero(old[k].view("u2") != new[k].view("u2")) for k in old)
    assert 0.009 < changed / 2048**2 < 0.011
    assert 8 * len(sparsesync.diff(old, new, profile=profile)) / changed < most_bits
