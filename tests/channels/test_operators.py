"""One row for each way of coupling channels: the groups found, and a cut of them against the masked model."""

import math

import pytest
import torch
import torch.nn.functional as F
from cut_checks import Net, assert_cuts_exactly, free_units, randomised
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

L, C1, C2, S = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Sequential


def flat(batch, length):
    return (torch.randn(batch, 6),)


def steps(batch, length):
    return (torch.randn(batch, length, 6),)


def signal(batch, length):
    return (torch.randn(batch, 3, length + 4),)


def image(batch, length):
    return (torch.randn(batch, 3, 8, 8),)


def volume(batch, length):
    return (torch.randn(batch, 3, 4, 4, length),)


def tokens(batch, length):
    return (torch.randint(20, (batch, length)),)


def between(function, inputs=flat, width=12, out=None, **parts):
    """`function` between two linear layers."""
    return Net(lambda m, x: m.z(function(m, m.a(x))), a=L(6, width), z=L(out or width, 4), **parts), inputs


def convolved(function, out=8, **parts):
    """`function` between two convolutions."""
    return Net(lambda m, x: m.z(function(m, m.a(x))), a=C2(3, 8, 3, padding=1), z=C2(out, 2, 1), **parts), image


def recurrent(function, layer, out, **parts):
    return Net(lambda m, x: m.z(function(m, x)), r=layer, z=L(out, 4), **parts), steps


def write_steps(m, h):
    out = torch.zeros(h.size(0), h.size(1), 12)
    for t in range(h.size(1)):
        out[:, t] = h[:, t].tanh()
    return out


def handwritten_lstm(m, x):
    h = c = x.new_zeros(len(x), 8)
    for step in x.unbind(1):
        i, f, g, o = (m.r(step) + m.u(h)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
    return h


def sliced_gru(m, x):
    h = torch.zeros(len(x), 8)
    for t in range(x.size(1)):
        a, b = m.r(x[:, t]), m.u(h)
        r, z = torch.sigmoid(a[:, :8] + b[:, :8]), torch.sigmoid(a[:, 8:16] + b[:, 8:16])
        h = (1 - z) * torch.tanh(a[:, 16:] + r * b[:, 16:]) + z * h
    return h


def cell_loop(m, x):
    h = None
    for step in x.unbind(1):
        h = m.r(step, h)
    return h


def packed(m, x):
    lengths = (torch.arange(len(x)) % x.size(1)) + 1
    out, (h, _) = m.r(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return pad_packed_sequence(out, batch_first=True)[0].sum(1) + torch.cat([h[-2], h[-1]], 1)


def heads(t, count=4):
    return t.view(t.size(0), t.size(1), count, -1).transpose(1, 2)


def fused_qkv(m, x):
    batch, length, _ = x.shape
    q, k, v = m.r(x).reshape(batch, length, 3, 4, 5).permute(2, 0, 3, 1, 4).unbind(0)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(batch, length, 20)


def heads_in_batch(m, x):
    batch, length, _ = x.shape
    q, k, v = (heads(t).reshape(batch * 4, length, 5) for t in m.r(x).split(20, dim=2))
    mixed = torch.bmm(torch.bmm(q, k.transpose(1, 2)).softmax(-1), v)
    return mixed.view(batch, 4, length, 5).transpose(1, 2).flatten(2)


def einsum_heads(m, x):
    q, k, v = (t.unflatten(-1, (4, 5)) for t in m.r(x).chunk(3, -1))
    weights = torch.einsum("bihd,bjhd->bhij", q, k).div(math.sqrt(5)).softmax(-1)
    return torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2)


def grouped_queries(m, x):
    q, k, v = heads(m.r(x), 8), heads(m.k(x)), heads(m.v(x))
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2)


def shuffle(m, h):
    batch, channels, height, width = h.shape
    return h.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(batch, channels, height, width)


def message_passing(m, h):
    source, target = torch.arange(len(h)), torch.arange(len(h)).roll(1)
    summed = torch.zeros_like(h).index_add_(0, target, h[source])
    return summed.scatter_add(0, source[:, None].expand(-1, h.size(1)), h)


def last_valid(m, h):
    index = (torch.arange(len(h)) % h.size(1)).view(-1, 1, 1).expand(-1, 1, 12)
    return h.gather(1, index).squeeze(1) + h[torch.arange(len(h)), -1]


def mixer(m, h):
    h = h.flatten(2)
    return (h + m.c(m.b(h).relu())).unflatten(2, (8, 8))


def pruned(layer):
    return prune.random_unstructured(layer, "weight", 0.2)


