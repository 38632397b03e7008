"""Sizes and speeds beside the published recipes. Every round trip is checked bit for bit."""

import argparse
import json
import sys
from pathlib import Path

import torch

from chain import compare_generator, measure_chain
from chart import draw_chart
from projection import break_even, project
from speed import measure_speed
from sweep import measure_sweep

SWEEP_BYTES = 64 << 20
GENERATOR_TOLERANCE = 0.05


def format_cell(key: str, value: list[str] | float | str | None) -> str:
    if value is None or isinstance(value, list):
        return ", ".join(value or ["-"])
    if isinstance(value, float) and key.startswith("share_"):
        return f"{value:.2%}"
    if isinstance(value, float) and key.endswith("_s"):
        return f"{1000 * value:,.1f}"
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3f}"
    return f"{value:,}" if isinstance(value, int) else value


def print_table(title: str, rows: list[dict], leave_out: tuple[str, ...] = ()) -> None:
    keys = [key for key in rows[0] if key not in leave_out]
    heads = [key.removesuffix("_s") + " ms" if key.endswith("_s") else key for key in keys]
    lines = [[head.replace("_", " ") for head in heads]]
    lines += [[format_cell(key, row[key]) for key in keys] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(f"\n{title}")
    for first, *rest in lines:
        cells = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
        print(first.ljust(widths[0]), *cells, sep="  ", flush=True)


def run_chains(folders: list[Path]) -> dict:
    chains = [measure_chain(folder) for folder in folders]
    generator = compare_generator(chains[0])
    rows = [*chains, generator]
    print_table("Whole deltas", rows, ("recipe_bits",))
    print_table(
        "The recipes' bits per change", [{"chain": r["chain"]} | r["recipe_bits"] for r in rows]
    )
    print(f"The generator is within {generator['furthest_from_chain']:.1%} of the first chain.")
    return {"chains": chains, "generator": generator}


def run_speed(options: argparse.Namespace) -> dict:
    speed = measure_speed(options.megabytes << 20, options.rounds)
    model = f"{speed['model_bytes'] / 1e9:.2f} GB of BF16, {speed['share_changed']:.2%} changed"
    print_table(model, speed["methods"])
    print_table("A worker's stages, and the machine's limits", speed["stages"])
    print_table(
        "Ratios", [{"what": what, "ratio": ratio} for what, ratio in speed["ratios"].items()]
    )
    print_table("Links", break_even(speed))
    draw_chart(speed, options.chart)
    return {"speed": speed, "break_even": break_even(speed)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "chains", nargs="*", type=Path, help="folders with a BF16 file for each step"
    )
    parser.add_argument("--megabytes", type=int, default=1024, help="the model's size in MiB")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument(
        "--no-sweep", action="store_true", help="leave out other dtypes and densities"
    )
    parser.add_argument("--json", type=Path, default="bench.json")
    parser.add_argument("--chart", type=Path, default="bench.png")
    options = parser.parse_args()
    if not 160 <= options.megabytes < 2048 or options.rounds < 1:
        parser.error("it takes from 160 MiB to under zstd's limit of 2048, and one round or more")
    for path in (options.json, options.chart):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {str(path.parent)!r}")
    torch.set_num_threads(1)

    results = run_chains(options.chains) if options.chains else {}
    results |= run_speed(options)
    results["projection"] = project(results["speed"])
    print_table("A projection of that model", results["projection"])
    if not options.no_sweep:
        results["sweep"] = measure_sweep(SWEEP_BYTES)
        print_table("Dtypes and densities", results["sweep"], ("methods",))
    options.json.write_text(json.dumps(results, indent=1) + "\n")
    print(f"\nEvery row was exact. See {options.json} and {options.chart}.")
    if options.chains and results["generator"]["furthest_from_chain"] > GENERATOR_TOLERANCE:
        sys.exit("The generator's steps are unlike those of the first chain.")
    if any(case["beaten_by"] for case in results.get("sweep", [])):
        sys.exit("In some case above, another method is smaller, and encodes or applies faster.")


if __name__ == "__main__":
    main()
