"""Whole PyTorch models: the zoo, cut and edited models, recurrent layers, and how inputs and sizes are read."""

import dataclasses
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import zoo
from dead_channels import with_dead_channels
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves
from torch_models import Model

import sentei
from sentei import SenteiError, UnsupportedError
from sentei.channels.recurrent import set_hard_gates
from sentei.graph.evaluate import evaluate
from sentei.interchange.torch_in import read_torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@torch.no_grad()
def check(graph, model, *inputs):
    got = evaluate(graph, [x.numpy() for x in tree_leaves(inputs)])
    for a, b in zip(got, tree_leaves(model(*inputs)), strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, atol=1e-5)


def shapes(graph):
    return {name: str(list(x.shape)) for name, x in graph.inputs.items()}


@pytest.mark.parametrize("name", zoo.ZOO)
def test_the_zoo_compiles_from_the_smallest_example(name):
    model, inputs = with_dead_channels(name)
    looped = name == "lstmcell_loop"
    net = sentei.compile(model, zoo.make_inputs(name, 1, 7 if looped else 1))
    free = [{axis for axis, size in enumerate(x.shape) if not isinstance(size, int)} for x in net.graph.inputs.values()]
    assert free == ([{0}] if looped else [set(axes) for axes in zoo.DYN[name]])
    for each in (inputs, zoo.make_inputs(name, 1, 7 if looped else 1)):
        for a, b in zip(tree_leaves(net(*each)), tree_leaves(model(*each)), strict=True):
            np.testing.assert_allclose(a, b.detach(), atol=1e-5)


@pytest.mark.parametrize("name", ["lenet_hardcoded", "lstm_h0_2layer", "lstm_packed", "transformer_encoder"])
def test_cut_and_edited_models_are_read_with_their_rules(name):
    model, inputs = with_dead_channels(name)
    model = sentei.adapt(sentei.prune(model, inputs), inputs)
    check(read_torch(model, inputs), model, *zoo.make_inputs(name, 2, 4))


def test_the_model_is_read_in_eval_mode_and_left_alone():
    model, (x,) = zoo.ZOO["dropout_training"]()
    before, seed = {name: tensor.clone() for name, tensor in model.state_dict().items()}, torch.get_rng_state()
    graph = read_torch(nn.DataParallel(model), x)
    assert model.training and model.bn.training and torch.equal(seed, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), before)
    expected = model.eval()(x).detach()
    model.fc.weight.data.zero_()
    np.testing.assert_allclose(evaluate(graph, [x.numpy()])[0], expected, atol=1e-6)
    assert {"a", "bn", "fc"} <= {node.layer for node in graph.nodes}


def hard(layer):
    set_hard_gates(layer, True)
    return layer


LAYERS = {
    "projected": lambda: nn.LSTM(6, 5, 2, proj_size=3, bidirectional=True),
    "gru": lambda: nn.GRU(6, 5, 2, bias=False, batch_first=True),
    "relu": lambda: nn.RNN(6, 5, nonlinearity="relu", bidirectional=True),
    "hard": lambda: hard(nn.GRU(6, 5, bidirectional=True)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_recurrent_layers_with_a_given_state(name):
    layer = LAYERS[name]()
    (_, small), (_, large) = layer(torch.randn(1, 1, 6)), layer(torch.randn(4, 4, 6))
    graph = read_torch(layer, (torch.randn(1, 1, 6), small))
    check(graph, layer, torch.randn(4, 4, 6), torch.utils._pytree.tree_map(torch.Tensor.detach, large))
    check(read_torch(layer, torch.randn(3, 6)), layer, torch.randn(5, 6))  # no batch axis


def stacked_cells(m, x):
    low = high = None
    outputs = []
    for step in x.unbind(1):
        low = m.a(step, low)
        high = m.b(low[0], high)
        outputs.append(high)
    return torch.stack(outputs, 1), low


def test_a_loop_over_cells_becomes_layers_and_fixes_the_length():
    model, x = Model(stacked_cells, a=nn.LSTMCell(6, 5), b=nn.GRUCell(5, 4)), torch.randn(2, 7, 6)
    graph = read_torch(model, x)
    check(graph, model, torch.randn(3, 7, 6))
    assert [node.layer for node in graph.nodes if node.op in ("recurrent", "concat")] == ["a", "b"]
    with pytest.raises(SenteiError, match=r"takes \[batch, 7, 6\]"):
        check(graph, model, torch.randn(3, 8, 6))
    with pytest.raises(UnsupportedError, match=r"axis 1 of input 'x_0' cannot be free.*Python loop"):
        read_torch(model, x, {0: [0, 1]})


def packed(m, tokens, lengths):
    sequence = pack_padded_sequence(tokens, lengths, batch_first=True, enforce_sorted=False)
    y, state = m.rnn(PackedSequence(m.words(sequence.data).tanh(), *sequence[1:]))
    return state, pad_packed_sequence(y, padding_value=-1, total_length=tokens.shape[1] if m.total else None)


@pytest.mark.parametrize("total", [False, True])
def test_packed_sequences(total):
    rnn = hard(nn.GRU(3, 4)) if total else nn.LSTM(3, 4, 2, bidirectional=True)
    model = Model(packed, words=nn.Embedding(9, 3), rnn=rnn, total=total)
    graph = read_torch(model, (torch.randint(9, (2, 4)), torch.tensor([2, 4])))
    tokens = torch.randint(9, (3, 6))
    check(graph, model, tokens, torch.tensor([3, 6, 1]))
    if total:
        check(graph, model, tokens, torch.tensor([3, 4, 1]))
    else:
        with pytest.raises(SenteiError, match="would shorten the batch"):
            check(graph, model, tokens, torch.tensor([3, 4, 1]))


def test_a_sum_over_unpacked_steps_takes_any_padding():
    model, inputs = zoo.ZOO["lstm_packed"]()
    check(read_torch(model, inputs), model, inputs[0], torch.tensor([2, 5, 1]))


def test_a_transformer_with_masks():
    def forward(m, x, memory, padding):
        causal = nn.Transformer.generate_square_subsequent_mask(x.size(1))
        return m.decoder(x, memory, causal, memory_key_padding_mask=padding), m.mix(x, memory, memory)

    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 8, batch_first=True, norm_first=True), 1)
    model = Model(forward, decoder=decoder, mix=nn.MultiheadAttention(8, 2, add_bias_kv=True, batch_first=True))
    graph = read_torch(model, (torch.randn(2, 3, 8), torch.randn(2, 4, 8), torch.zeros(2, 4, dtype=torch.bool)))
    check(graph, model, torch.randn(3, 5, 8), torch.randn(3, 2, 8), torch.tensor([[0, 1], [0, 0], [1, 0]]).bool())


