"""Operators that work element by element, with broadcasting."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sentei.channels.operators.table import rule
from sentei.channels.shadows import Axes, Axis, Call, NoRuleError, to_numpy, unknown, zeros_only

ACTIVATIONS = """
    relu relu6 leaky_relu rrelu elu selu celu gelu silu mish tanh sigmoid hardtanh hardsigmoid hardswish softplus
    softsign log_sigmoid logsigmoid threshold hardshrink softshrink tanhshrink special_expit
    """
FUNCTIONS = """
    abs neg negative sign sgn square sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p logit sin cos tan asin
    acos atan sinh cosh asinh acosh atanh erf erfc special_erf floor ceil round trunc frac nan_to_num isnan isinf
    isfinite logical_not invert
    """
PRODUCTS = "mul rmul imul multiply"
QUOTIENTS = "div idiv truediv itruediv divide true_divide"
ARITHMETIC = """
    add radd iadd sub rsub isub subtract rdiv rtruediv floordiv floor_divide remainder mod fmod pow rpow ipow maximum
    minimum fmax fmin clamp clip clamp_min clamp_max lerp addcmul addcdiv atan2 hypot logaddexp copysign eq ne lt le gt
    ge and or xor iand ior logical_and logical_or logical_xor
    """


def aligned(call: Call, tensors: Sequence[Tensor], shape: Sequence[int]) -> list[list[tuple[Tensor, Axis | None]]]:
    """For each axis of a broadcast result, the operands that span it and their own axes."""
    spans: list[list[tuple[Tensor, Axis | None]]] = [[] for _ in shape]
    for tensor in tensors:
        for back, axis in enumerate(reversed(call.axes(tensor)), 1):
            if tensor.shape[-back] > 1:
                spans[-back].append((tensor, axis))
    return spans


def note_numbers(call: Call) -> None:
    call.step.numbers = python_numbers(call.leaves)


def python_numbers(leaves: Sequence[object]) -> tuple[float, ...]:
    return tuple(leaf for leaf in leaves if isinstance(leaf, int | float) and leaf == leaf)


@rule(f"{ACTIVATIONS} {FUNCTIONS} {PRODUCTS} {QUOTIENTS} {ARITHMETIC}")
def elementwise(call: Call) -> None:
    note_numbers(call)
    axes: Axes = []
    for span in aligned(call, call.tensors, call.result.shape):
        labels = call.join([axis for _, axis in span])
        axes.append(None if labels is None else Axis(labels, _constants(call, span, len(labels))))
    call.put(call.result, axes)


def _operand_values(call: Call, tensor: Tensor, span: list[tuple[Tensor, Axis | None]], length: int) -> np.ndarray:
    axis = next((axis for spanning, axis in span if spanning is tensor), None)
    return np.full(length, call.shadow(tensor).fill) if axis is None else axis.values


def _constants(call: Call, span: list[tuple[Tensor, Axis | None]], length: int) -> np.ndarray:
    """Apply the operator itself to the operands' constants."""
    given = {id(tensor): _operand_values(call, tensor, span, length) for tensor in call.tensors}
    values = np.stack(list(given.values()))
    known = ~np.isnan(values).any(0)
    result = np.full(length, np.nan)
    if known.any():
        args, kwargs = tree_map_only(
            Tensor, lambda t: torch.tensor(np.nan_to_num(given[id(t)])).to(t.dtype), (call.args, call.kwargs)
        )
        computed = to_numpy(call.func(*args, **kwargs))
        result = np.where(known & np.isfinite(computed), computed, np.nan)
    scaling = call.name in PRODUCTS.split() or call.name in QUOTIENTS.split()
    if call.step.numbers and (scaling or call.name in ARITHMETIC.split()) and not call.name.startswith("cl"):
        # A Python number may be the batch size or the length, so only a zero that any number would give is proved.
        result = np.where((result == 0) & (values == 0).all(0), 0.0, np.nan)
    if scaling:
        factors = values if call.name in PRODUCTS.split() else values[:1]
        result[(factors == 0).any(0)] = 0
    return result


