"""Normalisation layers."""

import numpy as np
import torch
from torch import Tensor

from sentei.channels.operators.layers import set_argument
from sentei.channels.operators.table import rule
from sentei.channels.record import NEGLIGIBLE
from sentei.channels.shadows import Axis, Call, NoRuleError, to_numpy, unknown, zeros_only


def _affine(call: Call, normalised: np.ndarray, weight: Tensor | None, bias: Tensor | None) -> np.ndarray:
    """The constants after the scale and shift. A scale of zero makes any channel constant."""
    if not all(call.shadow(tensor).learned for tensor in (weight, bias) if tensor is not None):
        return np.full(len(normalised), np.nan)
    if weight is not None:
        scale = to_numpy(weight)
        normalised = np.where(np.abs(scale) <= call.shadows.test.threshold, 0.0, normalised * scale)
    values = normalised if bias is None else normalised + to_numpy(bias)
    return np.where(np.abs(values) <= min(call.shadows.test.threshold, NEGLIGIBLE), 0.0, values)


def _channels(call: Call) -> Axis | None:
    """Couple axis 1 of the input to every vector among the arguments."""
    source = call.axes(call.input)[1]
    call.join([source, *(call.axes(tensor)[0] for tensor in call.tensors if tensor is not call.input)])
    return source


@rule("batch_norm instance_norm")
def channel_norm(call: Call) -> None:
    if not call.func.__module__.endswith("functional"):  # torch.batch_norm orders its arguments differently
        raise NoRuleError
    axes = [unknown(axis) for axis in call.axes(call.input)]
    mean, variance = call.arg(1, "running_mean"), call.arg(2, "running_var")
    from_input = mean is None or call.kwargs.get("use_input_stats")
    for axis in (*axes[: call.name == "batch_norm"], *axes[2:]):
        call.pin(axis)
    if source := _channels(call):
        if from_input:
            normalised = source.values * 0
        else:
            normalised = (source.values - to_numpy(mean)) / np.sqrt(to_numpy(variance) + call.kwargs["eps"])
        axes[1] = Axis(source.labels, _affine(call, normalised, call.arg(3, "weight"), call.arg(4, "bias")))
        call.attribute("num_features", lambda count: count(source.labels))
    call.put(call.result, axes)


@rule("group_norm")
def group_norm(call: Call) -> None:
    """Whole groups go. With only one, it is a layer norm."""
    x, groups = call.input, call.arg(1, "num_groups")
    axes = [unknown(axis) for axis in call.axes(x)]
    for axis in axes[2:]:
        call.pin(axis)
    if source := _channels(call):
        labels, size = source.labels, x.shape[1] // groups
        values = source.values.reshape(groups, size)
        normalised = np.where((values == values[:, :1]).all(1), 0.0, np.nan).repeat(size)
        axes[1] = Axis(labels, _affine(call, normalised, call.arg(2, "weight"), call.arg(3, "bias")))
        call.attribute("num_channels", lambda count: count(labels))
        if groups == 1:
            _across(call, Axis.of(labels), 1)
        else:
            call.labels.join_along(labels.reshape(groups, size), 1)
            slot = call.slot(1, "num_groups")
            call.attribute("num_groups", lambda count: count(labels) // size)
            call.step.repair = lambda args, kwargs, count: set_argument(args, kwargs, slot, count(labels) // size)
    call.put(call.result, axes)


def _across(call: Call, source: Axis, axis: int) -> None:
    """Note statistics across an axis of the input, whose scale and shift are vectors."""
    labels = source.labels
    call.combines(source)
    for tensor in call.tensors:
        call.mask(tensor, axis if tensor is call.input else 0, labels, drop=True)
    call.step.widen = axis, labels


def _rescalable(call: Call) -> Axis | None:
    """The input's zeros, where losing them only changes a divisor that the scale and epsilon can make up for."""
    weight, eps = call.arg(2, "weight"), call.arg(3, "eps")
    scale = None if weight is None else call.shadow(weight).name
    if call.name != "rms_norm" or scale is None or vars(call.module).get("eps", "absent") != eps:
        return None
    call.record.rms_norms[scale] = call.path, torch.finfo(call.input.dtype).eps if eps is None else eps
    return zeros_only(call.axes(call.input)[-1])


@rule("layer_norm rms_norm")
def layer_norm(call: Call) -> None:
    x, shape = call.input, call.arg(1, "normalized_shape")
    axes = [unknown(axis) for axis in call.axes(x)]
    if not isinstance(shape, int) and len(shape) > 1:
        for tensor in call.tensors:
            for axis in call.axes(tensor)[-len(shape) :]:
                call.pin(axis, f"{call.place} normalises it together with another axis")
    else:
        labels = call.join([axes[-1], *(call.axes(tensor)[0] for tensor in call.tensors if tensor is not x)])
        if labels is not None and axes[-1] is not None:
            bias = call.arg(3, "bias") if call.name == "layer_norm" else None
            source = _rescalable(call) or axes[-1]
            axes[-1] = Axis(labels, _affine(call, source.values, call.arg(2, "weight"), bias))
            _across(call, source, x.dim() - 1)
            slot = call.slot(1, "normalized_shape")
            call.attribute("normalized_shape", lambda count: (count(labels),))
            call.step.repair = lambda args, kwargs, count: set_argument(args, kwargs, slot, (count(labels),))
    call.put(call.result, axes)


@rule("normalize")
def normalize(call: Call) -> None:
    """Zeros stay zero, and add nothing to the norm."""
    axes, dim = call.axes(call.input), call.arg(2, "dim", 1)
    if not isinstance(dim, int):
        raise NoRuleError
    axes = [zeros_only(axis) for axis in axes]
    if across := axes[dim]:
        call.combines(across)
        call.mask(call.input, dim, across.labels)
    call.put(call.result, axes)
