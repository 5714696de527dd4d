"""Measures the best that one core can do: multiply-adds from registers, and reading a block of memory repeatedly."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np

from sentei.codegen.builder import FLOAT, Builder
from sentei.codegen.ir import Buffer, Function, Pointer, Program, Value
from sentei.codegen.llvm import print_program
from sentei.graph.cost import macs
from sentei.graph.ir import Graph
from sentei.kernels.elementwise import combine
from sentei.targets.host.processor import this_processor
from sentei.timing import race

MACHINE = this_processor().machine
SUMS = 12  # independent chains, enough to hide the latency


def _time_loop(count: int, floats: int, step: Callable[[Builder, Value, Pointer], Value], stride: int) -> float:
    """Seconds for `count` rounds in which each sum takes a `step`, moving `stride` floats through an array."""
    data, function = Buffer("data", FLOAT, floats, "output"), Function("limit", "", "")
    b = Builder(MACHINE, function, [], [])
    start, lanes = b.bind(data), MACHINE.lanes
    sums = [b.variable("sum", b.load(start + i * lanes, lanes)) for i in range(SUMS)]
    with b.loop(count) as k:
        for i, total in enumerate(sums):
            b.set(total, step(b, b.get(total), start + (k * stride + i * lanes)))
    b.store(start, combine(b, "add", [b.get(total) for total in sums]))
    declarations = {}
    text = print_program(Program([], [], [data], [function], [], [], {}, 0), {}, declarations)
    engine = this_processor().load("\n".join([*declarations.values(), text]))
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(engine.get_function_address("run"))
    block = np.full(floats + (1 << 20), 0.0, np.float32)  # large enough for NumPy to ask for huge pages
    address = block.ctypes.data + -block.ctypes.data % (2 << 20)
    return race({"loop": lambda: run(address, None, None, None)})["loop"]


@cache
def peak_macs() -> float:
    """Multiply-adds a second."""
    count = 50_000
    return count * SUMS * MACHINE.lanes / _time_loop(count, SUMS * MACHINE.lanes, lambda b, x, _: b.fma(x, x, x), 0)


@cache
def read_time(floats: int) -> float:
    """Seconds to read this many floats from the nearest cache that holds them all."""
    stride = SUMS * MACHINE.lanes
    count = max(floats, 64 << 10) // stride
    if floats * 4 <= MACHINE.near_cache:
        return 0.0  # no slower than the multiply-adds
    return (
        _time_loop(count, count * stride, lambda b, x, at: x + b.load(at, x.lanes), stride) * floats / (count * stride)
    )


def least_time(graph: Graph) -> float:
    """A roofline for a graph of fixed sizes: each product takes its arithmetic, or the reading of its weights."""

    def product_time(count: int, weight: np.ndarray | None) -> float:
        return max(count / peak_macs(), 0 if weight is None else read_time(weight.size))

    total = 0.0
    for node in graph.nodes:
        if node.op == "recurrent":
            cell, (steps, batch, _) = node.attrs["cell"], node.inputs[0].shape
            total += product_time(steps * batch * cell.wx.size, cell.wx)
            total += (steps - 1) * product_time(batch * cell.wh.size, cell.wh)  # the state starts as zeros
        else:
            total += product_time(macs(node), node.attrs.get("weight"))
    return total
