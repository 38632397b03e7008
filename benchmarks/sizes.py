"""Bits per changed element over a chain of checkpoints, counting whole delta files."""

import argparse
import json
import subprocess
import sys
import tempfile
from itertools import pairwise


def diff(old: str, new: str, profile: str, output: str) -> dict:
    words = ["diff", old, new, "--profile", profile, "--json", "-o", output]
    done = subprocess.run([sys.executable, "-m", "sparsesync", *words], stdout=subprocess.PIPE)
    if done.returncode != 0:
        sys.exit(done.returncode)
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", nargs="+", help="two or more, oldest first")
    pairs = list(pairwise(parser.parse_args().checkpoints))
    if not pairs:
        parser.error("it takes two checkpoints or more")
    for profile in ("smallest", "sliceable"):
        with tempfile.TemporaryDirectory() as folder:
            deltas = [diff(old, new, profile, f"{folder}/delta") for old, new in pairs]
        changed, elements, size, dense = (
            sum(delta[key] for delta in deltas)
            for key in ("changed", "elements", "bytes", "dense_bytes")
        )
        print(
            f"{profile}: {changed / elements:.2%} changed, {8 * size / max(changed, 1):.2f} bits "
            f"per change, {dense / size:.0f}x smaller than dense"
        )


if __name__ == "__main__":
    main()
