"""Real ZeRO-3 and FSDP1 models take real steps on gloo ranks."""

import pytest

from launch import on_ranks


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("framework", ["fsdp1", "zero3"])
def test_a_worker_holds_what_the_frameworks_own_gather_gives(framework, ranks, tmp_path):
    on_ranks(ranks, f"flat_rank.{framework}", tmp_path)


@pytest.mark.parametrize("framework", ["fsdp1", "zero3"])
def test_the_trl_callback_publishes_each_ranks_ranges(framework, tmp_path):
    on_ranks(2, f"flat_rank.trl_with_{framework}", tmp_path)


def test_lora_over_flat_ranges_is_refused(tmp_path):
    on_ranks(2, "flat_rank.lora", tmp_path)
