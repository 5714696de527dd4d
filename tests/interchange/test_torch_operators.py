"""Every PyTorch operator that has a row, against PyTorch, at other sizes than the example's.

A case is a function of x [batch, 6, length] or of an image [batch, 4, height, width]. A family is traced as one model.
"""

import dataclasses
import functools
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from torch_models import Model

from sentei.graph.evaluate import evaluate
from sentei.interchange.torch_in import operators, read_torch


def w(*shape):
    return torch.from_numpy(np.random.default_rng(shape).standard_normal(shape).astype(np.float32))


def whole(x):
    return (x * 4).long()


def wild(x):
    """With NaN, infinities and zeros."""
    return torch.where(x > 1, math.nan, torch.where(x < -1, -math.inf, torch.where(x.abs() < 0.2, 0, x)))


def written(x, key, new):
    y = x.clone()
    y[key] = new
    return y


def spectrum(x, **options):
    return torch.stft(x, 6, 2, 5, torch.hann_window(5), return_complex=True, **options)


def through_a_view(x):
    y = x * 2
    y[:, 1:3].relu_()
    y.transpose(1, 2)[:, 0] += 1
    return y


ELEMENTWISE = {
    "signs": lambda x: (-x, x.abs(), x.sign(), x.square(), +x, x.reciprocal()),
    "roots": lambda x: (x.abs().sqrt(), x.abs().rsqrt(), torch.hypot(x, x + 1)),
    "exponentials": lambda x: (x.exp(), x.expm1(), x.exp2(), x.erf(), torch.logaddexp(x, wild(x))),
    "logarithms": lambda x: (x.log(), x.abs().log1p(), x.log2(), x.log10(), x.logit(0.01)),
    "circular": lambda x: (x.sin(), x.cos(), (x / 3).tan(), x.asin(), x.acos(), (x * 3).atan(), x.atan2(x.flip(1))),
    "hyperbolic": lambda x: (x.sinh(), x.cosh(), x.asinh(), (x + 2).acosh(), (x / 4).atanh()),
    "sums": lambda x: (x + 1, 1 - x, x.sub(w(6, 1), alpha=2), x.add(whole(x), alpha=3), (x > 0) + (x < -1)),
    "products": lambda x: (x * 2, (x > 0) * x, 2 / x, whole(x) / 3, x.addcmul(x, x, value=2), x.addcdiv(x, x + 9)),
    "rounding": lambda x: (x.floor(), x.ceil(), x.trunc(), x.round(), x.round(decimals=1), whole(x).floor()),
    "division": lambda x: (x // 0.75, x % -0.75, x.fmod(0.75), x.div(0.5, rounding_mode="trunc")),
    "whole division": lambda x: (
        whole(x) // -3,
        whole(x) % 3,
        whole(x).fmod(3),
        whole(x).div(3, rounding_mode="trunc"),
    ),
    "powers": lambda x: (x**2, x**-3, x**0.5, x**1.7, 2**x, x**0, x ** whole(x), whole(x) ** 2, whole(x) ** 0.5),
    "bounds": lambda x: (x.clamp(-1, 0.5), x.clip(min=w(6, 1)), x.clamp_min(0), x.clamp_max(0), whole(x).clamp(0.5)),
    "extremes": lambda x: (torch.maximum(x, -x), torch.minimum(x, wild(x)), torch.max(x, x * x), x.lerp(x * x, 0.3)),
    "comparisons": lambda x: (x < 0, x <= x * x, whole(x) == 1, whole(x) != x, whole(x) > 0.5, x >= 1, (x > 0) == 1),
    "logic": lambda x: ((x > 0) & (x < 1), (x > 1) | (x < 0), (x > 0) ^ (x > 1), ~(x > 0), wild(x).logical_not()),
    "oddities": lambda x: (wild(x).isnan(), wild(x).isinf(), wild(x).isfinite(), wild(x).nan_to_num(1, 2, 3)),
    "choices": lambda x: (torch.where(x > 0, 1.0, whole(x)), x.masked_fill(w(6, 1) > 0, -math.inf)),
    "casts": lambda x: (whole(x).bool(), whole(x).int().float(), (x > 0).type_as(x), x.double(), (x > 0).byte()),
    "sizes": lambda x: (x / x.shape[2], x * x.shape[2] ** -0.5, x / math.sqrt(x.shape[1]), x + x.numel()),
    "rectifiers": lambda x: (x.relu(), F.relu6(x * 4), F.leaky_relu(x, 0.2), F.prelu(x, w(6)), F.rrelu(x)),
    "squashes": lambda x: (x.sigmoid(), x.tanh(), F.hardtanh(x, -2, 0.5), F.hardsigmoid(x * 3), F.softsign(x)),
    "gates": lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.mish(x * 9), F.hardswish(x * 3)),
    "units": lambda x: (F.elu(x, 0.5), F.celu(x, 2), F.selu(x), F.glu(x, 1), F.logsigmoid(x), F.softplus(x, 2, 1)),
    "shrinks": lambda x: (F.hardshrink(x), F.softshrink(x), F.tanhshrink(x), F.threshold(x, 0.1, 2)),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(-1), F.softmin(x * 99, 0)),
    "in place": lambda x: (x + 1).mul_(2).relu_().clamp_(max=3).masked_fill_(x > 1, 0),
}
REDUCTIONS = {
    "sum": lambda x: (x.sum(), x.sum((0, 2), keepdim=True), (x > 0).sum(1), whole(x).sum(2, dtype=torch.float32)),
    "mean": lambda x: (x.mean(), x.mean(-1), x.prod(1), x.prod(2), x.logsumexp((1, 2)), wild(x).logsumexp(0)),
    "extremes": lambda x: (x.max(), x.amin((0, 1)), whole(x).max(2), wild(x).min(1, True), (x > 0).amax(1)),
    "positions": lambda x: (x.argmax(), x.argmin(1), whole(x).argmax(-1, keepdim=True), wild(x).argmax(1)),
    "truth": lambda x: ((x > 1).any(), (x > -1).all(1), whole(x).any((0, 2)), whole(x).count_nonzero(2)),
    "spread": lambda x: (x.var(), x.std(1), x.var(2, unbiased=False), x.std(False), torch.std_mean(x, 1, correction=2)),
    "norms": lambda x: (x.norm(), x.norm(1, 2), x.norm(3, 1), torch.linalg.norm(x, math.inf, 1), F.normalize(x)),
    "distances": lambda x: (F.cosine_similarity(x, w(6, 1)), F.pairwise_distance(x, x * x), torch.cdist(x, x + 1)),
    "running sums": lambda x: (x.cumsum(1), x.cumsum(2), (x > 0).cumsum(2), x.diff(), x.diff(2, 1, prepend=x[:, :1])),
    "order": lambda x: (x.topk(3, 1), x.topk(2, 2, largest=False), x.sort(2), x.argsort(1, True), x.median(2)),
    "ties": lambda x: (whole(x).sort(dim=1, stable=True), wild(x).sort(dim=2, stable=True), wild(x).topk(4, 1)[0]),
}
SHAPES = {
    "views": lambda x: (x.view(x.shape[0], 2, -1), x.flatten(1), x.unflatten(1, (-1, 3)), x.reshape(-1).view_as(x)),
    "axes": lambda x: (x.permute(2, 0, 1), x.mT, x[0].T, x[0].t(), x.movedim(0, -1), x[:, None, ..., None].squeeze()),
    "expand": lambda x: (x[:, :1].expand(2, -1, 3, -1), w(6, 1).expand_as(x), torch.broadcast_tensors(x, x[:, :1])),
    "join": lambda x: (torch.cat([x, whole(x), torch.empty(0)], 2), torch.stack([x, -x], -1), torch.hstack([x, x])),
    "split": lambda x: (x.split(4, 1), x.split([1, 5], 1), x.chunk(3, 1), x.unbind(1), x.repeat(1, 1, 2).chunk(2, 2)),
    "reorder": lambda x: (x.flip(0, 2), x.roll(2, 2), x.roll((-1, 8), (2, 1)), x.roll(1)),
    "repeat": lambda x: (x.repeat(2, 1, 2, 3), x.tile(2), x.repeat_interleave(2, 2), x.repeat_interleave(2)),
    "pad": lambda x: [F.pad(x, (2, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")],
    "crop": lambda x: (
        F.pad(x, (-1, 2, 1, -2), value=3),
        F.pad(x > 0, (1, 0), value=True),
        F.pad(x, (0, -x.shape[2] % 4)),
    ),
    "frames": lambda x: (x.unfold(2, 3, 2), x.unfold(1, 2, 2)),
    "slices": lambda x: (x[..., 1:-1], x[:, ::4, ::2], x[..., -3:], x[..., :100], x[..., : x.shape[2] // 2], x[:, 9:]),
    "long slices": lambda x: (x[..., :10], x[..., -10:], w(20)[: x.shape[2]], w(20)[-x.shape[2] :], x.narrow(2, -2, 2)),
    "select": lambda x: (x[-1, 2], x[..., x.shape[2] // 2], x[..., x.shape[2] - 1]),
    "index": lambda x: (x[:, [0, -1, 3]], x[:, w(6) > 0], x[torch.arange(x.shape[0]), :, x[:, 0].argmax(1)]),
    "pairs": lambda x: (x[:, torch.tensor([[1], [2]]), torch.tensor([0, -1])], x.index_select(2, torch.tensor([3, 1]))),
    "gather": lambda x: (x.gather(1, x.argmax(1, True)[..., :2]), x.take_along_dim(x.argmin(2, True)[:1], 2)),
    "triangles": lambda x: (x.tril(), x.triu(2), (x > 0).tril(-1), F.one_hot(x.argmax(1), 6)),
    "new": lambda x: (torch.zeros(x.shape), x.new_ones(x.shape[0], 2), torch.full_like(x, 2), torch.eye(x.shape[2])),
    "counting": lambda x: (
        torch.arange(x.shape[2], 0, -2),
        torch.arange(0.0, x.shape[2]),
    ),
    "grids": lambda x: torch.meshgrid(x[0, 0], w(3), indexing="xy"),
    "rounded sizes": lambda x: (x[..., : math.ceil(x.shape[2] / 2)], x[..., : max(x.shape[2] - 6, 2)], x.shape[2]),
}
WRITES = {
    "slices": lambda x: (written(x, np.s_[:, 1:3], 0), written(x, np.s_[..., 1:], x[..., :-1]), written(x, 0, 1)),
    "steps": lambda x: (written(x, np.s_[:, 1::2], x[:, ::2]), written(x, np.s_[..., ::3], 2), written(x, -1, x[0])),
    "masks": lambda x: (written(x, x > 0, 2), written(x, x[..., 0] > 0, 0), written(x, np.s_[:, w(6) > 0], 1)),
    "indices": lambda x: (written(x, np.s_[:, [4, 1]], x[:, :2]), x.index_add(1, torch.tensor([1, 1]), x[:, 2:4])),
    "scatter into a corner": lambda x: (
        x.scatter(1, x.argmax(1, True)[:1, :, :2], x),
        x.scatter(2, x[:1].argsort(), 3),
    ),
    "scatter": lambda x: (x.scatter(1, x.argmax(1, True), 9), x.scatter_add(2, whole(x).abs() % 3, x)),
    "views": through_a_view,
    "layers after a write": lambda x: F.dropout(F.batch_norm(x, w(6), w(6).exp()), training=False).to(torch.float64),
}
SEQUENCES = {
    "linear": lambda x: (F.linear(x.mT, w(3, 6), w(3)), F.linear(x, x[0]), F.bilinear(x.mT, x.mT, w(2, 6, 6), w(2))),
    "matmul": lambda x: (x @ x.mT, w(3, 6) @ x, w(6) @ x, x[0].mv(x[0, 0]), x[0, 0].dot(x[0, 1]), x[0, 0].outer(w(3))),
    "addmm": lambda x: (torch.addmm(w(3), x[0].T, w(6, 3)), torch.baddbmm(w(6, 6), x, x.mT, beta=2, alpha=0.5)),
    "einsum": lambda x: [
        torch.einsum(each, x, x) for each in ("bct,bdt->bcd", "...t,...s", "bct,bcs->t", "bct,bct->bt")
    ],
    "einsum of weights": lambda x: (torch.einsum("bct,cd,dd->tbd", x, w(6, 3), w(3, 3)), torch.einsum("ijk", x)),
    "embedding": lambda x: F.embedding(whole(x).abs() % 5, w(5, 3)),
    "conv1d": lambda x: (F.conv1d(x, w(4, 3, 3), w(4), 2, 3, 2, 2), F.conv1d(x[0], w(2, 6, 4), padding="same")),
    "conv_transpose1d": lambda x: (
        F.conv_transpose1d(x, w(6, 2, 5), w(6), 3, 4, 2, 3),
        F.conv_transpose1d(x, w(6, 2, 2), None, 4, 0, 1, 1, 3),
        F.conv_transpose1d(x, w(6, 1, 3), padding=2),
    ),
    "pool1d": lambda x: (F.max_pool1d(x, 3, 2, 1, 2, True), F.avg_pool1d(x, 3, 2, 1, True), F.avg_pool1d(x[0], 2)),
    "whole pools": lambda x: (F.max_pool1d(x, x.size(2)), F.avg_pool1d(x, x.size(2)), F.avg_pool2d(x, x.shape[1:])),
    "adaptive1d": lambda x: (F.adaptive_avg_pool1d(x, 3), F.adaptive_max_pool1d(x, 4), F.adaptive_avg_pool1d(x, 13)),
    "norms": lambda x: (F.layer_norm(x.mT, [6], w(6)), F.rms_norm(x.mT, [6], w(6)), F.group_norm(x, 2, w(6), w(6))),
    "statistics": lambda x: (F.instance_norm(x), F.batch_norm(x, None, None, w(6), training=True)),
    "resize1d": lambda x: (F.interpolate(x, scale_factor=1.5), F.interpolate(x, 9, mode="linear", align_corners=True)),
    "attention": lambda x: (
        F.scaled_dot_product_attention(x.mT, x.mT, x.mT, is_causal=True),
        F.scaled_dot_product_attention(x, x, x, w(6, 6).tril(-1) > 0, scale=0.3),
        F.scaled_dot_product_attention(
            x.mT.unflatten(2, (6, 1)).transpose(1, 2), *[x[:, :2, :, None]] * 2, enable_gqa=True
        ),
    ),
}
SPECTRA = {
    "stft": lambda x: (spectrum(x[0]).abs() ** 2, torch.view_as_real(spectrum(x[0, 0], normalized=True, center=False))),
    "both sides": lambda x: (spectrum(x[0], onesided=False, pad_mode="constant").reshape(2, 3, 6, -1)[:, 1:] / 2).imag,
    "factored": lambda x: [torch.view_as_real(torch.fft.rfft(x[:, :, :9], size)) for size in (67, 75, 400)],
    "rfft": lambda x: (torch.fft.rfft(x, dim=1, norm="ortho").real, torch.fft.rfft(x, 9, 1).mT[..., 1:].angle()),
}
IMAGES = {
    "conv2d": lambda x: (
        F.conv2d(x, w(6, 2, 3, 2), w(6), (2, 1), (1, 2), (1, 2), 2),
        F.conv3d(x[:, None], w(2, 1, 2, 2, 2)),
    ),
    "conv_transpose2d": lambda x: (
        F.conv_transpose2d(x, w(4, 3, 3, 4), w(3), 2, 1, (1, 0)),
        F.conv_transpose2d(x, w(4, 1, 2, 3), w(4), (3, 1), groups=4, dilation=2),
    ),
    "max_pool": lambda x: (F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, 3, ceil_mode=True), F.max_pool3d(x, 2)),
    "avg_pool": lambda x: (
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        F.avg_pool2d(x, (2, 3), divisor_override=2),
    ),
    "adaptive": lambda x: (
        F.adaptive_avg_pool2d(x, (3, None)),
        F.adaptive_max_pool2d(x, (1, 4)),
        F.adaptive_avg_pool3d(x, 2),
    ),
    "nearest": lambda x: [F.interpolate(x, (11, 5), mode=mode) for mode in ("nearest", "nearest-exact", "area")],
    "smooth": lambda x: [F.interpolate(x, (11, 5), mode=mode) for mode in ("bilinear", "bicubic")],
    "scaled": lambda x: [F.interpolate(x, scale_factor=(2, 0.75), mode=mode) for mode in ("nearest", "bilinear")],
    "many channels": lambda x: [F.interpolate(x.repeat(1, 2, 1, 1), None, 2, mode) for mode in ("nearest", "bilinear")],
    "corners": lambda x: F.interpolate(x, scale_factor=2, mode="bicubic", align_corners=True),
    "pixels": lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x[..., :6, :4], 2), F.channel_shuffle(x, 2)),
    "patches": lambda x: F.unfold(x, (2, 3), (2, 1), 1, 2),
    "borders": lambda x: (F.pad(x, (1, 2, 2, 0), "reflect"), F.pad(x, (0, 1, 2, 1), "replicate")),
}
# These have no row: PyTorch's own decompositions define them.
DECOMPOSED = {
    "losses": lambda x: (F.mse_loss(x, x * x), F.smooth_l1_loss(x, -x, reduction="none")),
    "others": lambda x: (torch.xlogy(x, x * x), x.sinc(), torch.tensordot(x, w(6, 2), ([1], [0]))),
    "response norm": lambda x: nn.LocalResponseNorm(3)(x),
    "pieces": lambda x: x.tensor_split(2, 1),
}

# name: (cases, the example's shape, the free axes, another shape)
FAMILIES = {
    "elementwise": (ELEMENTWISE, (2, 6, 7), [0, 2], (3, 6, 4)),
    "reductions": (REDUCTIONS, (2, 6, 7), [0, 2], (3, 6, 4)),
    "shapes": (SHAPES, (2, 6, 7), [0, 2], (3, 6, 12)),
    "writes": (WRITES, (2, 6, 7), [0, 2], (3, 6, 12)),
    "sequences": (SEQUENCES, (2, 6, 7), [0, 2], (1, 6, 12)),
    "spectra": (SPECTRA, (2, 6, 11), [0, 2], (1, 6, 16)),
    "images": (IMAGES, (2, 4, 8, 7), [0], (1, 4, 8, 7)),
    "images of any size": (IMAGES, (2, 4, 8, 7), [0, 2, 3], (1, 4, 9, 12)),
    "decomposed": (DECOMPOSED, (2, 6, 7), [0, 2], (3, 6, 4)),
}


def compare(graph, x, expected):
    for got, want in zip(evaluate(graph, [x.numpy()]), tree_leaves(expected), strict=True):
        want = np.asarray(want)
        assert got.shape == want.shape and got.dtype.kind == want.dtype.kind.replace("u", "i")
        np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5)


@functools.cache
def traced(family):
    cases, shape, free, _ = FAMILIES[family]
    return read_torch(Model(lambda m, x: {name: case(x) for name, case in cases.items()}), w(*shape), {0: free})


@pytest.mark.parametrize(("family", "name"), [(family, name) for family in FAMILIES for name in FAMILIES[family][0]])
def test_an_operator_equals_pytorchs(family, name):
    cases, shape, _, other = FAMILIES[family]
    graph = traced(family)
    outputs = {key: graph.outputs[key] for key in tree_leaves(graph.structure["dict"][name])}
    for x in (w(*shape), w(*other)):
        compare(dataclasses.replace(graph, outputs=outputs), x, cases[name](x))


def test_the_manual_lists_every_operator():
    page = (Path(__file__).parents[2] / "docs/operators.md").read_text()
    for family, table in operators.FAMILIES.items():
        (row,) = re.findall(rf"^\| {family} \|(.*)\|$", page, re.MULTILINE)
        assert set(re.findall(r"`(\w+)`", row)) == {name for name in table if not name.startswith("_")}
