"""What `analyze` measures, beside the same counts made with NumPy."""

import itertools
import os
import shutil

import ml_dtypes
import numpy as np
import pytest

import sparsesync
from helpers import make_weights, run, run_json, save, trained
from runs import FROZEN, MIXTURE, mixture_run, save_run


def analyze(*words):
    [summary] = run_json("analyze", *words)
    return summary


def changed(old, new):
    return old.view(f"u{old.itemsize}") != new.view(f"u{new.itemsize}")


def masks_of(versions):
    return [
        {name: changed(old[name], new[name]) for name in old}
        for old, new in itertools.pairwise(versions)
    ]


def count(masks):
    return sum(int(mask.sum()) for mask in masks)


def stored_sizes(store):
    return [version["bytes"] for version in run_json("log", store)[0]["versions"][1:]]


def without_times(summary):
    timed = ("encode_seconds", "decode_seconds", "break_even_bits_per_second", "verdict", "threads")
    kept = {key: value for key, value in summary.items() if key not in timed}
    return kept | {"methods": [row["bytes"] for row in summary["methods"]]}


@pytest.fixture(scope="module")
def versions():
    return mixture_run()


@pytest.fixture(scope="module")
def paths(versions, tmp_path_factory):
    return save_run(tmp_path_factory.mktemp("run"), versions)


@pytest.fixture(scope="module")
def summary(paths):
    return analyze(*paths, "--bandwidth", "8Mbit")


def test_each_step_has_the_counts_and_the_papers_costs(versions, summary):
    elements = sum(array.size for array in versions[0].values())
    ever = {name: np.zeros(array.shape, bool) for name, array in versions[0].items()}
    for number, (step, masks) in enumerate(zip(summary["steps"], masks_of(versions), strict=True)):
        total = count(masks.values())
        again = count(masks[name] & ever[name] for name in masks)
        ever = {name: ever[name] | masks[name] for name in masks}
        values = sum(int(masks[name].sum()) * versions[0][name].itemsize for name in masks)
        assert (step["changed"], step["changed_share"]) == (total, total / elements)
        assert step["changed_earlier_share"] == (again / total if number else None)
        assert step["ever_changed_share"] == count(ever.values()) / elements
        assert step["unchanged_tensors"] == sum(not mask.any() for mask in masks.values())
        assert step["paper_raw_bytes"] == 4 * total + values
        assert step["paper_compressed_bytes"] == pytest.approx(2 * total + 0.65 * values)
    assert 0 < summary["changed_earlier_share"] < 1


def test_each_tensor_and_kind_has_its_share(versions, summary):
    steps = masks_of(versions)
    for row in summary["tensors"]:
        masks = [step[row["name"]] for step in steps]
        assert (row["kind"], row["layer"]) == MIXTURE[row["name"]][1:]
        assert row["changed_share"] == pytest.approx(np.mean(masks))
        assert row["steps_changed"] == sum(mask.any() for mask in masks)
    assert len(summary["tensors"]) == len(MIXTURE)
    assert summary["unchanged_tensors"] == FROZEN
    assert {row["kind"] for row in summary["kinds"]} == {kind for _, kind, _ in MIXTURE.values()}
    for row in summary["kinds"]:
        names = [name for name, (_, kind, _) in MIXTURE.items() if kind == row["kind"]]
        shares = [np.concatenate([step[name].ravel() for name in names]).mean() for step in steps]
        assert [step["kinds"][row["kind"]] for step in summary["steps"]] == pytest.approx(shares)
        assert row["changed_share"] == pytest.approx(np.mean(shares))


def test_experts_are_told_apart_whether_numbered_or_fused(versions, summary):
    def share(layer, expert):
        found = [
            mask[expert] if mask.ndim == 3 else mask
            for step in masks_of(versions)
            for name, mask in step.items()
            if name.startswith(f"model.layers.{layer}.mlp.experts.")
            and (mask.ndim == 3 or f"experts.{expert}." in name)
        ]
        return count(found) / sum(mask.size for mask in found)

    expected = {(0, expert): share(0, expert) for expert in range(2)}
    expected |= {(1, expert): share(1, expert) for expert in range(3)}
    found = {(row["layer"], row["expert"]): row["changed_share"] for row in summary["experts"]}
    assert found == pytest.approx(expected)
    assert len(set(found.values())) == 5


