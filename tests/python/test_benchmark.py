"""The benchmark's own parts, so that its verdicts can be trusted."""

from types import SimpleNamespace

import numpy as np
import pytest

import methods
import timing
from baselines import RECIPES, Recipe
from data import DTYPES, count_changed, training_step
from entropy import measure_tensor
from timing import Timings


def test_a_time_includes_the_work_that_its_call_queued_and_no_earlier_work(monkeypatch):
    done, queued = [], [100]
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(done)))
    timings = Timings(wait=lambda: (done.extend(queued), queued.clear()))
    timings.run("call", queued.append, 3)
    assert timings.seconds("call") == 3


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_method_round_trips_and_ours_is_the_smallest(dtype):
    contest = methods.Contest(*training_step(1, dtype=dtype, shape=(600, 512)))
    contest.run_round(2)
    assert contest.share_changed() == pytest.approx(0.01, rel=0.1)
    assert min(contest.sizes, key=contest.sizes.get) == methods.OURS
    assert contest.sizes[RECIPES[0].name] == contest.changed * (
        4 + np.dtype(DTYPES[dtype]).itemsize
    )


def test_a_method_that_loses_bits_ends_the_run(monkeypatch):
    monkeypatch.setattr(methods, "RECIPES", [Recipe("idle", lambda *_: (), lambda *_: None)])
    with pytest.raises(SystemExit, match="idle did not give the same bits"):
        methods.Contest(*training_step(1, shape=(64, 64))).run_round(1)


def test_the_entropy_of_a_known_step():
    old = np.full(400, 0x3F80, np.uint16)
    new = old.copy()
    new[:100] += 1
    new[100:200] -= 1
    assert measure_tensor(old, new)["entropy"] == pytest.approx(400 * 1.5)


def test_rows_are_found_worth_coding_where_they_are():
    old, new = training_step(1, shape=(512, 1024))
    [before], [after] = old.values(), new.values()
    assert measure_tensor(before, after)["rows"] < 0.01 * count_changed(old, new)
    after[::2] = before[::2]
    totals = measure_tensor(before, after)
    assert totals["rows"] > 0.2 * count_changed(old, new) > 10 * totals["columns"]
