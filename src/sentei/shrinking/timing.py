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
from sentei.kernels.cell_products import part_pitch
from sentei.kernels.winograd import work_shares
from sentei.shrinking.batches import Batch
from sentei.shrinking.taps import Product, watching
from sentei.targets.host.processor import this_processor

SMOOTH = {"sigmoid", "tanh", "gelu", "silu", "elu", "selu", "celu", "mish", "softplus", "exp", "softmax", "glu"}


class Time(NamedTuple):
    call: Any
    layer: Any
    step: Any  # of a recurrent layer
    streamed: Any  # a multiply-add whose weight is loaded for it alone
    far: Any  # what that costs more, where the weights have outgrown the nearest cache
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
# The host's are from an AMD Zen 5 with AVX-512, and from a Zen 3 with AVX2, which stands for all narrower vectors.
PRICES: dict[tuple[str, str], Time | Flash] = {
    ("avx512", "float32"): Time(54.8, 22.5, 12.4, 0.0771, 0.176, 0.0832, 0.0454, 0.226, 1.21, 0.294),
    ("avx512", "int16"): Time(26.3, 38, 7.1, 0.0833, 0.0722, 0.0711, 0.0227, 0.806, 1.21, 0.333),
    ("avx512", "int8"): Time(83.9, 12.5, 12.7, 0.0803, 0.00804, 0.0289, 0.0365, 1.3, 3.78, 0.507),
    ("avx2", "float32"): Time(221, 41.5, 1.91, 0.322, 0, 0.133, 0.107, 0, 2, 0.457),
    ("avx2", "int16"): Time(219, 83.7, 20, 0.164, 0, 0.14, 0.0333, 0, 1.98, 0.607),
    ("avx2", "int8"): Time(330, 27.3, 15.5, 0.126, 0, 0.0882, 0.0709, 1.58, 4.12, 0.786),
    ("cortex-m4", "float32"): Time(0, 266, 695, 3.47, 0, 2.87, 2.77, 3.51, 30.9, 6.81),
    ("cortex-m4", "int8"): Time(2370, 401, 842, 1.58, 0, 1.48, 0.732, 15.6, 2.55, 5.55),
    ("flash", "float32"): Flash(3530, 0, 1700, 0, 3.95, 16.1),
    ("flash", "int8"): Flash(0, 842, 1160, 0, 1.01, 15.5),
}
_WEIGHT_BYTES = {"float32": 4, "int16": 2, "int8": 1}


def price_key(cost: str, precision: str) -> tuple[str, str]:
    if cost == "host":
        cost = "avx512" if this_processor().machine.lanes == 16 else "avx2"
    return cost, precision


@dataclass
class Layer:
    """What one weight does for one sample."""

    name: str
    shape: torch.Size
    gates: int  # a recurrent weight's rows are this many parts; 0 for other weights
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
    layers: list[Layer], outputs: np.ndarray, inputs: np.ndarray, macs: np.ndarray, machine: Machine, precision: str
) -> np.ndarray:
    """[cases, fields of Time], from the layers' widths [cases, layers] and all the MACs [cases]."""
    (rows, smooth, parts, kernel), lanes = _columns(layers), machine.lanes
    stepped = np.array([layer.gates > 0 and "weight_ih" not in layer.name for layer in layers], bool)
    # Scalar code takes the input product of a recurrent layer one step at a time.
    streamed = np.array([layer.rows <= layer.calls or (layer.gates > 0 and lanes == 1) for layer in layers], bool)
    vectors = parts * np.ceil(outputs / parts / lanes - 1e-9)
    depth = rows * inputs * kernel
    for i, layer in enumerate(layers):
        if precision != "int8" and layer.image:  # Winograd's method may do with less
            depth[:, i] *= np.min(work_shares(machine, outputs[:, i], inputs[:, i], layer.shape[2:], *layer.image), 0)
    columns = np.ceil(parts * part_pitch(lanes, parts, outputs / parts, inputs * kernel) / lanes - 1e-9)
    work, size = columns * depth, columns * lanes * inputs * kernel * _WEIGHT_BYTES[precision]
    # Between two uses of a weight come the rest of the model's, or for a recurrent one only the rest of its own.
    between = np.where(stepped, size, size.sum(1, keepdims=True))
    missed = np.clip((between / machine.near_cache - 0.8) / 0.25, 0, 1) if machine.near_cache else 0
    ones = np.ones(len(macs))
    counts = Time(
        call=ones,
        layer=ones * len(layers),
        step=ones * (rows @ stepped),
        streamed=work @ streamed,
        far=(work * missed) @ streamed,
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
