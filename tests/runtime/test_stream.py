"""Streams against PyTorch on the whole sequence so far."""

import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import zoo
from torch import nn
from torch_models import Model

import sentei
from sentei.graph.evaluate import bind_sizes, evaluate
from sentei.graph.passes import simplify
from sentei.graph.rewrite import rewrite
from sentei.graph.streaming import step_graph
from sentei.interchange.torch_in import read_torch

LENGTH = 14


def lstm(inputs=6, **options):
    return nn.LSTM(inputs, 5, batch_first=True, **options)


def conv(kernel, inputs=6, **options):
    return nn.Conv1d(inputs, 6, kernel, **options)


def t(x):
    return x.transpose(1, 2)


def wavenet(m, x):
    x = F.pad(t(x), (1, 0))[:, :, :-1]
    for layer in (m.a, m.b):
        y = layer(F.pad(x, (layer.dilation[0], 0)))
        x = x + y.tanh() * y.sigmoid()
    return t(x)


def dual_path(m, x):
    batch, length, _ = x.shape
    y = m.a(x.view(batch, length, 3, 2).transpose(1, 2).reshape(batch * 3, length, 2))[0]
    return y.view(batch, 3, length, 5).transpose(1, 2)


# name: (model, the fewest steps that it takes). All take [batch, time, 6].
def models():
    torch.manual_seed(0)
    return {
        "sequence and state": (Model(lambda m, x: m.a(x), a=lstm(num_layers=2, proj_size=3)), 1),
        "learned start": (
            Model(
                lambda m, x: m.a(x, m.h.expand(1, x.shape[0], 5).contiguous())[0],
                a=nn.GRU(6, 5, batch_first=True),
                h=torch.randn(1, 1, 5),
            ),
            1,
        ),
        "running mean and max": (Model(lambda m, x: (y := m.a(x)[0]).mean(1) + y.amax(1), a=lstm()), 1),
        "last three": (Model(lambda m, x: m.a(x)[0][:, -3:].flatten(1), a=lstm()), 3),
        "flattened head": (
            Model(
                lambda m, x: m.b(m.a(x)[0].reshape(-1, 5)).softmax(1).view(x.shape[0], -1, 4),
                a=lstm(),
                b=nn.Linear(5, 4),
            ),
            1,
        ),
        "positions": (Model(lambda m, x: m.a(x + m.table[: x.shape[1]])[0], a=lstm(), table=torch.randn(20, 6)), 1),
        "wavenet": (Model(wavenet, a=conv(2), b=conv(2, dilation=4)), 1),
        "zeros in front": (
            Model(lambda m, x: t(m.a(torch.cat([x.new_zeros(x.shape[0], 6, 2), t(x)], 2))), a=conv(3)),
            1,
        ),
        "causal max": (
            Model(lambda m, x: t(F.max_pool1d(F.pad(t(m.a(x)), (2, 0), value=-0.5), 3, 1)), a=nn.Linear(6, 4)),
            1,
        ),
        "time and frequency": (
            Model(lambda m, x: m.a(F.pad(x[:, None], (1, 1, 2, 0))).sum(1), a=nn.Conv2d(1, 3, 3, stride=(1, 2))),
            1,
        ),
        "unpadded convolution": (Model(lambda m, x: m.b(t(m.a(t(x))))[1][0], a=conv(3), b=lstm()), 3),
        "pooled": (
            Model(lambda m, x: m.b(t(F.max_pool1d(m.a(t(x)).relu(), 2)))[0][:, -1], a=conv(3), b=lstm()),
            4,
        ),
        "strided": (
            Model(
                lambda m, x: (y := m.b(F.pad(m.a(t(x)), (1, 0)))).mean(2) + y[..., -1], a=conv(3, stride=3), b=conv(2)
            ),
            3,
        ),
        "padded at a lower rate": (Model(lambda m, x: F.pad(m.a(t(x)), (2, 0))[..., -1], a=conv(4, stride=2)), 4),
        "differences": (Model(lambda m, x: m.a(x[:, 1:] - x[:, :-1])[0].sum(1), a=lstm()), 2),
        "batch of bands": (Model(dual_path, a=lstm(2)), 1),
    }


