"""Writes the folder: a CMake, Arduino and PlatformIO library at once. It may hold several models."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from sentei.errors import SenteiError
from sentei.graph.ir import Graph
from sentei.targets.c.entries import entries_of
from sentei.targets.c.files import Manifest, read_manifest, write_folder
from sentei.targets.c.machines import machine_for
from sentei.targets.c.self_test import print_self_test
from sentei.targets.c.source import Source
from sentei.targets.c.templating import render

# src/ goes on the include path, where a header of one of these names would hide the system's.
_SYSTEM_HEADERS = re.compile(
    "arduino|assert|complex|ctype|endian|errno|features|fenv|float|inttypes|limits|locale|math|memory|newlib|pthread|"
    "sched|setjmp|signal|std(align|arg|atomic|bool|def|int|io|lib)|strings?|tgmath|threads|time|unistd|wchar|wctype"
)


def check_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,47}", name):
        rule = "a letter, then at most 47 letters, digits or underscores"
        raise SenteiError(f"the name {name!r} is not usable as a C identifier: it must be {rule}")
    if _SYSTEM_HEADERS.fullmatch(name.lower()):
        raise SenteiError(f"the name {name!r} would give a header that hides the system's {name}.h")


def write_package(
    graph: Graph,
    directory: str | os.PathLike[str],
    *,
    name: str = "model",
    target: str = "portable",
    columns: Sequence[str] = (),
    classes: Sequence[str] = (),
) -> None:
    """Export for the shapes of `graph.example`. Nothing is written if anything would be lost.

    The names of the first input's `columns` and the first output's `classes` go into the header, as comments.
    """
    check_name(name)
    machine, directory = machine_for(target), Path(directory)
    models, hashes = read_manifest(directory)
    for other in models:
        check_name(other)
        if other != name and other.lower() == name.lower():
            raise SenteiError(f"{directory} holds the model {other!r}, whose macros would clash with {name!r}")
    models = sorted({*models, name})

    source = Source(name, entries_of(graph, graph.example), machine)
    self_test = print_self_test(source)
    values = {"source": source, "name": name, "models": models, "self_test": self_test is not None}
    legends = {"The values in a row of the input": columns, "The classes of the output": classes}
    files = {
        f"src/{name}.h": source.header(self_test=self_test is not None, legends=legends),
        f"src/{name}.c": source.code(),
        f"src/{name}.test.c": self_test or "typedef int no_self_test; /* The model refused every trial input. */\n",
        f"examples/{name}/{name}.ino": render("example.ino", **values),
        f"examples/{name}_main.c": render("example.c", **values),
        **{file: render(file, **values) for file in ("CMakeLists.txt", "library.properties", "library.json")},
    }
    write_folder(directory, files, Manifest(models, hashes))
