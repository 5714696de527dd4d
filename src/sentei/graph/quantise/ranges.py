"""Runs a float graph on the calibration inputs, and notes how large each tensor gets."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from sentei.errors import SenteiError
from sentei.graph.evaluate import bind_sizes, evaluate_all
from sentei.graph.ir import Graph, Value
from sentei.graph.operators import FLOAT

Batches = Sequence[Sequence[np.ndarray]]  # each has an array for every input of the graph
MOVES = ("reshape", "transpose", "expand", "slice")
_MASKED = -5000.0  # before a softmax, anything lower only means "leave this out"


@dataclass
class Range:
    """The finite values seen."""

    low: float = np.inf
    high: float = -np.inf
    masked: bool = False  # it also holds a softmax's mask, which may saturate but must stay far below the rest

    @property
    def peak(self) -> float:
        peak = max(-self.low, self.high, 0.0)
        return peak if not self.masked else max(2 * peak, 32.0) if peak else 1024.0

    def include(self, low: float, high: float) -> None:
        self.low, self.high = min(self.low, low), max(self.high, high)


@dataclass
class Observed:
    ranges: dict[Value, Range] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)  # the largest of each size symbol


def observe(graph: Graph, batches: Batches) -> Observed:
    seen, scores = Observed(), _softmax_scores(graph)
    for batch in batches:
        for name, size in bind_sizes(graph, [x.shape for x in batch]).items():
            seen.sizes[name] = max(size, seen.sizes.get(name, 0))
        for value, array in evaluate_all(graph, batch).items():
            if value.dtype != FLOAT:
                continue
            found = seen.ranges.setdefault(value, Range())
            low, high = float(array.min(initial=np.inf)), float(array.max(initial=-np.inf))
            floor = _MASKED if value in scores else -np.inf
            if not (floor < low and high < np.inf):
                found.masked |= value in scores and bool((array <= floor).any())
                if value.node.op == "input" and not found.masked:
                    raise SenteiError(
                        f"the calibration data for input {value.node.attrs['name']!r} has NaN or infinity"
                    )
                array = array[(floor < array) & (array < np.inf)]
                low, high = float(array.min(initial=np.inf)), float(array.max(initial=-np.inf))
            found.include(low, high)
    _widen_initial_states(graph, seen.ranges)
    return seen


def _softmax_scores(graph: Graph) -> set[Value]:
    """The values that make up x in each exp(x - max x), and in each x - max x - log(sum exp)."""
    scores: set[Value] = set()

    def is_maximum(value: Value) -> bool:
        node = value.node
        if node.op == "reduce":
            return bool(node.attrs["kind"] == "max")
        return node.op in ("max", "where") and any(map(is_maximum, node.inputs))

    for node in reversed(graph.nodes):
        if node.op == "exp" and node.inputs[0].node.op == "sub" and is_maximum(node.inputs[0].node.inputs[1]):
            scores.add(node.inputs[0])
        elif node.op in (*MOVES, "add", "sub", "where", "max", "reduce", "concat", "pad") and node.output in scores:
            scores.update(node.inputs)
    return scores


def _widen_initial_states(graph: Graph, ranges: dict[Value, Range]) -> None:
    """A state that the caller carries from call to call is often zero in the calibration data, but not in use."""
    for node in graph.nodes:
        if node.op == "recurrent":
            for state, sequence in zip(node.inputs[1:], (node.output, *node.outputs[3:]), strict=False):
                while state.node.op in MOVES:
                    state = state.node.inputs[0]
                if state.node.op == "input":
                    ranges[state].include(ranges[sequence].low, ranges[sequence].high)
