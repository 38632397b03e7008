"""The report's plots, as SVG in data URLs. Users' text is never drawn: a `$` would start TeX."""

import base64
import io
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from sparsesync import _core

Summary = dict[str, Any]
Row = dict[str, Any]

OURS = "#0b6e99"
METHOD_COLOURS = ("#555555", "#c2571a", "#d9a514", OURS)
MOST_MARKED_STEPS = 40
STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "font.size": 9,
    "legend.frameon": False,
    "svg.hashsalt": "sparsesync",
}


def draw_all(summary: Summary) -> dict[str, str]:
    drawings = [bytes_by_method, time_by_bandwidth, change_by_step, change_by_kind]
    if summary["changed_share"] > 0:
        drawings.append(change_by_tensor)
    if summary["changed_earlier_share"] is not None:
        drawings.append(change_again)
    if any(tensor["layer"] is not None for tensor in summary["tensors"]):
        drawings.append(change_by_layer)
    if summary["experts"]:
        drawings.append(change_by_expert)
    if summary["precisions"]:
        drawings.append(change_by_precision)
    # The first style sets aside the user's matplotlibrc.
    with matplotlib.style.context(["default", STYLE]):
        return {draw.__name__: _as_url(draw, summary) for draw in drawings}


def bytes_by_method(axes: Axes, summary: Summary) -> None:
    sizes = {row["method"]: row["bytes"] for row in summary["methods"]}
    _draw_bars(axes, sizes, _core.format_bytes, METHOD_COLOURS)
    axes.set_title("Bytes for a mean step")


def time_by_bandwidth(axes: Axes, summary: Summary) -> None:
    given = summary["bits_per_second"]
    slowest, fastest = min(1e7, given / 2), max(4e11, 2 * given)
    speeds = [slowest * (fastest / slowest) ** (i / 100) for i in range(101)]
    for row, colour in zip(summary["methods"], METHOD_COLOURS, strict=True):
        seconds = [8 * row["bytes"] / speed for speed in speeds]
        if row["bytes"] > 0:
            axes.loglog(speeds, seconds, color=colour, label=row["method"])
        if computing := row["sync_seconds"] - row["transfer_seconds"]:
            seconds = [transfer + computing for transfer in seconds]
            axes.loglog(speeds, seconds, "--", color=colour, label="with its computing")
    axes.axvline(given, color="#999999", linestyle=":", label=_core.format_bandwidth(given))
    axes.xaxis.set_major_locator(LogLocator(base=100))
    _label_ticks(axes.xaxis, _core.format_bandwidth)
    _label_ticks(axes.yaxis, _core.format_seconds)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    axes.set_title("Time to send a step")


def change_by_step(axes: Axes, summary: Summary) -> None:
    steps = summary["steps"]
    for kind in (row["kind"] for row in summary["kinds"]):
        _draw_line(axes, kind, [step["kinds"][kind] for step in steps], linewidth=1)
    _draw_line(axes, "all", [step["changed_share"] for step in steps], color="black", linewidth=2)
    _finish_lines(axes, "Share changed in each step")


def change_again(axes: Axes, summary: Summary) -> None:
    for label, key in (
        ("of the step's changes,\nchanged earlier too", "changed_earlier_share"),
        ("of all weights,\never changed", "ever_changed_share"),
    ):
        _draw_line(axes, label, [step[key] for step in summary["steps"]])
    _finish_lines(axes, "Do the same weights change again?")


def change_by_precision(axes: Axes, summary: Summary) -> None:
    for dtype in (row["dtype"] for row in summary["precisions"]):
        _draw_line(axes, dtype, [step["precisions"][dtype] for step in summary["steps"]])
    shares = [share for step in summary["steps"] for share in step["precisions"].values()]
    if min(shares) > 0:
        axes.set_yscale("log")
    _finish_lines(axes, "Share changed, once rounded")


def change_by_kind(axes: Axes, summary: Summary) -> None:
    shares = {row["kind"]: row["changed_share"] for row in summary["kinds"]}
    _draw_bars(axes, shares, _core.format_share, OURS)
    axes.set_title("Share changed, by layer kind")


def change_by_tensor(axes: Axes, summary: Summary) -> None:
    shares = sorted((row["changed_share"] for row in summary["tensors"]), reverse=True)
    axes.stairs(shares, fill=True, color=OURS)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _label_ticks(axes.yaxis, _core.format_share)
    axes.set(title="Share changed in each tensor", xlabel="Tensors, the most changed first")


def change_by_layer(axes: Axes, summary: Summary) -> None:
    tensors = [row for row in summary["tensors"] if row["layer"] is not None]
    _draw_grid(axes, tensors, "kind", "layer")
    axes.set(title="Share changed, by layer", xlabel="Layer")


def change_by_expert(axes: Axes, summary: Summary) -> None:
    _draw_grid(axes, summary["experts"], "layer", "expert")
    axes.set(title="Share changed, by expert", xlabel="Expert", ylabel="Layer")


def _as_url(draw: Callable[[Axes, Summary], None], summary: Summary) -> str:
    figure = Figure(figsize=(5.4, 3.2), layout="constrained")
    draw(figure.add_subplot(), summary)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _label_ticks(axis: Any, describe: Callable[[float], str]) -> None:
    axis.set_major_formatter(FuncFormatter(lambda value, _: describe(value) if value >= 0 else ""))
    axis.set_minor_formatter(NullFormatter())


def _draw_bars(
    axes: Axes, values: dict[str, float], describe: Callable[[float], str], colour: Any
) -> None:
    bars = axes.barh(list(values), list(values.values()), color=colour)
    axes.bar_label(bars, [describe(value) for value in values.values()], padding=4)
    axes.set_xlim(0, 1.2 * max(values.values(), default=0) or 1)
    axes.invert_yaxis()
    axes.xaxis.set_visible(False)
    axes.spines["bottom"].set_visible(False)


def _draw_line(axes: Axes, label: str, shares: list[float | None], **style: Any) -> None:
    marker = "." if len(shares) <= MOST_MARKED_STEPS else ""
    axes.plot(range(1, len(shares) + 1), shares, label=label, marker=marker, **style)
    axes.set_xlim(0.5, len(shares) + 0.5)


def _finish_lines(axes: Axes, title: str) -> None:
    if axes.get_yscale() == "linear":
        axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _label_ticks(axes.yaxis, _core.format_share)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    axes.set(title=title, xlabel="Step")


def _draw_grid(axes: Axes, rows: Iterable[Row], down: str, across: str) -> None:
    """Pools the rows that share a cell. Only the values that occur get a line or a column."""
    changed: dict[tuple[Any, Any], float] = defaultdict(float)
    elements: dict[tuple[Any, Any], int] = defaultdict(int)
    for row in rows:
        changed[row[down], row[across]] += row["changed_share"] * row["elements"]
        elements[row[down], row[across]] += row["elements"]
    lines, columns = (
        sorted(set(values), key=lambda value: (value is None, value))
        for values in zip(*elements, strict=True)
    )
    shares = {cell: changed[cell] / count for cell, count in elements.items() if count}
    grid = [[shares.get((line, column), float("nan")) for column in columns] for line in lines]
    most = max(shares.values(), default=0) or 1
    image = axes.imshow(grid, aspect="auto", interpolation="nearest", vmin=0, vmax=most)
    _label_ticks(axes.figure.colorbar(image).ax.yaxis, _core.format_share)
    for axis, values in ((axes.yaxis, lines), (axes.xaxis, columns)):
        shown = range(0, len(values), 1 + len(values) // 12)
        axis.set_ticks(shown, ["-" if values[i] is None else str(values[i]) for i in shown])
