"""What `analyze` shows: the HTML page, and the terminal."""

import base64
import os
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

import sparsesync
from helpers import run, run_json
from runs import MIXTURE, mixture_run, save_run
from sparsesync import _core, _report

MARKUP = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    "</td></table><!--",
    "{{ 7 * 7 }} {% raw %} {0} %s &amp;",
    r"$\frac{1$",
    "模型.权重",
]
CONTROLS = "\x1b]0;title\x07\x1b[2J\r\n\u202e\x9b"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *(f"{tag} {name}" for name, _ in attributes)}
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def report(tmp_path, *words, **options):
    run("analyze", *words, "--html", tmp_path / "out/report.html", **options)
    return Page(tmp_path / "out/report.html")


def test_the_page_is_one_file_with_every_plot_and_figure(tmp_path):
    versions = [{n: a.astype("f4") for n, a in weights.items()} for weights in mixture_run()]
    paths = save_run(tmp_path, versions)
    page = report(tmp_path, *paths)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["report.html"]
    assert len(set(page.links)) == 9
    for link in page.links:
        kind, _, content = link.partition(",")
        assert kind == "data:image/svg+xml;base64"
        assert ElementTree.fromstring(base64.b64decode(content)).tag.endswith("svg")
    [summary] = run_json("analyze", *paths)
    rows = [row for key in ("steps", "kinds", "experts", "precisions") for row in summary[key]]
    figures = {_core.format_share(row["changed_share"]) for row in rows}
    figures |= {_core.format_bytes(row["bytes"]) for row in summary["methods"]}
    assert {*figures, *MIXTURE} <= set(page.texts)


def publish_named(store, names):
    with sparsesync.Publisher(store) as publisher:
        for step in range(3):
            weights = {f"layers.0.{name}.experts.0.w": np.full(9, step) for name in names}
            weights |= {name: np.ones(3) for name in names}
            publisher.publish(weights, metadata={name: name for name in names})
    return store


@pytest.mark.slow
def test_names_and_metadata_stay_text(tmp_path):
    plain = report(tmp_path, publish_named(tmp_path / "plain", ["a"]))
    store = publish_named(tmp_path / "marked", [*MARKUP, CONTROLS])
    page = report(tmp_path, store)
    assert page.tags == plain.tags
    assert set(MARKUP) <= set(page.texts)
    assert any(text.startswith("{") and MARKUP[0] in text for text in page.texts)
    for shown in ("".join(page.texts), run("analyze", store)):
        assert r"\x1b]0;title" in shown
        assert all(line.isprintable() for line in shown.split("\n"))


@pytest.mark.slow
def test_a_file_name_that_is_not_utf8_is_shown_escaped(tmp_path):
    paths = save_run(tmp_path, mixture_run(1))
    odd = paths[1].rename(tmp_path / os.fsdecode(b"<b>\xff.safetensors"))
    assert any(text.startswith("<b>") for text in report(tmp_path, paths[0], odd).texts)
    assert "<b>" in run("analyze", paths[0], odd)


@pytest.mark.slow
@pytest.mark.parametrize(
    "weights",
    [{"w": np.zeros(5, "f4")}, {"layers.0.experts.0.w": np.zeros((0, 3), "f4"), "s": np.array(1)}],
    ids=["unchanged", "empty"],
)
def test_a_run_with_nothing_to_plot_gets_a_page_and_no_warning(weights, tmp_path):
    paths = save_run(tmp_path, [weights] * 3)
    page = report(tmp_path, *paths, env=os.environ | {"PYTHONWARNINGS": "error::UserWarning"})
    assert any("No weight changed" in text for text in page.texts)


@pytest.mark.slow
def test_a_long_table_is_cut_and_says_so(tmp_path):
    names = [f"w{number}" for number in range(_report.MOST_ROWS + 1)]
    versions = [{name: np.full(1, step, "u1") for name in names} for step in range(2)]
    page = report(tmp_path, *save_run(tmp_path, versions))
    assert len(set(names) & set(page.texts)) == _report.MOST_ROWS
    assert any("the first 2,000 of 2,001" in text for text in page.texts)


def test_a_missing_extra_is_named_before_the_work_starts(tmp_path):
    code = "import sys; sys.modules['matplotlib'] = None; import sparsesync.__main__ as m; m.main()"
    words = ["analyze", tmp_path / "not read", "--html", tmp_path / "report.html"]
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    assert "pip install matplotlib jinja2" in done.stderr
    assert list(tmp_path.iterdir()) == []
