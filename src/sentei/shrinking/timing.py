"""Estimate the time and the flash of a compiled model from its widths, without compiling or timing it.

Each estimate is a sum of counts times prices. `benchmarks/shrink_costs.py` checks the estimates against measurement,
and with --fit prints the prices.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sentei.channels.recurrent import GATES, RECURRENT, kind_of
from sentei.codegen.machine import Machine
from sentei.kernels.winograd import work_shares
from sentei.shrinking.batches import Batch
from sentei.shrinking.taps import Product, watching

SMOOTH = {"sigmoid", "tanh", "gelu", "silu", "elu", "selu", "celu", "mish", "softplus", "exp", "softmax", "glu"}


class Time(NamedTuple):
    call: Any
    layer: Any
    step: Any  # of a recurrent layer
    streamed: Any  # a multiply-add whose weight is loaded for it alone
    tiled: Any  # one whose weight serves several rows
    depth: Any  # a pass over one input of one row, whatever the number of outputs
    output: Any
    smooth: Any  # a sigmoid, tanh or the like
    other: Any  # a multiply-add of another kind: depthwise, attention


class Flash(NamedTuple):
    call: Any
    layer: Any
    convolution: Any
    recurrent: Any
    weight: Any  # a number in a matrix
    output: Any  # a bias, and a scale in int8


# Nanoseconds on the host, where the counts but the first three are in vectors; cycles on the Cortex-M4; bytes.
PRICES: dict[tuple[str, str], Time | Flash] = {
    ("host", "float32"): Time(221, 41.5, 1.91, 0.322, 0.133, 0.107, 0, 2, 0.457),
    ("host", "int16"): Time(219, 83.7, 20, 0.164, 0.14, 0.0333, 0, 1.98, 0.607),
    ("host", "int8"): Time(330, 27.3, 15.5, 0.126, 0.0882, 0.0709, 1.58, 4.12, 0.786),
    ("cortex-m4", "float32"): Time(0, 266, 695, 3.47, 2.87, 2.77, 3.51, 30.9, 6.81),
    ("cortex-m4", "int8"): Time(2370, 401, 842, 1.58, 1.48, 0.732, 15.6, 2.55, 5.55),
    ("flash", "float32"): Flash(3530, 0, 1700, 0, 3.95, 16.1),
    ("flash", "int8"): Flash(0, 842, 1160, 0, 1.01, 15.5),
}


@dataclass
class Layer:
    """What one weight does for one sample."""

    name: str
    shape: torch.Size
    gates: int  # a recurrent weight's rows are this many parts, each padded to whole vectors; 0 for other weights
    calls: int = 0
    rows: float = 0.0  # input vectors that it multiplies
    smooth: float = 0.0  # costly activations for each of its outputs
    image: tuple[Sequence[int], Sequence[int]] | None = None  # for stride 1: the size of the result, and the dilation


def read_layers(model: nn.Module, example: Batch) -> list[Layer]:
    layers: dict[str, Layer] = {}
    last: list[Layer] = []

    def listen(product: Product) -> None:
        owner = model.get_submodule(product.name.rpartition(".")[0])
        gates = 0 if not isinstance(owner, RECURRENT) else 1 if "weight_hr" in product.name else GATES[kind_of(owner)]
        layer = layers.setdefault(product.name, Layer(product.name, product.weight.shape, gates))
        layer.calls += 1
        layer.rows += product.output.numel() / len(product.weight) / example.samples
        last[:] = [layer]
        if product.window is not None and np.all(np.equal(product.window[0], 1)):
            size = product.output.shape[2:]
            layer.image = size, np.broadcast_to(product.window[2], len(size)).tolist()

    class Activations(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            if last and getattr(func, "__name__", "").rstrip("_") in SMOOTH and isinstance(result, Tensor):
                last[0].smooth += result.numel() / last[0].shape[0] / example.samples
            return result

    with torch.no_grad(), Activations(), watching(model, example.samples, listen):
        example.feed(model)
    return list(layers.values())


def count_time(
    layers: list[Layer], outputs: np.ndarray, inputs: np.ndarray, macs: np.ndarray, machine: Machine, floats: bool
) -> np.ndarray:
    """[cases, fields of Time], from the layers' widths [cases, layers] and all the MACs [cases]."""
    (rows, smooth, parts, kernel), lanes = _columns(layers), machine.lanes
    stepped = np.array([layer.gates > 0 and "weight_ih" not in layer.name for layer in layers], bool)
    # Scalar code takes the input product of a recurrent layer one step at a time.
    streamed = np.array([layer.rows <= layer.calls or (layer.gates > 0 and lanes == 1) for layer in layers], bool)
    vectors = parts * np.ceil(outputs / parts / lanes - 1e-9)
    depth = rows * inputs * kernel
    for i, layer in enumerate(layers):
        if floats and layer.image:  # Winograd's method may do with less
            depth[:, i] *= np.min(work_shares(machine, outputs[:, i], inputs[:, i], layer.shape[2:], *layer.image), 0)
    work = vectors * depth
    ones = np.ones(len(macs))
    counts = Time(
        call=ones,
        layer=ones * len(layers),
        step=ones * (rows @ stepped),
        streamed=work @ streamed,
        tiled=work @ ~streamed,
        depth=depth.sum(1),
        output=vectors @ rows,
        smooth=vectors @ smooth,
        other=np.maximum(macs - (outputs * inputs) @ (rows * kernel), 0) / lanes,
    )
    return np.stack(counts, 1)


def count_flash(layers: list[Layer], outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[cases, fields of Flash], from the layers' widths [cases, layers] and the numbers in all matrices [cases]."""
    ones = np.ones(len(weights))
    counts = Flash(
        call=ones,
        layer=ones * len(layers),
        convolution=ones * sum(len(layer.shape) > 2 for layer in layers),
        recurrent=ones * sum("weight_hh" in layer.name for layer in layers),
        weight=weights,
        output=outputs @ np.array(["weight_hh" not in layer.name for layer in layers], float),
    )
    return np.stack(counts, 1)


def _columns(layers: list[Layer]) -> np.ndarray:
    return np.array([(x.rows, x.smooth, x.gates or 1, x.shape[2:].numel()) for x in layers], float).reshape(-1, 4).T
