"""What a chain's steps cost in each FP8 scheme, beside BF16, and how long quantizing takes."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import safetensors.torch

import sparsesync

SCHEMES = [None, "fp8-block", "fp8-block-ue8m0", "fp8-channel", "mxfp8"]
ROUNDS = 3


def layer_bytes(paths: list[Path], scheme: str) -> tuple[float, float]:
    """Of the quantized layers in a mean step, and of the same layers in BF16."""
    command = [sys.executable, "-m", "sparsesync", "analyze", *paths, "--quantize", scheme]
    found = json.loads(subprocess.check_output([*command, "--json"]))["quantized"]
    return found["layer_bytes"], found["plain_layer_bytes"]


def publish_all(steps: list[dict], scheme: str | None) -> list[sparsesync.Report]:
    with (
        tempfile.TemporaryDirectory() as store,
        sparsesync.Publisher(store, quantize=scheme, threads=1) as publisher,
    ):
        return [publisher.publish(weights) for weights in steps][1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chain", type=Path)
    paths = sorted(parser.parse_args().chain.glob("*.safetensors"))
    steps = [safetensors.torch.load(path.read_bytes()) for path in paths]
    reports: dict[str | None, list[sparsesync.Report]] = {scheme: [] for scheme in SCHEMES}
    for scheme in SCHEMES * ROUNDS:
        reports[scheme] += publish_all(steps, scheme)

    dense = reports[None][0].dense_bytes
    plain_seconds = statistics.median(report.encode_seconds for report in reports[None])
    print("scheme            layers  of BF16     whole  under dense BF16  time over BF16")
    for scheme in SCHEMES:
        layers, plain = layer_bytes(paths, scheme or "fp8-block")
        layers = layers if scheme else plain
        whole = statistics.mean(report.bytes for report in reports[scheme])
        seconds = statistics.median(report.encode_seconds for report in reports[scheme])
        print(
            f"{scheme or 'BF16':15} {layers / 1e3:5.0f} kB {layers / plain:8.3f} "
            f"{whole / 1e3:6.0f} kB {dense / whole:16.0f}x {seconds / plain_seconds:15.2f}"
        )


if __name__ == "__main__":
    main()
