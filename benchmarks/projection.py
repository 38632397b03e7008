"""The cost model of SparseRL-Sync, with our measured constants beside the paper's."""

from methods import OURS

MODELS = {"8B": 8e9, "30B": 30e9, "106B": 106e9, "671B": 671e9, "1T": 1e12}
# The paper's share of a value's bytes that compression leaves: the middle of its 0.6 to 0.7.
VALUE_RATIO = 0.65


def stage_seconds(speed: dict, threads: int) -> dict[str, float]:
    stages = {row["stage"]: row["time_s"] for row in speed["stages"] if row["threads"] == threads}
    diff = our_row(speed, threads)["encode_s"]
    return {"diff": diff, "prepare": stages["prepare"], "commit": stages["commit"]}


def our_row(speed: dict, threads: int) -> dict:
    return next(r for r in speed["methods"] if (r["method"], r["threads"]) == (OURS, threads))


def break_even(speed: dict) -> list[dict]:
    """The link at which dense bytes arrive as soon, with no CPU for them and no overlap for us."""
    return [
        {
            "threads": threads,
            "dense_wins_above_gbit": 8e-9
            * (speed["model_bytes"] - our_row(speed, threads)["bytes"])
            / sum(stage_seconds(speed, threads).values()),
        }
        for threads in (1, 2)
    ]


def project(speed: dict) -> list[dict]:
    rows, bits_per_change = [], our_row(speed, 1)["bits_per_change"]
    for model, elements in MODELS.items():
        changed, scale = speed["share_changed"] * elements, 2 * elements / speed["model_bytes"]
        rows.append(
            {
                "model": model,
                "dense_gb": 2 * elements / 1e9,
                "paper_raw_gb": 6 * changed / 1e9,
                "paper_compressed_gb": changed * (2 + 2 * VALUE_RATIO) / 1e9,
                "sparsesync_gb": changed * bits_per_change / 8e9,
                **{f"{k}_core_seconds": scale * v for k, v in stage_seconds(speed, 1).items()},
            }
        )
    return rows
