"""Products in 16 bits against float32, on any processor."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from graphs import N, T, assert_close, cell, conv, dense, inputs_for, relu, w
from narrow import graph_of

import sentei
from sentei.codegen.machine import AVX2, AVX512, NEON, SSE
from sentei.graph import ops
from sentei.graph.evaluate import evaluate
from sentei.graph.quantise import narrow_products
from sentei.targets.host import Executable
from sentei.targets.host.executable import print_module
from sentei.targets.host.processor import Processor, this_processor

CASES = {
    "linear": ((N, T, 131), lambda x: dense(relu(dense(x, 141)), 3)),
    "conv1d": ((N, 33, T), lambda x: conv(relu(conv(x, 35, 3, pad=1)), 66, 5, pad=2, stride=[2], groups=1)),
    "conv_pool": ((N, 17, 8, 9), lambda x: ops.pool(relu(conv(x, 19, 5, 5, pad=1)), "max", (2, 2), stride=(2, 2))),
    "lstm": ((T, N, 67), lambda x: ops.recurrent(x, cell("lstm", 67, 93, 70, projection=w(70, 93)))),
    "gru": ((T, N, 3), lambda x: ops.recurrent(x, cell("gru", 3, 99, hidden_bias=w(99), reset_first=True))),
}


@cache
def narrowed(name, machine):
    graph = graph_of(CASES[name][1], CASES[name][0])
    return graph, Executable(narrow_products(graph, machine), processor=replace(this_processor(), machine=machine)).call


@pytest.mark.parametrize(
    ("name", "machine"),
    [(name, AVX2) for name in CASES] + [(name, each) for name in ("linear", "gru") for each in (AVX512, SSE, NEON)],
    ids=lambda each: getattr(each, "name", each),
)
def test_close_to_float(name, machine):
    graph, call = narrowed(name, machine)
    for batch, length in [(1, 3), (7, 19), (0, 2)]:
        inputs = inputs_for(graph, N=batch, T=length)
        assert_close(call(*inputs), evaluate(graph, inputs), 5e-4)
    inputs = inputs_for(graph, N=2, T=5)
    assert np.abs(call(*inputs)[0] - evaluate(graph, inputs)[0]).max() > 5e-6  # so it was not left in float


def test_any_size_of_input_and_the_worst_direction():
    weight = w(96, 200)
    weight[0], weight[1], weight[2, 1:] = 0, 1, 0
    net = sentei.Net(graph_of(lambda x: ops.linear(x, weight), (N, 200)), "int16")
    for size in (1e-15, 1, -1e15):
        x = weight * np.float32(size)  # each row is parallel to one row of weights
        assert_close([net(x)], [x @ weight.T], 5e-4)
    assert not net(weight[:1]).any()


@pytest.mark.parametrize(("name", "axis"), [("linear", 0), ("conv1d", 0), ("lstm", 1)])
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_what_cannot_be_scaled_spoils_only_its_own_sample(name, axis, bad):
    graph, call = narrowed(name, AVX2)
    (x,) = inputs_for(graph, N=3, T=1)
    clean = np.moveaxis(call(x)[0], axis, 0)
    np.moveaxis(x, axis, 0)[1, 0, 0] = bad
    y = np.moveaxis(call(x)[0], axis, 0)
    assert np.isnan(y[1]).all()
    np.testing.assert_array_equal(y[::2], clean[::2])


def test_small_products_stay_in_float():
    graph = graph_of(lambda x: dense(ops.recurrent(x, cell("lstm", 8, 19))[0], 10), (T, N, 8))
    inputs = inputs_for(graph, N=2, T=5)
    np.testing.assert_array_equal(sentei.Net(graph, "int16")(*inputs), sentei.Net(graph)(*inputs))


def test_a_stream_follows_the_whole_sequence():
    graph = graph_of(lambda x: ops.recurrent(x, cell("lstm", 40, 64))[0], (T, N, 40))
    stream, (x,) = sentei.Net(graph, "int16").stream(), inputs_for(graph, N=1, T=30)
    assert_close([np.stack([stream.step(row) for row in x])], evaluate(graph, [x]), 5e-4)


@pytest.mark.parametrize(
    ("processor", "instruction"),
    [
        (Processor(SSE, "x86_64-unknown-linux-gnu", "x86-64", ""), "pmaddwd"),
        (Processor(AVX2, "x86_64-unknown-linux-gnu", "haswell", ""), "vpmaddwd"),
        (Processor(AVX2, "x86_64-unknown-linux-gnu", "alderlake", ""), "vpdpwssd"),
        (Processor(AVX512, "x86_64-unknown-linux-gnu", "icelake-server", ""), "vpdpwssd"),
        (Processor(NEON, "aarch64-unknown-linux-gnu", "generic", "+neon"), "smlal"),
    ],
    ids=lambda each: getattr(each, "cpu", each),
)
def test_instructions(processor, instruction):
    graph = narrow_products(graph_of(lambda x: dense(x, 160), (N, 128)), processor.machine)
    assembly = processor.assembly(print_module(graph, processor)[0])
    assert assembly.count(instruction) >= 16
