"""The README's chart."""

from pathlib import Path

from matplotlib.figure import Figure

from methods import DENSE, OURS, SLICEABLE

OUR_COLOR, OTHER_COLOR = "#1f4e79", "#b8c2cc"


def draw_chart(speed: dict, path: Path) -> None:
    rows = [
        row
        for row in speed["methods"]
        if row["threads"] == 1 and row["method"] not in (DENSE, SLICEABLE)
    ]
    rows.sort(key=lambda row: -row["bytes"])
    names = [row["method"] for row in rows]
    colors = [OUR_COLOR if name == OURS else OTHER_COLOR for name in names]
    dense = speed["model_bytes"]
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    panels = {
        "Times smaller than dense": ([dense / row["bytes"] for row in rows], "{:.0f}"),
        "GB encoded per second, one thread": (
            [dense / 1e9 / row["encode_s"] for row in rows],
            "{:.1f}",
        ),
    }
    for axes, (title, (values, style)) in zip(
        figure.subplots(1, 2, sharey=True), panels.items(), strict=True
    ):
        axes.bar_label(axes.barh(names, values, color=colors), fmt=style, padding=3)
        axes.set_title(title, loc="left", fontsize=11)
        axes.set(xticks=[], xlim=(0, 1.12 * max(values)))
        axes.tick_params(left=False)
        axes.spines[:].set_visible(False)
    note = f"{dense / 1e9:.2f} GB of generated BF16 weights, {speed['share_changed']:.1%} changed"
    figure.supxlabel(note, fontsize=9, color="#555555")
    figure.savefig(path, dpi=110)
