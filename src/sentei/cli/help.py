"""The look of `--help`: plain text, with the options under headings and examples at the end."""

import re
from typing import Any

from typer.core import TyperCommand, TyperGroup


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [re.sub("[{}]", "", piece) for piece in super().collect_usage_pieces(ctx)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                heading = getattr(parameter, "rich_help_panel", None) or f"{parameter.param_type_name.title()}s"
                text = re.sub(r"  \[[^]]*\]$", "", record[1])  # typer appends the range and the like
                sections.setdefault(heading, []).append((re.sub(" <.*>$", "", record[0]), text))
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records, col_max=23)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        formatter.write(self.epilog)


class Commands(TyperGroup):
    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        formatter.write(self.epilog)


def epilog(*commands: str) -> str:
    return "".join(["\nExamples:\n", *(f"  sentei {command}\n" for command in commands)])