@pytest.mark.parametrize(
    ("name", "kind", "layer"),
    [
        ("transformer.h.3.attn.c_attn.weight", "attention", 3),
        ("transformer.h.3.ln_1.weight", "norm", 3),
        ("transformer.wte.weight", "embedding", None),
        ("model.layers.7.block_sparse_moe.gate.weight", "router", 7),
        ("model.layers.7.mlp.gate_proj.weight", "mlp", 7),
        ("model.layers.7.self_attn.q_norm.weight", "norm", 7),
        ("decoder.layers.2.mlp.experts.linear_fc1.weight5", "expert", 2),
        ("output_layer.weight", "head", None),
        ("experts.4.w", "expert", None),
        ("", "other", None),
    ],
)
def test_other_frameworks_names_get_their_kind(name, kind, layer, tmp_path):
    paths = save_run(tmp_path, [{name: np.full(4, step, np.uint8)} for step in range(2)])
    [tensor] = analyze(*paths)["tensors"]
    assert (tensor["kind"], tensor["layer"]) == (kind, layer)


def test_the_bytes_are_those_that_publish_sends(paths, summary, store):
    reports = run_json("publish", store, *paths)[1:]
    sizes = stored_sizes(store)
    assert [step["bytes"] for step in summary["steps"]] == sizes
    dense, *_, ours = summary["methods"]
    assert (dense["bytes"], ours["bytes"]) == (
        reports[0]["dense_bytes"],
        pytest.approx(np.mean(sizes)),
    )
    assert dense["sync_seconds"] == dense["bytes"] / 1e6
    computing = summary["encode_seconds"] + summary["decode_seconds"]
    assert computing > 0
    assert ours["sync_seconds"] == pytest.approx(ours["bytes"] / 1e6 + computing)


@pytest.mark.slow
def test_threads_a_folder_and_a_stream_give_the_same_figures(paths, summary, store, serve):
    def figures(*words):
        found = without_times(analyze(*words, "--bandwidth", "8Mbit"))
        labels = {"from": None, "to": None, "metadata": None}
        return found | {"steps": [step | labels for step in found["steps"]]}

    expected = figures(*paths)
    run("publish", store, *paths[1:], "--base", paths[0], "--no-upload-base")
    assert figures(*paths, "--threads", 3) == expected
    assert figures(paths[0].parent) == expected
    assert figures(store, "--base", paths[0]) == expected
    assert figures(serve(store).url, "--base", paths[0]) == expected
    assert figures(store, "--base", paths[0], "--last", 2) == figures(*paths[-3:])
    assert figures(*paths, "--last", 2) == figures(*paths[-3:])
    assert "--base" in run("analyze", store, status=1)


def test_a_stream_is_measured_as_far_back_as_it_can_be(store):
    weights = make_weights()
    with sparsesync.Publisher(store) as publisher:
        publisher.publish({"x": np.ones(3)})
        for step in range(1, 6):
            weights = trained(weights, step)
            publisher.publish(weights, metadata={"step": step}, full=step in (1, 4))
    summary = analyze(store)
    assert [step["metadata"] for step in summary["steps"]] == [{"step": n} for n in range(2, 6)]
    assert "before 1 have other tensors" in summary["notes"][0]
    # A full version counts as the delta that it could have been.
    assert summary["steps"][2]["bytes"] < 2 * summary["steps"][1]["bytes"]
    run("gc", store, "--keep", 3)
    summary = analyze(store)
    assert [step["from"] for step in summary["steps"]] == ["version 3", "version 4"]
    assert "before 3 are no longer kept" in summary["notes"][0]
    run("gc", store, "--keep", 1)
    assert "just one version" in run("analyze", store, status=1)


def test_a_damaged_stream_gives_no_figures(paths, store):
    run("publish", store, *paths)
    largest = max(store.glob("data/000000000002-*"), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)
    assert "damaged" in run("analyze", store, status=1)


def rounded(array, dtype):
    if dtype is ml_dtypes.float8_e4m3fn:
        array = np.clip(array, -448, 448)
    with np.errstate(over="ignore"):
        return array.astype(dtype)


PRECISIONS = {
    "F32": np.float32,
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
}


@pytest.mark.parametrize("case", ["training", "every boundary"])
def test_fp32_weights_are_compared_in_each_precision(case, tmp_path, store):
    if case == "training":
        rng = np.random.default_rng(0)
        old = rng.normal(0, 0.02, 300_000).astype(np.float32)
        new = old + rng.normal(0, 3e-7, old.size).astype(np.float32)
    else:
        bits = np.arange(1, 0x7F800000 >> 12, dtype=np.uint32) << 12
        bits = np.concatenate([bits, bits | 1 << 31])
        old, new = bits.view(np.float32), (bits + 1).view(np.float32)
    paths = save_run(tmp_path, [{"w": old}, {"w": new}])
    summary = analyze(*paths)
    expected = {
        name: changed(rounded(old, dtype), rounded(new, dtype)).mean()
        for name, dtype in PRECISIONS.items()
    }
    assert min(expected.values()) > 0
    assert {row["dtype"]: row["changed_share"] for row in summary["precisions"]} == expected
    assert "--dtype BF16" in summary["notes"][0]

    cast = analyze(*paths, "--dtype", "bfloat16")
    run("publish", store, *paths, "--dtype", "BF16")
    assert cast["changed_share"] == expected["BF16"]
    assert [cast["steps"][0]["bytes"]] == stored_sizes(store)
    assert cast["notes"] == []


