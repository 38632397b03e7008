"""Plants faults in the library, one at a time, and requires the simulator to catch each.

BUILD must have sparsesync_simulator built. No source file is changed.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SIMULATOR = "sparsesync_simulator"
SEEDS = 3000


class Fault(NamedTuple):
    name: str
    file: str
    old: str
    new: str


FAULTS = [
    Fault(
        "a worker does not check the digest of what it decoded",
        "src/delta/update_builder.cc",
        "reached[tensor] == wanted[tensor]",
        "true",
    ),
    Fault(
        "a worker commits an update that was overtaken",
        "src/subscribe/prepared_update.cc",
        "if (generation_ == state_->generation) return;",
        "return;",
    ),
    Fault(
        "a worker keeps its version when it finds its weights overwritten",
        "src/subscribe/state.cc",
        "  set_position(std::nullopt);",
        "",
    ),
    Fault(
        "undo keeps the newer version's number",
        "src/subscribe/prepared_update.cc",
        "is_forward ? prepared_.position : before_",
        "prepared_.position",
    ),
    Fault(
        "a worker trusts a tile that it decoded long before the version came",
        "src/backend/host/decoded_tiles.cc",
        "now - found->read_at <= kFreshTime",
        "true",
    ),
    Fault(
        "a worker's ranks check only their own shards",
        "src/delta/update_builder.cc",
        "return reached[tensor] == wanted[tensor];",
        "return reached[tensor] == wanted[tensor] || live_->map().is_split(tensor);",
    ),
    Fault(
        "a slice does not check the sums of its blocks",
        "src/delta/update_builder.cc",
        "reached == chain.partial_digests[tensor]",
        "true",
    ),
    Fault(
        "a reader believes a store that lags",
        "src/stream/head_finder.cc",
        "  return lags;",
        "return false;",
    ),
    Fault(
        "a reader keeps the manifests of a history that was taken back",
        "src/stream/reader.cc",
        "entry.second->checksum != head->parent",
        "entry.first > head->version",
    ),
    Fault(
        "a publisher builds on a partial copy",
        "src/maintain/history_check.cc",
        "stored_bytes[data.attempt] >= data.bytes",
        "true",
    ),
    Fault(
        "a publisher overwrites a manifest",
        "src/stream/writer.cc",
        "if (!store_.create(key, frame, deadline.for_waiting())) {",
        "if (store_.put(key, frame, deadline); false) {",
    ),
    Fault(
        "a publisher removes its upload when the commit's answer is lost",
        "src/stream/writer.cc",
        "upload.set_kept(true);",
        "",
    ),
    Fault(
        "a publisher commits before its parallel transfers have ended",
        "src/stream/upload.cc",
        "  flush(deadline);",
        "if (!transfers_.has_lanes()) flush(deadline);",
    ),
    Fault(
        "a publisher commits a background version whose predecessor failed",
        "src/publish/plan.cc",
        "facts.delta_from == facts.tip",
        "(facts.delta_from == facts.tip || !facts.weights)",
    ),
    Fault(
        "a rank removes its buckets when the leader's commit is in doubt",
        "src/maintain/shared_upload.cc",
        "upload.set_kept(!call.ranks.leads());",
        "",
    ),
    Fault(
        "retention removes versions without an anchor after them",
        "src/maintain/retention.cc",
        "newest_anchor_up_to(oldest_to_keep(head_, keep))",
        "oldest_to_keep(head_, keep)",
    ),
    Fault(
        "retention takes the committed upload for the orphan",
        "src/maintain/retention.cc",
        "data.attempt != attempt",
        "data.attempt == attempt",
    ),
]


def plant(fault: Fault, build: Path, scratch: Path) -> str:
    """Writes the faulty sources, and returns the command that builds a simulator of them."""
    original = ROOT / fault.file
    source = original.read_text()
    if source.count(fault.old) != 1:
        sys.exit(f"{fault.file} no longer has exactly one {fault.old!r}. Update the fault.")
    (scratch / "planted.cc").write_text(source.replace(fault.old, fault.new))

    # The build compiles a folder at a time, from a file that includes each of its sources.
    unit = f"unity_{original.parent.name}_cxx.cxx"
    commands = json.loads((build / "compile_commands.json").read_text())
    entry = next(entry for entry in commands if entry["file"].endswith(unit))
    includes = Path(entry["file"]).read_text()
    if str(original) not in includes:
        sys.exit(f"{entry['file']} does not include {original}.")
    (scratch / unit).write_text(includes.replace(str(original), str(scratch / "planted.cc")))
    compiler = re.sub(
        r" -o .*", f" -w -o {scratch}/planted.o -c {scratch}/{unit}", entry["command"]
    )

    # An object that is named outright is used in place of the library's.
    steps = subprocess.check_output(["ninja", "-t", "commands", SIMULATOR], cwd=build, text=True)
    before, after = steps.splitlines()[-1].split(f"-o tests/{SIMULATOR}")
    return f"{compiler} && {before} {scratch}/planted.o -o {scratch}/{SIMULATOR} {after}"


def is_caught(fault: Fault, build: Path, scratch: Path) -> bool:
    subprocess.run(plant(fault, build, scratch), shell=True, cwd=build, check=True)
    output = subprocess.run(
        [scratch / SIMULATOR, "--gtest_filter=Simulation.G*"],
        env=os.environ | {"SPARSESYNC_SEEDS": str(SEEDS)},
        capture_output=True,
        text=True,
    ).stdout
    finding = re.search(r"^seed \d+: .*", output, re.MULTILINE)
    print(f"{fault.name}\n    {finding[0] if finding else 'MISSED'}", flush=True)
    return finding is not None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("BUILD", type=Path)
    parser.add_argument("--only", default="", help="run just the faults with this in their names")
    arguments = parser.parse_args()
    chosen = [fault for fault in FAULTS if arguments.only in fault.name]
    if not chosen:
        sys.exit(f"No fault has {arguments.only!r} in its name.")
    with tempfile.TemporaryDirectory() as scratch:
        # Also those that are not run must still fit the sources.
        for fault in FAULTS:
            plant(fault, arguments.BUILD, Path(scratch))
        caught = [is_caught(fault, arguments.BUILD, Path(scratch)) for fault in chosen]
    sys.exit(0 if all(caught) else 1)


if __name__ == "__main__":
    main()
