"""From a float graph and typical inputs to an integer graph, which is checked against the float one."""

import numpy as np

from sentei.errors import UnsupportedError
from sentei.graph.evaluate import evaluate_all
from sentei.graph.ir import Graph, Node, Value
from sentei.graph.operators import FLOAT
from sentei.graph.quantise.balance import balance
from sentei.graph.quantise.lowering import Lowering
from sentei.graph.quantise.ranges import Batches, observe
from sentei.graph.rewrite import rewrite

_RUINED = 0.2  # an error this large, over the spread of the output, is no longer rounding


def to_int8(graph: Graph, batches: Batches) -> Graph:
    """The graph should have been through `simplify`."""
    graph, gains = balance(rewrite(graph, _without_division), batches)
    balanced = [
        [np.ldexp(x, gains[name]) if name in gains else x for name, x in zip(graph.inputs, batch, strict=True)]
        for batch in batches
    ]
    lowering = Lowering(graph, observe(graph, balanced), gains)
    integers = lowering.run()
    exact, rounded = evaluate_all(graph, balanced[0]), evaluate_all(integers, batches[0])
    for name, y in graph.outputs.items():
        error = _error(exact[y], rounded[integers.outputs[name]]) if y.dtype == FLOAT else 0
        if error > _RUINED:
            culprit = y
            for value, x in reversed(lowering.tensors.numbers.items()):
                comparable = x.raw in rounded and not lowering.tensors.ranges[value].masked
                if comparable and _error(exact[value], np.ldexp(rounded[x.raw], -x.bits, dtype=float)) > _RUINED / 2:
                    culprit = value
            raise UnsupportedError(
                f"in int8, output {name!r} is {error:.0%} off on the calibration data. The error first shows at "
                f"{culprit.node.op} in {culprit.node.layer or 'the model'}, which needs more range than 16 bits have"
            )
    return integers


def _without_division(new: Graph, node: Node, inputs: list[Value]) -> Value | None:
    """a / b as a (1 / b), which leaves only functions of one tensor."""
    if node.op != "div" or node.output.dtype != FLOAT or (inputs[0].data is not None and inputs[0].data.size == 1):
        return None
    return inputs[0] * (1.0 / inputs[1])


def _error(exact: np.ndarray, rounded: np.ndarray) -> float:
    """Root mean square, over the standard deviation; or over a tenth of the size, if the values hardly vary."""
    usual = np.abs(exact) < 1e30
    a, b = exact[usual].astype(np.float64), rounded[usual]
    scale = max(a.std(), 0.1 * np.sqrt(np.mean(a * a))) if a.size else 0
    return float(np.sqrt(np.mean((a - b) ** 2)) / scale) if scale else 0.0
