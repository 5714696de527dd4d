"""Convolutions, pooling, resizing and the short-time Fourier transform."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from sentei.codegen.index import Index
from sentei.errors import SenteiError, UnsupportedError
from sentei.graph import composite, ops
from sentei.graph.ir import Value
from sentei.graph.operators import FLOAT
from sentei.graph.ops import Padding, apply
from sentei.interchange.onnx_in.reader import check_size
from sentei.interchange.onnx_in.table import Indices, Ints, Scope, operator

AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]
Axes = Sequence[int]  # one number for each spatial axis, or none for the default


def _pairs(pads: Axes, rank: int) -> list[tuple[int, int]]:
    return list(zip(pads[:rank], pads[rank:], strict=True)) if pads else [(0, 0)] * rank


def _padding(x: Value, kernel: Axes, strides: Axes, dilations: Axes, auto_pad: str, pads: Axes) -> Padding:
    ones = (1,) * len(kernel)
    if auto_pad not in ("NOTSET", "") and any(pads):
        raise SenteiError("it has both auto_pad and pads")
    if auto_pad.startswith("SAME"):
        return composite.same_padding(
            x, kernel, strides or ones, dilations or ones, extra_first=auto_pad == "SAME_LOWER"
        )
    return _pairs(pads, len(kernel))


def _kernel(weight: np.ndarray, kernel_shape: Axes) -> Axes:
    if kernel_shape and tuple(kernel_shape) != weight.shape[2:]:
        raise SenteiError(f"kernel_shape is {list(kernel_shape)}, but the weights are {list(weight.shape)}")
    return weight.shape[2:]


@operator("Conv")
def conv(
    x: Value,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Axes = (),
    group: int = 1,
    kernel_shape: Axes = (),
    pads: Axes = (),
    strides: Axes = (),
) -> Value:
    padding = _padding(x, _kernel(weight, kernel_shape), strides, dilations, auto_pad, pads)
    return ops.conv(x, weight, bias, stride=strides, padding=padding, dilation=dilations, groups=group)


@operator("ConvTranspose")
def conv_transpose(
    scope: Scope,
    x: Value,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Axes = (),
    group: int = 1,
    kernel_shape: Axes = (),
    output_padding: Axes = (),
    output_shape: Axes = (),
    pads: Axes = (),
    strides: Axes = (),
) -> Value:
    kernel = _kernel(weight, kernel_shape)
    rank = len(kernel)
    strides, dilations, extras = strides or [1] * rank, dilations or [1] * rank, list(output_padding or [0] * rank)
    check_size([*weight.shape[:2], *(d * k + s for k, s, d in zip(kernel, strides, dilations, strict=True))])
    padding = _pairs(pads, rank)
    if output_shape or auto_pad.startswith("SAME"):
        for i in range(rank):
            total = extras[i] + dilations[i] * (kernel[i] - 1) + 1 - strides[i]
            if output_shape:
                size = scope.sizes.fixed(x.shape[2 + i], "output_shape needs a fixed size")
                total += strides[i] * size - output_shape[i - rank]
            extras[i] += max(-total, 0)
            small, large = max(total, 0) // 2, (max(total, 0) + 1) // 2
            padding[i] = (small, large) if auto_pad == "SAME_UPPER" else (large, small)
    return composite.conv_transpose(
        x, weight, bias, stride=strides, padding=padding, output_padding=extras, dilation=dilations, groups=group
    )


def _pool(
    x: Value,
    kind: str,
    kernel: Axes,
    strides: Axes,
    dilations: Axes,
    auto_pad: str,
    pads: Axes,
    ceil: int,
    count: int = 0,
) -> Value:
    padding = _padding(x, kernel, strides, dilations, auto_pad, pads)
    rounds_up = bool(ceil) and not auto_pad.startswith("SAME")
    return composite.pool(
        x,
        kind,
        kernel,
        stride=strides,
        padding=padding,
        dilation=dilations,
        ceil_mode=rounds_up,
        count_padding=bool(count),
    )


@operator("MaxPool", moves=True)
def max_pool(
    x: Value,
    *,
    kernel_shape: Axes,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Axes = (),
    pads: Axes = (),
    storage_order: int = 0,  # describes an output that is refused
    strides: Axes = (),
) -> Value:
    return _pool(x, "max", kernel_shape, strides, dilations, auto_pad, pads, ceil_mode)


@operator("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Axes,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Axes = (),
    pads: Axes = (),
    strides: Axes = (),
) -> Value:
    return _pool(x, "mean", kernel_shape, strides, dilations, auto_pad, pads, ceil_mode, count_include_pad)


@operator("LpPool")
def lp_pool(
    x: Value,
    *,
    kernel_shape: Axes,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Axes = (),
    p: int = 2,
    pads: Axes = (),
    strides: Axes = (),
) -> Value:
    sums = _pool(
        composite.power(apply("abs", x), p), "sum", kernel_shape, strides, dilations, auto_pad, pads, ceil_mode
    )
    return composite.power(sums, 1 / p)


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return composite.mean(x, range(2, x.rank), keep=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return ops.reduce(x, "max", range(2, x.rank), keep=True)


def _sources(x: Value, old: Index, new: Index, scale: Value, coordinates: str) -> Value:
    """Where on an axis of `old` each of `new` positions is read."""
    graph = x.graph
    i = ops.cast(ops.iota(graph, new), FLOAT)
    if coordinates == "asymmetric":
        return i / scale
    if coordinates == "align_corners":
        return i * (old - 1) / graph.apply("max", new - 1, 1.0)
    centres = (i + 0.5) / scale - 0.5
    if coordinates == "half_pixel_symmetric":
        return centres + (1.0 - new / (scale * old)) * 0.5 * old
    if coordinates == "pytorch_half_pixel":
        return composite.where(graph.apply("less", 1.0, new), centres, 0.0)
    return centres


def _scaled(scope: Scope, size: Index, scale: float) -> Index:
    if not 0 < scale < math.inf:
        raise SenteiError(f"cannot resize by a scale of {scale}")
    top, bottom = scale.as_integer_ratio()
    if bottom <= 256:
        return size * top // bottom
    return math.floor(np.float32(scope.sizes.fixed(size, "this scale needs a fixed size")) * np.float32(scale))


@operator("Resize")
def resize(
    scope: Scope,
    x: Value,
    roi: Value | None = None,  # with extrapolation_value, matters only to a mode that is refused
    scales: np.ndarray | None = None,
    sizes: Indices | None = None,
    *,
    antialias: Literal[0] = 0,
    axes: Axes = (),
    coordinate_transformation_mode: Literal[
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
    ] = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
) -> Value:
    if scope.opset < 11:
        raise UnsupportedError("an operator set older than 11")
    if mode != "nearest" and x.dtype != FLOAT:
        raise UnsupportedError(f"tensors of {x.dtype}")
    sample = partial(
        composite.sample_axis, rounding=nearest_mode, cubic=cubic_coeff_a, exclude_outside=bool(exclude_outside)
    )
    targets: list[Any] = sizes or ([] if scales is None else scales.ravel().tolist())
    for axis, target in zip(axes or range(x.rank), targets, strict=True):
        old = x.shape[axis]
        new = target if sizes else _scaled(scope, old, target)
        if new == old and (sizes or target == 1):
            continue
        scale = scope.graph.lift(new, FLOAT) / old if sizes else scope.graph.constant(target, FLOAT)
        repeats = mode == "nearest" and (coordinate_transformation_mode, nearest_mode) == ("asymmetric", "floor")
        if repeats and not sizes and float(target).is_integer():
            x = composite.repeat_each(x, axis, int(target))
        else:
            x = sample(x, axis, _sources(x, old, new, scale, coordinate_transformation_mode), mode)
    return x


@operator("STFT")
def stft(
    x: Value, step: Ints, window: np.ndarray | None = None, frame_length: Ints | None = None, *, onesided: int = 1
) -> Value:
    """A convolution with the Fourier basis, over x [N, samples, 1]."""
    x = x if x.rank == 3 else ops.unsqueeze(x, 2)
    if x.shape[2] != 1:
        raise UnsupportedError("a complex signal")
    if window is None and not frame_length:
        raise UnsupportedError("neither a window nor a frame length")
    length = frame_length[0] if frame_length else np.size(window)  # type: ignore[arg-type]
    bins = length // 2 + 1 if onesided else length
    check_size((8 * bins, length))
    angles = np.outer(np.arange(bins), np.arange(length)) % length * (-2 * np.pi / length)
    basis = np.stack([np.cos(angles), np.sin(angles)], 1) * (1 if window is None else window)  # [bins, 2, length]
    y = ops.conv(ops.move_axis(x, 2, 1), basis.reshape(2 * bins, 1, length).astype(FLOAT), stride=step)
    return ops.reshape(ops.move_axis(y, 1, 2), (x.shape[0], y.shape[2], bins, 2))
