"""Fills in the files under templates/."""

from functools import cache
from typing import Any

import jinja2

from sentei import __version__
from sentei.codegen.c_expressions import type_name
from sentei.codegen.c_text import comment, wrapped


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sentei.targets.c"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(version=__version__, comment=comment, wrapped=wrapped, type_name=type_name)
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(f"{template}.jinja").render(**values)