def leaves(result):
    return [np.asarray(y) for y in torch.utils._pytree.tree_leaves(result)]


@torch.no_grad()
def check(model, x, axis, outputs, least, step, feed):
    """Alternate steps with chunks of several sizes."""
    done = 0
    for size in (0, 0, 3, 1, 0, 5, 0, 0):
        chunk = x.narrow(axis, done, size or 1).numpy()
        got = leaves(feed(chunk) if size else step(chunk.squeeze(axis)))
        done += size or 1
        if done >= least:
            for a, b, time in zip(got, leaves(model(x.narrow(axis, 0, done))), outputs, strict=True):
                b = b if time is None else b.take(range(-size, 0) if size else -1, time)
                assert a.shape == b.shape
                np.testing.assert_allclose(a, b, atol=3e-6)
    assert done == LENGTH


def interpreted(graph):
    """A stream that runs in NumPy: what its outputs' time axes are, and its `step` and `feed`."""
    state = []

    def runner(streamed):
        def run(x):
            blanks = list(streamed.graph.inputs.values())[1:]
            shapes = [[size if isinstance(size, int) else 2 for size in each.shape] for each in blanks]
            before = state or [np.zeros(shape, each.dtype) for shape, each in zip(shapes, blanks, strict=True)]
            results = evaluate(streamed.graph, [x, *before])
            state[:] = results[len(graph.outputs) :]
            return results[: len(graph.outputs)]

        return run

    step, chunk = step_graph(graph), step_graph(graph, chunk=True)
    return list(step.outputs.values()), runner(step), runner(chunk)


@pytest.mark.parametrize("name", models())
def test_a_stream_equals_the_sequence_so_far(name):
    model, least = models()[name]
    x = torch.randn(2, LENGTH, 6)
    graph = read_torch(model, x)
    outputs, step, feed = interpreted(graph)
    check(model, x, 1, outputs, least, step, feed)
    stream = sentei.Net(simplify(graph)).stream()
    check(model, x, 1, outputs, least, stream.step, stream.feed)


@pytest.mark.parametrize("name", ["lstm_last", "lstm_h0_2layer", "lstmcell_loop", "gru", "lm_tied", "tcn_weight_norm"])
def test_the_zoo_streams_with_free_and_with_fixed_sizes(name):
    model = zoo.ZOO[name]()[0].eval()
    (x,) = zoo.make_inputs(name, 2, LENGTH)
    graph = simplify(read_torch(model, x))
    for each in (graph, rewrite(graph, sizes=bind_sizes(graph, [x.shape]))):
        outputs, step, feed = interpreted(each)
        check(model, x, 1, outputs, 1, step, feed)


