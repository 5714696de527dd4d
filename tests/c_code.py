"""Builds exported C with the strictest flags, and runs it as a program of its own."""

import subprocess
import sys

import numpy as np

from sentei.codegen.c_expressions import type_name
from sentei.targets.c import MACHINES, write_package
from sentei.targets.host.processor import this_processor

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wdouble-promotion", "-Wshadow", "-Wvla", "-Werror"]
SANITIZED = ["-O1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
CLANG = (sys.executable, "-m", "ziglang", "cc")
SCALAR_TARGETS = [name for name, machine in MACHINES.items() if machine.lanes == 1]
VECTOR_TARGETS = [name for name, machine in MACHINES.items() if 1 < machine.lanes <= this_processor().machine.lanes]


def gcc(*arguments, command=("gcc",)):
    result = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[:3000]


def run_program(folder, body, inputs, outputs, flags=SANITIZED, names=("model",), command=("gcc",), runner=()):
    """Run `body` in a main() that has the arrays in0, in1... and out0, out1..., each allocated alone.

    `outputs` gives the shapes and types of the arrays to return. There is no -lm.
    """
    lines = ["#include <stdio.h>", "#include <stdlib.h>", *(f'#include "{name}.h"' for name in names)]
    lines.append("int main(void) {")
    arrays = {f"in{i}": x for i, x in enumerate(inputs)} | {f"out{i}": y for i, y in enumerate(outputs)}
    lines += [f"{type_name(x.dtype)} *{name} = malloc({x.nbytes});" for name, x in arrays.items()]
    lines += [f"if (fread(in{i}, 1, {x.nbytes}, stdin) != {x.nbytes}) return 2;" for i, x in enumerate(inputs)]
    lines.append(body)
    lines += [f"fwrite(out{i}, 1, {y.nbytes}, stdout);" for i, y in enumerate(outputs)]
    lines += [f"free({name});" for name in arrays]
    (folder / "main.c").write_text("\n".join([*lines, "return 0; }\n"]))
    sources = [folder / "src" / f"{name}.c" for name in names]
    gcc(*STRICT, *flags, "-I", folder / "src", folder / "main.c", *sources, "-o", folder / "main", command=command)
    given = b"".join(x.tobytes() for x in inputs)
    settings = {"ASAN_OPTIONS": "detect_leaks=0"}
    result = subprocess.run([*runner, folder / "main"], input=given, capture_output=True, env=settings)
    assert result.returncode == 0, result.stderr.decode()[:3000]
    starts = np.cumsum([0, *(y.nbytes for y in outputs)])
    pairs = zip(outputs, starts, strict=False)
    return [np.frombuffer(result.stdout, y.dtype, y.size, start).reshape(y.shape) for y, start in pairs]


def run_exported(graph, folder, inputs, outputs, target="portable", **options):
    """model_run, on a context that is not initialised."""
    write_package(graph, folder, name="model", target=target)
    pointers = [f"in{i}" for i in range(len(inputs))] + [f"out{i}" for i in range(len(outputs))]
    body = f"model_context *ctx = malloc(sizeof *ctx); model_run(ctx, {', '.join(pointers)}); free(ctx);"
    return run_program(folder, body, inputs, outputs, **options)