@dataclasses.dataclass
class Answer:
    x: torch.Tensor
    rest: list


class Arguments(nn.Module):
    def forward(self, x, state, gain=1.0, *, bias=None, **extras):
        y = x * gain + state[0] - state[1] + (0 if bias is None else bias) + sum(extras.values())
        return Answer(y, [None, {"sum": y.sum(1)}])


def test_names_constants_and_structure():
    x, a, b = torch.randn(3, 2, 4).unbind()
    example = {"x": x.numpy().astype(np.float64), "state": (a, b), "gain": 2, "noise": a}
    graph = read_torch(Arguments(), example, {"x": {0: "rows"}}, {"bias": torch.ones(4), "state_1": b[0]})
    assert shapes(graph) == dict.fromkeys(["x", "state_0", "noise"], "[rows, 4]") and graph.example == {"rows": 2}
    assert graph.structure == {"dict": {"x": "x_", "rest": {"list": [None, {"dict": {"sum": "rest_1_sum"}}]}}}
    np.testing.assert_allclose(evaluate(graph, [x.numpy()] * 3)[0], 4 * x - b[0] + 1, atol=1e-6)


class OldHabits(nn.Module):
    table = None

    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(3, 2, batch_first=True)

    def forward(self, x):
        if self.table is None or len(self.table) < x.size(1):
            self.table = torch.arange(x.size(1))[:, None] / 9
        h = next(self.parameters()).data.new(1, len(x), 2).zero_()
        lengths = (x.data[..., 0] > -math.inf).sum(1).tolist()
        return self.rnn(pack_padded_sequence(x + self.table[: x.size(1)], lengths, True), h)[1].view(len(x), -1)


