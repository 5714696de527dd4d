"""Writes the folder: a CMake, Arduino and PlatformIO library at once. It may hold several models.

A manifest records a hash of each file, so that a later export replaces only what sentei wrote and nobody changed.
"""

import hashlib
import json
import os
import re
from pathlib import Path

from sentei.atomic import write_atomically
from sentei.errors import SenteiError
from sentei.graph.ir import Graph
from sentei.targets.c.entries import entries_of
from sentei.targets.c.machines import machine_for
from sentei.targets.c.self_test import print_self_test
from sentei.targets.c.source import Source
from sentei.targets.c.templating import render

MANIFEST = ".sentei-export.json"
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
    graph: Graph, directory: str | os.PathLike[str], *, name: str = "model", target: str = "portable"
) -> None:
    """Export for the shapes of `graph.example`. Nothing is written if anything would be lost."""
    check_name(name)
    machine, directory = machine_for(target), Path(directory)
    models, hashes = _read_manifest(directory)
    for other in models:
        if other != name and other.lower() == name.lower():
            raise SenteiError(f"{directory} holds the model {other!r}, whose macros would clash with {name!r}")
    models = sorted({*models, name})

    source = Source(name, entries_of(graph, graph.example), machine)
    self_test = print_self_test(source)
    values = {"source": source, "name": name, "models": models, "self_test": self_test is not None}
    files = {
        f"src/{name}.h": source.header(self_test=self_test is not None),
        f"src/{name}.c": source.code(),
        f"src/{name}.test.c": self_test or "typedef int no_self_test; /* The model refused every trial input. */\n",
        f"examples/{name}/{name}.ino": render("example.ino", **values),
        f"examples/{name}_main.c": render("example.c", **values),
        **{file: render(file, **values) for file in ("CMakeLists.txt", "library.properties", "library.json")},
    }
    _write(directory, {file: text.encode() for file, text in files.items()}, models, hashes)


def _hash(data: bytes) -> str:
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()  # git may have changed the line endings


def _read_manifest(directory: Path) -> tuple[list[str], dict[str, str]]:
    path = directory / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        models, hashes = list(manifest["models"]), dict(manifest["files"])
    except FileNotFoundError:
        return [], {}
    except OSError as error:
        raise SenteiError(f"cannot export to {directory}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise SenteiError(f"{path} is damaged, so the earlier export is not recognised: use another folder") from error
    for name in models:
        check_name(name)
    return [name for name in models if (directory / "src" / f"{name}.c").exists()], hashes


def _write(directory: Path, files: dict[str, bytes], models: list[str], hashes: dict[str, str]) -> None:
    def is_foreign(file: str) -> bool:
        path = directory / file
        if not path.is_file():
            return os.path.lexists(path)
        return _hash(path.read_bytes()) not in (hashes.get(file), _hash(files[file]))

    try:
        foreign = ", ".join(filter(is_foreign, files))
        if foreign:
            problem = "files that sentei did not write, or that have been edited"
            raise SenteiError(f"exporting to {directory} would overwrite {problem}: {foreign}")
        for file in files:
            (directory / file).parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SenteiError(f"cannot export to {directory}: {error.strerror}") from error
    for file, data in files.items():
        write_atomically(directory / file, data)
    manifest = {"version": 1, "models": models, "files": hashes | {file: _hash(data) for file, data in files.items()}}
    write_atomically(directory / MANIFEST, json.dumps(manifest, indent=2, sort_keys=True).encode() + b"\n")
