"""Products, convolutions, pooling, norms, resizing and attention."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from sentei.codegen.index import Index
from sentei.errors import UnsupportedError
from sentei.graph import composite, ops
from sentei.graph.ir import Value
from sentei.graph.operators import FLOAT
from sentei.interchange.torch_in.operators.call import Call, Row, Table, plain, promoted, weights
from sentei.interchange.torch_in.sizes import fixed


def _linear(x: Value, weight: Value, bias: Value | None) -> Value:
    usual_bias = bias is None or (bias.data is not None and bias.shape == weight.shape[:1])
    if weight.data is not None and weight.rank == 2 and usual_bias:
        return ops.linear(x, weight.data, None if bias is None else bias.data)
    return composite.scale_and_shift(ops.matmul(x, ops.transpose(weight, range(weight.rank)[::-1])), None, bias)


def _add_product(x: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    y = ops.matmul(a, b)
    y = y if alpha == 1 else y * alpha
    return y if beta == 0 else y + (x if beta == 1 else x * beta)


def _bilinear(a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    return composite.scale_and_shift(composite.einsum("...i,oij,...j->...o", [a, weight, b]), None, bias)


def _each(values: Any, rank: int) -> list[int]:
    """One setting for each axis of a window."""
    values = list(fixed(values, "the model uses it as a window's size or step"))
    return values * rank if len(values) == 1 else values


def _batched(function: Row, x: Value, rank: int) -> Value:
    """A layer over [N, C, ...] also takes [C, ...]."""
    y = function(ops.with_rank(x, rank + 2))
    return y if x.rank == rank + 2 else ops.squeeze(y, [0])


def _convolution(
    x: Value, w: Value, b: Any, stride: Any, padding: Any, dilation: Any, transposed: bool, extra: Any, groups: int
) -> Value:
    rank, weight, bias = w.rank - 2, weights(w, "convolution"), weights(b, "convolution")
    window = {"stride": _each(stride, rank), "dilation": _each(dilation, rank), "groups": groups}
    if isinstance(padding, str):
        totals = [
            d * (k - 1) * (padding == "same") for k, d in zip(weight.shape[2:], _each(dilation, rank), strict=True)
        ]
        sides = [(total // 2, total - total // 2) for total in totals]
    else:
        sides = [(amount, amount) for amount in _each(padding, rank)]
    layer: Row = partial(composite.conv_transpose, output_padding=_each(extra, rank)) if transposed else ops.conv
    return _batched(lambda x: layer(x, weight, bias, padding=sides, **window), x, rank)


def _conv(x: Value, w: Value, b: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Value:
    return _convolution(x, w, b, stride, padding, dilation, False, [0], groups)


def _conv_transpose(
    x: Value, w: Value, b: Any, stride: Any, padding: Any, extra: Any, groups: int, dilation: Any
) -> Any:
    return _convolution(x, w, b, stride, padding, dilation, True, extra, groups)


def _pool(kind: str, rank: int, x: Value, kernel: Any, stride: Any, padding: Any, **options: Any) -> Value:
    sides = [(amount, amount) for amount in _each(padding, rank)]
    window: dict[str, Any] = {"kernel": _each(kernel, rank), "stride": _each(stride or kernel, rank), "padding": sides}
    return _batched(partial(composite.pool, kind=kind, **window, **options), x, rank)


def _max_pool(rank: int, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Value:
    return _pool("max", rank, x, kernel, stride, padding, dilation=_each(dilation, rank), ceil_mode=ceil_mode)


def _avg_pool(
    rank: int, x: Value, kernel: Any, stride: Any, padding: Any, ceil_mode: bool, counted: bool, divisor: Any = None
) -> Value:
    y = _pool(
        "sum" if divisor else "mean", rank, x, kernel, stride, padding, ceil_mode=ceil_mode, count_padding=counted
    )
    return y / divisor if divisor else y


def _adaptive(kind: str, rank: int, x: Value, sizes: list[Index]) -> Any:
    y = _batched(partial(composite.adaptive_pool, kind=kind, sizes=sizes * (rank // len(sizes))), x, rank)
    return y if kind == "mean" else [y, UnsupportedError("the indices of max pooling")]


def _batch_norm(x: Value, scale: Any, shift: Any, mean: Any, variance: Any, training: bool, _: Any, eps: float) -> Any:
    if training:  # without running statistics, even in eval mode
        axes = [0, *range(2, x.rank)]
        mean, variance = composite.mean(x, axes), composite.variance(x, axes)
    return composite.batch_norm(x, mean, variance, scale, shift, eps)


def _stored_batch_norm(x: Value, scale: Any, shift: Any, mean: Any, variance: Any, _: Any, eps: float) -> list[Value]:
    return [composite.batch_norm(x, mean, variance, scale, shift, eps)]


def _instance_norm(x: Value, scale: Any, shift: Any, mean: Any, variance: Any, own: bool, _: Any, eps: float) -> Value:
    if own:
        return composite.group_norm(x, x.shape[1], scale, shift, eps)
    return composite.batch_norm(x, mean, variance, scale, shift, eps)


def _rms_norm(x: Value, shape: list[Index], scale: Value | None, eps: float | None) -> Value:
    return composite.rms_norm(x, range(-len(shape), 0), scale, float(np.finfo(FLOAT).eps) if eps is None else eps)


def _dropout(x: Value, rate: float, training: bool) -> Value:
    if training and rate:
        raise UnsupportedError("dropout that stays on in eval mode")
    return x


def _attention(q: Value, k: Value, v: Value, mask: Any, rate: float, causal: bool, scale: Any, enable_gqa: bool) -> Any:
    return composite.attention(_dropout(q, rate, True), k, v, mask, causal=causal, scale=scale)


def _resize(mode: str, coordinates: str, rank: int, call: Call, x: Value, sizes: Any, *rest: Any) -> Value:
    """`rest` is [align_corners], then the scale factors, as a list or one by one."""
    if mode != "nearest":
        coordinates, rest = "align_corners" if rest[0] else coordinates, rest[1:]
    scales = rest[0] if isinstance(rest[0], list) else [*rest, None, None][:rank]
    for i, scale in reversed(list(enumerate(scales))):
        old = x.shape[2 + i]
        if sizes is not None:
            size = sizes[i]
        elif (scale * 1024).is_integer():
            size = old * int(scale * 1024) // 1024
        else:
            size = math.floor(fixed(old, f"the model resizes it by {scale}") * scale)
        # PyTorch copies an axis that keeps its size, and doubles one that doubles, whatever the scale.
        obvious = (mode != "cubic" and size == old) or (coordinates == "asymmetric" and size == 2 * old)
        x = composite.resize_axis(x, 2 + i, size, mode, coordinates, None if obvious or not scale else 1 / scale)
    return x


_RANKS = (1, 2, 3)
_RESIZES = {
    **{f"upsample_nearest{n}d": ("nearest", "asymmetric", n) for n in _RANKS},
    **{f"_upsample_nearest_exact{n}d": ("nearest", "half_pixel", n) for n in _RANKS},
    **{f"upsample_{prefix}linear{n}d": ("linear", "half_pixel", n) for n, prefix in enumerate(("", "bi", "tri"), 1)},
    "upsample_bicubic2d": ("cubic", "half_pixel", 2),
}

OPERATORS: Table = {
    "linear": plain(_linear),
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), plain(ops.matmul)),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), plain(_add_product)),
    "outer": promoted(lambda a, b: ops.unsqueeze(a, 1) * b, 2),
    "einsum": plain(lambda equation, operands, path: composite.einsum(equation, operands)),
    "bilinear": plain(_bilinear),
    "embedding": plain(lambda table, tokens, *_: ops.gather(table, tokens, 0, wrap=False)),
    "convolution": plain(_convolution),
    **{f"conv{n}d": plain(_conv) for n in _RANKS},
    **{f"conv_transpose{n}d": plain(_conv_transpose) for n in _RANKS},
    **{f"max_pool{n}d": plain(partial(_max_pool, n)) for n in _RANKS},
    **{f"avg_pool{n}d": plain(partial(_avg_pool, n)) for n in _RANKS},
    **{f"adaptive_max_pool{n}d": plain(partial(_adaptive, "max", n)) for n in _RANKS},
    **{f"adaptive_avg_pool{n}d": plain(partial(_adaptive, "mean", n)) for n in _RANKS},
    "batch_norm": plain(lambda *args: _batch_norm(*args[:8])),
    "_native_batch_norm_legit_no_training": plain(_stored_batch_norm),
    "instance_norm": plain(lambda *args: _instance_norm(*args[:8])),
    "layer_norm": plain(lambda x, shape, *rest: composite.layer_norm(x, range(-len(shape), 0), *rest[:3])),
    "group_norm": plain(lambda *args: composite.group_norm(*args[:5])),
    "rms_norm": plain(_rms_norm),
    **dict.fromkeys(("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"), plain(_dropout)),
    "scaled_dot_product_attention": plain(_attention),
    **{name: partial(_resize, *settings) for name, settings in _RESIZES.items()},
}
