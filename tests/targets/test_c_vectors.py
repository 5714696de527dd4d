"""The C for processors with vectors: other compilers, other processors, int8 and streams."""

import itertools
import re
import shutil

import numpy as np
import pytest
import torch
from c_code import CLANG, STRICT, VECTOR_TARGETS, gcc, run_exported, run_program
from graphs import CASES, assert_close, build, dense, inputs_for
from narrow import assert_same_bits, int8_case
from torch import nn
from torch_models import Model

import sentei
from sentei.graph.evaluate import evaluate
from sentei.graph.ir import Graph
from sentei.targets.c import write_package

ARM_GCC, QEMU = shutil.which("aarch64-linux-gnu-gcc"), shutil.which("qemu-aarch64")


@pytest.mark.parametrize(
    ("name", "target"),
    list(zip(["attention", "conv_pool", "gru", "positive", "depthwise", "lstm"], itertools.cycle(VECTOR_TARGETS))),
)
def test_int8_gives_the_same_bits(name, target, tmp_path):
    graph, integers = int8_case(name)
    inputs = [np.where(np.abs(x) > 1.5, x * 1e6, x) for x in inputs_for(graph, **graph.example)]
    expected = evaluate(integers, inputs)
    assert_same_bits(run_exported(integers, tmp_path, inputs, expected, target), expected)


@pytest.mark.parametrize("target", VECTOR_TARGETS)
@pytest.mark.parametrize("flags", ["-O0", "-Ofast -march=native"])
def test_special_functions_at_any_optimisation(flags, target, tmp_path):
    graph = build("unary")
    inputs = [x * 5 for x in inputs_for(graph, **graph.example)]
    inputs[0].flat[:3] = [1e9, -200, 100]
    expected = evaluate(graph, inputs)
    results = run_exported(graph, tmp_path, inputs, expected, target, flags=flags.split())
    for ours, theirs in zip(results, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("target", VECTOR_TARGETS)
def test_a_stream_in_a_context_at_any_address(target, tmp_path):
    torch.manual_seed(0)
    parts = {"lstm": nn.LSTM(7, 19, 2, batch_first=True), "head": nn.Linear(19, 10)}
    model, x = Model(lambda m, x: m.head(m.lstm(x)[0]), **parts).eval(), torch.randn(1, 16, 7)
    sentei.compile(model, (x,)).export(tmp_path, format="c", target=target)
    expected = [model(x).detach().numpy()] * 2
    body = """
        for (int shift = 0; shift < 64; shift += 4) {
            char *block = malloc(shift + sizeof(model_context));
            model_context *ctx = (model_context *)(block + shift);
            model_reset(ctx);
            for (int t = 0; t < 16; t++) {
                model_step(ctx, in0 + t * MODEL_STEP_INPUT_SIZE, out0 + t * MODEL_STEP_OUTPUT_SIZE);
                model_run(ctx, in0, out1);
            }
            free(block);
        }
    """
    assert_close(run_program(tmp_path, body, [x.numpy()], expected), expected)


def test_rows_in_uneven_blocks(tmp_path):
    """Then a product learns its number of rows only as it runs."""
    graph = Graph()
    graph.outputs["y"] = dense(graph.input("x", np.float32, (247, 300)), 70)
    inputs = inputs_for(graph)
    expected = evaluate(graph, inputs)
    assert_close(run_exported(graph, tmp_path, inputs, expected, "simd128"), expected)
    assert re.search(r"int rest\b", (tmp_path / "src/model.c").read_text())


@pytest.mark.parametrize(
    ("target", "flags", "instruction"),
    [
        ("avx512", "-target x86_64-linux-musl", "vfmadd231ps\t.*zmm"),
        ("avx2", "-target x86_64-linux-musl", "vfmadd231ps\t.*ymm"),
        ("neon", "-target aarch64-linux-musl", r"fmla\t.*\.4s"),
        ("simd128", "-target wasm32-wasi -msimd128", "f32x4.mul"),
    ],
)
def test_clang_finds_the_vector_instructions(target, flags, instruction, tmp_path):
    write_package(build("lstm"), tmp_path, target=target)
    output = ["-O2", "-S", tmp_path / "src/model.c", "-o", tmp_path / "model.s"]
    gcc(*STRICT, "-Wno-unused-command-line-argument", *flags.split(), *output, command=CLANG)
    assert re.search(instruction, (tmp_path / "model.s").read_text())


@pytest.mark.skipif(not (ARM_GCC and QEMU), reason="needs aarch64-linux-gnu-gcc and qemu-aarch64")
@pytest.mark.parametrize(("name", "target"), list(zip(CASES, itertools.cycle(["neon"] * 4 + ["avx2"]))))
def test_on_an_emulated_arm(name, target, tmp_path):
    graph = build(name)
    inputs = inputs_for(graph, **graph.example)
    expected = evaluate(graph, inputs)
    options = {"flags": ["-O2", "-static"], "command": [ARM_GCC], "runner": [QEMU]}
    assert_close(run_exported(graph, tmp_path, inputs, expected, target, **options), expected)