def test_bf16_weights_have_no_precisions(summary):
    assert summary["precisions"] == []


@pytest.mark.slow
def test_it_says_when_deltas_will_not_pay(paths, tmp_path):
    def verdict(*words):
        return analyze(*words)["outcome"], " ".join(run("analyze", *words).split())

    rng = np.random.default_rng(0)
    noise = save_run(tmp_path, [{"w": rng.integers(0, 256, 9999, np.uint8)} for _ in range(2)])
    for words, outcome, text in [
        ((*paths, "--bandwidth", "1kbit"), "pays", "Deltas pay."),
        ((*paths, "--bandwidth", "1000Tbit"), "link_too_fast", "will not pay in time at 1 Pbit/s"),
        (noise, "too_dense", "Deltas will not pay."),
        ((paths[0], paths[0]), "no_change", "No weight changed"),
    ]:
        found, printed = verdict(*words)
        assert (found, text in printed) == (outcome, True)


@pytest.mark.parametrize(
    ("text", "bits"),
    [("100Mbit", 1e8), ("100 Mbps", 1e8), ("2.5Gb/s", 2.5e9), ("1.5GB/s", 1.2e10), ("1gbit", 1e9)],
)
def test_a_bandwidth_is_read_as_people_write_it(text, bits, paths):
    assert analyze(*paths[:2], "--bandwidth", text)["bits_per_second"] == bits


@pytest.mark.parametrize("text", ["100", "1G", "100mb", "0Gbit", "-1Gbit", "nanGbit", "1GiB", ""])
def test_a_bandwidth_that_is_not_clear_is_refused(text, paths):
    assert "100Mbit" in run("analyze", *paths, "--bandwidth", text, status=2)


def test_a_folders_checkpoints_go_by_their_numbers_and_gaps_are_noted(paths, tmp_path):
    for number, path in zip((1000, 500, 50), paths[2::-1], strict=True):
        (tmp_path / f"checkpoint-{number}").mkdir()
        shutil.copy(path, tmp_path / f"checkpoint-{number}/model.safetensors")
    summary = analyze(tmp_path)
    assert [step["to"] for step in summary["steps"]] == ["checkpoint-500", "checkpoint-1000"]
    assert "450 training steps apart" in summary["notes"][0]


@pytest.mark.parametrize("inner", ["", "/actor/huggingface"])
def test_what_else_a_trainer_leaves_in_its_folder_is_no_step(inner, paths, summary, tmp_path):
    def put(name, path):
        (tmp_path / f"{name}{inner}").mkdir(parents=True)
        save(tmp_path / f"{name}{inner}/optimizer.safetensors", make_weights(len(name)))
        return shutil.copy(path, tmp_path / f"{name}{inner}/model.safetensors")

    for number, path in enumerate(paths):
        put(f"step-{number}", path)
    os.truncate(put("step-4", paths[0]), 5000)
    put("final", paths[-1])
    (tmp_path / "latest").symlink_to("step-3")
    found = analyze(tmp_path)
    assert [step["to"] for step in found["steps"]] == [f"step-{n}{inner}" for n in (1, 2, 3)]
    assert found["tensors"] == summary["tensors"]
    left_out, unfinished = found["notes"]
    assert f": 'final{inner}'." in left_out
    assert f"'step-4{inner}' is not whole" in unfinished


def test_an_adapter_is_called_one(tmp_path):
    versions = [{"layers.0.q_proj.lora_A.weight": np.full(9, step, "u1")} for step in range(2)]
    assert "LoRA adapter" in analyze(*save_run(tmp_path, versions))["notes"][0]


@pytest.mark.slow
def test_mistakes_are_named_and_nothing_is_left_behind(paths, store, tmp_path):
    other = save(tmp_path / "other.safetensors", make_weights())
    run("publish", store, paths[0])
    (tmp_path / "empty").mkdir()
    for words, status, text in [
        ((paths[0],), 2, "just one checkpoint"),
        ((*paths, other), 1, "checkpoints of one model"),
        ((paths[0], tmp_path / "typo"), 1, "typo"),
        ((tmp_path / "typo",), 1, "typo"),
        ((tmp_path / "empty",), 1, "holds no stream"),
        ((store, paths[0]), 2, "is a store"),
        ((*paths, "--base", paths[0]), 2, "for a STORE"),
        (("--html", *paths), 2, "ends in .html"),
    ]:
        assert text in run("analyze", *words, status=status)
    run("analyze", *paths, env=os.environ | {"TMPDIR": str(tmp_path / "empty")})
    assert list((tmp_path / "empty").iterdir()) == []
