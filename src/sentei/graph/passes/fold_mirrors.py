"""Halves a bank of filters that are symmetric or antisymmetric, such as a Fourier basis or band-pass filters.

Each window is folded about its centre. The even filters read the sum of its halves, and the odd ones the difference.
The result no longer looks like a convolution, so this comes after streaming and is not for export.
"""

import numpy as np

from sentei.codegen.index import Index
from sentei.graph import ops
from sentei.graph.ir import Graph, Node, Value
from sentei.graph.operators import FLOAT
from sentei.graph.rewrite import rewrite

_LEAST_FILTERS, _LEAST_TAPS, _LEAST_STRIDE = 64, 64, 16  # below these, folding costs more than it saves


def fold_mirrors(graph: Graph) -> Graph:
    return rewrite(graph, _rule) if any(map(_is_bank, graph.nodes)) else graph


def _is_bank(node: Node) -> bool:
    if node.op != "conv" or node.output.rank != 3 or node.inputs[0].shape[1] != 1:
        return False
    (filters, _, taps), (stride,) = node.attrs["weight"].shape, node.attrs["stride"]
    large = filters >= _LEAST_FILTERS and taps >= _LEAST_TAPS and stride >= _LEAST_STRIDE
    return large and node.attrs["dilation"] == (1,) and node.attrs["weight"].dtype == FLOAT


def _runs(weight: np.ndarray) -> list[tuple[int, slice]] | None:
    """The filters as one or two runs, each with the sign of its symmetry. Only rounding may break it."""
    rounding = np.abs(weight).max(1, keepdims=True) * 2.0**-24
    fits = {sign: (np.abs(weight - sign * weight[:, ::-1]) <= rounding).all(1) for sign in (1, -1)}
    for sign in (1, -1):
        rest = np.flatnonzero(~fits[-sign]).max(initial=-1) + 1
        if fits[sign][:rest].all():
            return [(sign, slice(0, rest)), (-sign, slice(rest, None))]
    return None


def _frames(x: Value, start: int, length: int, count: Index, stride: int) -> Value:
    """[N, count, length] from x [N, samples], as side-by-side blocks of one stride or less."""
    blocks = []
    for offset in range(0, length, stride):
        rows = ops.reshape(ops.narrow(x, 1, start + offset, count * stride), (x.shape[0], count, stride))
        blocks.append(ops.narrow(rows, 2, 0, min(stride, length - offset)))
    return ops.concat(blocks, 2)


def _rule(new: Graph, node: Node, inputs: list[Value]) -> Value | None:
    if not _is_bank(node):
        return None
    weight, bias, (stride,) = node.attrs["weight"][:, 0], node.attrs["bias"], node.attrs["stride"]
    taps, first = weight.shape[1], 0
    if not (runs := _runs(weight)) and not weight[:, 0].any():  # a periodic window starts with a zero
        runs, first = _runs(weight[:, 1:]), 1
    if not runs or not np.isfinite(weight).all():
        return None
    half = (taps - first + 1) // 2
    x = ops.pad(ops.squeeze(inputs[0], [1]), [(0, -half % stride)])  # so that the last block is whole
    left, right = (_frames(x, start, half, node.output.shape[2], stride) for start in (first, taps - half))
    right = ops.narrow(right, 2, half - 1, half, -1)
    folded = weight[:, first : first + half].copy()
    if (taps - first) % 2:  # the centre is in both halves
        folded[:, -1] /= 2
    parts = [
        ops.linear(left + right if sign == 1 else left - right, folded[rows], None if bias is None else bias[rows])
        for sign, rows in runs
        if len(folded[rows])
    ]
    return ops.move_axis(ops.concat(parts, 2), 2, 1)
