"""The manual's commands and signatures are the real ones."""

import dataclasses
import inspect
import pkgutil
import re
import shlex
from pathlib import Path

import pytest
import typer

import sentei
from sentei.cli.app import app

ROOT = Path(__file__).parents[2]
COMMANDS = typer.main.get_command(app).commands
API = (ROOT / "docs/api.md").read_text(encoding="utf-8")
ENTRIES = [entry for cell in re.findall(r"^\| (`.*?`) \|", API, re.M) for entry in re.findall("`(.*?)`", cell)]


def members(owner):
    fields = [field.name for field in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
    return {name for name in [*dir(owner), *fields] if not name.startswith("_")}


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.partition("(")[0])
def test_an_entry_of_the_api_page_is_as_in_the_code(entry):
    path, bracket, written = entry.partition("(")
    home, _, name = f"sentei.{path.removeprefix('sentei.')}".rpartition(".")
    owner = pkgutil.resolve_name(home)
    assert name in members(owner)
    if bracket:
        parameters = inspect.signature(getattr(owner, name)).parameters.values()
        real = inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"])
        assert bracket + written == str(real).replace("'", '"')


def test_the_api_page_leaves_nothing_out():
    public = {f"sentei.{name}" for name in sentei.__all__ if not inspect.ismodule(getattr(sentei, name))}
    public |= {f"{module.__name__}.{name}" for module in (sentei.dnn, sentei.fastmath) for name in module.__all__}
    public |= {f"{cls.__name__}.{name}" for cls in (sentei.Net, sentei.Result, sentei.Stream) for name in members(cls)}
    assert public - {entry.partition("(")[0] for entry in ENTRIES} == set()


def test_the_command_line_page_has_every_option():
    page = (ROOT / "docs/command-line.md").read_text(encoding="utf-8")
    options = {option.opts[0] for command in COMMANDS.values() for option in command.params}
    assert {option for option in options if option.startswith("--")} - set(re.findall(r"--[a-z-]+", page)) == set()


def test_every_command_in_the_manual_and_the_help_is_understood():
    texts = [page.read_text(encoding="utf-8") for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))]
    blocks = [block for text in texts for block in re.findall(r"^```sh\n(.*?)^```", text, re.M | re.S)]
    text = "\n".join([*blocks, *(command.epilog for command in COMMANDS.values())]).replace("\\\n", "")
    lines = re.findall(r"^ *sentei (\w.*)", text, re.M)
    assert len(lines) > 20
    for line in lines:
        name, *arguments = shlex.split(line, comments=True)
        COMMANDS[name].make_context(name, arguments)
