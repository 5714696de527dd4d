"""Layers with weights: each reads one axis of its input and writes a new one."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from sentei.channels.changes import Change
from sentei.channels.operators.table import rule
from sentei.channels.record import NEGLIGIBLE, Read
from sentei.channels.shadows import Axis, Call, NoRuleError, labels_of, to_numpy, unknown, zeros_only


def output_constants(
    call: Call, source: Axis | None, weight: Tensor, blocks: Tensor, bias: Tensor | None, uniform: bool = True
) -> np.ndarray:
    """The constant of each output whose weights are zero on all the inputs that vary.

    `blocks` is the weight as [groups, outputs, inputs, taps]. Unless `uniform`, the outputs do not all see the same
    taps, as at a padded border, so only an input of zero counts as constant.
    """
    groups, outputs, inputs, _ = blocks.shape
    if not all(call.shadow(tensor).learned for tensor in (weight, bias) if tensor is not None):
        return np.full(groups * outputs, np.nan)
    offsets = np.zeros(groups * outputs) if bias is None else to_numpy(bias)
    source = source if uniform else zeros_only(source)
    if source is not None and not np.isnan(source.values).all():
        values = torch.from_numpy(source.values).to(blocks).view(groups, 1, inputs, 1)
        if values.nan_to_num().any():
            offsets += to_numpy((blocks * values.nan_to_num()).sum((2, 3))).ravel()
        blocks = blocks * values.isnan()
    offsets[np.abs(offsets) <= min(call.shadows.test.threshold, NEGLIGIBLE)] = 0
    return np.where(call.shadows.test.passes(blocks, (2, 3)).ravel(), offsets, np.nan)


def read_through(
    call: Call, source: Axis | None, weight: Tensor, blocks: Tensor, bias: Tensor | None, uniform: bool = True
) -> Read | None:
    """Note that a weight reads an axis, and what the axis's constants add to each output."""
    if source is None:
        return None
    read = Read(call.number, source.labels, source.values)
    call.record.reads.append(read)
    shadow = call.shadow(weight)
    if not shadow.learned:
        return read
    norms = to_numpy(torch.linalg.vector_norm(blocks, dim=(1, 3))).ravel()
    read.values = np.where(norms <= min(call.shadows.test.threshold, NEGLIGIBLE), 0.0, source.values)
    read.weight = shadow.name or f"{call.path}{tuple(weight.shape)}"
    read.bias = None if bias is None else call.shadow(bias).name
    constant = np.flatnonzero(np.nan_to_num(read.values))
    if uniform and len(constant):
        groups, outputs, inputs, _ = blocks.shape
        group, column = np.divmod(constant, inputs)
        effect = torch.zeros(groups, outputs, len(constant), dtype=torch.float64)
        sums = blocks[group, :, column].sum(2).cpu().double()  # [constants, outputs]
        effect[group, :, np.arange(len(constant))] = sums * torch.from_numpy(read.values[constant])[:, None]
        read.effect = effect.flatten(0, 1)
    return read


def connect(call: Call, source: Axis | None, weight: Tensor, input_axis: int, positions: float) -> np.ndarray | None:
    """Couple a matrix to the axis that it reads, count its work, and return the labels of its outputs."""
    axes = call.axes(weight)
    if (labels := call.join([source, axes[input_axis]])) is not None:
        call.mask(weight, input_axis, labels)
    call.macs.append((call.layer_name(weight), positions * weight.numel(), tuple(map(labels_of, axes))))
    return labels_of(axes[1 - input_axis])


def _note_layer(call: Call, weight: Tensor, labels: np.ndarray | None, blocks: Tensor) -> None:
    width = blocks.shape[0] * blocks.shape[1]
    if labels is None and width > 1:  # so that the layer is still listed, with a reason
        labels = call.labels.fresh(width)
        call.labels.pin(labels, f"{call.place} has a weight or an input that cannot be cut")
    if call.shadow(weight).learned or isinstance(call.module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
        call.writes(call.layer_name(weight), labels)


def dense(call: Call, x: Tensor, weight: Tensor, input_axis: int, bias: Tensor | None) -> None:
    """The last axis of `x` through a matrix."""
    *leading, source = call.axes(x)
    if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[1 - input_axis :][:1]):
        raise NoRuleError
    labels = connect(call, source, weight, input_axis, math.prod(x.shape[:-1]))
    name, count, axes = call.macs.pop()
    call.macs.append((name, count, (*axes, *map(labels_of, leading))))
    blocks = (weight if input_axis else weight.T)[None, :, :, None]
    read = read_through(call, source, weight, blocks, bias)
    target = None if labels is None else Axis(labels, output_constants(call, source, weight, blocks, bias))
    if bias is not None:
        call.join([target, call.axes(bias)[0]])
    _note_layer(call, weight, labels, blocks)
    passed = zeros_only if bias is None else unknown
    call.put(call.result, [*map(passed, leading), target], read=read if x.dim() == 2 else None)


