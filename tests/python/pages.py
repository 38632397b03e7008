"""Runs the docs' examples as they are written, but for the places that they name."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

from helpers import ROOT, wait_until

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LASTING = re.compile(r"sparsesync (serve|follow) |--watch|--follow")
ELSEWHERE = re.compile(r"https?://(?!127\.0\.0\.1:)|0\.0\.0\.0|s3://bucket|(gs|az|ray)://")
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
NOT_EXAMPLES = ("", "text", "mermaid")  # Formulas and diagrams.


def examples_in(name):
    [page] = [page for page in PAGES if page.stem == name]
    blocks = FENCED.findall(page.read_text())
    return [code for language, code in blocks if language not in NOT_EXAMPLES]


def anchors_in(page):
    """As GitHub makes them from the headings, with a number after each repeated one."""
    anchors, seen = set(), Counter()
    for heading in re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE):
        anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        anchors.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return anchors


def broken_links_in(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_in(target))

    links = re.findall(r"\]\((?!https://)([^)]*)\)", FENCED.sub("", page.read_text()))
    return [link for link in links if not resolves(link)]


def lines_of(example):
    return [
        re.sub(r"\s+#.*", "", line) for line in example.replace("\\\n", "").splitlines() if line
    ]


class Reader:
    """Follows a page in the working directory. `stand_ins` replace the page's own addresses."""

    def __init__(self, programs=Path(sys.executable).parent, **environment):
        self.stand_ins = {
            "/shared/run": "run",
            "s3://bucket/run": "run",
            "/dev/shm/": "shm/",
            "/var/cache/": "cache/",
            "/tmp/ready": "ready",
        }
        self.environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"} | environment
        self._lines_run = set()

    def has_run(self, example):
        return self._lines_run >= set(lines_of(example))

    def python(self, example, **names):
        exec(self._local(example), names)
        return names

    def shell(self, example, until=None, seconds=120):
        """Commands that run until they are stopped go on side by side, until `until` is true."""
        lines = lines_of(self._local(example))
        script = "\n".join(f"{line} &" if LASTING.search(line) else line for line in lines)
        words = ["bash", "-ec", f"{script}\nwait"]
        with (
            Path("output").open("w") as output,
            subprocess.Popen(
                words, stdout=output, env=self.environment, start_new_session=True
            ) as shell,
        ):
            try:
                wait_until(lambda: shell.poll() is not None or (until and until()), seconds)
                assert shell.poll() == (None if until else 0)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGKILL)
        return Path("output").read_text()

    def _local(self, example):
        pattern = "|".join(map(re.escape, sorted(self.stand_ins, key=len, reverse=True)))
        local = re.sub(pattern, lambda found: str(self.stand_ins[found[0]]), example)
        assert not ELSEWHERE.search(local), "this would reach past loopback"
        self._lines_run.update(lines_of(example))
        return local
