"""Every method over dtypes and densities, in search of one that beats ours."""

import itertools

from baselines import RECIPES
from data import DTYPES, training_step
from methods import OURS, PATCH_FROM, Contest

SHARES = (0.0005, 0.01, 0.1, 0.5, 1)
ROUNDS = 3


def measure_case(dtype: str, share: float, model_bytes: int) -> dict:
    contest = Contest(*training_step(model_bytes, share=share, dtype=dtype))
    for _ in range(ROUNDS):
        contest.run_round(1)
    contest.run_round(2)
    contest.run_patch_from()
    names = [recipe.name for recipe in RECIPES]
    ours, others = contest.row(OURS), [contest.row(name) for name in (*names, PATCH_FROM)]
    smallest = min(others, key=lambda row: row["bytes"])
    return {
        "dtype": dtype,
        "share_changed": contest.share_changed(),
        "bits_per_change": ours["bits_per_change"],
        "smallest_other": smallest["method"],
        "times_smaller": smallest["bytes"] / ours["bytes"],
        "encodes_times_faster": min(row["encode_s"] for row in others) / ours["encode_s"],
        "beaten_by": [
            row["method"]
            for row in others
            if row["bytes"] < ours["bytes"]
            and (row["encode_s"] < ours["encode_s"] or row["apply_s"] < ours["apply_s"])
        ],
        "methods": [ours, *others, *(contest.row(name, 2) for name in (OURS, *names))],
    }


def measure_sweep(model_bytes: int) -> list[dict]:
    return [measure_case(*case, model_bytes) for case in itertools.product(DTYPES, SHARES)]
