"""Watch the matrix products of a forward pass: what each dense or convolutional weight reads, and what it writes.

Recurrent layers are stepped and attention's last projection is split off, so that their products are seen too.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from sentei.channels import attention, recurrent
from sentei.channels.running import named_tensors

CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
STACKS = {torch.lstm: "LSTM", torch.gru: "GRU", torch.rnn_tanh: "RNN_TANH", torch.rnn_relu: "RNN_RELU"}
CELLS = {
    torch.lstm_cell: "LSTM",
    torch.gru_cell: "GRU",
    torch.rnn_tanh_cell: "RNN_TANH",
    torch.rnn_relu_cell: "RNN_RELU",
}
ATTENTION = (F.multi_head_attention_forward, attention.run_attention)


@dataclass(frozen=True)
class Product:
    """One use of a weight: `outputs(output) = inputs() @ weight.flatten(1).T + bias`."""

    name: str  # of the weight
    bias: str | None
    weight: Tensor
    input: Tensor
    output: Tensor
    samples: int  # in the batch
    window: tuple[Any, Any, Any] | None  # a convolution's stride, padding and dilation

    def inputs(self) -> Tensor:
        """[samples, positions, columns]"""
        x = self.input.detach()
        return self._by_sample(x) if self.window is None else _patches(x, self.weight.shape[2:], *self.window)

    def outputs(self, like_output: Tensor) -> Tensor:
        """The output, or its gradient, as [samples, positions, rows of the weight]."""
        return self._by_sample(like_output) if self.window is None else like_output.flatten(2).mT

    def _by_sample(self, x: Tensor) -> Tensor:
        if x.dim() > 2 and x.shape[0] != self.samples == x.shape[1]:
            x = x.transpose(0, 1)
        return x.reshape(len(x) if x.dim() > 1 else 1, -1, x.shape[-1])


def _patches(x: Tensor, kernel: torch.Size, stride: Any, padding: Any, dilation: Any) -> Tensor:
    """What a convolution sees at each position: [N, C, *space] -> [N, positions, C × kernel]."""
    rank = len(kernel)

    def each(value: Any) -> list[int]:
        values = [value] if isinstance(value, int) else list(value)
        return values * (rank // len(values))

    spans = [d * (k - 1) + 1 for k, d in zip(kernel, each(dilation), strict=True)]
    if padding == "same":
        pads = [((span - 1) // 2, span // 2) for span in spans]
    else:
        pads = [(p, p) for p in each(0 if padding == "valid" else padding)]
    x = F.pad(x, [side for pair in reversed(pads) for side in pair])
    for axis, (span, step, gap) in enumerate(zip(spans, each(stride), each(dilation), strict=True)):
        x = x.unfold(2 + axis, span, step)[..., ::gap]
    return x.movedim(1, 1 + rank).reshape(len(x), -1, x.shape[1] * kernel.numel())


class _Taps(TorchFunctionMode):
    def __init__(self, names: dict[int, str], samples: int, listener: Callable[[Product], None]) -> None:
        super().__init__()
        self.names, self.samples, self.listener = names, samples, listener

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear:
            return self._linear(*args, **kwargs)
        if func in CONVOLUTIONS:
            return self._convolution(func, *args, **kwargs)
        if func is recurrent.run_stack:
            return self._stack(*args)
        if func in STACKS and not kwargs:
            return self._fused_stack(STACKS[func], *args)
        if func in CELLS and not kwargs:
            x, state, *weights = args
            h, c = (state[0][None], state[1][None]) if CELLS[func] == "LSTM" else (state[None], None)
            _, h, c = self._stack(CELLS[func], x[None], h, c, [recurrent.Weights(*weights)], 1, False, 0.0, None)
            return h[0] if c is None else (h[0], c[0])
        if func in ATTENTION and len(args) > 12:
            weight, bias = args[11:13]
            identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
            heads, scores = func(*args[:11], identity, None, *args[13:], **kwargs)
            return self._linear(heads, weight, bias), scores
        return func(*args, **kwargs)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        output = F.linear(input, weight, bias)
        return self._report(input, weight, bias, output, None) if weight.dim() == 2 else output

    def _convolution(
        self,
        func: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        output = func(input, weight, bias, stride, padding, dilation, groups)
        plain = groups == 1 and input.dim() == weight.dim()
        return self._report(input, weight, bias, output, (stride, padding, dilation)) if plain else output

    def _report(self, input: Tensor, weight: Tensor, bias: Tensor | None, output: Tensor, window: Any) -> Tensor:
        if id(weight) not in self.names or (bias is not None and id(bias) not in self.names) or not output.numel():
            return output
        bias_name = None if bias is None else self.names[id(bias)]
        self.listener(Product(self.names[id(weight)], bias_name, weight, input, output, self.samples, window))
        return output.clone()  # the model may change it in place

    def _fused_stack(self, kind: str, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
        packed = isinstance(args[0], Tensor) and not args[0].is_floating_point()
        batch_sizes = args[0] if packed else None
        state, flat, has_bias, layers, _, _, bidirectional, *batch_first = args[packed:]
        h, c = state if kind == "LSTM" else (state, None)
        weights = recurrent.split_weights(flat, has_bias, layers * (1 + bidirectional))
        x = x.transpose(0, 1) if any(batch_first) else x
        y, h, c = self._stack(kind, x, h, c, weights, 1 + bidirectional, False, 0.0, batch_sizes)
        y = y.transpose(0, 1) if any(batch_first) else y
        return (y, h) if c is None else (y, h, c)

    def _stack(self, *args: Any) -> recurrent.Outputs:
        def direction(kind: str, x: Tensor, h: Tensor, c: Any, w: Any, reverse: bool, hard: bool, sizes: Any) -> Any:
            x = recurrent._reversed(x, sizes) if reverse else x
            with self:
                y, h, c = recurrent._stepped(kind, x, h, c, w, hard, sizes)
            return recurrent._reversed(y, sizes) if reverse else y, h, c

        return recurrent.compute_stack(*args, direction=direction)  # type: ignore[misc]


@contextmanager
def watching(model: nn.Module, samples: int, listener: Callable[[Product], None]) -> Iterator[None]:
    """Call `listener` with each product of the forward passes inside this block."""
    fastpath = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with parametrize.cached():
            tensors = weights_by_name(model)
            with _Taps({id(tensor): name for name, tensor in reversed(tensors.items())}, samples, listener):
                yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fastpath)


def weights_by_name(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers, and the weights that parametrizations compute from them."""
    tensors = named_tensors(model)
    for path, module in model.named_modules():
        for name in getattr(module, "parametrizations", ()):
            tensors[f"{path}.{name}".lstrip(".")] = getattr(module, name)
    return tensors


def writable(model: nn.Module, frozen: frozenset[str]) -> set[str]:
    """The weights that a refit may change: not frozen, and not tied to a second use."""
    tensors = named_tensors(model)
    uses = Counter(id(tensor) for tensor in tensors.values())
    names = {name for name, tensor in tensors.items() if uses[id(tensor)] == 1 and isinstance(tensor, nn.Parameter)}
    for path, module in model.named_modules():
        for name, steps in getattr(module, "parametrizations", {}).items():
            if [type(step).__name__ for step in steps] == ["_WeightNorm"]:  # it can hold any weight
                names.add(f"{path}.{name}".lstrip("."))
    return names - frozen


@torch.no_grad()
def write(model: nn.Module, name: str, value: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    old = getattr(module, attribute)
    value = value.reshape(old.shape).to(old)
    if parametrize.is_parametrized(module, attribute):
        setattr(module, attribute, value + 1e-20)  # weight norm cannot hold a row of zeros
    else:
        old.copy_(value)
