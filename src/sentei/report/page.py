"""A run as one self-contained HTML page, and as a table for a notebook."""

import os
from collections.abc import Iterable
from functools import cache
from typing import Any

from sentei.atomic import write_atomically
from sentei.report import summary
from sentei.report.records import Run
from sentei.report.summary import Figure


def write_report(run: Run, path: str | os.PathLike[str], figures: Iterable[Figure] = ()) -> None:
    """Write the page. `figures` are further rows for its first table, such as measured time, flash and RAM."""
    from sentei.report.chart import draw  # matplotlib takes a while to load

    page = _templates().get_template("page.html").render(run=run, rows=summary.rows(run, figures), chart=draw(run))
    write_atomically(path, page.encode())


def as_html(run: Run) -> str:
    return str(_templates().get_template("notebook.html").render(run=run, rows=summary.rows(run)))


@cache
def _templates() -> Any:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    templates = Environment(
        loader=PackageLoader("sentei.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals["summary"] = summary
    return templates
