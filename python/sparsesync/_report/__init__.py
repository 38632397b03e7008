"""The page that `analyze --html` writes. It only draws: every figure comes from the summary."""

import json
from importlib import resources

import jinja2

from sparsesync import _core
from sparsesync._report import _plots

# A browser takes seconds to lay out many more.
MOST_ROWS = 2000


def render(summary_json: str) -> str:
    summary = json.loads(summary_json)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "bandwidth": _core.format_bandwidth,
        "bytes": _core.format_bytes,
        "count": "{:,}".format,
        "json": lambda value: json.dumps(value, ensure_ascii=False),
        "seconds": _core.format_seconds,
        "share": lambda share: "-" if share is None else _core.format_share(share),
        "text": _core.printable,
        "times_smaller": lambda size, dense: _core.format_ratio(dense / size) if size else "-",
    }
    template = resources.files(__name__).joinpath("page.html").read_text(encoding="utf-8")
    page: str = environment.from_string(template).render(
        summary, plots=_plots.draw_all(summary), most_rows=MOST_ROWS
    )
    return page
