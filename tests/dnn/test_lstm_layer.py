"""`sentei.dnn.LSTMLayer` against OpenCV's own layer."""

import subprocess
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest

import sentei
from sentei.dnn import LSTMLayer

T, N, I, H = 5, 2, 4, 6  # noqa: E741


def w(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32) * 0.6


def blobs(directions=1, peephole=False, features=I):
    rows = directions * 4 * H
    state = [w(directions * N, H, seed=seed) for seed in (1, 2)]
    peepholes = [w(directions * H, directions * H, seed=seed) for seed in (3, 4, 5) if peephole]
    return [w(rows, H), w(rows, features, seed=6), w(1, rows), *state, *peepholes]


def opencv(params, arrays, x):
    net = cv2.dnn.Net()
    number = net.addLayerToPrev("l", "LSTM", cv2.CV_32F, params)
    net.getLayer(number).blobs = arrays
    net.setInput(cv2.Mat(x, wrap_channels=False))
    return [np.asarray(y) for y in net.forwardAndRetrieve(["l"])[0]]


def close(got, expected, tolerance=2e-6):
    for a, b in zip(got, expected, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, atol=tolerance)


CELL = {"produce_cell_output": True}
CASES = {
    "plain": ({}, (T, N, I)),
    "cell output": (CELL, (T, N, 2, 2)),
    "one step": ({**CELL, "use_timestamp_dim": False}, (N, I)),
    "forget bias and clip": ({**CELL, "forget_bias": 1.5, "use_cell_clip": True, "cell_clip": 0.4}, (T, N, I)),
    "clip without its flag": ({"cell_clip": 0.1}, (T, N, I)),
    "peepholes": ({**CELL, "use_peephole": True, "use_cell_clip": True, "cell_clip": 0.5}, (T, N, I)),
    "reverse": ({**CELL, "reverse": True}, (T, N, I)),
    "bidirectional": ({**CELL, "bidirectional": True, "use_peephole": True}, (T, N, I)),
    "batch first": ({"layout": 1}, (N, T, I)),
}


@pytest.mark.parametrize("name", CASES)
def test_it_equals_opencvs_layer(name):
    params, shape = CASES[name]
    arrays = blobs(1 + params.get("bidirectional", False), params.get("use_peephole", False))
    layer, x = LSTMLayer.create({**params, "blobs": arrays}), w(*shape)
    expected = opencv(params, arrays, x)
    close(layer.forward([x]), expected)
    close(layer.run([x]), expected)  # no state is kept
    assert layer.getMemoryShapes([shape])[1] == [y.shape for y in expected] == [y.shape for y in layer.finalize([x])]


@pytest.fixture
def layer():
    return LSTMLayer.create({"name": "speech", "blobs": blobs()[:3]})


X = w(T, N, I)
PLAIN = opencv({}, [*blobs()[:3], *np.zeros((2, N, H), np.float32)], X)[0]


def test_the_state_is_zeros_or_comes_with_the_input(layer):
    close(layer.forward([X]), [PLAIN])
    close(layer.forward([X[:3, :1]]), [PLAIN[:3, :1]])
    for state in (blobs()[3:], [each[None] for each in blobs()[3:]]):
        close(layer.forward([X, *state]), opencv({}, blobs(), X))
    close(layer.run([X.astype(np.float64)], [])[0], [PLAIN])


def test_both_directions_take_stacked_peepholes_and_a_given_state():
    params, arrays = {"bidirectional": True, "use_peephole": True}, blobs(2, True)
    stacked = [np.vstack([blob[:H, :H], blob[H:, H:]]) for blob in arrays[5:]]
    layer = LSTMLayer.create({**params, "blobs": [*arrays[:3], *np.ones((2, 8, H)), *stacked]})
    close(layer.forward([X, *arrays[3:5]]), opencv(params, arrays, X))


def test_every_setter_takes_effect_after_a_run(layer):
    layer.forward([X])
    arrays = [-each for each in blobs()]
    layer.blobs = blobs()[:3] + arrays[3:]
    layer.setWeights(*arrays[:3])
    layer.setOutShape([2, 3])
    layer.setProduceCellOutput(True)
    layer.setUseTimstampsDim(False)
    close(layer.forward([X[0]]), [y.reshape(N, 2, 3) for y in opencv(CELL, arrays, X[:1])])
    with pytest.raises(ValueError, match="read-only"):
        layer.blobs[0][0] = 0
    layer.clear()
    assert layer.empty() and layer.name == "speech"


def test_hard_activations_and_huge_inputs():
    """OpenCV's Python binding drops a list of activations, so the first step is worked out here."""
    gate = {"type": "HardSigmoid", "alpha": 1 / 6}
    wh, wx, b = blobs()[:3]
    (h,) = LSTMLayer.create({"blobs": [wh, wx, b], "activations": [gate, "Hardtanh", "ReLU"]}).forward([X[:1]])
    i, _, o, g = np.split(X[:1] @ wx.T + b, 4, -1)
    close([h], [np.clip(o / 6 + 0.5, 0, 1) * np.maximum(np.clip(i / 6 + 0.5, 0, 1) * np.clip(g, -1, 1), 0)])
    huge = np.sign(X) * np.float32(1e10)
    close(LSTMLayer.create({"blobs": blobs()}).forward([huge]), opencv({}, blobs(), huge))


