"""The three functions as one C header."""

import os
from pathlib import Path

from sentei.codegen.builder import FLOAT, Builder
from sentei.codegen.c import Library
from sentei.codegen.ir import Function
from sentei.kernels import elementwise
from sentei.targets.c.files import write_single_file
from sentei.targets.c.machines import PORTABLE
from sentei.targets.c.templating import render


def print_header() -> str:
    library, b = Library("sentei_"), Builder(PORTABLE, Function("", "", ""), [], [])
    for op in ("exp", "sigmoid", "tanh"):
        library.routine(elementwise.apply(b, op, b.constant(0, FLOAT)).detail)
    return render("fastmath.h", definitions=library.text())


def export(path: str | os.PathLike[str]) -> Path:
    """Write a C99 header with sentei_fast_exp, sentei_fast_sigmoid and sentei_fast_tanh, and return its path.

    Unless `path` ends in .h, it is a folder, and the header in it is sentei_fastmath.h.
    """
    path = Path(path) if Path(path).suffix == ".h" else Path(path) / "sentei_fastmath.h"
    write_single_file(path, print_header())
    return path
