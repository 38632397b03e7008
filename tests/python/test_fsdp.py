"""Processes are slow to start, so the same four go through every scenario of fsdp_rank.py."""

import json
import signal

import pytest
import torch

import sparsesync
from forks import run_ranks
from helpers import run_json

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp")
    ranks = run_ranks("fsdp_rank.py", folder, 4)
    errors = "\n".join(rank.errors for rank in ranks)
    assert [rank.status for rank in ranks] == [0, 0, 0, -signal.SIGKILL], errors
    return folder


def results(root, name):
    return [json.loads(path.read_text()) for path in sorted(root.glob(f"{name}.*.json"))]


@pytest.mark.parametrize("name", ["dense-fsdp", "dense-tp", "dense-hsdp", "moe-fsdp", "moe-tp"])
def test_workers_of_any_split_equal_the_gathered_trainer_at_every_step(root, name):
    ranks = results(root, name)
    splits = [["2 ways"], ["2 ways", "3 ways"], ["3 ways"], ["3 ways"]]
    for rank, split in zip(ranks, splits, strict=True):
        assert [step["version"] for step in rank["steps"]] == [0, 1, 2, 3]
        for step in rank["steps"]:
            assert step["equal"] == dict.fromkeys(["whole", *split], True)
            assert step["digest"] == step["saved"]
            assert step["missed"] == []
        assert all(0 < step["changed_share"] < 0.5 for step in rank["steps"][1:])
        assert rank["digest"] == rank["steps"][-1]["digest"]
    sizes = list(zip(*(rank["sizes"] for rank in ranks), strict=True))
    assert any(len(set(of_tensor)) > 1 for of_tensor in sizes)
    assert any(0 in of_tensor for of_tensor in sizes) == name.endswith("-fsdp")


def test_a_strided_shard_is_several_blocks(root):
    assert [sharded == whole for sharded, whole in results(root, "fused_shards")] == [True] * 4


def test_a_sharded_lora_model_publishes_what_a_whole_one_does(root):
    for rank in results(root, "lora"):
        assert len(set(rank["adapter"])) == len(set(rank["merged"])) == 1
        assert rank["version"] == 0


def test_the_ranks_exchange_metadata_only(root):
    ranks = results(root, "traffic")
    assert len(ranks) == 4
    for small, large in ranks:  # The second model is 256 times the first.
        assert 0 < small < large < 2 * small < 10_000


def test_a_rank_holds_its_shard_and_not_the_model(root):
    assert results(root, "memory") == [4 * 96 << 20] * 4


def test_shards_without_a_group_say_that_they_need_one(root):
    for error in results(root, "without_group"):
        assert error.startswith("MismatchError: the shards of tensor 'model.")
        assert "a group" in error


def test_a_stalled_rank_costs_a_timeout_and_a_dead_one_leaves_no_version(root):
    survivors = results(root, "stall_and_death")
    assert len(survivors) == 3
    for stalled, recovered, after_death in survivors:
        assert stalled.startswith("TimeoutError")
        assert recovered == 1
        assert after_death.startswith(("StoreError", "TimeoutError"))
    assert len(list((root / "death/manifests").iterdir())) == 2

    weights = {"w": torch.ones(8, 8)}
    with sparsesync.Publisher(root / "death", resume=True) as alone:
        assert alone.publish(weights).version == 2
    assert run_json("verify", root / "death")[-1]["problems"] == []
