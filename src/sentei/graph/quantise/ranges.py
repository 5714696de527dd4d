"""Runs a float graph on the calibration inputs, and notes how large each tensor gets and what products take."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from sentei.errors import SenteiError
from sentei.graph.evaluate import bind_sizes, evaluate_all
from sentei.graph.ir import Graph, Node, Value
from sentei.graph.operators import FLOAT
from sentei.graph.reference import windows_of

Batches = Sequence[Sequence[np.ndarray]]  # each has an array for every input of the graph
MOVES = ("reshape", "transpose", "expand", "slice")
_MASKED = -5000.0  # before a softmax, anything lower only means "leave this out"
_MOST_ROWS, _DEEPEST = 2048, 1536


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
    # Some of the rows that each matrix multiplies, by its node and its name in `Cell.matrices`.
    rows: dict[tuple[Node, str], list[np.ndarray]] = field(default_factory=lambda: defaultdict(list))


def observe(graph: Graph, batches: Batches) -> Observed:
    seen, scores = Observed(), _softmax_scores(graph)
    random = np.random.RandomState(0)  # whose stream NumPy never changes
    for batch in batches:
        for name, size in bind_sizes(graph, [x.shape for x in batch]).items():
            seen.sizes[name] = max(size, seen.sizes.get(name, 0))
        arrays = evaluate_all(graph, batch)
        for node in graph.nodes:
            for name, (rows, rank) in _rows(node, arrays).items():
                if 0 < math.prod(rows.shape[rank:]) <= _DEEPEST and rows.size:
                    count = min(math.prod(rows.shape[:rank]), -(-_MOST_ROWS // len(batches)))
                    picks = np.unravel_index(
                        random.choice(math.prod(rows.shape[:rank]), count, False), rows.shape[:rank]
                    )
                    seen.rows[node, name].append(rows[picks].reshape(count, -1))
        for value, array in arrays.items():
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
    return seen


def _rows(node: Node, arrays: dict[Value, np.ndarray]) -> dict[str, tuple[np.ndarray, int]]:
    """What the node's matrices multiply, and how many of its axes count the rows."""
    if node.op == "recurrent":
        return {"x": (arrays[node.inputs[0]], 2), "h": (arrays[node.output], 2)}
    if node.op == "linear":
        return {"x": (arrays[node.inputs[0]][None], node.output.rank)}
    if node.op == "conv" and node.attrs["groups"] == 1:
        x, attrs = arrays[node.inputs[0]], node.attrs
        windows = windows_of(x, attrs["weight"].shape[2:], attrs["stride"], attrs["dilation"])
        return {"x": (np.moveaxis(windows, 1, x.ndim - 1), x.ndim - 1)}
    return {}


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
        elif (
            node.op in (*MOVES, "add", "sub", "where", "max", "reduce", "concat", "pad", "scatter")
            and node.output in scores
        ):
            scores.update(node.inputs)
    return scores