def attending(layer, **options):
    return between(lambda m, h: m.t(h, h, h, **options)[0], steps, t=layer)


def with_weight(wrap):
    """Layers with a computed weight cannot be deep-copied by the test's own `Net`, so they are wrapped in place."""
    return S(L(6, 12), nn.ReLU(), wrap(L(12, 10)), nn.ReLU(), L(10, 4)), flat


A12 = {"a": 12}
A8 = {"a": 8}
CASES = {
    # Layers.
    "conv1d": (lambda: (S(C1(3, 8, 3, stride=2), nn.PReLU(8), C1(8, 2, 3, padding="same")), signal), {"0": 8}),
    "conv3d": (lambda: (S(nn.Conv3d(3, 8, 2), nn.BatchNorm3d(8), nn.Conv3d(8, 2, 1)), volume), {"0": 8}),
    "reflect_padding": (
        lambda: convolved(lambda m, h: m.b(h), b=C2(8, 8, 3, 1, 1, padding_mode="reflect")),
        {**A8, "b": 8},
    ),
    "grouped": (lambda: convolved(lambda m, h: m.b(h), 12, b=C2(8, 12, 3, groups=2)), {"a": 4, "b": 6}),
    "depthwise_doubling": (lambda: convolved(lambda m, h: m.b(h), 16, b=C2(8, 16, 3, groups=8)), A8),
    "depthwise_functional": (lambda: convolved(lambda m, h: F.conv2d(h, m.w, groups=8), w=torch.randn(8, 1, 3, 3)), A8),
    "transposed_grouped": (
        lambda: convolved(lambda m, h: m.b(h), 6, b=nn.ConvTranspose2d(8, 6, 2, 2, groups=2)),
        {"a": 4, "b": 3},
    ),
    "transposed_depthwise": (lambda: convolved(lambda m, h: m.b(h), b=nn.ConvTranspose2d(8, 8, 2, 2, groups=8)), A8),
    "bilinear": (lambda: between(lambda m, h: m.b(h, h.tanh()), out=7, b=nn.Bilinear(12, 12, 7)), {**A12, "b": 7}),
    "embedding": (lambda: (S(nn.Embedding(20, 8, padding_idx=0), L(8, 4)), tokens), {"0": 8}),
    "embedding_bag": (lambda: (S(nn.EmbeddingBag(20, 8), L(8, 4)), tokens), {"0": 8}),
    "called_twice": (lambda: between(lambda m, h: m.b(m.b(h).relu()), b=L(12, 12)), A12),
    "tied_transpose": (lambda: (Net(lambda m, x: F.linear(m.a(x).relu(), m.a.weight.t()), a=L(6, 12)), flat), A12),
    "raw_addmm": (
        lambda: between(lambda m, h: torch.addmm(m.b, h, m.w), out=7, w=torch.randn(12, 7), b=torch.randn(7)),
        {**A12, "w": 7},
    ),
    "raw_einsum": (
        lambda: between(lambda m, h: torch.einsum("...i,oi", h, m.w), steps, out=7, w=torch.randn(7, 12)),
        {**A12, "w": 7},
    ),
    "weight_norm": (lambda: with_weight(parametrizations.weight_norm), {"0": 12, "2": 10}),
    "weight_norm_hook": (lambda: with_weight(nn.utils.weight_norm), {"0": 12, "2": 10}),
    "weight_mask": (lambda: with_weight(pruned), {"0": 12, "2": 10}),
    # Norms.
    "instance_norm": (lambda: convolved(lambda m, h: m.n(h), n=nn.InstanceNorm2d(8)), A8),
    "instance_norm_tracked": (
        lambda: convolved(lambda m, h: m.n(h), n=nn.InstanceNorm2d(8, affine=True, track_running_stats=True)),
        A8,
    ),
    "group_norm": (lambda: convolved(lambda m, h: m.n(h), n=nn.GroupNorm(4, 8)), {"a": 4}),
    "group_norm_functional": (lambda: convolved(lambda m, h: F.group_norm(h, 4)), {"a": 4}),
    "batch_norm_bare": (
        lambda: convolved(lambda m, h: m.n(h), n=nn.BatchNorm2d(8, affine=False, track_running_stats=False)),
        A8,
    ),
    "layer_norm_over_space": (lambda: convolved(lambda m, h: m.n(h), n=nn.LayerNorm((8, 8))), A8),
    # Element by element.
    "scale_and_shift": (
        lambda: convolved(lambda m, h: h * m.g + m.s[:, None, None], g=torch.randn(1, 8, 1, 1), s=torch.randn(8)),
        A8,
    ),
    "positions": (lambda: between(lambda m, h: h + m.p[:, : h.size(1)], steps, p=torch.randn(1, 20, 12)), A12),
    "class_token": (
        lambda: between(lambda m, h: torch.cat([m.c.expand(len(h), -1, -1), h], 1), steps, c=torch.randn(1, 1, 12)),
        A12,
    ),
    "where": (lambda: between(lambda m, h: torch.where(h > 0, h, 0.1 * h).masked_fill(h > 9, 0)), A12),
    "broadcast": (lambda: between(lambda m, h: sum(torch.broadcast_tensors(h, m.s)), s=torch.randn(12)), A12),
    "glu": (lambda: between(lambda m, h: F.glu(h), out=6), {"a": 6}),
    "swiglu": (lambda: between(lambda m, h: F.silu(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1], out=6), {"a": 6}),
    # Shapes.
    "split_sizes": (lambda: between(lambda m, h: torch.cat(h.split([4, 8], 1)[::-1], 1)), {"a": 4, "a part 2": 8}),
    "split_size": (lambda: between(lambda m, h: sum(h.split(4, dim=1)), out=4), {"a": 4}),
    "slices": (lambda: between(lambda m, h: torch.cat([h[:, 5:], h[..., :5].relu()], 1)), {"a": 5, "a part 2": 7}),
    "narrow": (lambda: between(lambda m, h: h.narrow(1, 0, 6) * h.narrow(1, 6, 6), out=6), {"a": 6}),
    "interleaved": (lambda: between(lambda m, h: h[:, 0::2] - h[:, 1::2], out=6), {"a": 6}),
    "concat_input": (lambda: (Net(lambda m, x: m.z(torch.cat([x, m.a(x)], 1)), a=L(6, 12), z=L(18, 4)), flat), A12),
    "stack": (lambda: between(lambda m, h: torch.stack([h, m.b(h)], 2).amax(2), b=L(12, 12)), A12),
    "maxout": (lambda: between(lambda m, h: h.view(-1, 6, 2).max(2)[0], out=6), {"a": 6}),
    "to_image": (lambda: (S(L(6, 32), nn.Unflatten(1, (8, 2, 2)), nn.ConvTranspose2d(8, 2, 2)), flat), {"0": 8}),
    "channels_last_flatten": (
        lambda: (Net(lambda m, x: m.z(m.a(x).permute(0, 2, 3, 1).reshape(-1, 288)), a=C2(3, 8, 3), z=L(288, 4)), image),
        A8,
    ),
    "shuffle_by_hand": (lambda: convolved(shuffle), {"a": 4}),
    "shuffle": (lambda: convolved(lambda m, h: F.channel_shuffle(h, 2)), {"a": 4}),
    "pixel_shuffle": (lambda: convolved(lambda m, h: F.pixel_shuffle(m.b(h), 2), 4, b=C2(8, 16, 1)), {**A8, "b": 4}),
    "pixel_unshuffle": (lambda: convolved(lambda m, h: F.pixel_unshuffle(h, 2), 32), A8),
    "pool_and_upsample": (
        lambda: convolved(lambda m, h: F.interpolate(F.avg_pool2d(h, 3, 2, 1), scale_factor=2, mode="bilinear")),
        A8,
    ),
    "unpool": (lambda: convolved(lambda m, h: F.max_unpool2d(*F.max_pool2d(h, 2, return_indices=True), 2)), A8),
    "pad_flip_roll": (lambda: convolved(lambda m, h: F.pad(h, (1, 1)).flip(2, 3).roll(1, 2).cumsum(3)), A8),
    "patches": (lambda: convolved(lambda m, h: F.unfold(h, 2)[..., None], 32), A8),
    "token_mixing": (lambda: convolved(mixer, b=L(64, 10), c=L(10, 64)), {**A8, "b": 10}),
    "preallocated": (lambda: between(write_steps, steps), A12),
    "gather": (lambda: between(last_valid, steps), A12),
    "message_passing": (lambda: between(message_passing), A12),
    # Attention.
    "attention_pooling": (
        lambda: between(lambda m, h: (m.c(m.b(h).tanh()).softmax(1) * h).sum(1), steps, b=L(12, 7), c=L(7, 1)),
        {**A12, "b": 7},
    ),
    "fused_qkv": (lambda: recurrent(fused_qkv, L(6, 60), 20), {"r": 4}),
    "heads_in_batch": (lambda: recurrent(heads_in_batch, L(6, 60), 20), {"r": 4}),
    "einsum_heads": (lambda: recurrent(einsum_heads, L(6, 60), 20), {"r": 4}),
    "grouped_queries": (lambda: recurrent(grouped_queries, L(6, 24), 24, k=L(6, 12), v=L(6, 12)), {"r": 4}),
    "multihead": (
        lambda: attending(nn.MultiheadAttention(12, 4, batch_first=True)),
        {**A12, "t heads": 4, "t.out_proj": 12},
    ),
    "multihead_extras": (
        lambda: attending(nn.MultiheadAttention(12, 4, add_bias_kv=True, add_zero_attn=True)),
        {**A12, "t heads": 4, "t.out_proj": 12},
    ),
    "cross_attention": (
        lambda: recurrent(
            lambda m, x: m.t(m.r(x), x, x)[0], L(6, 12), 12, t=nn.MultiheadAttention(12, 3, kdim=6, vdim=6)
        ),
        {"r": 12, "t heads": 3, "t.out_proj": 12},
    ),
    # Recurrent layers.
    "rnn": (
        lambda: recurrent(lambda m, x: m.r(x)[0], nn.RNN(6, 8, 2, nonlinearity="relu"), 8),
        {"r layer 0": 8, "r layer 1": 8},
    ),
    "gru_final_state": (
        lambda: recurrent(lambda m, x: m.r(x)[1][-1], nn.GRU(6, 8, 3, batch_first=True), 8),
        {f"r layer {i}": 8 for i in range(3)},
    ),
    "state_subscripts": (
        lambda: recurrent(
            lambda m, x: torch.cat([(h := m.r(x)[1])[0, :, :], h[1, ...]], 1), nn.GRU(6, 8, bidirectional=True), 16
        ),
        {"r": 8, "r reverse": 8},
    ),
    "last_layer_state": (
        lambda: recurrent(lambda m, x: m.r(x)[1][-2:].mean(0), nn.GRU(6, 8, 2, bidirectional=True), 8),
        {"r layer 0": 8, "r layer 0 reverse": 8, "r layer 1": 8},
    ),
    "state_as_a_whole": (
        lambda: recurrent(lambda m, x: m.r(x)[1].transpose(0, 1).flatten(1), nn.GRU(6, 8, 2, bias=False), 16),
        {"r layer 0": 8},
    ),
    "projected": (
        lambda: recurrent(lambda m, x: m.r(x)[0], nn.LSTM(6, 8, 2, proj_size=5), 5),
        {"r layer 0": 8, "r layer 0 projection": 5, "r layer 1": 8, "r layer 1 projection": 5},
    ),
    "packed": (lambda: recurrent(packed, nn.LSTM(6, 8, bidirectional=True), 16), {"r": 8, "r reverse": 8}),
    "unbatched": (lambda: recurrent(lambda m, x: m.r(x[0])[0], nn.LSTM(6, 8, 2), 8), {"r layer 0": 8, "r layer 1": 8}),
    "zero_state": (
        lambda: recurrent(lambda m, x: m.r(x, torch.zeros(2, x.size(1), 8))[0], nn.GRU(6, 8, 2), 8),
        {"r layer 0": 8, "r layer 1": 8},
    ),
    "learned_state": (
        lambda: recurrent(lambda m, x: m.r(x, m.h.repeat(1, x.size(1), 1))[0], nn.GRU(6, 8), 8, h=torch.randn(1, 1, 8)),
        {"r": 8},
    ),
    "seq2seq": (
        lambda: recurrent(lambda m, x: m.d(x, m.r(x)[1])[0], nn.LSTM(6, 8, 2), 8, d=nn.LSTM(6, 8, 2)),
        {"r layer 0": 8, "r layer 1": 8},
    ),
    "gru_cell": (lambda: recurrent(cell_loop, nn.GRUCell(6, 8), 8), {"r": 8}),
    "rnn_cell": (lambda: recurrent(cell_loop, nn.RNNCell(6, 8, bias=False), 8), {"r": 8}),
    "handwritten_lstm": (lambda: recurrent(handwritten_lstm, L(6, 32), 8, u=L(8, 32)), {"r": 8}),
    "handwritten_gru": (lambda: recurrent(sliced_gru, L(6, 24), 8, u=L(8, 24)), {"r": 8}),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated", "ignore:LSTM with projections")
@pytest.mark.parametrize("name", CASES)
def test_cut_equals_masked(name):
    torch.manual_seed(0)
    build, expected = CASES[name]
    model, inputs = build()
    coupling = assert_cuts_exactly(randomised(model), inputs(3, 7), inputs(5, 9))
    assert free_units(coupling) == expected
