"""Finding the composite operators again, so that a file has Softmax and Relu where the graph has their formulas.

A pattern is a tuple of an operator and its operands. A number matches a constant of that value, a name that starts with
`#` matches any one known number, and any other name matches any value, the same one each time. "sum" and "peak" are
reductions, all over the same axes, and "mean" is a sum over its count. Nothing depends on a match but speed and looks.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sentei.codegen.index import product
from sentei.graph.ir import Value
from sentei.graph.operators import FLOAT
from sentei.interchange.onnx_out import layers
from sentei.interchange.onnx_out.writer import Writer

Found = dict[str, Any]  # by name: values, numbers, "axes", and the "whole" match

_REDUCTIONS = {"sum": "sum", "peak": "max"}
_SYMMETRIC = ("add", "mul", "max", "min")


def match(pattern: Any, value: Value, found: Found | None = None) -> Found | None:
    found = found or {}
    node = value.node
    if not isinstance(pattern, tuple):
        if isinstance(pattern, str) and not pattern.startswith("#"):
            return _bind(found, pattern, value)
        if value.data is None or value.rank:
            return None
        if isinstance(pattern, str):
            return _bind(found, pattern, value.data.item())
        return found if math.isclose(value.data.item(), pattern, rel_tol=2e-7) else None
    op, *operands = pattern
    if op in ("mean", "squeezed mean"):
        return _match_mean(operands[0], value, found, squeezed=op != "mean")
    if op in _REDUCTIONS:
        same = (
            node.op == "reduce" and node.attrs["kind"] == _REDUCTIONS[op] and _bind(found, "axes", node.attrs["axes"])
        )
        return match(operands[0], node.inputs[0], same) if same else None
    if node.op != op:
        return None
    for inputs in (node.inputs, node.inputs[::-1])[: 2 if op in _SYMMETRIC else 1]:
        attempt: Found | None = found
        for operand, x in zip(operands, inputs, strict=True):
            attempt = None if attempt is None else match(operand, x, attempt)
        if attempt is not None:
            return attempt
    return None


def _bind(found: Found, name: str, item: Any) -> Found | None:
    return {**found, name: item} if found.get(name, item) == item else None


def _match_mean(pattern: Any, value: Value, found: Found, squeezed: bool) -> Found | None:
    if value.node.op not in ("mul", "div"):
        return None
    total, factor = value.node.inputs
    total = total.node.inputs[0] if squeezed and total.node.op == "reshape" else total
    if total.node.op != "reduce":
        return None
    kept = tuple(size for axis, size in enumerate(total.shape) if not squeezed or axis not in total.node.attrs["axes"])
    count = product(total.node.inputs[0].shape[axis] for axis in total.node.attrs["axes"])
    if value.node.op == "mul":
        right = isinstance(count, int) and count > 0 and match(1 / count, factor) is not None
    else:
        right = factor.node.op == "cast" and factor.node.inputs[0].node.attrs.get("size") == count
    return match(("sum", pattern), total, found) if right and value.shape == kept else None


def _number(value: float) -> np.ndarray:
    return np.array(value, FLOAT)


def _along_one_axis(op: str) -> Callable[[Writer, Found], str | None]:
    return lambda writer, at: writer.add(op, at["x"], axis=at["axes"][0]) if len(at["axes"]) == 1 else None


def _mean(writer: Writer, at: Found) -> str:
    if at["x"].rank == 4 and at["axes"] == (2, 3):
        return writer.add("GlobalAveragePool", at["x"])
    return writer.add("ReduceMean", at["x"], axes=at["axes"])


def _layer_norm(writer: Writer, at: Found) -> str | None:
    x, first = at["x"], at["axes"][0]
    sizes = x.shape[first:]
    if at["axes"] != tuple(range(first, x.rank)) or not all(isinstance(size, int) for size in sizes):
        return None
    if any(at[name].shape != sizes or at[name].data is None for name in ("scale", "shift") if name in at):
        return None
    scale, shift = at.get("scale", np.ones(sizes, FLOAT)), at.get("shift", np.zeros(sizes, FLOAT))
    return writer.add("LayerNormalization", x, scale, shift, axis=first - x.rank, epsilon=at["#eps"])


def _gelu(writer: Writer, at: Found) -> str:
    """In the order that runtimes fuse."""
    erf = writer.add("Erf", writer.add("Div", at["x"], _number(math.sqrt(2))))
    return writer.add("Mul", writer.add("Mul", at["x"], writer.add("Add", erf, _number(1))), _number(0.5))


def _attention(writer: Writer, at: Found) -> str | None:
    if at["axes"] != (at["x"].rank - 1,):
        return None
    return writer.add("MatMul", writer.add("Softmax", at["x"], axis=-1), at["v"])


def _masked_attention(writer: Writer, at: Found) -> str | None:
    """A row that is all masked gives zeros, where Softmax alone would give NaN."""
    if at["axes"] != (at["x"].rank - 1,):
        return None
    y = writer.add("MatMul", writer.add("Softmax", at["x"], axis=-1), at["v"])
    masked = writer.add("Equal", writer.add("ReduceMax", at["x"], axes=at["axes"]), _number(-math.inf))
    return writer.add("Where", masked, _number(0), y)


def _average_pool(writer: Writer, at: Found) -> str | None:
    node = at["x"].node
    if node.op != "pool" or node.attrs["kind"] != "sum" or set(node.attrs["dilation"]) != {1}:
        return None
    y = layers.average_pool(writer, node.inputs[0], node.attrs["kernel"], node.attrs["stride"])
    factor = at["#share"] * math.prod(node.attrs["kernel"])
    return y if math.isclose(factor, 1, rel_tol=2e-7) else writer.add("Mul", y, _number(factor))


def _batch_norm(writer: Writer, at: Found) -> str | None:
    x, scale, shift = at["x"], at["scale"], at["shift"]
    channels = x.shape[1:2] + (1,) * (x.rank - 2)
    if x.rank < 3 or any(each.data is None or each.shape != channels for each in (scale, shift)):
        return None
    mean, variance = np.zeros(channels[0], FLOAT), np.full(channels[0], 1 - 1e-5, FLOAT)  # 1 with the default epsilon
    return writer.add("BatchNormalization", x, scale.data.ravel(), shift.data.ravel(), mean, variance)


def _lone_hard_sigmoid(writer: Writer, at: Found) -> str | None:
    """A gate keeps its formula: OpenCV 5.1 takes a HardSigmoid times anything at all for a HardSwish."""
    if any(node.op == "mul" and at["whole"] in node.inputs for node in writer.graph.nodes):
        return None
    return writer.add("HardSigmoid", at["x"], alpha=at["#a"], beta=at["#b"])


def _prelu(writer: Writer, at: Found) -> str | None:
    x, slope = at["x"], at["slope"]
    pairs = zip(slope.shape[::-1], x.shape[::-1], strict=False)
    fits = slope.rank <= x.rank and all(size in (1, wanted) for size, wanted in pairs)
    return writer.add("PRelu", x, slope) if fits else None


WRAPPED = ("where", ("less", "x", 0), ("add", "x", "size"), "x")  # an index that may count from the end

_SHIFTED = ("sub", "x", ("peak", "x"))
_EXP = ("exp", _SHIFTED)
_MASKED_EXP = ("exp", ("sub", "x", ("max", ("peak", "x"), float(np.finfo(FLOAT).min))))
_CENTRED = ("sub", "x", ("mean", "x"))
_DEVIATION = ("sqrt", ("add", ("mean", ("mul", _CENTRED, _CENTRED)), "#eps"))
_NORMS = [("mul", _CENTRED, ("div", 1, _DEVIATION)), ("div", _CENTRED, _DEVIATION)]
_INTERLEAVED = ("transpose", ("reshape", ("transpose", ("reshape", ("conv", "x")))))
_NEGATIVE = ("less", "x", 0)


def _hard_sigmoid(alpha: Any, beta: Any) -> tuple[Any, ...]:
    return ("min", ("max", ("add", ("mul", "x", alpha), beta), 0), 1)


# The first that matches and gives a name wins.
_PATTERNS: list[tuple[Any, Callable[[Writer, Found], str | None]]] = [
    (("mul", _EXP, ("div", 1, ("sum", _EXP))), _along_one_axis("Softmax")),
    (("sub", _SHIFTED, ("log", ("sum", _EXP))), _along_one_axis("LogSoftmax")),
    (("mul", ("matmul", _EXP, "v"), ("div", 1, ("sum", _EXP))), _attention),
    (("mul", ("matmul", _MASKED_EXP, "v"), ("div", 1, ("max", ("sum", _MASKED_EXP), 1))), _masked_attention),
    *((("add", ("mul", norm, "scale"), "shift"), _layer_norm) for norm in _NORMS),
    *((("mul", norm, "scale"), _layer_norm) for norm in _NORMS),
    *((norm, _layer_norm) for norm in _NORMS),
    (("add", ("mul", "x", "scale"), "shift"), _batch_norm),
    (_INTERLEAVED, lambda w, at: layers.conv_transpose(w, at["whole"])),
    (("mean", "x"), _mean),
    (("squeezed mean", "x"), lambda w, at: w.add("Squeeze", _mean(w, at), w.sizes(at["axes"]))),
    (("mul", "x", "#share"), _average_pool),
    (("mul", "x", ("add", ("mul", ("erf", ("mul", "x", math.sqrt(0.5))), 0.5), 0.5)), _gelu),
    (("mul", "x", _hard_sigmoid(1 / 6, 0.5)), lambda w, at: w.add("HardSwish", at["x"])),
    (_hard_sigmoid("#a", "#b"), _lone_hard_sigmoid),
    (("min", ("max", "x", "#a"), "#b"), lambda w, at: w.add("Clip", at["x"], _number(at["#a"]), _number(at["#b"]))),
    (("max", "x", 0), lambda w, at: w.add("Relu", at["x"])),
    (("where", _NEGATIVE, ("mul", ("expm1", "x"), "#a"), "x"), lambda w, at: w.add("Elu", at["x"], alpha=at["#a"])),
    (("where", _NEGATIVE, ("mul", "x", "#a"), "x"), lambda w, at: w.add("LeakyRelu", at["x"], alpha=at["#a"])),
    (("where", _NEGATIVE, ("mul", "x", "slope"), "x"), _prelu),
    (("add", ("max", "x", 0), ("log1p", ("exp", ("neg", ("abs", "x"))))), lambda w, at: w.add("Softplus", at["x"])),
]


def recognise(writer: Writer, value: Value) -> str | None:
    """Write `value` as the composite operator that it is the result of, if there is one."""
    if value.dtype != FLOAT:
        return None
    for pattern, write in _PATTERNS:
        if (found := match(pattern, value, {"whole": value})) and (name := write(writer, found)):
            return name
    return None
