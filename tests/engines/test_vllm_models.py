"""The plug-in on vLLM's real model classes and loaders, a process for each rank."""

import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import pytest

from chains import QUANTIZED

PLAIN = {
    "dense": ("dense", {}),
    "moe": ("moe", {}),
    "experts on their own ranks": ("moe", {"enable_expert_parallel": True}),
    "transformers backend": ("biased", {"model_impl": "transformers"}),
    "transposed": ("gpt2", {}),
}
DRAFTS = {"mtp": ("mtp", {"draft": "mtp"}), "draft model": ("drafted", {"draft": "draft_model"})}
FP8 = {kind: (kind, {"moe_backend": "triton"} if "moe" in kind else {}) for kind in QUANTIZED}
MLA = {"mla": ("mla", {})}
# The older releases have no MLA on a CPU, and other names for their FP8 kernels.
if importlib.metadata.version("vllm").startswith(("0.24", "0.27")):
    del DRAFTS["mtp"]
    FP8 = MLA = {}
CASES = PLAIN | DRAFTS | FP8 | MLA | {"cast": ("dense", {"dtype": "float16"})}


@pytest.fixture(scope="module", params=[1, 2], ids="TP={}".format)
def ranks(request, chains):
    size = request.param
    words = [sys.executable, Path(__file__).with_name("vllm_rank.py"), chains]
    processes = [
        subprocess.Popen([*words, str(rank), str(size), json.dumps(CASES)]) for rank in range(size)
    ]
    try:
        assert [process.wait(900) for process in processes] == [0] * size
    finally:
        for process in processes:
            process.kill()
    return [json.loads((chains / f"found-{size}-{rank}.json").read_text()) for rank in range(size)]


def having(kind, found):
    return {name for name, route in found["routes"].items() if route[0] == kind}


@pytest.mark.parametrize("case", [*CASES, *(f"{case}, cut" for case in CASES)])
def test_after_each_delta_every_tensor_equals_a_cold_load(ranks, case):
    for rank in ranks:
        versions = rank[case]["versions"]
        assert [version["wrong"] for version in versions] == [[]] * 4
        assert all(len(version["changed"]) >= 9 for version in versions[1:])


@pytest.mark.parametrize("case", [*PLAIN, *FP8, "draft model"])
def test_plain_layers_need_the_loader_only_once(ranks, case):
    for rank in ranks:
        assert having("reloaded", rank[case]) == set()
        assert [version["loads"] for version in rank[case]["versions"][1:]] == [0, 0, 0]


@pytest.mark.parametrize("case", [*PLAIN, *FP8, *MLA])
def test_a_stream_that_is_cut_needs_no_mirror(ranks, case):
    for rank in ranks:
        versions = rank[f"{case}, cut"]["versions"]
        assert [(one["has_mirror"], one["warnings"]) for one in versions] == [(False, [])] * 4
        assert rank[case]["versions"][0]["has_mirror"]


@pytest.mark.parametrize("case", DRAFTS)
def test_each_delta_changes_the_draft_too(ranks, case):
    for rank in ranks:
        for version in rank[case]["versions"][1:]:
            assert sum(name.startswith("draft.") for name in version["changed"]) >= 4


def test_a_rank_that_needs_a_mirror_says_once_which_split_would_spare_it(ranks):
    for rank in ranks:
        said = [text for version in rank["dense"]["versions"] for text in version["warnings"]]
        assert ["split=2 would" in text for text in said] == [True] * (len(ranks) - 1)


def test_a_rank_skips_the_experts_of_the_others(ranks):
    skipped = [having("skipped", rank["experts on their own ranks"]) for rank in ranks]
    assert [len(names) for names in skipped] == ([0] if len(ranks) == 1 else [12, 12])
    assert set.intersection(*skipped) == set()


def test_only_what_is_cast_is_reloaded(ranks):
    for rank in ranks:
        for case in MLA:
            assert having("reloaded", rank[case]) == {"model.layers.1.mlp.gate.weight"}
        assert having("patched", rank["cast"]) == set()


@pytest.mark.parametrize("case", MLA)
def test_what_mla_derives_from_a_patched_weight_is_a_view_of_it(ranks, case):
    for rank in ranks:
        memory = rank[case]["memory"]
        derived = [name for name in memory if name.endswith(("W_UV", "W_UK_T"))]
        assert len(derived) >= 4
        for name in derived:
            assert memory[name] == memory[name.split(".mla_attn")[0] + ".kv_b_proj.weight"]


def test_an_engine_whose_reload_differs_from_its_cold_load_does_not_start(ranks):
    for rank in ranks:
        assert "'model.layers.0.mlp.down_proj.weight' and 0 more unlike" in rank["refusal"]
