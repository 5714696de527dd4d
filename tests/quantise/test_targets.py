"""The NumPy reference, the host, portable C and both Cortex-M cores give the same bits."""

import re
from dataclasses import replace

import numpy as np
import pytest
from c_code import SANITIZED, run_exported, run_program
from graphs import CASES, N, T, assert_close, cell, dense, inputs_for, w
from narrow import assert_same_bits, graph_of, in_int8, int8_case

from sentei import Net
from sentei.codegen.machine import AVX512, NEON, SSE
from sentei.graph import ops
from sentei.graph.evaluate import evaluate
from sentei.graph.operators import FLOAT
from sentei.graph.quantise import integer_core
from sentei.targets.c import write_package
from sentei.targets.cortex_m import measure
from sentei.targets.host import Executable
from sentei.targets.host.processor import this_processor

REFUSED = {"lstm_peephole", "rnn", "reduce_quotient"}
NAMES = [name for name in CASES if name not in REFUSED]
VARIED = ["mlp", "attention", "conv1d", "grouped", "conv_pool", "lstm_projected", "gru_reset_first"]


def with_extremes(graph, **sizes):
    """Ordinary inputs, and ones that saturate everything."""
    inputs = inputs_for(graph, **sizes)
    return [inputs, [x * np.float32(1e6) for x in inputs]]


@pytest.mark.parametrize("name", NAMES)
def test_host_equals_reference_and_is_near_float(name):
    graph, integers = int8_case(name)
    between = [node for node in integers.nodes if node.op not in ("input", "dequantise", "constant")]
    assert all(y.dtype != FLOAT for node in between for y in node.outputs)
    call = Executable(integers).call
    for inputs in with_extremes(graph, N=5, T=7) + with_extremes(graph, N=1, T=17):
        assert_same_bits(call(*inputs), evaluate(integers, inputs))
    inputs = inputs_for(graph, N=5, T=7)
    has_weights = any(node.op in ("linear", "conv", "recurrent", "gather") for node in graph.nodes)
    assert_close(call(*inputs), evaluate(graph, inputs), 3e-2 if has_weights else 1e-3)


@pytest.mark.parametrize("machine", [AVX512, NEON, SSE], ids=lambda machine: machine.name)
@pytest.mark.parametrize("name", ["conv1d", "lstm"])
def test_other_vector_widths(name, machine):
    graph, integers = int8_case(name)
    inputs = inputs_for(graph, N=7, T=9)
    call = Executable(integers, processor=replace(this_processor(), machine=machine)).call
    assert_same_bits(call(*inputs), evaluate(integers, inputs))


@pytest.mark.parametrize(
    ("name", "target"),
    [("attention", "portable"), ("conv_pool", "cortex-m4"), ("gru", "cortex-m0plus"), ("positive", "cortex-m4")],
)
def test_c_under_the_sanitizers(name, target, tmp_path):
    graph, integers = int8_case(name)
    inputs = [np.where(np.abs(x) > 1.5, x * 1e6, x) for x in inputs_for(graph, **graph.example)]
    expected = evaluate(integers, inputs)
    assert_same_bits(run_exported(integers, tmp_path, inputs, expected, target), expected)


@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m0plus"])
@pytest.mark.parametrize("name", VARIED)
def test_cores(name, target):
    graph, integers = int8_case(name)
    inputs = [np.where(np.abs(x) > 1.5, x * 1e6, x) for x in inputs_for(graph, N=1, T=5)]
    assert_same_bits(measure(integers, target, inputs).outputs, evaluate(integers, inputs))


def test_every_target_rounds_floats_alike(tmp_path):
    integers = in_int8(graph_of(lambda x: x, (N,), N=24), np.float32([3]))  # 12 fraction bits
    sizes = np.float32([0, 1e-45, 1e-20, 0.49999997, 0.5, 1.5, 2.5, 32766.5, 32767.5, 32768.5, 1e30, np.inf]) / 4096
    x, whole = np.concatenate([sizes, -sizes]), np.float32([0, 0, 0, 0, 1, 2, 3, 32767, 32768, 32768, 32768, 32768])
    expected = [np.concatenate([np.minimum(whole, 32767), -whole]) / 4096]
    assert_same_bits(evaluate(integers, [x]), expected)
    assert_same_bits(Executable(integers).call(x), expected)
    assert_same_bits(run_exported(integers, tmp_path, [x], expected, "cortex-m4", flags=["-Ofast"]), expected)
    for target in ("cortex-m4", "cortex-m0plus"):
        assert_same_bits(measure(integers, target, [x]).outputs, expected)


@pytest.mark.parametrize("depth", [501, 40_000])
def test_the_worst_input_cannot_overflow_a_sum(depth):
    """Every weight is as large as it can be, and every input saturates with its weight's sign."""
    signs = np.sign(w(5, depth))
    graph = graph_of(lambda x: ops.linear(x, signs, w(5)), (N, depth))
    integers, x = in_int8(graph), np.concatenate([signs, -signs]) * np.float32(1e9)
    (y,), top = Executable(integers).call(x), 2.0 ** (15 - integer_core(integers).output_bits["y0"])
    np.testing.assert_allclose(np.concatenate([np.diag(y[:5]), -np.diag(y[5:])]), top, rtol=1e-4)
    assert_same_bits(measure(integers, "cortex-m4", [x[:1]]).outputs, [y[:1]])
    typical = inputs_for(graph, N=4)
    assert_close(evaluate(integers, typical), evaluate(graph, typical), 2e-2)


def test_integer_entry_points(tmp_path):
    """With a scale for each feature, converted as the header says."""
    scales = np.float32([1e4, 1, 1e-2])
    layer = replace(cell("lstm", 3, 7), wx=w(28, 3) / scales)
    graph = graph_of(lambda x: dense(ops.recurrent(ops.move_axis(x, 0, 1), layer)[1], 2), (N, T, 3), N=1, T=4)
    integers = in_int8(graph, inputs_for(graph, N=16, T=9)[0] * scales)
    x = inputs_for(graph, N=1, T=4)[0] * scales
    write_package(integers, tmp_path, name="model", target="cortex-m4")
    assert re.search(r"MODEL_INPUT_FRACTION_BITS \{.*,.*,.*\}", (tmp_path / "src/model.h").read_text())
    body = """
        static model_context ctx;
        const int bits[] = MODEL_INPUT_FRACTION_BITS, step_bits[] = MODEL_STEP_INPUT_FRACTION_BITS;
        int16_t x[12], y[2];
        for (int i = 0; i < 12; i++) {
            const double real = (double)in0[i] * (double)(1LL << (bits[i % 3] + 20)) / (1 << 20);
            x[i] = (int16_t)(real + (real < 0 ? -0.5 : 0.5));
            if (bits[i % 3] != step_bits[i % 3]) return 3;
        }
        model_run_int16(&ctx, x, y);
        for (int i = 0; i < 2; i++) out0[i] = (float)y[i] / (1 << MODEL_OUTPUT_FRACTION_BITS);
        model_reset(&ctx);
        for (int t = 0; t < 4; t++) model_step_int16(&ctx, x + 3 * t, y);
        for (int i = 0; i < 2; i++) out1[i] = (float)y[i] / (1 << MODEL_STEP_OUTPUT_FRACTION_BITS);
    """
    expected = [Net(integers, "int8")(x)] * 2
    assert_same_bits(run_program(tmp_path, body, [x], expected, SANITIZED), expected)
    assert_close(expected[:1], evaluate(graph, [x]), 2e-2)
