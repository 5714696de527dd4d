"""Matrix products in all their spellings, each read as an einsum."""

import math
import string
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
from torch import Tensor

from sentei.channels.operators.elementwise import note_numbers
from sentei.channels.operators.layers import dense
from sentei.channels.operators.table import rule
from sentei.channels.record import Read
from sentei.channels.shadows import Axes, Axis, Call, NoRuleError, unknown

Subscripts = Sequence[Hashable]  # a letter for each axis; broadcast axes are numbered from the last


def contract(call: Call, operands: Sequence[Tensor], inputs: Sequence[Subscripts], output: Subscripts) -> Axes:
    """Couple the axes that share a subscript, and return the result's. A zero in any factor makes a product zero."""
    places: dict[Hashable, list[tuple[Tensor, int]]] = defaultdict(list)
    for operand, subscripts in zip(operands, inputs, strict=True):
        for dim, (subscript, length) in enumerate(zip(subscripts, operand.shape, strict=True)):
            if length > 1:
                places[subscript].append((operand, dim))
    axes: dict[Hashable, Axis] = {}
    for subscript, users in places.items():
        parts = [call.axes(operand)[dim] for operand, dim in users]
        if (labels := call.join(parts)) is None:
            continue
        zero = np.any([part.values == 0 for part in parts if part is not None], 0)
        axes[subscript] = axis = Axis(labels, np.where(zero, 0.0, np.nan))
        weights = [operand for operand, _ in users if call.shadow(operand).learned]
        if subscript not in output:
            call.mask(*users[0], labels)
            if weights:
                call.record.reads.append(Read(call.number, labels, axis.values))
            else:
                call.combines(axis)
        elif len(weights) == len(users) and not call.learned:
            call.writes(call.layer_name(weights[0]), labels)
    if not call.learned:
        count = math.prod(operand.shape[dim] for (operand, dim), *_ in places.values())
        call.macs.append((call.path or call.name, count, tuple(axis.labels for axis in axes.values())))
    return [axes.get(subscript) for subscript in output]


def _batch(rank: int) -> list[int]:
    return list(range(rank, 0, -1))


def _matmul(call: Call, left: Tensor, right: Tensor) -> Axes:
    rows, columns = ["m"][: left.dim() - 1], ["n"][: right.dim() - 1]
    inputs = [[*_batch(left.dim() - 2), *rows, "k"], [*_batch(right.dim() - 2), "k", *columns]]
    return contract(call, [left, right], inputs, [*_batch(max(left.dim(), right.dim()) - 2), *rows, *columns])


@rule("matmul rmatmul mm bmm mv dot vdot spmm sparse_mm")
def matmul(call: Call) -> None:
    left, right = call.tensors[::-1] if call.name == "rmatmul" else call.tensors
    if right.dim() == 2 and call.shadow(right).learned and not call.shadow(left).learned:
        dense(call, left, right, 0, None)
    else:
        call.put(call.result, _matmul(call, left, right))


def _add(call: Call, axes: Axes, offset: Tensor) -> Axes:
    """The axes of a product after a tensor is added, with broadcasting."""
    axes = [unknown(axis) for axis in axes]
    for back, axis in enumerate(reversed(call.axes(offset)), 1):
        if offset.shape[-back] > 1:
            call.join([axes[-back], axis])
    return axes


@rule("baddbmm")
def baddbmm(call: Call) -> None:
    note_numbers(call)
    call.put(call.result, _add(call, _matmul(call, call.arg(1, "batch1"), call.arg(2, "batch2")), call.input))


@rule("bilinear")
def bilinear(call: Call) -> None:
    first, second, weight, bias = (
        call.arg(0, "input1"),
        call.arg(1, "input2"),
        call.arg(2, "weight"),
        call.arg(3, "bias"),
    )
    batch = _batch(first.dim() - 1)
    axes = contract(call, [weight, first, second], ["oij", [*batch, "i"], [*batch, "j"]], [*batch, "o"])
    if bias is not None:
        outputs, offsets = axes[-1], call.axes(bias)[0]
        axes = _add(call, axes, bias)
        axes[-1] = outputs and offsets and Axis(outputs.labels, outputs.values + offsets.values)
    call.put(call.result, axes)


@rule("outer")
def outer(call: Call) -> None:
    call.put(call.result, contract(call, call.tensors, "ij", "ij"))


@rule("einsum")
def einsum(call: Call) -> None:
    equation = call.args[0]
    if not isinstance(equation, str):
        raise NoRuleError
    left, arrow, right = equation.replace(" ", "").partition("->")
    if not arrow:
        right = "..." + "".join(
            sorted(letter for letter in left if letter in string.ascii_letters and left.count(letter) == 1)
        )
    inputs = [_subscripts(term, tensor.dim()) for term, tensor in zip(left.split(","), call.tensors, strict=True)]
    call.put(call.result, contract(call, call.tensors, inputs, _subscripts(right, call.result.dim())))


def _subscripts(term: str, rank: int) -> Subscripts:
    before, _, after = term.partition("...")
    return [*before, *_batch(rank - len(before) - len(after)), *after]
