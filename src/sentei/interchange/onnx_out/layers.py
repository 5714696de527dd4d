"""Linear layers, convolutions and pooling, with their padding as attributes."""

import math
from collections.abc import Sequence

import numpy as np

from sentei.errors import UnsupportedError
from sentei.graph.ir import Value
from sentei.graph.operators import FLOAT
from sentei.interchange.onnx_out.writer import Input, Writer
from sentei.kernels.identity import identity


def _floats_only(writer: Writer, x: Value) -> None:
    if x.dtype != FLOAT:
        raise UnsupportedError(f"{writer.layer}: a layer on {x.dtype} cannot be written as ONNX; export it in float32")


def linear(writer: Writer, x: Value, weight: np.ndarray, bias: np.ndarray | None) -> str:
    _floats_only(writer, x)
    if x.rank == 2:
        return writer.add("Gemm", x, weight, bias, transB=1)
    y = writer.add("MatMul", x, weight.T)
    return y if bias is None else writer.add("Add", y, bias)


def _unpadded(x: Value, fill: float, below: Sequence[float]) -> tuple[Value, list[int] | None]:
    """What `x` pads and ONNX's `pads`, if the spatial axes alone get known amounts of `fill` that are under `below`."""
    if x.node.op == "pad" and x.node.attrs["fill"] == fill:
        before, after = x.node.attrs["before"], x.node.attrs["after"]
        pads = [*before[2:], *after[2:]]
        small = all(
            isinstance(amount, int) and amount < limit for amount, limit in zip(pads, [*below] * 2, strict=True)
        )
        if small and before[:2] == after[:2] == (0, 0):
            return x.node.inputs[0], pads
    return x, None


def conv(
    writer: Writer,
    x: Value,
    weight: np.ndarray,
    bias: np.ndarray | None,
    groups: int,
    stride: tuple[int, ...],
    dilation: tuple[int, ...],
) -> str:
    _floats_only(writer, x)
    source, pads = _unpadded(x, 0, [math.inf] * len(stride))
    window = {"kernel_shape": weight.shape[2:], "strides": stride, "dilations": dilation, "pads": pads}
    return writer.add("Conv", source, weight, bias, group=groups, **window)


def conv_transpose(writer: Writer, whole: Value) -> str | None:
    """`whole` rearranges the result of a convolution. If that interleaves phases, it is one operator."""
    y = whole.node.inputs[0]  # [N, *positions, channels]
    turned = y.node.inputs[0].node
    split = turned.inputs[0]  # [N, groups, *stride, width, *positions]
    node, rank = split.node.inputs[0].node, y.rank - 2
    weight, bias, groups = (node.attrs[name] for name in ("weight", "bias", "groups"))
    interleaved = (0, *(axis for i in range(rank) for axis in (3 + rank + i, 2 + i)), 1, 2 + rank)
    if turned.attrs["order"] != interleaved or {*node.attrs["stride"], *node.attrs["dilation"]} != {1}:
        return None
    batch, _, *positions = node.output.shape
    stride, width = split.shape[2 : 2 + rank], split.shape[2 + rank]
    grown = tuple(count * step for count, step in zip(positions, stride, strict=False))
    if split.shape != (batch, groups, *stride, width, *positions) or y.shape != (batch, *grown, groups * width):
        return None
    if bias is not None:
        bias = bias.reshape(groups, -1, width)
        if (bias != bias[:, :1]).any():
            return None
    taps = weight.shape[2:]
    x, margins = _unpadded(node.inputs[0], 0, taps)
    pads = [(taps[i % rank] - 1 - margin) * stride[i % rank] for i, margin in enumerate(margins or [0] * 2 * rank)]
    phases = np.flip(weight, tuple(range(2, 2 + rank))).reshape(groups, *stride, width, -1, *taps)
    dense = phases.transpose(0, 2 + rank, 1 + rank, *(axis for i in range(rank) for axis in (3 + rank + i, 1 + i)))
    kernel = [count * step for count, step in zip(taps, stride, strict=True)]
    inputs = (x, dense.reshape(-1, width, *kernel), None if bias is None else bias[:, 0].ravel())
    name = writer.add("ConvTranspose", *inputs, group=groups, kernel_shape=kernel, strides=stride, pads=pads)
    order = [(0, *range(2, y.rank), 1)[axis] for axis in whole.node.attrs["order"]]
    return name if order == sorted(order) else writer.add("Transpose", name, perm=order)


def average_pool(writer: Writer, x: Value, kernel: tuple[int, ...], stride: tuple[int, ...]) -> str:
    source, pads = _unpadded(x, 0, kernel)
    return writer.add(
        "AveragePool", source, kernel_shape=kernel, strides=stride, pads=pads, count_include_pad=pads and 1
    )


def pool(
    writer: Writer, x: Value, kind: str, kernel: tuple[int, ...], stride: tuple[int, ...], dilation: tuple[int, ...]
) -> str:
    _floats_only(writer, x)
    dilated = any(step != 1 for step in dilation)
    if kind == "max":
        source, pads = _unpadded(x, identity(kind, x.dtype), kernel)
        window = {"kernel_shape": kernel, "strides": stride, "dilations": dilation if dilated else None, "pads": pads}
        return writer.add("MaxPool", source, **window)
    if not dilated:
        count: Input = np.array(math.prod(kernel), FLOAT)
        return writer.add("Mul", average_pool(writer, x, kernel, stride), count)
    if not isinstance(channels := x.shape[1], int):
        raise UnsupportedError(f"{writer.layer}: dilated average pooling needs a fixed number of channels in ONNX")
    return conv(writer, x, np.ones((channels, 1, *kernel), FLOAT), None, channels, stride, dilation)