@rule("where masked_fill")
def choose(call: Call) -> None:
    """The result is constant where both choices are the same constant."""
    if not isinstance(call.result, Tensor):
        raise NoRuleError
    if call.name == "where" and call.func is torch.where:
        choices = [call.arg(1, "input"), call.arg(2, "other")]
    else:
        choices = [call.input, call.arg(2, "other" if call.name == "where" else "value")]
    axes: Axes = []
    for span in aligned(call, call.tensors, call.result.shape):
        labels = call.join([axis for _, axis in span])
        if labels is None:
            axes.append(None)
            continue
        first, second = (
            _operand_values(call, choice, span, len(labels)) if isinstance(choice, Tensor) else choice
            for choice in choices
        )
        axes.append(Axis(labels, np.where(first == second, first, np.full(len(labels), np.nan))))
    call.put(call.result, axes)


@rule("clone contiguous detach data requires_grad cpu cuda pin_memory alias positive pos")
@rule("dropout dropout1d dropout2d dropout3d feature_dropout alpha_dropout feature_alpha_dropout")
def same(call: Call) -> None:
    """Dropout keeps a constant's mean, and in eval mode the constant itself."""
    shadow = call.shadow(call.input)
    call.put(call.result, shadow.axes, fill=shadow.fill, rows=shadow.rows)


@rule("to type type_as float double half bfloat16 long int bool")
def convert(call: Call) -> None:
    if isinstance(call.result, str):  # x.type()
        return
    if not isinstance(call.result, Tensor):  # float(x)
        raise NoRuleError
    if call.result.is_floating_point():
        same(call)
    else:
        call.put(call.result, [zeros_only(axis) for axis in call.axes(call.input)])


@rule("zeros_like ones_like full_like empty_like rand_like randn_like bernoulli normal uniform zero fill")
def refill(call: Call) -> None:
    """New contents in the shape of the argument."""
    if len(call.tensors) != 1:
        raise NoRuleError
    fill = {"zeros_like": 0.0, "zero": 0.0, "ones_like": 1.0}.get(call.name, math.nan)
    axes = [axis and Axis.of(axis.labels, fill) for axis in call.axes(call.tensors[0])]
    call.put(call.result, axes, fill=fill)


@rule("broadcast_tensors")
def broadcast(call: Call) -> None:
    spans = aligned(call, call.tensors, call.result[0].shape)
    axes = [unknown(call.agree([axis for _, axis in span])) for span in spans]
    for tensor, result in zip(call.tensors, call.result, strict=True):
        call.put(result, call.axes(tensor) if tensor.shape == result.shape else axes)


@rule("copy")
def overwrite(call: Call) -> None:
    spans = aligned(call, call.tensors, call.result.shape)
    call.put(call.result, [unknown(call.agree([axis for _, axis in span])) for span in spans])


@rule("tensor as_tensor scalar_tensor")
def from_numbers(call: Call) -> None:
    if call.tensors and call.tensors[0] is call.arg(0, "data"):
        same(call)
    elif call.tensors:
        raise NoRuleError
    elif call.result.dim() == 0:
        note_numbers(call)


@rule("prelu")
def prelu(call: Call) -> None:
    x, weight = call.input, call.arg(1, "weight")
    axes = [zeros_only(axis) for axis in call.axes(x)]
    if x.dim() > 1 and (channels := call.axes(x)[1]):
        axes[1] = Axis(channels.labels, np.where(channels.values < 0, to_numpy(weight), 1) * channels.values)
    if weight.numel() > 1:
        call.join([axes[1], call.axes(weight)[0]])
    call.put(call.result, axes)


@rule("glu")
def glu(call: Call) -> None:
    axes = call.axes(call.input)
    dim = call.arg(1, "dim", -1)
    halves, half = axes[dim], call.result.shape[dim]
    axes = [zeros_only(axis) for axis in axes]
    if halves is not None:
        value, gate = halves.take(slice(half)), halves.take(slice(half, None))
        call.join([value, gate])
        product = value.values * torch.sigmoid(torch.from_numpy(gate.values)).numpy()
        axes[dim] = Axis(value.labels, np.where(value.values == 0, 0.0, product))
    call.put(call.result, axes)