REFUSED = {
    "bilstm_2layer": "layer 'lstm' runs backwards in time",
    "crnn": "layer 'cnn.0.0' looks into the future",
    "lstm_packed": "cannot be streamed",
    "mlp_sigmoid": "no recurrent layer or causal convolution",
    "lenet_hardcoded": "no recurrent layer or causal convolution",
    "normalised": "layer 'a' sums up the whole sequence",
    "shortened": "layer 'a' leaves output 'output' with fewer steps",
    "shifted": "looks into the future",
    "end replaced": "does not end where the input does|looks into the future",
    "first step": "picks steps other than the latest",
    "reflected": "reverses the sequence",
    "attention": "layer 'b' mixes the steps",
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_streamed_is_refused_by_name(name):
    others = {
        "normalised": Model(lambda m, x: m.b(t(m.a(t(x))))[0], a=nn.InstanceNorm1d(6), b=lstm()),
        "shortened": Model(lambda m, x: m.a(t(x)), a=conv(3)),
        "shifted": Model(lambda m, x: m.a(F.pad(x[:, 1:], (0, 0, 0, 1)))[1][0], a=lstm()),
        "end replaced": Model(lambda m, x: m.a(F.pad(x[:, :-1], (0, 0, 0, 1)))[0], a=lstm()),
        "first step": Model(lambda m, x: m.a(x)[0][:, 0], a=lstm()),
        "reflected": Model(lambda m, x: m.a(F.pad(t(x), (2, 0), "reflect")), a=conv(3)),
        "attention": Model(
            lambda m, x: m.b(*[m.a(x)[0]] * 3)[0], a=lstm(), b=nn.MultiheadAttention(5, 1, batch_first=True)
        ),
    }
    graph = read_torch(others[name], torch.randn(2, 7, 6)) if name in others else read_torch(*zoo.ZOO[name]())
    with pytest.raises(sentei.UnsupportedError, match=REFUSED[name]):
        step_graph(simplify(graph))


@pytest.fixture(scope="module")
def net():
    return sentei.compile(*zoo.ZOO["lstm_last"]())


@pytest.fixture
def x():
    return np.random.default_rng(0).standard_normal((3, 9, 6), np.float32)


def test_state_can_be_read_set_and_reset(net, x):
    stream, other = net.stream(), net.stream()
    assert stream.state == {}
    stream.feed(x[:, :4])
    saved = stream.state
    assert {name: each.shape for name, each in saved.items()} == {"lstm_h": (3, 16), "lstm_c": (3, 16)}
    other.state = saved
    saved["lstm_h"][:] = 9  # both streams hold copies
    for each in (stream, other):
        np.testing.assert_allclose(each.feed(x=x[:, 4:]), net(x), atol=1e-6)
    stream.reset()
    np.testing.assert_allclose(stream.step(x[:1, 0].astype(float)), net(x[:1, :1]), atol=1e-6)


def test_a_failed_call_says_why_and_keeps_the_state(net, x):
    stream = net.stream()
    stream.feed(x[:, :8])
    with pytest.raises(sentei.SenteiError, match=r"reset\(\) before changing the batch size"):
        stream.step(x[:2, 0])
    with pytest.raises(sentei.SenteiError, match=r"has shape \[3, 9, 6\], but the model takes \[batch, 6\]"):
        stream.step(x)
    with pytest.raises(sentei.SenteiError, match="takes the inputs 'x', but got 2"):
        stream.step(x[:, 0], x[:, 0])
    with pytest.raises(sentei.SenteiError, match="at least one step"):
        stream.feed(x[:, :0])
    with pytest.raises(sentei.SenteiError, match="keys 'lstm_h', 'lstm_c'"):
        stream.state = {"h": x}
    with pytest.raises(sentei.SenteiError, match="'lstm_c' has shape"):
        stream.state = {**stream.state, "lstm_c": np.zeros((3, 15))}
    np.testing.assert_allclose(stream.step(x[:, 8]), net(x), atol=1e-6)


def test_streams_in_threads_do_not_disturb_one_another(net):
    sequences = np.random.default_rng(1).standard_normal((4, 1, 3000, 6), np.float32)
    answers = {}

    def run(i):
        stream = net.stream()
        answers[i] = [stream.step(sequences[i, :, step]) for step in range(3000)][-1]

    threads = [threading.Thread(target=run, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for i, sequence in enumerate(sequences):
        np.testing.assert_allclose(answers[i], net(sequence), atol=1e-6)


def test_a_stream_stops_at_the_end_of_its_table_of_positions():
    stream = sentei.compile(models()["positions"][0], torch.randn(2, 7, 6)).stream()
    stream.feed(np.zeros((1, 20, 6)))
    with pytest.raises(sentei.SenteiError, match="passed the 20 positions"):
        stream.step(np.zeros((1, 6)))


def test_an_int8_stream_has_the_bits_of_the_whole_and_never_wraps():
    model, x = models()["running mean and max"][0], torch.randn(8, LENGTH, 6)
    net = sentei.compile(model, x, precision="int8", calibration=x, dynamic={0: [0]})
    stream = net.stream()
    stream.feed(x[:, :-1])
    np.testing.assert_array_equal(stream.step(x[:, -1]), net(x))
    with pytest.raises(sentei.SenteiError, match=f"at most {LENGTH} steps"):
        stream.step(x[:, 0])
