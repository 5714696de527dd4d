"""Branches, loops and sequences. All are settled while reading: one branch is taken, and loops are unrolled."""

from collections.abc import Sequence
from typing import Any

from sentei.errors import SenteiError, UnsupportedError
from sentei.graph import composite, ops
from sentei.graph.ir import Value
from sentei.interchange.onnx_in.reader import Body
from sentei.interchange.onnx_in.table import Indices, Ints, Scope, operator

MOST_STEPS = 1024


def _truth(scope: Scope, condition: Value) -> bool:
    (answer,) = scope.sizes.read(condition, "a condition")
    return bool(answer)


def _checked_steps(count: int) -> int:
    if count > MOST_STEPS:
        raise UnsupportedError(f"over {MOST_STEPS} steps to unroll")
    return count


@operator("If")
def branch(scope: Scope, condition: Value, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    return tuple((then_branch if _truth(scope, condition) else else_branch)())


@operator("Loop")
def loop(scope: Scope, trips: Ints | None = None, condition: Value | None = None, *carried: Any, body: Body) -> Any:
    states = list(carried)
    rows: list[list[Value]] = []  # the scan outputs of each step
    going = condition or scope.graph.constant(True)
    while (trips is None or len(rows) < trips[0]) and (condition is None or _truth(scope, going)):
        step = scope.graph.constant(_checked_steps(len(rows)), "int64")
        going, *results = body(step, going, *states)
        states = results[: len(states)]
        rows.append(results[len(states) :])
    return *states, *(composite.stack(column, 0) for column in zip(*rows, strict=True))


@operator("Scan")
def scan(
    scope: Scope,
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    if scope.opset < 9:
        raise UnsupportedError("an operator set older than 9")
    states, scanned = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    sources = list(
        zip(scanned, scan_input_axes or [0] * len(scanned), scan_input_directions or [0] * len(scanned), strict=True)
    )
    steps = _checked_steps(
        scope.sizes.fixed(scanned[0].shape[sources[0][1]], "a Scan is unrolled, so its length is fixed")
    )
    for x, axis, _ in sources:
        scope.graph.require_equal(x.shape[axis], steps, "scanned inputs must be of one length")
    rows = []
    for t in range(steps):
        results = body(*states, *(ops.select(x, axis, steps - 1 - t if back else t) for x, axis, back in sources))
        states = results[: len(states)]
        rows.append(results[len(states) :])
    columns = list(zip(*rows, strict=True))
    targets = zip(
        columns, scan_output_axes or [0] * len(columns), scan_output_directions or [0] * len(columns), strict=True
    )
    return *states, *(composite.stack(column[:: -1 if back else 1], axis) for column, axis, back in targets)


@operator("SequenceConstruct")
def sequence_construct(*items: Value) -> list[Value]:
    return list(items)


@operator("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Value]:
    return []


@operator("SequenceAt")
def sequence_at(items: Any, position: Ints) -> Any:
    return items[position[0]]


@operator("SequenceInsert")
def sequence_insert(items: Any, item: Value, position: Ints | None = None) -> list[Value]:
    at = len(items) if position is None else position[0]
    if abs(at) > len(items):
        raise SenteiError(f"a sequence of {len(items)} has no position {at}")
    return [*items[:at], item, *items[at:]]


@operator("SequenceLength")
def sequence_length(scope: Scope, items: Any) -> Value:
    return scope.graph.constant(len(items), "int64")


@operator("ConcatFromSequence")
def concat_from_sequence(items: Any, *, axis: int, new_axis: int = 0) -> Value:
    return composite.stack(items, axis) if new_axis else ops.concat(items, axis)


@operator("SplitToSequence")
def split_to_sequence(
    scope: Scope, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Value]:
    axis = ops.axis_of(x.rank, axis)
    sizes: Indices = [1] if split is None else scope.sizes.read(split, "a size")
    if split is None or split.rank == 0:
        whole, part = (
            scope.sizes.fixed(size, "the number of parts must be known") for size in (x.shape[axis], sizes[0])
        )
        _checked_steps(whole // part)
        sizes = [min(part, whole - start) for start in range(0, whole, part)]
    parts = composite.split(x, axis, sizes)
    return parts if keepdims or split is not None else [ops.squeeze(part, [axis]) for part in parts]
