"""The sources keep to the table and the rules in docs/architecture.md."""

import re

from helpers import ROOT

PAGE = (ROOT / "docs/architecture.md").read_text()
LAYERS = [ROOT / folder for folder in re.findall(r"^\| `((?:include|src)/\w+)/`", PAGE, re.M)]
SOURCES = {file: file.read_text() for layer in LAYERS for file in layer.rglob("*.*")}


def test_the_table_has_every_layer():
    assert set(LAYERS) == {*ROOT.glob("include/*"), *ROOT.glob("src/*")}


def test_no_include_points_down():
    wrong = [
        f"{file.relative_to(ROOT)} includes {header}"
        for depth, layer in enumerate(LAYERS)
        for file in layer.rglob("*.*")
        for header in re.findall(r'#include "(.*)"', SOURCES[file])
        if header.partition("/")[0] not in [above.name for above in LAYERS[: depth + 1]]
    ]
    assert not wrong


def test_only_the_top_layers_exchange_messages():
    exchanging = {
        file.relative_to(ROOT / "src").parts[0]
        for file, text in SOURCES.items()
        if re.search(r"call\.ranks\.|->all_to_all\(|\b\w+_together\(", text)
    }
    assert exchanging == {"ranks", "maintain", "publish", "subscribe"}


def test_every_class_that_the_page_names_exists():
    way = PAGE.partition("## The way of one changed weight")[2].partition("\n## ")[0]
    named = set(re.findall(r"`([A-Z]\w+)", way))
    declared = set(re.findall(r"^(?:class|struct) (\w+)", "\n".join(SOURCES.values()), re.M))
    assert len(named) > 20
    assert named <= declared
