"""The array functions and the C header, against NumPy in float64."""

import math
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from c_code import STRICT, gcc

import sentei
from sentei import fastmath
from sentei.codegen.machine import AVX512, SSE
from sentei.fastmath.arrays import array_function
from sentei.graph.ir import Graph
from sentei.targets.host import Executable
from sentei.targets.host.processor import this_processor

EXACT = {"exp": np.exp, "sigmoid": lambda x: 1 / (1 + np.exp(-x)), "tanh": np.tanh}
BOUNDS = {"exp": (np.inf, 2.5e-7), "sigmoid": (3e-7, 2e-6), "tanh": (3e-7, 2e-6)}  # absolute, relative
TINY = np.finfo(np.float32).tiny
EDGES = [0, np.nan, np.inf, -np.inf, 88.72283, 88.72284, -87.33654, -87.33655, 64, -64, 16, -16]
X = np.concatenate(
    [
        np.random.default_rng(0).integers(0, 2**32, 100_000, np.uint32).view(np.float32),
        np.linspace(-90, 90, 200_001, dtype=np.float32),
        np.float32(EDGES),
    ]
)


def check(name, y, relative=True):
    with np.errstate(all="ignore"):
        exact = EXACT[name](X.astype(np.float64))
        special = ~np.isfinite(exact.astype(np.float32))
        np.testing.assert_array_equal(y[special], exact[special].astype(np.float32))
    error, size = np.abs(y[~special] - exact[~special]), np.abs(exact[~special])
    assert error.max() <= BOUNDS[name][0]
    assert not relative or (error <= np.where(size > TINY, BOUNDS[name][1] * size, TINY)).all()


@pytest.mark.parametrize("machine", [None, SSE, AVX512], ids=["host", "sse", "avx512"])
@pytest.mark.parametrize("name", EXACT)
def test_bounds(name, machine):
    processor = machine and replace(this_processor(), machine=machine)
    check(name, (array_function(name, "", processor) if machine else getattr(fastmath, name))(X))


@pytest.mark.parametrize("flags", ["-O1 -fsanitize=undefined -fno-sanitize-recover=all", "-Ofast -march=native"])
def test_bounds_of_the_header(flags, tmp_path):
    header = fastmath.export(tmp_path)
    (tmp_path / "main.c").write_text(f"""
        #include <stdio.h>
        #include "{header.name}"
        int main(void) {{
            for (float x; fread(&x, sizeof x, 1, stdin);) {{
                const float y[] = {{sentei_fast_exp(x), sentei_fast_sigmoid(x), sentei_fast_tanh(x)}};
                fwrite(y, sizeof y, 1, stdout);
            }}
            return 0;
        }}
    """)
    gcc(*STRICT, *flags.split(), tmp_path / "main.c", "-o", tmp_path / "main")
    gcc("-Wall", "-Werror", "-fsyntax-only", "-x", "c++", tmp_path / "main.c")
    output = subprocess.run([tmp_path / "main"], input=X.tobytes(), capture_output=True, check=True).stdout
    for name, y in zip(EXACT, np.frombuffer(output, np.float32).reshape(-1, 3).T, strict=True):
        check(name, y, relative=name != "sigmoid")


def test_the_header_replaces_only_itself(tmp_path):
    path = fastmath.export(tmp_path / "fast.h")
    assert fastmath.export(path) == tmp_path / "fast.h"
    edited = path.read_text().replace("Fast", "My")
    path.write_text(edited)
    with pytest.raises(sentei.SenteiError, match="would overwrite"):
        fastmath.export(path)
    assert path.read_text() == edited


@pytest.mark.parametrize("size", [*range(0, 80, 3), 70_001, 2_100_003])
def test_every_length_stays_inside_out(size):
    x = np.linspace(-5, 5, size, dtype=np.float32)
    room = np.full(size + 70, 7, np.float32)
    out = room[3 : 3 + size]
    assert fastmath.tanh(x, out=out) is out
    np.testing.assert_allclose(out, np.tanh(x), atol=5e-7)
    assert (room[:3] == 7).all() and (room[3 + size :] == 7).all()


@pytest.mark.parametrize(
    "x",
    [
        1.5,
        np.float32(2),
        [[1, 2], [3, 4]],
        np.arange(24.0).reshape(2, 3, 4),
        np.arange(24, dtype=np.float32).reshape(2, 3, 4),
        np.arange(24, dtype=np.float32).reshape(4, 6).T[::2],
        np.arange(5, dtype=">f4"),
        np.frombuffer(bytes(21), np.float32, offset=1),
        np.zeros((0, 3), np.float32),
        np.ones((1,) * 40, np.float32),
    ],
)
def test_any_array(x):
    y = fastmath.exp(x)
    assert y.dtype == np.float32 and y.shape == np.shape(x)
    np.testing.assert_allclose(y, np.exp(np.asarray(x, np.float64)), rtol=3e-7)


@pytest.mark.parametrize("place", [slice(0, 100), slice(1, 101), slice(99, 199), slice(0, 200, 2)], ids=str)
def test_out_may_overlap(place):
    room = np.linspace(-1, 1, 200, dtype=np.float32)
    expected = fastmath.sigmoid(room[:100])
    np.testing.assert_array_equal(fastmath.sigmoid(room[:100], room[place]), expected)


@pytest.mark.parametrize(
    ("x", "out", "message"),
    [
        (np.ones(3, np.complex64), None, "real numbers"),
        ("text", None, "real numbers"),
        ([[1], [2, 3]], None, "takes an array"),
        (np.ones(6, np.float32), np.ones(5, np.float32), r"float32\[6\], not float32\[5\]"),
        (np.ones((2, 3), np.float32), np.ones((3, 2), np.float32), r"not float32\[3, 2\]"),
        (np.ones(3, np.float32), np.ones(3), "not float64"),
        (np.ones(3, np.float32), np.frombuffer(bytes(12), np.float32), "read-only"),
    ],
)
def test_bad_arguments(x, out, message):
    with pytest.raises(sentei.SenteiError, match=message):
        fastmath.exp(x, out=out)


def test_wrong_calls_raise_type_errors():
    x = np.ones(3, np.float32)
    for args, named in [((), {}), ((), {"out": x}), ((x, x, x), {}), ((x,), {"where": x}), ((x, x), {"out": x})]:
        with pytest.raises(TypeError):
            fastmath.exp(*args, **named)


def test_calls_keep_no_references():
    x, out = np.ones(3, np.float32), np.ones(3, np.float32)
    before = sys.getrefcount(x), sys.getrefcount(out)
    for _ in range(10):
        assert sys.getrefcount(fastmath.exp(x)) <= 2
        fastmath.exp(x, out)
        fastmath.exp(x, out=None)
    assert (sys.getrefcount(x), sys.getrefcount(out)) == before


@pytest.mark.parametrize("machine", [None, SSE], ids=["host", "sse"])
def test_sine_and_cosine_of_any_size(machine):
    x = X[np.isfinite(X)]
    graph = Graph()
    angle = graph.input("x", np.float32, x.shape)
    graph.outputs = {op: graph.apply(op, angle) for op in ("sin", "cos")}
    results = Executable(graph, processor=machine and replace(this_processor(), machine=machine)).call(x)
    for y, function in zip(results, (math.sin, math.cos), strict=True):
        np.testing.assert_allclose(y, [function(each) for each in x.tolist()], rtol=0, atol=4e-7)
