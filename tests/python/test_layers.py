"""Each layer includes only those above it in the table in docs/architecture.md."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
TABLE = (ROOT / "docs/architecture.md").read_text()
LAYERS = [ROOT / folder for folder in re.findall(r"^\| `((?:include|src)/\w+)/`", TABLE, re.M)]


def test_the_table_has_every_layer():
    assert set(LAYERS) == {*ROOT.glob("include/*"), *ROOT.glob("src/*")}


def test_no_include_points_down():
    wrong = [
        f"{file.relative_to(ROOT)} includes {header}"
        for depth, layer in enumerate(LAYERS)
        for file in layer.rglob("*.*")
        for header in re.findall(r'#include "(.*)"', file.read_text())
        if header.partition("/")[0] not in [above.name for above in LAYERS[: depth + 1]]
    ]
    assert not wrong
