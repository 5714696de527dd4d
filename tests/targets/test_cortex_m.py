"""Measuring on the emulated cores, with ziglang's compiler."""

import shutil

import numpy as np
import pytest
from graphs import assert_close, build, inputs_for, softmax

import sentei
from sentei.graph import ops
from sentei.graph.evaluate import evaluate
from sentei.graph.ir import Graph
from sentei.graph.passes import simplify
from sentei.targets.cortex_m import toolchain
from sentei.targets.cortex_m.cores import CORES
from sentei.targets.cortex_m.emulator import Cost, emulate


def net_of(name):
    return sentei.Net(simplify(build(name)))


def run_assembly(target, text):
    """The body of a function that gets an array in r0."""
    lines = "".join(f'"{line}\\n"' for line in [".syntax unified", *text.split(";"), "bx lr"])
    source = f"""
        __attribute__((naked, noinline)) void f(void *array) {{ __asm__({lines}); }}
        void harness(void **arrays) {{ f(arrays[0]); }}
    """
    return emulate(toolchain.build({"f.c": source}, CORES[target]), [np.zeros(8, np.int32)])


# Counted by hand from the tables in Arm's manuals. The return adds 1 instruction, and 3 cycles or 2.
@pytest.mark.parametrize(
    ("target", "text", "instructions", "cycles"),
    [
        ("cortex-m4", "movs r1, #5; 1: subs r1, #1; bne 1b", 11, 1 + 5 + 4 * 3 + 1),
        ("cortex-m4", "vldr s0, [r0]; vldr s1, [r0, #4]; vmul.f32 s2, s0, s1; vadd.f32 s3, s2, s0", 4, 2 + 1 + 1 + 2),
        ("cortex-m4", "vdiv.f32 s0, s1, s2; vfma.f32 s3, s1, s2; vldmia r0, {s4-s7}", 3, 14 + 3 + 5),
        ("cortex-m4", "str r0, [r0]; ldr r1, [r0]; ldr r2, [r1]; cmp r0, r0; ite ne; movne r1, #1; moveq r1, #2", 7, 9),
        ("cortex-m4", ".rept 1500; ldr r1, [r0]; .endr", 1500, 1501),  # longer than one of the emulator's blocks
        ("cortex-m0plus", "movs r1, #5; 1: ldr r2, [r0]; subs r1, #1; bne 1b", 16, 1 + 5 * 3 + 4 * 2 + 1),
    ],
)
def test_counts_of_known_code(target, text, instructions, cycles):
    assert run_assembly(target, text).total == Cost(instructions + 1, cycles + (3 if target == "cortex-m4" else 2))


def test_stack_depth():
    shallow, deep = (run_assembly("cortex-m4", f"sub sp, #{n}; str r0, [sp]; add sp, #{n}").stack for n in (40, 400))
    assert deep - shallow == 360


def test_a_fault_is_an_error():
    with pytest.raises(sentei.SenteiError, match="faulted"):
        run_assembly("cortex-m4", "movs r1, #0; str r1, [r1]")


@pytest.mark.parametrize(
    ("name", "target"),
    [(name, "cortex-m4") for name in ("conv_pool", "lstm_last", "unary", "positive", "attention")]
    + [("gru_ragged", "cortex-m0plus")],
)
def test_outputs_match_numpy(name, target):
    graph = build(name)
    inputs = inputs_for(graph, N=1, T=3)
    assert_close(net_of(name).measure(target, *inputs).outputs, evaluate(graph, inputs))


@pytest.mark.parametrize("compiler", [None, "arm-none-eabi-gcc -Ofast"])
def test_figures_follow_the_model(compiler):
    if compiler and not shutil.which("arm-none-eabi-gcc"):
        pytest.skip("needs arm-none-eabi-gcc")
    m = net_of("mlp").measure("cortex-m4", np.ones((1, 37), np.float32), compiler=compiler)
    macs = [37 * 43, 43 * 121, 121]
    assert sum(layer.instructions for layer in m.layers) == m.instructions
    assert sum(layer.cycles for layer in m.layers) == m.cycles
    for layer, count in zip(m.layers, macs, strict=True):
        assert 3 * count < layer.instructions < layer.cycles < 7 * count  # a load, a multiply and an add at least
    assert 4 * sum(macs) < m.flash < 4 * sum(macs) + 8000
    assert m.ram == 4 * (43 + 121) + m.stack
    assert f"{m.cycles:,}" in str(m)


def test_a_mask_of_infinities_survives_fast_math():
    graph = Graph()
    scores = graph.input("x", np.float32, (4, 4))
    mask = np.triu(np.full((4, 4), -np.inf, np.float32), 1)
    graph.outputs = {
        "added": softmax(scores + mask),
        "chosen": softmax(graph.apply("where", mask < 0, -np.inf, scores)),
    }
    inputs = inputs_for(graph)
    measured = sentei.Net(graph).measure("cortex-m4", *inputs, compiler="zig -O3 -ffast-math")
    assert_close(measured.outputs, evaluate(graph, inputs))


def test_one_step():
    net = net_of("rnn")
    (x,) = inputs_for(net.graph, N=1, T=8)
    step, whole = net.measure("cortex-m4", x, step=True), net.measure("cortex-m4", x)
    assert_close(step.outputs, net.stream().step(x[0]))
    assert 6 < whole.instructions / step.instructions < 9


def test_errors():
    graph = Graph()
    graph.outputs = {"y": ops.gather(graph.constant(np.ones(3)), graph.input("x", np.int64, (1,)), 0)}
    net, x = sentei.Net(graph), np.array([0])
    with pytest.raises(sentei.SenteiError, match="out of range"):
        net.measure("cortex-m4", x + 3)
    with pytest.raises(sentei.SenteiError, match="not on 'portable'"):
        net.measure("portable", x)
    with pytest.raises(sentei.SenteiError, match="cannot run the compiler"):
        net.measure("cortex-m4", x, compiler="no-such-compiler")
    with pytest.raises(sentei.SenteiError, match="could not build"):
        net.measure("cortex-m4", x, compiler="zig --no-such-flag")
    with pytest.raises(sentei.SenteiError, match="cannot be streamed"):
        net.measure("cortex-m4", x, step=True)