GUESSES = {
    "old habits": (OldHabits(), (2, 4, 3), "[batch, length, 3]"),
    "flattened to a number": (Model(lambda m, x: m.a(x.view(-1, 12)), a=nn.Linear(12, 2)), (2, 3, 4), "[batch, 3, 4]"),
    "pooled and flattened": (
        nn.Sequential(nn.Conv1d(1, 2, 3), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(8, 2)),
        (1, 1, 11),
        "[batch, 1, 11]",
    ),
    "pooled over time": (
        Model(lambda m, x: F.avg_pool1d(y := F.max_pool1d(m.a(x), 2), y.size(2)), a=nn.Conv1d(1, 2, 3)),
        (1, 1, 11),
        "[batch, 1, length]",
    ),
    "one at a time": (Model(lambda m, x: x.squeeze(0).t() @ m.w, w=torch.randn(3, 2)), (1, 3, 4), "[1, 3, length]"),
    "a branch for one": (Model(lambda m, x: x + 1 if x.size(0) == 1 else x), (1, 3), "[1, length]"),
    "a size in NumPy": (Model(lambda m, x: x / np.sqrt(int(x.size(1)))), (2, 3), "[batch, 3]"),
    "a derived size as a number": (Model(lambda m, x: x * int(x.size(1) // 2)), (2, 6), "[batch, 6]"),
    "a size as a float": (Model(lambda m, x: x * math.log(x.size(1))), (2, 6), "[batch, 6]"),
    "time first": (nn.GRU(3, 2), (4, 2, 3), "[length, batch, 3]"),
}


@pytest.mark.parametrize("name", GUESSES)
def test_which_axes_stay_free(name):
    model, shape, expected = GUESSES[name]
    graph = read_torch(model, torch.randn(shape))
    assert list(shapes(graph).values()) == [expected]
    other = [size if isinstance(size, int) else 9 for size in next(iter(graph.inputs.values())).shape]
    check(graph, model, torch.randn(shape))
    check(graph, model, torch.randn(other))


def test_a_branch_on_a_size_is_never_taken_wrongly():
    def forward(m, x):
        y = x.cumsum(1) if x.size(1) > 1 else x  # the same at 1
        y = y - y.mean(0) if x.size(0) > 1 else y
        return y * 2 if x.size(1) > 6 else y

    model = Model(forward)
    graph = read_torch(model, torch.randn(2, 4))
    check(graph, model, torch.randn(3, 1))
    for shape, message in [((2, 7), "length <= 6, which .*forward, line"), ((1, 4), "batch > 1")]:
        with pytest.raises(SenteiError, match=message):
            check(graph, model, torch.randn(shape))


@pytest.mark.parametrize(
    ("forward", "refused"),
    [
        (lambda m, x: x.squeeze().softmax(0), (1, 4, 3)),
        (lambda m, x: x.squeeze(0).cumsum(1), (1, 4, 3)),
        (lambda m, x: (x.squeeze() + x[:, :, :1].squeeze(-1).unsqueeze(2)).sum(-1), (3, 1, 3)),
        (lambda m, x: x[:, 2:].squeeze(1).softmax(1), (2, 3, 3)),
    ],
)
def test_a_squeezed_free_axis_never_changes_the_values(forward, refused):
    model = Model(forward)
    graph = read_torch(model, torch.randn(3, 5, 3))
    check(graph, model, torch.randn(2, 4, 3))
    with pytest.raises(SenteiError, match="the model squeezes an axis"):
        evaluate(graph, [np.ones(refused, np.float32)])


def test_a_harmless_squeeze_still_takes_a_batch_of_one():
    x = torch.randn(2, 3, 1)
    for axis in (-1, 1):  # with the second, PyTorch itself fails on one sample
        graph = read_torch(Model(lambda m, x, axis=axis: x.squeeze().softmax(axis)), x, {0: [0]})
        np.testing.assert_allclose(evaluate(graph, [x[:1].numpy()])[0], x[:1, :, 0].softmax(1), atol=1e-6)


class Stateful(nn.Module):
    total = 0

    def forward(self, x):
        self.total = self.total + x
        return self.total


def test_one_error_lists_everything_unsupported():
    parts = {"first": Model(lambda m, x: x.lgamma()), "second": Model(lambda m, x: x.digamma() + x.cummax(1)[0])}
    with pytest.raises(UnsupportedError) as caught:
        read_torch(Model(lambda m, x: m.second(m.first(x)).lgamma(), **parts), torch.rand(2, 3))
    lines = ["lgamma, in 'first', the model's own forward", "digamma, in 'second'", "cummax, in 'second'"]
    assert [line.strip() for line in str(caught.value).splitlines()[1:]] == lines


REFUSALS = {
    "depends on the values in a tensor": lambda x: read_torch(Model(lambda m, x: x if x.sum() > 0 else -x), x),
    "a number that depends on the data": lambda x: read_torch(Model(lambda m, x: x * x.max().item()), x),
    "indexing by a mask": lambda x: read_torch(Model(lambda m, x: x[x > 0]), x),
    "keeps state between calls": lambda x: read_torch(Stateful(), x * 0),
    "draws random numbers": lambda x: read_torch(Model(lambda m, x: F.dropout(x)), x),
    "sum on the data of a packed sequence": lambda x: read_torch(
        Model(lambda m, x, n: pack_padded_sequence(x, n).data.sum(0)), (x, torch.tensor([2, 2, 1]))
    ),
    "the model returns a str": lambda x: read_torch(Model(lambda m, x: (x, "label")), x),
    "fails on example_inputs: RuntimeError": lambda x: read_torch(nn.Linear(4, 2), x),
    "do not suit Linear.forward": lambda x: read_torch(nn.Linear(3, 2), (x, x)),
    "needs example_inputs": lambda x: read_torch(nn.Linear(3, 2), None),
    "constants mentions 'rate'": lambda x: read_torch(nn.Linear(3, 2), x, constants={"rate": 1}),
    "axis 1 of input 'input' cannot be free": lambda x: read_torch(nn.Linear(3, 2), x, {0: [1]}),
    "sizes in the example differ": lambda x: read_torch(nn.ReLU(), x, {0: {0: "n", 1: "n"}}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_names_its_cause(message):
    with pytest.raises(SenteiError, match=message):
        REFUSALS[message](torch.randn(2, 3))