@rule("linear")
def linear(call: Call) -> None:
    dense(call, call.input, call.arg(1, "weight"), 1, call.arg(2, "bias"))


@rule("addmm")
def addmm(call: Call) -> None:
    if call.kwargs.get("alpha", 1) != 1 or call.kwargs.get("beta", 1) != 1:
        raise NoRuleError
    dense(call, call.arg(1, "mat1"), call.arg(2, "mat2"), 0, call.input)


@rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def convolution(call: Call) -> None:
    """A depthwise convolution loses whole groups. Any other loses the same positions from every group."""
    x, weight, bias, groups = call.input, call.arg(1, "weight"), call.arg(2, "bias"), call.arg(6, "groups", 1)
    transposed, spatial = "transpose" in call.name, weight.dim() - 2
    axes, (first, second, *kernel) = call.axes(x), call.axes(weight)
    channel = x.dim() - spatial - 1
    source = axes[channel]
    for axis in (*axes[channel + 1 :], *kernel):
        call.pin(axis)
    blocks = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    blocks = blocks.transpose(1, 2) if transposed else blocks
    _, outputs, inputs, _ = blocks.shape
    padding = call.arg(4, "padding", 0)
    unpadded = padding == "valid" or blocks.shape[3] == 1 if isinstance(padding, str) else not np.any(padding)
    uniform = unpadded and not transposed

    read = None
    if groups > 1 and inputs == 1:
        labels = _couple_depthwise(call, source, first, second, outputs)
    else:
        whole, shared = (source, second) if transposed else (first, second)  # `shared` spans one group only
        if transposed:
            call.join([source, first])
        else:
            call.join([source, shared and shared.take(np.tile(np.arange(inputs), groups))])
        if whole is not None:
            call.labels.join_along(whole.labels.reshape(groups, -1), 0)
            if len(whole.labels) == groups:
                call.pin(whole)
        labels = labels_of(first) if not transposed else None if shared is None else np.tile(shared.labels, groups)
        if source is not None:
            call.mask(x, channel, source.labels)
        read = read_through(call, source, weight, blocks, bias, uniform)

    target = None if labels is None else Axis(labels, output_constants(call, source, weight, blocks, bias, uniform))
    if bias is not None:
        call.join([target, call.axes(bias)[0]])
    _note_layer(call, weight, labels, blocks)
    grid = x if transposed else call.result
    positions = grid.numel() // max(grid.shape[channel], 1)
    call.macs.append((call.layer_name(weight), positions * weight.numel(), (labels_of(first), labels_of(second))))
    batch = [unknown(axis) for axis in axes[:channel]]
    call.put(call.result, [*batch, target, *[None] * spatial], read=read if channel else None)


def _couple_depthwise(
    call: Call, source: Axis | None, first: Axis | None, second: Axis | None, multiplier: int
) -> np.ndarray | None:
    call.pin(second)
    if source is None or first is None:
        call.join([source, first])
        return None
    labels = source.labels.repeat(multiplier)
    call.labels.join(first.labels, source.labels if "transpose" in call.name else labels)
    channels, slot = source.labels, call.slot(6, "groups")
    call.attribute("groups", lambda count: count(channels))
    call.step.repair = lambda args, kwargs, count: set_argument(args, kwargs, slot, count(channels))
    return labels


def set_argument(args: tuple, kwargs: dict, slot: int | str, wanted: object) -> Change | None:
    """The change that gives one argument the wanted value, if it has another."""
    given = args[slot] if isinstance(slot, int) else kwargs[slot]
    if isinstance(given, list | tuple) and isinstance(wanted, list | tuple):
        given = type(wanted)(given)
    return None if given == wanted else Change(arguments={slot: wanted})


@rule("embedding embedding_bag")
def embedding(call: Call) -> None:
    weight = call.arg(1, "weight")
    rows, columns = call.axes(weight)
    call.pin(rows)
    for tensor in call.tensors:
        if tensor is not weight:
            for axis in call.axes(tensor):
                call.pin(axis)
    if call.kwargs.get("max_norm") is not None:
        call.pin(columns, f"{call.place} limits the norm across it")
    if call.shadow(weight).learned:
        call.writes(call.layer_name(weight), labels_of(columns))
    call.put(call.result, [*[None] * (call.result.dim() - 1), zeros_only(columns)])


@rule("weight_norm")
def weight_norm(call: Call) -> None:
    """The cut rescales the magnitudes, so that the weights which stay keep their values."""
    direction, magnitude, dim = call.arg(0, "v"), call.arg(1, "g"), call.arg(2, "dim", 0)
    direction_name, magnitude_name = call.shadow(direction).name, call.shadow(magnitude).name
    if direction_name is None or magnitude_name is None:
        raise NoRuleError
    axes = call.axes(direction)
    if magnitude.dim():
        call.join([axes[dim], call.axes(magnitude)[dim]])
    call.record.weight_norms[magnitude_name] = direction_name
    axes = [axis and Axis(axis.labels, call.shadows.constants(call.result, i)) for i, axis in enumerate(axes)]
    call.put(call.result, axes)
