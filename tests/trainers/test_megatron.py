"""Real Megatron-Core models and optimizers on gloo ranks, followed by Hugging Face models."""

import sys

import pytest

from launch import on_ranks

DENSE, EXPERTS = ["llama", "qwen2", "qwen3"], ["qwen3_moe", "deepseek_v3"]


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, {"tp": 2}),
        (2, {"pp": 2}),
        (2, {"pp": 2, "vp": 2}),
        (2, {"ep": 2}),
        (4, {"tp": 2, "pp": 2, "ep": 2}),
        (4, {"tp": 4}),
    ],
    ids=str,
)
def test_a_worker_holds_what_a_gather_gives_and_computes_the_same(ranks, layout, tmp_path):
    kinds = EXPERTS if "ep" in layout else DENSE + EXPERTS
    on_ranks(ranks, "megatron_rank.follow", tmp_path, kinds=kinds, layout=layout)


def test_overlapping_the_gather_changes_neither_the_versions_nor_the_training(tmp_path):
    on_ranks(2, "megatron_rank.overlap", tmp_path)


def test_megatron_bridge_names_the_tensors_of_another_architecture(tmp_path):
    on_ranks(2, "megatron_rank.follow", tmp_path, kinds=["mistral"], layout={"tp": 2})


def test_our_names_are_megatron_bridges_also_under_transformer_engine(tmp_path):
    on_ranks(1, "bridge_names.compare", tmp_path)


def test_a_base_and_fp8_give_what_they_give_for_the_gathered_model(tmp_path):
    on_ranks(4, "megatron_rank.with_a_base", tmp_path)


def test_mtp_layers_get_their_copies_of_the_embedding_and_the_head(tmp_path):
    on_ranks(2, "megatron_rank.draft_layers", tmp_path)


def test_what_cannot_be_placed_is_refused(tmp_path):
    on_ranks(2, "megatron_rank.refusals", tmp_path)


def test_the_pages_examples_run(tmp_path):
    on_ranks(2, "megatron_rank.documented", tmp_path)


def test_slimes_updater_publishes_the_model(tmp_path):
    on_ranks(2, "megatron_hosts.slime", tmp_path)


def test_verls_megatron_engine_publishes_its_offloaded_model(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{sys.prefix}/megatron-0.18")  # verl fails with later ones.
    monkeypatch.delenv("VERL_USE_EXTERNAL_MODULES", False)  # It offloads only from a GPU.
    on_ranks(2, "megatron_hosts.verl", tmp_path)