def test_names_and_counts(layer):
    assert [layer.inputNameToIndex(name) for name in ("X", "h")] == [0, -1]
    assert [layer.outputNameToIndex(name) for name in ("h", "C", "x")] == [0, 1, -1]
    assert layer.getFLOPS([(T, N, I)]) == T * N * (8 * H * (I + H) + 9 * H)
    assert layer.updateMemoryShapes([(100, 7, I)]) and layer.type == "LSTM"
    assert layer.getMemoryShapes([(100, 64, I)])[2] > layer.getMemoryShapes([(1, 1, I)])[2]


def test_fusion_and_its_undoing(layer):
    mean, variance, weight = w(H), np.exp(w(H, seed=1)), w(H, seed=2)
    assert layer.getScaleShift()[0].size == 0
    assert layer.tryFuse({"type": "BatchNorm", "blobs": [mean, variance, weight], "has_weight": True, "eps": 0.1})
    assert layer.tryAttach({"type": "Scale", "blobs": [weight, mean], "bias_term": True})
    assert layer.setActivation({"type": "ReLU", "negative_slope": 0.1})
    assert not (layer.tryAttach("Pooling") or layer.tryFuse((w(H + 1), None)) or layer.tryAttach(layer))
    before = (PLAIN - mean) / np.sqrt(variance + 0.1) * weight * weight + mean
    close(layer.forward([X]), [np.maximum(before, 0.1 * before)])
    scale, shift = layer.getScaleShift()
    close([PLAIN * scale + shift], [before])
    layer.unsetAttached()
    close(layer.forward([X]), [PLAIN])


def test_int8_is_close_and_survives_a_file(layer):
    assert layer.getScaleZeropoint() == (1.0, 0) and layer.tryQuantize([w(20, 30, I)])
    (h,) = layer.forward([X])
    close([h], [PLAIN], 0.02)
    scale, zero = layer.getScaleZeropoint()
    assert zero == 0 and scale < 1e-3 and np.array_equal(h / scale, np.round(h / scale))
    assert layer.supportBackend("c") and not layer.supportBackend("onnx")
    close(LSTMLayer.loadFromString(layer.write()).stream().feed(X), [h], 0)


def everything():
    """The layer of the fixture, which was saved by version 1 and must never be saved again."""
    layer = LSTMLayer.create({**CASES["peepholes"][0], "name": "all", "blobs": blobs(1, True), "forget_bias": 1})
    layer.setOutShape([3, 2])
    assert layer.tryFuse((w(H), 1.0)) and layer.setActivation("TanH")
    return layer


def test_saving_and_loading(tmp_path):
    layer = everything()
    layer.save(tmp_path / "layer.sentei")
    for path in (tmp_path / "layer.sentei", Path(__file__).with_name("layer-v1.sentei")):
        loaded = LSTMLayer.load(path)
        close(loaded.forward([X]), layer.forward([X]), 0)
        assert loaded.name == "all"
    with pytest.raises(sentei.SenteiError, match="truncated"):
        layer.read(layer.write()[:-9])
    assert not layer.empty()


def test_streams_and_the_other_back_ends(layer, tmp_path):
    layer.forward([X, *blobs()[3:]])  # what follows must not depend on the last call
    stream = layer.stream()
    close([np.stack([stream.step(x)[0] for x in X])], [PLAIN])
    layer.initONNX(tmp_path / "lstm.onnx")
    close(onnxruntime.InferenceSession(tmp_path / "lstm.onnx").run(None, {"x": X}), [PLAIN])
    layer.initC(tmp_path / "c", [X.shape])
    (tmp_path / "main.c").write_text(f"""
        #include <stdio.h>
        #include "lstm.h"
        static lstm_context context;
        static float x[{X.size}], h[{PLAIN.size}];
        int main(void) {{
            if (fread(x, sizeof x, 1, stdin)) lstm_run(&context, x, h);
            return !fwrite(h, sizeof h, 1, stdout);
        }}""")
    subprocess.run(["gcc", "-Ic/src", "main.c", "c/src/lstm.c", "-o", "main"], cwd=tmp_path, check=True)
    output = subprocess.run([tmp_path / "main"], input=X.tobytes(), capture_output=True, check=True).stdout
    close([np.frombuffer(output, np.float32).reshape(PLAIN.shape)], [PLAIN])


MISTAKES = {
    "no parameter 'hidden'": lambda: LSTMLayer.create({"hidden": 3}),
    "both reverse and bidirectional": lambda: LSTMLayer.create({"reverse": True, "bidirectional": True}),
    "True or False, not 'false'": lambda: LSTMLayer.create({"reverse": "false"}),
    "'Swish' is not supported": lambda: LSTMLayer.create({"activations": ["Swish", "Tanh", "Tanh"]}),
    "3, 5 or 8 blobs": lambda: LSTMLayer.create().forward([X]),
    "8 blobs with use_peephole": lambda: LSTMLayer.create({"use_peephole": True, "blobs": blobs()}).forward([X]),
    "must be .8H, H.": lambda: LSTMLayer.create({"bidirectional": True, "blobs": blobs()}).forward([X]),
    "takes a list": lambda: LSTMLayer.create({"blobs": blobs()}).forward(X),
    "4 values in the rest": lambda: LSTMLayer.create({"blobs": blobs()}).forward([X[..., :3]]),
    "h0 has shape .2, 6., but x needs .1, 6.": lambda: LSTMLayer.create({"blobs": blobs()}).forward([X[:, :1]]),
    "does not hold the layer's 6 units": lambda: LSTMLayer.create({"blobs": blobs()}).setOutShape([4]),
    "runs backwards in time": lambda: LSTMLayer.create({"reverse": True, "blobs": blobs()}).stream(),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(sentei.SenteiError, match=message):
        MISTAKES[message]()
