"""Every kernel against NumPy, in each machine's vector width and tiles."""

from dataclasses import replace

import numpy as np
import pytest
from graphs import CASES, N, assert_close, build, dense, inputs_for

from sentei.codegen.machine import AVX2, AVX512, NEON, SSE
from sentei.graph.evaluate import evaluate
from sentei.graph.ir import Graph
from sentei.graph.passes import simplify
from sentei.graph.rewrite import rewrite
from sentei.targets.host import Executable
from sentei.targets.host.processor import this_processor

HOST = this_processor()
# LLVM splits or joins vectors to suit the host, so any machine's kernels run here. SSE also gets its real instructions.
PROCESSORS = {machine.name: replace(HOST, machine=machine) for machine in (AVX512, AVX2, NEON, SSE)}
if HOST.is_x86:
    PROCESSORS["sse"] = replace(HOST, machine=SSE, cpu="x86-64", features="")


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("name", CASES)
def test_any_sizes(name, processor):
    graph = build(name)
    call = Executable(simplify(graph), processor=PROCESSORS[processor]).call
    for batch, length in [(1, 1), (2, 7), (5, 37), (11, 3), (0, 2), (131, 2), (1, 203)]:
        inputs = inputs_for(graph, N=batch, T=length)
        assert_close(call(*inputs), evaluate(graph, inputs))


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize(("depth", "columns"), [(20, 50), (300, 70), (2100, 15), (1100, 251)], ids=str)
def test_every_number_of_left_over_rows(depth, columns, processor):
    """The weights fit the first cache, the second, or neither."""
    graph = Graph()
    graph.outputs["y"] = dense(graph.input("x", np.float32, (N, depth)), columns)
    call = Executable(graph, processor=PROCESSORS[processor]).call
    for batch in range(26):
        inputs = inputs_for(graph, N=batch)
        assert_close(call(*inputs), evaluate(graph, inputs))


@pytest.mark.parametrize("sizes", [{"N": 1, "T": 9}, {"N": 7, "T": 26}], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_fixed_sizes(name, sizes):
    graph = build(name)
    inputs = inputs_for(graph, **sizes)
    assert_close(Executable(simplify(rewrite(graph, sizes=sizes))).call(*inputs), evaluate(graph, inputs))
