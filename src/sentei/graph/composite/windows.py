"""Pooling and transposed convolution, over x [N, C, ...]."""

import math
from collections.abc import Sequence

import numpy as np

from sentei.codegen.index import Index, ceil_div, exact_quotient, maximum
from sentei.graph import ops
from sentei.graph.composite.arithmetic import uniform, where
from sentei.graph.composite.indexing import pad
from sentei.graph.composite.statistics import mean
from sentei.graph.ir import Value
from sentei.graph.operators import FLOAT
from sentei.graph.ops import Padding, apply

Sizes = Sequence[int]


def same_padding(x: Value, kernel: Sizes, stride: Sizes, dilation: Sizes, *, extra_first: bool = False) -> Padding:
    """The padding that gives ceil(size / stride) windows. An odd one out goes last, unless `extra_first`."""
    padding = []
    for size, k, s, d in zip(x.shape[2:], kernel, stride, dilation, strict=True):
        total = (ceil_div(size, s) - 1) * s + d * (k - 1) + 1 - size
        if d * (k - 1) + 1 < s:  # only then can it be negative
            total = maximum(total, 0)
        small = total // 2
        padding.append((total - small, small) if extra_first else (small, total - small))
    return padding


def _overhang(x: Value, kernel: Sizes, stride: Sizes, dilation: Sizes, padding: Padding) -> list[int]:
    """The further padding after each axis that turns rounding the number of windows down into rounding it up.

    No window may start in the padding, hence the limit of one less than the window's span.
    """
    extras = []
    for size, k, s, d, (before, after) in zip(x.shape[2:], kernel, stride, dilation, padding, strict=True):
        span = d * (k - 1) + 1
        extra = max(min(s - 1, span - 1 - after), 0) if isinstance(after, int) else 0
        unused = (size + before + after + extra - span) % s
        extras.append(max(extra - unused, 0) if isinstance(unused, int) else extra)
    return extras


