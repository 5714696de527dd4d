"""Check the bounds of exp, sigmoid and tanh on every float32, against NumPy in float64. It takes some three minutes.

It covers this processor's code, the code for processors with no fused multiply-add, and the C header, which needs `cc`.
"""

import ctypes
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from sentei import fastmath
from sentei.codegen.machine import SSE
from sentei.fastmath.arrays import array_function
from sentei.targets.host.processor import this_processor

Function = Callable[[np.ndarray], np.ndarray]

EXACT: dict[str, Function] = {"exp": np.exp, "sigmoid": lambda x: 1 / (1 + np.exp(-x)), "tanh": np.tanh}
BOUNDS = {"exp": (np.inf, 2.5e-7), "sigmoid": (3e-7, 2e-6), "tanh": (3e-7, 2e-6)}  # absolute, relative
C_FLAGS = {"C": "-O2 -ffp-contract=off", "C, fused": "-Ofast -march=native"}
SMALLEST, LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
CHUNK = 1 << 15


def from_header(folder: Path, name: str, flags: str) -> Function:
    source, library = folder / "loop.c", folder / f"{name}{len(flags)}.so"
    source.write_text(f"""
        #include "{fastmath.export(folder).name}"
        void loop(const float *x, float *y, int n) {{ for (int i = 0; i < n; i++) y[i] = sentei_fast_{name}(x[i]); }}
    """)
    # Linking with -Ofast would make the whole process flush denormals.
    subprocess.run(["cc", *flags.split(), "-fPIC", "-c", source, "-o", folder / "loop.o"], check=True)
    subprocess.run(["cc", "-shared", folder / "loop.o", "-o", library], check=True)
    loop = ctypes.CDLL(str(library)).loop

    def function(x: np.ndarray) -> np.ndarray:
        y = np.empty_like(x)
        loop(ctypes.c_void_p(x.ctypes.data), ctypes.c_void_p(y.ctypes.data), x.size)
        return y

    return function


def errors(x: np.ndarray, y: np.ndarray, exact: np.ndarray) -> list[tuple[float, float]]:
    """The largest absolute and relative error, each with its input. A wrong special value is an infinite error."""
    absolute, size = np.abs(y - exact), np.abs(exact)
    relative = absolute / size
    if not SMALLEST < size.min() <= size.max() <= LARGEST:
        usual = (size > SMALLEST) & (size <= LARGEST)
        tiny = (size <= SMALLEST) & (absolute <= SMALLEST)
        right = tiny | (y == exact.astype(np.float32)) | (np.isnan(y) & np.isnan(exact))
        absolute, relative = (np.where(usual, error, np.where(right, 0, np.inf)) for error in (absolute, relative))
    worst = [(error[i := error.argmax()], x[i]) for error in (absolute, relative)]
    return [(np.inf if np.isnan(error) else float(error), float(place)) for error, place in worst]


def verify(name: str, versions: dict[str, Function]) -> bool:
    worst = {version: [(0.0, 0.0)] * 2 for version in versions}
    steps = np.arange(CHUNK, dtype=np.uint32)
    for first in range(0, 1 << 32, CHUNK):
        x = (steps + first).view(np.float32)
        results = {version: function(x) for version, function in versions.items()}
        if np.isfinite(x[-1]) and all(y.min() == y.max() for y in results.values()):
            # The functions rise, so a constant errs most at the ends.
            x, results = x[[0, -1]], {version: y[[0, -1]] for version, y in results.items()}
        exact, previous = EXACT[name](x.astype(np.float64)), None
        for version, y in results.items():
            if previous is None or not np.array_equal(y, previous):
                found, previous = errors(x, y, exact), y
            worst[version] = list(map(max, worst[version], found))
    passed = True
    for version, found in worst.items():
        # In C, sigmoid trades the relative accuracy of tiny results for speed.
        bounds = (BOUNDS[name][0], np.inf) if name == "sigmoid" and version in C_FLAGS else BOUNDS[name]
        passed &= all(error <= bound and error < np.inf for (error, _), bound in zip(found, bounds, strict=True))
        pairs = zip(found, bounds, strict=True)
        cells = [f"{error:.2e} at {place:.9g}" if bound < np.inf else "" for (error, place), bound in pairs]
        print(f"| {name} | {version} | {' | '.join(cells)} |", flush=True)
    return passed


def main() -> None:
    print("| function | code | largest absolute error | largest relative error |\n| --- | --- | --- | --- |")
    host, passed = this_processor(), True
    with tempfile.TemporaryDirectory() as folder, np.errstate(all="ignore"):
        for name in sys.argv[1:] or EXACT:
            versions: dict[str, Function] = {host.machine.name: getattr(fastmath, name)}
            versions["no FMA"] = array_function(name, "", replace(host, machine=SSE))
            versions |= {label: from_header(Path(folder), name, flags) for label, flags in C_FLAGS.items()}
            passed &= verify(name, versions)
    sys.exit(0 if passed else "a bound is broken")


if __name__ == "__main__":
    main()
