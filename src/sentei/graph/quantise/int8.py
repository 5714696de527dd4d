"""From a float graph and typical inputs to an integer graph, which is checked against the float one."""

import numpy as np

from sentei.errors import UnsupportedError
from sentei.graph.evaluate import evaluate, evaluate_all
from sentei.graph.ir import Graph, Node, Value
from sentei.graph.operators import FLOAT
from sentei.graph.quantise.balance import balance
from sentei.graph.quantise.lowering import Lowering
from sentei.graph.quantise.ranges import Batches, observe
from sentei.graph.rewrite import rewrite

_RUINED = 0.2  # an error this large, over the spread of the output, is no longer rounding
_CHECKED_BATCHES, _CHECKED_ELEMENTS = 64, 1 << 17


def to_int8(graph: Graph, batches: Batches) -> Graph:
    """The graph should have been through `simplify`."""
    even, gains = balance(rewrite(graph, _without_division), batches)
    balanced = [
        [np.ldexp(x, gains[name]) if name in gains else x for name, x in zip(graph.inputs, batch, strict=True)]
        for batch in batches
    ]
    lowering = Lowering(even, observe(even, balanced), gains)
    integers = lowering.run()

    count = np.clip(_CHECKED_ELEMENTS // max(1, sum(x.size for x in batches[0])), 4, _CHECKED_BATCHES)
    checked = range(0, len(batches), -(-len(batches) // count))
    exact, rounded = ([evaluate(each, batches[i]) for i in checked] for each in (graph, integers))
    for place, (name, y) in enumerate(even.outputs.items()):
        a, b = ([outputs[place].ravel() for outputs in each] for each in (exact, rounded))
        if y.dtype == FLOAT and (error := _error(np.concatenate(a), np.concatenate(b))) > _RUINED:
            worst = checked[int(np.argmax([_error(*pair) for pair in zip(a, b, strict=True)]))]
            node = (
                _culprit(lowering, evaluate_all(even, balanced[worst]), evaluate_all(integers, batches[worst]))
                or y.node
            )
            raise UnsupportedError(
                f"in int8, output {name!r} is {error:.0%} off on the calibration data, so 8-bit weights and 16-bit "
                f"activations are too coarse for this model. It first shows at {node.op} in {node.layer or 'the model'}"
            )
    return integers


def _without_division(new: Graph, node: Node, inputs: list[Value]) -> Value | None:
    """a / b as a (1 / b), which leaves only functions of one tensor."""
    if node.op != "div" or node.output.dtype != FLOAT or (inputs[0].data is not None and inputs[0].data.size == 1):
        return None
    return inputs[0] * (1.0 / inputs[1])


def _culprit(lowering: Lowering, exact: dict[Value, np.ndarray], rounded: dict[Value, np.ndarray]) -> Node | None:
    for value, x in lowering.tensors.numbers.items():
        comparable = x.raw in rounded and not lowering.tensors.ranges[value].masked
        if comparable and _error(exact[value], np.ldexp(rounded[x.raw], -x.bits, dtype=float)) > _RUINED / 2:
            return value.node
    return None


def _error(exact: np.ndarray, rounded: np.ndarray) -> float:
    """Root mean square, over the standard deviation; or over a tenth of the size, if the values hardly vary."""
    usual = np.abs(exact) < 1e30
    a, b = exact[usual].astype(np.float64), rounded[usual]
    scale = max(a.std(), 0.1 * np.sqrt(np.mean(a * a))) if a.size else 0
    return float(np.sqrt(np.mean((a - b) ** 2)) / scale) if scale else 0.0