def pool(
    x: Value,
    kind: str,
    kernel: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = (),
    dilation: Sizes | None = None,
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> Value:
    """The "max", "sum" or "mean" of each window. The stride defaults to 1."""
    ones = (1,) * len(kernel)
    stride, dilation, padding = stride or ones, dilation or ones, padding or [(0, 0)] * len(kernel)
    extras = _overhang(x, kernel, stride, dilation, padding) if ceil_mode else [0] * len(kernel)
    whole = [(before, after + extra) for (before, after), extra in zip(padding, extras, strict=True)]
    y = ops.pool(x, "max" if kind == "max" else "sum", kernel, stride=stride, padding=whole, dilation=dilation)
    if kind != "mean":
        return y
    ignored = [(0, extra) for extra in extras] if count_padding else whole
    if all(sides == (0, 0) for sides in ignored):
        return y * (1 / math.prod(kernel))
    counted = [size + sum(a) - sum(b) for size, a, b in zip(x.shape[2:], whole, ignored, strict=True)]
    mask = ops.full(x.graph, (1, 1, *counted), 1.0)
    share = 1.0 / ops.pool(mask, "sum", kernel, stride=stride, padding=ignored, dilation=dilation)
    return y * (uniform(share) or share)


def _pool_bins(x: Value, kind: str, axis: int, bins: Index) -> Value:
    """Bin i covers floor(i size / bins) to ceil((i + 1) size / bins)."""
    graph, size = x.graph, x.shape[axis]
    graph.require(size - 1, "cannot pool an empty axis")
    i = ops.unsqueeze(ops.iota(graph, bins), 1)
    start, end = i * size / bins, (i * size + (size + bins - 1)) / bins
    lengths = end - start
    longest = size // bins + 2 if lengths.data is None else int(lengths.data.max())
    positions = start + ops.iota(graph, longest)  # [bins, longest]
    windows = graph.add("gather", x, apply("min", positions, end - 1), axis=axis)
    if kind == "max":
        return ops.reduce(windows, "max", [axis + 1])
    rest = (1,) * (x.rank - 1 - axis)
    inside = ops.reshape(apply("less", positions, end), (bins, longest, *rest))
    total = ops.reduce(where(inside, windows, 0.0), "sum", [axis + 1])
    return total / ops.reshape(ops.cast(lengths, FLOAT), (bins, *rest))


def adaptive_pool(x: Value, kind: str, sizes: Sequence[Index]) -> Value:
    """The "max" or "mean" over bins that bring the last axes to `sizes`."""
    targets = dict(enumerate(sizes, x.rank - len(sizes)))
    whole = [axis for axis, size in targets.items() if size == 1]
    x = mean(x, whole, keep=True) if kind == "mean" else ops.reduce(x, kind, whole, keep=True)
    kernel = [1] * (x.rank - 2)
    for axis, size in targets.items():
        ratio = exact_quotient(x.shape[axis], size)
        if isinstance(ratio, int) and ratio > 0 and axis >= 2:
            kernel[axis - 2] = ratio
        elif ratio != 1:
            x = _pool_bins(x, kind, axis, size)
    return pool(x, kind, kernel, stride=kernel) if math.prod(kernel) > 1 else x


def _phase_weights(weight: np.ndarray, stride: Sizes, dilation: Sizes, groups: int) -> np.ndarray:
    """[in, out / groups, *kernel] as an ordinary convolution's [groups * phases * out / groups, in / groups, *taps]."""
    rank = len(stride)
    spans = [d * (k - 1) + 1 for k, d in zip(weight.shape[2:], dilation, strict=True)]
    taps = [-(-span // s) for span, s in zip(spans, stride, strict=True)]
    dense = np.zeros((*weight.shape[:2], *(t * s for t, s in zip(taps, stride, strict=True))), weight.dtype)
    dense[tuple(slice(0, span, d) for span, d in zip((None, None, *spans), (1, 1, *dilation), strict=True))] = weight
    pairs = [size for pair in zip(taps, stride, strict=True) for size in pair]
    dense = dense.reshape(groups, -1, weight.shape[1], *pairs)  # [group, in, out, tap, phase, tap, phase, ...]
    tap_axes, phase_axes = range(3, 3 + 2 * rank, 2), range(4, 4 + 2 * rank, 2)
    dense = np.flip(dense, tuple(tap_axes)).transpose(0, *phase_axes, 2, 1, *tap_axes)
    return dense.reshape(-1, len(weight) // groups, *taps)


def conv_transpose(
    x: Value,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    stride: Sizes | None = None,
    padding: Sequence[tuple[int, int]] = (),
    output_padding: Sizes | None = None,
    dilation: Sizes | None = None,
    groups: int = 1,
) -> Value:
    """weight [in, out / groups, ...]. `padding` is cropped from the result, and `output_padding` added to its end.

    Position q stride + r of the result is a short convolution at q, with weights that depend on the phase r. One
    convolution computes every phase as channels, which are then interleaved, so no inserted zero is multiplied.
    """
    rank, width = x.rank - 2, weight.shape[1]
    stride, dilation = stride or (1,) * rank, dilation or (1,) * rank
    padding, output_padding = padding or [(0, 0)] * rank, output_padding or (0,) * rank
    phases = _phase_weights(weight, stride, dilation, groups)
    if bias is not None:
        bias = np.repeat(bias.reshape(groups, 1, width), math.prod(stride), 1).ravel()
    margins, kept = [], []
    for i, (s, (before, after)) in enumerate(zip(stride, padding, strict=True)):
        reach = dilation[i] * (weight.shape[2 + i] - 1) + 1 - after + output_padding[i]  # past the last input's start
        margins.append((phases.shape[2 + i] - 1 - before // s, ceil_div(reach, s) - 1))
        kept.append((before % s, (x.shape[2 + i] - 1) * s + reach - before))
    y = ops.conv(pad(x, margins), phases, bias, groups=groups)
    batch, _, *positions = y.shape
    y = ops.reshape(y, (batch, groups, *stride, width, *positions))
    interleaved = [axis for i in range(rank) for axis in (3 + rank + i, 2 + i)]
    y = ops.transpose(y, (0, *interleaved, 1, 2 + rank))  # channels last, as the kernels keep them
    y = ops.reshape(y, (batch, *(q * s for q, s in zip(positions, stride, strict=True)), groups * width))
    y = ops.move_axis(y, -1, 1)
    for axis, (start, size) in enumerate(kept, 2):
        y = ops.narrow(y, axis, start, size)
    return y
