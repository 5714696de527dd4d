"""The drop-in layers against torch's own, with the removed units zeroed."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from sentei.channels import recurrent
from sentei.channels.rebuild import sync
from sentei.channels.subclasses import vary

LAYERS = {
    "lstm": lambda **k: nn.LSTM(3, 8, 2, **k),
    "projected": lambda **k: nn.LSTM(3, 8, 2, proj_size=5, **k),
    "gru": lambda **k: nn.GRU(3, 8, 2, **k),
    "rnn": lambda **k: nn.RNN(3, 8, 2, **k),
    "relu": lambda **k: nn.RNN(3, 8, 2, nonlinearity="relu", **k),
}
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:The PyTorch API of nested")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@torch.no_grad()
def narrowed(layer, units, outputs):
    """Zero all but the first units of each direction in `layer`; return the cut copy and the outputs that it keeps."""
    small, directions, size = copy.deepcopy(layer), 1 + layer.bidirectional, layer.proj_size or 8
    columns = torch.arange(3)
    for k, (big, cut) in enumerate(zip(recurrent.weights_of(layer), recurrent.weights_of(small), strict=True)):
        rows = torch.arange(len(big.ih)) % 8 < units[k]
        for name, tensor in cut._asdict().items():
            if tensor is not None and name != "hr":
                getattr(big, name)[~rows] = 0
                tensor.data = tensor[rows]
        cut.ih.data, cut.hh.data = cut.ih[:, columns], cut.hh[:, : outputs[k]].clone()
        if cut.hr is not None:
            big.hr[outputs[k] :] = 0
            cut.hr.data = cut.hr[: outputs[k], : units[k]].clone()
        if (k + 1) % directions == 0:
            columns = torch.cat([torch.arange(outputs[k + 1 - directions + d]) + d * size for d in range(directions)])
    sync(small)
    return small, columns


@pytest.mark.parametrize("form", ["batch_first", "packed", "unbatched"])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_unequal_widths_match_the_masked_layer(name, bidirectional, form):
    layer = LAYERS[name](bidirectional=bidirectional, batch_first=True, bias=form != "unbatched")
    units = [4, 6, 3, 5][: 2 + 2 * bidirectional]
    outputs = [4, 2, 3, 1][: len(units)] if name == "projected" else units
    small, columns = narrowed(layer, units, outputs)
    assert isinstance(small, type(layer)) and type(small) is not type(layer)

    x, sizes = torch.randn(4, 6, 3), [(outputs, layer.proj_size or 8), (units, 8)][: 1 + isinstance(layer, nn.LSTM)]
    states = [torch.randn(len(w), 4, n) * (torch.arange(n) < torch.tensor(w)[:, None, None]) for w, n in sizes]
    if form == "packed":
        x = pack_padded_sequence(x, [2, 6, 1, 4], batch_first=True, enforce_sorted=False)
    if form == "unbatched":
        x, states = x[0], [state[:, 0] for state in states]
    cut_states = [state[..., : max(w)] for state, (w, _) in zip(states, sizes, strict=True)]
    want, want_last = layer(x, tuple(states) if len(states) == 2 else states[0])
    got, got_last = small(x, tuple(cut_states) if len(states) == 2 else cut_states[0])
    if form == "packed":
        want, got = pad_packed_sequence(want)[0], pad_packed_sequence(got)[0]
    assert_close(got, want[..., columns])
    for a, b in zip(tree_leaves(got_last), tree_leaves(want_last), strict=True):
        assert_close(a, b[..., : a.shape[-1]])
    got.sum().backward()
    assert all(p.grad.abs().sum() > 0 for p in small.parameters())


def test_equal_widths_stay_torchs_own_layer():
    small, _ = narrowed(nn.LSTM(3, 8, 2), [4, 4], [4, 4])
    assert type(small) is nn.LSTM and small.hidden_size == 4


def test_wrong_sizes_are_refused():
    small, _ = narrowed(nn.GRU(3, 8, 2), [4, 6], [4, 6])
    with pytest.raises(RuntimeError, match="h_0"):
        small(torch.randn(5, 2, 3), torch.zeros(2, 2, 8))
    with pytest.raises(RuntimeError, match="input_size"):
        small(torch.randn(5, 2, 4))


@pytest.mark.parametrize("name", LAYERS)
def test_the_stepping_loop_matches_torch_when_its_gates_are_smooth(name, monkeypatch):
    layer = LAYERS[name](bidirectional=True)
    x = pack_padded_sequence(torch.randn(6, 4, 3), [2, 6, 1, 4], enforce_sorted=False)
    want = layer(x)
    monkeypatch.setattr(F, "hardsigmoid", torch.sigmoid)
    monkeypatch.setattr(F, "hardtanh", torch.tanh)
    recurrent.set_hard_gates(layer, True)
    assert_close(layer(x), want)


def test_hard_gates_follow_the_formula():
    cell, x, h, c = nn.LSTMCell(3, 4), 9 * torch.randn(5, 3), torch.randn(5, 4), torch.randn(5, 4)
    i, f, g, o = (x @ cell.weight_ih.T + h @ cell.weight_hh.T + cell.bias_ih + cell.bias_hh).chunk(4, 1)
    i, f, o = ((gate / 6 + 0.5).clamp(0, 1) for gate in (i, f, o))
    new_c = f * c + i * g.clamp(-1, 1)
    recurrent.set_hard_gates(cell, True)
    assert_close(cell(x, (h, c)), (o * new_c.clamp(-1, 1), new_c))
    recurrent.set_hard_gates(cell, False)
    assert type(cell) is nn.LSTMCell


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "RNNCell"])
def test_cells_match_torch(name):
    cell, x = getattr(nn, name)(3, 4), torch.randn(5, 3)
    ours = copy.deepcopy(cell)
    vary(ours, drop_in=getattr(recurrent, name))
    assert_close(ours(x, ours(x)), cell(x, cell(x)))
    assert_close(ours(x[0], ours(x[0])), cell(x[0], cell(x[0])))


class LastStep(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0][-1]


@pytest.mark.parametrize("hard", [False, True])
def test_a_users_subclass_copies_converts_compiles_and_exports(hard):
    small, _ = narrowed(LastStep(3, 8, 2), [4, 6], [4, 6])
    recurrent.set_hard_gates(small, hard)
    x = torch.randn(3, 2, 3)
    want = small(x)
    assert want.shape == (2, 6) and isinstance(small, LastStep)
    assert_close(pickle.loads(pickle.dumps(small))(x), want)
    assert_close(copy.deepcopy(small).double()(x.double()).float(), want)
    assert_close(torch.compile(small, backend="aot_eager")(x), want)
    assert_close(torch.export.export(small, (x,)).module()(x), want)


@torch.no_grad()
def drop_heads(big, small, heads):
    keep = torch.isin(torch.arange(16) // 4, torch.tensor(heads))
    big.out_proj.weight[:, ~keep] = 0
    for name, tensor in small.named_parameters():
        if name in ("out_proj.weight", "bias_k", "bias_v"):
            tensor.data = tensor[..., keep]
        elif name != "out_proj.bias":
            tensor.data = tensor[keep.repeat(len(tensor) // 16)]
    sync(small)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"batch_first": True, "bias": False}, {"kdim": 5, "vdim": 7}, {"add_bias_kv": True, "add_zero_attn": True}],
)
def test_fewer_heads_match_the_masked_attention(options, need_weights):
    big = nn.MultiheadAttention(16, 4, **options)
    small = copy.deepcopy(big)
    drop_heads(big, small, [0, 2, 3])
    inputs = [torch.randn(5, 5, width) for width in (16, big.kdim, big.vdim)]
    padding, causal = torch.arange(5) > torch.arange(5)[:, None].flip(0), torch.ones(5, 5).triu(1).bool()
    for args, masks in [
        (inputs, {}),
        (inputs, {"key_padding_mask": padding, "attn_mask": causal}),
        (inputs, {"attn_mask": causal, "is_causal": True}),
        ([x[0] for x in inputs], {"key_padding_mask": padding[2]}),
    ]:
        want, got = (m(*args, need_weights=need_weights, average_attn_weights=False, **masks) for m in (big, small))
        assert_close(got[0], want[0])
        if need_weights:
            assert_close(got[1], want[1][..., [0, 2, 3], :, :])


@torch.no_grad()
def test_fewer_heads_inside_the_encoders_fast_paths():
    big = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 8, batch_first=True), 3).eval()
    small = copy.deepcopy(big)
    drop_heads(big.layers[0].self_attn, small.layers[0].self_attn, [1, 2])
    drop_heads(big.layers[2].self_attn, small.layers[2].self_attn, [3])
    x, padding = torch.randn(3, 6, 16), torch.arange(6) >= torch.tensor([[6], [2], [4]])
    assert_close(small(x), big(x))
    assert_close(small(x, src_key_padding_mask=padding), big(x, src_key_padding_mask=padding))
    assert_close(torch.compile(small, backend="eager", fullgraph=True)(x), big(x))
    assert_close(torch.export.export(small, (x,)).module()(x), big(x))
