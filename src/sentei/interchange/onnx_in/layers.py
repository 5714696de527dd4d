"""Matrix products, attention and the norms."""

from typing import Literal

import numpy as np

from sentei.codegen import index
from sentei.errors import UnsupportedError
from sentei.graph import composite, ops
from sentei.graph.ir import Value
from sentei.graph.operators import BOOL, FLOAT
from sentei.graph.ops import apply
from sentei.interchange.onnx_in.table import Scope, operator


def _floats(*operands: Value) -> None:
    for x in operands:
        if x.dtype != FLOAT:
            raise UnsupportedError(f"tensors of {x.dtype}")


@operator("MatMul")
def matmul(a: Value, b: Value) -> Value:
    _floats(a, b)
    return ops.matmul(a, b)


@operator("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    _floats(a, b)
    a = ops.move_axis(a, -1, -2) if transA and a.rank > 1 else a
    b = ops.transpose(b, (1, 0)) if transB else b
    c = None if c is None or beta == 0 else c if beta == 1 else c * beta
    if b.data is None:
        y = ops.matmul(a, b) if alpha == 1 else ops.matmul(a, b) * alpha
        return y if c is None else y + c
    weight = b.data.T if alpha == 1 else b.data.T * np.float32(alpha)
    if c is not None and c.data is not None and all(size == 1 for size in c.shape[:-1]):
        return ops.linear(a, weight, np.broadcast_to(c.data.ravel(), len(weight)).copy())
    return ops.linear(a, weight) if c is None else ops.linear(a, weight) + c


@operator("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    _floats(*operands)
    return composite.einsum(equation, operands)


def _heads(x: Value, count: int) -> Value:
    """[N, L, heads * D] as [N, heads, L, D]."""
    return x if x.rank == 4 else ops.transpose(ops.reshape(x, (*x.shape[:2], count, x.shape[2] // count)), (0, 2, 1, 3))


def _merge_heads(x: Value) -> Value:
    batch, heads, length, width = x.shape
    return ops.reshape(ops.transpose(x, (0, 2, 1, 3)), (batch, length, heads * width))


@operator("Attention")
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: Literal[0] = 0,
    softmax_precision: Literal[1] = 1,
    qk_matmul_output_mode: int = 0,  # describes an output that is refused
    left_window_size: Literal[-1] = -1,
    right_window_size: Literal[-1] = -1,
) -> tuple[Value, Value, Value]:
    queries, k, v = _heads(q, q_num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    past = 0 if past_key is None else past_key.shape[2]
    if past_key is not None and past_value is not None:
        k, v = ops.concat([past_key, k], 2), ops.concat([past_value, v], 2)
    if mask is not None:
        mask = mask if mask.dtype == BOOL else ops.cast(mask, FLOAT)
        if isinstance(short := k.shape[2] - mask.shape[-1], int) and short > 0:
            mask = ops.pad(mask, [(0, short)], 0 if mask.dtype == BOOL else -np.inf)
    if is_causal and past != 0:
        seen = composite.triangle(q.graph, queries.shape[2], k.shape[2], past)
        mask = seen if mask is None else composite.where(seen, mask, False if mask.dtype == BOOL else -np.inf)
    y = composite.attention(queries, k, v, mask, causal=bool(is_causal) and past == 0, scale=scale)
    return y if q.rank == 4 else _merge_heads(y), k, v


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = _heads(x, num_heads)
    width = rotary_embedding_dim or index.static(heads.shape[3])
    if positions is not None:
        cos, sin = ops.gather(cos, positions, 0), ops.gather(sin, positions, 0)
    cos, sin = ops.unsqueeze(cos, 1), ops.unsqueeze(sin, 1)  # [N, 1, L, width / 2]
    a, b = (
        ops.narrow(heads, 3, i if interleaved else i * width // 2, width // 2, 2 if interleaved else 1) for i in (0, 1)
    )
    turned = composite.stack([a * cos - b * sin, a * sin + b * cos], 4 if interleaved else 3)
    rest = ops.narrow(heads, 3, width, heads.shape[3] - width)
    y = ops.concat([ops.reshape(turned, (*heads.shape[:3], width)), rest], 3)
    return y if x.rank == 4 else _merge_heads(y)


@operator("BatchNormalization")
def batch_norm(
    x: Value,
    scale: Value,
    shift: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,  # matters only in training
    training_mode: Literal[0] = 0,
    spatial: Literal[1] = 1,
) -> Value:
    return composite.batch_norm(x, mean, variance, scale, shift, epsilon)


@operator("InstanceNormalization")
def instance_norm(x: Value, scale: Value, shift: Value, *, epsilon: float = 1e-5) -> Value:
    scale, shift = composite.per_channel(scale, x.rank), composite.per_channel(shift, x.rank)
    return composite.layer_norm(x, range(2, x.rank), scale, shift, epsilon)


@operator("GroupNormalization")
def group_norm(
    scope: Scope,
    x: Value,
    scale: Value,
    shift: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Value:
    if scope.opset < 21:  # one scale for each group
        scale, shift = (composite.repeat_each(each, 0, x.shape[1] // each.shape[0]) for each in (scale, shift))
    return composite.group_norm(x, num_groups, scale, shift, epsilon)


@operator("LayerNormalization")
def layer_norm(
    x: Value,
    scale: Value,
    shift: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> tuple[Value, Value, Value]:
    axes = range(ops.axis_of(x.rank, axis), x.rank)
    inverse_deviation = composite.rsqrt(composite.variance(x, axes, keep=True) + epsilon)
    return composite.layer_norm(x, axes, scale, shift, epsilon), composite.mean(x, axes, keep=True), inverse_deviation


@operator("RMSNormalization")
def rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1] = 1) -> Value:
    return composite.rms_norm(x, range(ops.axis_of(x.rank, axis), x.rank), scale, epsilon)


@operator("LpNormalization")
def lp_norm(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    norm = composite.vector_norm(x, p, [axis], keep=True)
    return x / composite.where(apply("equal", norm, 0.0), 1.0, norm)


@operator("MeanVarianceNormalization")
def standardise(x: Value, *, axes: tuple[int, ...] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    return (x - composite.mean(x, axes, keep=True)) / (apply("sqrt", composite.variance(x, axes, keep=True)) + epsilon)


@operator("LRN")
def local_response_norm(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    squares = ops.reshape(x * x, (x.shape[0], 1, x.shape[1], index.product(x.shape[2:])))
    sums = ops.pool(squares, "sum", (size, 1), padding=[((size - 1) // 2, size // 2), (0, 0)])
    return x * composite.power(ops.reshape(sums, x.shape) * (alpha / size) + bias, -beta)
