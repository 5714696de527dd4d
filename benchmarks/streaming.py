"""One step of a stream from Python, against ONNX Runtime and PyTorch carrying the same state.

Usage: python benchmarks/streaming.py
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from timing import micros, print_header, print_row, race
from torch import nn

import sentei

torch.set_num_threads(1)
torch.set_grad_enabled(False)


class Recurrent(nn.Module):
    def __init__(self, layer: nn.RNNBase) -> None:
        super().__init__()
        self.layer, self.head = layer, nn.Linear(layer.hidden_size, 10)

    def forward(self, x):
        return self.head(self.layer(x)[0])

    def step(self, x, state):
        y, state = self.layer(x[:, None], state)
        return self.head(y[:, 0]), state


class Causal(nn.Module):
    def __init__(self, features: int, width: int, layers: int) -> None:
        super().__init__()
        self.first, self.head = nn.Linear(features, width), nn.Linear(width, 10)
        self.layers = nn.ModuleList(nn.Conv1d(width, width, 3, dilation=2**i) for i in range(layers))

    def forward(self, x):
        x = self.first(x).mT
        for layer in self.layers:
            x = x + layer(F.pad(x, (2 * layer.dilation[0], 0))).relu()
        return self.head(x.mT)

    def step(self, x, state):
        x, kept = self.first(x)[..., None], []
        for i, layer in enumerate(self.layers):
            window = torch.cat([state[i] if state else x.new_zeros(*x.shape[:2], 2 * layer.dilation[0]), x], 2)
            x = x + layer(window).relu()
            kept.append(window[..., 1:])
        return self.head(x[..., 0]), kept


MODELS = {
    "LSTM 16 → 32": (16, lambda: Recurrent(nn.LSTM(16, 32, batch_first=True))),
    "GRU 40 → 64": (40, lambda: Recurrent(nn.GRU(40, 64, batch_first=True))),
    "2 LSTMs 64 → 128": (64, lambda: Recurrent(nn.LSTM(64, 128, 2, batch_first=True))),
    "4 causal convolutions of 32": (16, lambda: Causal(16, 32, 4)),
    "8 causal convolutions of 64": (40, lambda: Causal(40, 64, 8)),
}


def onnx_runtime(net: sentei.Net, x: np.ndarray):
    """The step as an ONNX file. Two bindings swap two sets of state buffers, so that nothing is allocated or copied."""
    stream = net.stream()
    y = stream.step(x)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        net.export(path := Path(folder, "step.onnx"), state=True)
        session = onnxruntime.InferenceSession(path, options)
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy
    states = [[wrap(np.zeros_like(each)) for each in stream.state.values()] for _ in range(2)]
    ends, bindings = [wrap(x[:, None].copy()), wrap(y[:, None].copy())], []
    for before, after in (states, states[::-1]):
        binding = session.io_binding()
        for argument, value in zip(session.get_inputs(), [ends[0], *before], strict=True):
            binding.bind_ortvalue_input(argument.name, value)
        for argument, value in zip(session.get_outputs(), [ends[1], *after], strict=True):
            binding.bind_ortvalue_output(argument.name, value)
        bindings.append(binding)

    def step():
        session.run_with_iobinding(bindings[0])
        bindings.reverse()
        return ends[1]

    return step


def pytorch(model: nn.Module, x: torch.Tensor):
    state = None

    def step():
        nonlocal state
        y, state = model.step(x, state)
        return y

    return step


def main() -> None:
    print_header(["model", "ONNX Runtime, µs", "PyTorch, µs", "sentei, µs", "ratio to the best"])
    for name, (features, build) in MODELS.items():
        torch.manual_seed(0)
        model, x = build().eval(), torch.randn(1, features)
        net = sentei.compile(model, x[:, None])
        ours, theirs = partial(net.stream().step, x.numpy()), [onnx_runtime(net, x.numpy()), pytorch(model, x)]
        for _ in range(20):
            y = ours()
            assert all(np.allclose(step().numpy().ravel(), y.ravel(), atol=1e-4) for step in theirs)
        times = race({"ONNX Runtime": theirs[0], "PyTorch": theirs[1], "sentei": ours})
        best = min(times["ONNX Runtime"], times["PyTorch"])
        print_row([name, *map(micros, times.values()), f"{best / times['sentei']:.1f}×"])


if __name__ == "__main__":
    main()
