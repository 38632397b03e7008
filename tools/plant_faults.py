"""Plants faults in the library, one at a time, and requires the simulator to catch each.

Usage: plant_faults.py BUILD, where BUILD has sparsesync_tests built. No source file is changed.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SEEDS = 500

# What goes wrong, the file, and the text to replace in it.
FAULTS = [
    (
        "a worker does not check the digest of what it decoded",
        "src/delta/staged.cc",
        "reached[tensor] == leg.chain.digests[tensor]",
        "true",
    ),
    (
        "a worker commits an update that was overtaken",
        "src/sync/prepared_update.cc",
        "if (generation_ == live_->generation) return;",
        "return;",
    ),
    (
        "a worker keeps its version when it finds its weights overwritten",
        "src/sync/subscriber.cc",
        "[this] { live_->disprove(); }",
        "[] {}",
    ),
    (
        "undo keeps the newer version's number",
        "src/sync/prepared_update.cc",
        "is_forward ? after_ : before_",
        "after_",
    ),
    (
        "a reader believes a store that lags",
        "src/stream/reader.cc",
        "lags ? head_ : newest",
        "newest",
    ),
    (
        "a publisher overwrites a manifest",
        "src/stream/writer.cc",
        "if (!store_.create(key, frame, deadline.for_waiting())) {",
        "if (store_.put(key, frame, deadline); false) {",
    ),
    (
        "a publisher removes its upload when the commit's answer is lost",
        "src/stream/writer.cc",
        "upload.set_kept(true);",
        "",
    ),
    (
        "retention removes versions without an anchor after them",
        "src/stream/retention.cc",
        "newest_anchor_up_to(oldest_to_keep(head_, keep))",
        "oldest_to_keep(head_, keep)",
    ),
    (
        "retention takes the committed upload for the orphan",
        "src/stream/retention.cc",
        "payload.attempt != attempt",
        "payload.attempt == attempt",
    ),
]


def build_with(build: Path, scratch: Path, file: str, old: str, new: str) -> Path:
    source = (ROOT / file).read_text()
    if source.count(old) != 1:
        sys.exit(f"{file} no longer has exactly one {old!r}. Update the fault.")
    (scratch / "planted.cc").write_text(source.replace(old, new))
    commands = json.loads((build / "compile_commands.json").read_text())
    compiler = next(entry["command"] for entry in commands if entry["file"].endswith(file))
    compiler = re.sub(r" -o .*", f" -w -o {scratch}/planted.o -c {scratch}/planted.cc", compiler)
    steps = ["ninja", "-t", "commands", "sparsesync_tests"]
    linker = subprocess.check_output(steps, cwd=build, text=True).splitlines()[-1]
    # An object that is named outright is used in place of the library's.
    linker = linker.replace("-o tests/sparsesync_tests", f"{scratch}/planted.o -o {scratch}/tests")
    subprocess.run(f"{compiler} && {linker}", shell=True, cwd=build, check=True)
    return scratch / "tests"


def main() -> None:
    missed = 0
    for fault, *edit in FAULTS:
        with tempfile.TemporaryDirectory() as scratch:
            output = subprocess.run(
                [
                    build_with(Path(sys.argv[1]), Path(scratch), *edit),
                    "--gtest_filter=Simulation.G*",
                ],
                env=os.environ | {"SPARSESYNC_SEEDS": str(SEEDS)},
                capture_output=True,
                text=True,
            ).stdout
        finding = re.search(r"^seed \d+: .*", output, re.MULTILINE)
        missed += finding is None
        print(f"{fault}\n    {finding[0] if finding else 'MISSED'}", flush=True)
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
