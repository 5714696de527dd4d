"""Attention in one call. A unit is a whole head, since the size of a head sets the scale of its scores."""

import math

import numpy as np
from torch import Tensor

from sentei.channels.operators.elementwise import aligned, note_numbers
from sentei.channels.operators.layers import connect, output_constants, read_through
from sentei.channels.operators.table import rule
from sentei.channels.shadows import Axes, Axis, Call, NoRuleError, labels_of, zeros_only


@rule("scaled_dot_product_attention")
def scaled_dot_product(call: Call) -> None:
    note_numbers(call)
    query, key, value = call.arg(0, "query"), call.arg(1, "key"), call.arg(2, "value")
    for tensor in call.tensors:
        for axis in call.axes(tensor)[-2 : -1 if tensor is value and value is not key else None]:
            call.pin(axis, f"{call.place} needs whole heads")
    axes: Axes = []
    for span in aligned(call, call.tensors, call.result.shape)[:-2]:
        length = max((len(axis.labels) for _, axis in span if axis), default=0)
        # With grouped queries, a key and value head serves several neighbouring query heads.
        spread = [(t, a and a.take(np.arange(len(a.labels)).repeat(length // len(a.labels)))) for t, a in span]
        labels = call.join([axis for _, axis in spread])
        from_value = next((axis for tensor, axis in spread if tensor is value and axis), None)
        axes.append(None if labels is None else zeros_only(from_value) or Axis.of(labels))
    width = call.axes(value)[-1]
    if width is not None and any(axes):
        call.labels.disfavour(width.labels)
    scores = math.prod(call.result.shape[:-1]) * key.shape[-2]
    call.macs.append(
        (call.path or call.name, scores * (query.shape[-1] + value.shape[-1]), tuple(map(labels_of, axes)))
    )
    call.put(call.result, [*axes, None, zeros_only(width)])


@rule("multi_head_attention_forward run_attention")
def multi_head(call: Call) -> None:
    inputs, count = call.args[:3], call.args[4]
    packed, in_bias, bias_k, bias_v, add_zero, _, out_weight, out_bias = call.args[5:13]
    if call.kwargs.get("static_k") is not None or call.kwargs.get("static_v") is not None:
        raise NoRuleError
    inner = out_weight.shape[1]
    heads = call.labels.fresh(count)
    channels = Axis.of(heads.repeat(inner // count))
    thrice = channels.take(np.tile(np.arange(inner), 3))
    for vector, spanned in ((in_bias, thrice), (bias_k, channels), (bias_v, channels)):
        if vector is not None:
            call.join([spanned, call.axes(vector)[-1]])
    _couple_masks(call, heads)

    for part, (x, letter) in enumerate(zip(inputs, "qkv", strict=True)):
        *positions, source = call.axes(x)
        for axis in positions:
            call.pin(axis)
        weight = call.kwargs[f"{letter}_proj_weight"] if packed is None else packed
        rows = slice(None) if packed is None else slice(part * inner, (part + 1) * inner)
        connect(call, source, weight, 1, math.prod(x.shape[:-1]) * inner / len(weight))
        call.join([channels if packed is None else thrice, call.axes(weight)[0]])
        blocks = weight[rows][None, :, :, None]
        if read := read_through(call, source, weight, blocks, in_bias):
            read.first_row = part * inner
    values = output_constants(call, source, weight, blocks, None)  # of the value projection, which came last
    if in_bias is not None:
        offsets = call.axes(in_bias)[0]
        values += np.nan if offsets is None else offsets.values[2 * inner :]
    attended = Axis(channels.labels, values)  # a head's weights add up to 1, so it passes a constant value on
    if add_zero or bias_v is not None:
        attended = Axis(channels.labels, np.where((values == 0) & (bias_v is None), 0.0, np.nan))
    call.writes(f"{call.path} heads".lstrip(), channels.labels)

    output, weights = call.result
    queries = math.prod(output.shape[:-1])
    call.macs.append((call.path, 2 * queries * len(inputs[1]) * inner, (heads,)))
    labels = connect(call, attended, out_weight, 1, queries)
    blocks = out_weight[None, :, :, None]
    read_through(call, attended, out_weight, blocks, out_bias)
    target = None if labels is None else Axis(labels, output_constants(call, attended, out_weight, blocks, out_bias))
    if out_bias is not None:
        call.join([target, call.axes(out_bias)[0]])
    call.writes(call.layer_name(out_weight), labels)
    call.put(output, [*[None] * (output.dim() - 1), target])
    if weights is not None:
        reason = f"the attention weights of '{call.path}' are used, and every head has a part in them"
        call.put(weights, [None] * weights.dim(), pin_on_use=(heads, reason))


def _couple_masks(call: Call, heads: np.ndarray) -> None:
    for name in ("attn_mask", "key_padding_mask"):
        mask = call.kwargs.get(name)
        if isinstance(mask, Tensor):
            for axis in call.axes(mask):
                call.pin(axis)
            if mask.dim() == 3:
                call.labels.pin(heads, f"'{call.path}' is given a mask for each head")
