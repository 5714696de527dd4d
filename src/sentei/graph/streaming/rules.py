"""What each primitive becomes in a stream.

Each value of the whole-sequence graph becomes a plain `Value` if it does not depend on time, a `Timed`
if it is a sequence, or a `Final` if it sums up the sequence, which a stream gives for the steps so far.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NoReturn

from sentei.codegen import index
from sentei.codegen.index import Index, ceil_div, exact_quotient, product
from sentei.errors import UnsupportedError
from sentei.graph import composite, ops
from sentei.graph.ir import Node, Value
from sentei.graph.operators import ELEMENTWISE, free_symbols
from sentei.graph.quantise import is_quantised
from sentei.graph.rewrite import copy_node
from sentei.graph.streaming.clock import Clock, Timed, resized
from sentei.kernels.identity import identity


@dataclass(frozen=True)
class Final:
    value: Value
    layer: str  # where the sequence was summed up


Part = Value | Timed | Final


def value_of(part: Part) -> Value:
    return part if isinstance(part, Value) else part.value


def refuse(layer: str, problem: str) -> NoReturn:
    place = f"layer {layer!r}" if layer else "its own forward"
    raise UnsupportedError(f"the model cannot be streamed: {place} {problem}")


class Rules:
    """`length` is that of the inputs in the whole-sequence graph: a symbol or a number. `needed` is what it reads."""

    def __init__(self, clock: Clock, length: Index, needed: set[Value]) -> None:
        self.clock, self.graph, self.length, self.needed = clock, clock.graph, length, needed
        self.time = index.symbols(length)
        self.met: set[str] = set()  # the operators that have been found to run along time

    def lower(self, node: Node, inputs: list[Part]) -> list[Part]:
        timed = [x for x in inputs if isinstance(x, Timed)]
        finals = [x for x in inputs if isinstance(x, Final)]
        if timed and finals:
            refuse(finals[0].layer, "sums up the whole sequence, and earlier steps then depend on the result")
        if not timed and free_symbols(node.attrs) & self.time:
            return [self._source(node, inputs)]
        if not timed:
            outputs = copy_node(self.graph, node, [value_of(x) for x in inputs], {})
            return [Final(y, finals[0].layer) if finals else y for y in outputs]
        if node.op != "reshape" and any(x.merged != (1, 1) for x in timed) and not self._rowwise(node, timed[0]):
            refuse(node.layer, "works on an axis in which time is merged with another")
        rule = self._elementwise if node.op in ELEMENTWISE else getattr(self, f"_{node.op}", None)
        if rule is None:
            refuse(node.layer, f"applies {node.op} to a sequence")
        result = rule(node, *inputs)
        return result if isinstance(result, list) else [result]

    def available(self, x: Timed) -> Index:
        """How many positions are known once the input has ended."""
        return (self.length - 1 - x.first) // x.period + 1

    def _held_back(self, x: Timed) -> Timed:
        """A sequence whose end has been cut off is a delayed one."""
        spare = self.available(x) - x.length
        if isinstance(spare, int) and spare > 0 and (self.time or x.first < 0):
            return self.clock.delayed(x, x.first + spare * x.period)
        return x

    def complete(self, x: Timed, layer: str) -> Timed:
        """Insist that the sequence ends when the input does."""
        x = self._held_back(x)
        if self.available(x) != x.length:
            if x.first > 0:
                refuse(x.late, "looks into the future. Pad it on the left only, or cut the end off its output")
            refuse(layer, "takes a sequence that does not end where the input does")
        return x

    def _rowwise(self, node: Node, x: Timed) -> bool:
        across = node.op == "reduce" and x.axis not in node.attrs["axes"]
        return across or node.op in ELEMENTWISE or node.op in ("linear", "transpose", "top", "cumsum", "scatter")

    def _copy(self, node: Node, *inputs: Part, **changes: Any) -> Value:
        return self.graph.add(node.op, *map(value_of, inputs), **{**node.attrs, **changes})

    def _each_step(self, node: Node, x: Timed, **changes: Any) -> Timed:
        x = self.clock.delayed(x, 0)  # only a view leaves padding as it is
        return replace(x, value=self._copy(node, x, **changes))

    def _moved(self, node: Node, x: Timed, value: Value, first: int, period: int) -> Timed:
        late = x.late if x.first > 0 else node.layer
        return replace(x, value=value, first=first, period=period, late=late, length=node.output.shape[x.axis])

    def _source(self, node: Node, inputs: list[Part]) -> Part:
        """A value that has the input's length without depending on its data."""
        if node.op == "size":
            return Final(self.clock.so_far(node.attrs["size"], min(self.time)), node.layer)
        shape = node.output.shape
        axes = [axis for axis, size in enumerate(shape) if index.symbols(size) & self.time]
        if len(axes) > 1:
            refuse(node.layer, "relates every step to every other")
        if any(isinstance(x, Final) for x in inputs):
            refuse(node.layer, "spreads a summary of the whole sequence over its steps")
        if axes and shape[axes[0]] == self.length:
            if node.op == "iota":
                return Timed(self.clock.times(), 0, self.length)
            if node.op == "expand":
                value = ops.expand(value_of(inputs[0]), resized(shape, axes[0], self.clock.size))
                return Timed(value, axes[0], self.length)
            if node.op == "slice" and isinstance(node.attrs["start"], int):
                positions = self.clock.times() * node.attrs["step"] + node.attrs["start"]
                return Timed(self._table(value_of(inputs[0]), axes[0], positions), axes[0], self.length)
        refuse(node.layer, "depends on the length of the whole sequence")

    def _table(self, table: Value, axis: int, positions: Value) -> Value:
        inside = ops.apply("equal", positions, composite.clip(positions, 0, table.shape[axis] - 1))
        positions = ops.check(positions, inside, f"the stream has passed the {table.shape[axis]} positions it knows")
        return self.graph.add("gather", table, positions, axis=axis)

    def _aligned(self, node: Node, inputs: tuple[Part, ...], rank: int) -> tuple[Timed, list[Value]]:
        """Operands that broadcast, with position p of each at the same step."""
        timed = [x for x in inputs if isinstance(x, Timed)]
        lead = max(timed, key=lambda x: x.first)
        axis, first = lead.axis + rank - lead.value.rank, max(lead.first, 0)
        if any((x.axis + rank - x.value.rank, x.period, x.merged) != (axis, lead.period, lead.merged) for x in timed):
            refuse(node.layer, "relates every step to every other, or joins sequences of different rates")
        values = []
        for x in inputs:
            own = axis + value_of(x).rank - rank
            if isinstance(x, Timed):
                if x.merged != (1, 1) and x.first < first:
                    refuse(node.layer, "works on an axis in which time is merged with another")
                values.append(self.clock.delayed(x, first).value)
            elif own < 0 or value_of(x).shape[own] == 1:
                values.append(value_of(x))
            elif composite.uniform(value_of(x)) is not None:
                values.append(ops.narrow(value_of(x), own, 0, 1))
            elif (first, lead.period, lead.merged) == (0, 1, (1, 1)) and value_of(x).data is not None:
                values.append(self._table(value_of(x), own, self.clock.times()))
            else:
                refuse(node.layer, "combines a sequence with a tensor that has an entry for each of its steps")
        return replace(lead, axis=axis, first=first), values

    def _elementwise(self, node: Node, *inputs: Part) -> Part:
        lead, values = self._aligned(node, inputs, node.output.rank)
        return replace(lead, value=self._copy(node, *values))

    def _matmul(self, node: Node, a: Part, b: Part) -> Part:
        last = node.output.rank - 1
        axes = tuple(x.axis if isinstance(x, Timed) else None for x in (a, b))
        if all(axis is None or axis < last - 1 for axis in axes):
            return self._elementwise(node, a, b)
        if axes not in ((last - 1, None), (None, last)):
            refuse(node.layer, "mixes the steps of a sequence by a matrix product, as attention does")
        parts = [self.clock.delayed(x, 0) if isinstance(x, Timed) else x for x in (a, b)]
        return replace(next(x for x in parts if isinstance(x, Timed)), value=self._copy(node, *parts))

    def _linear(self, node: Node, x: Timed) -> Part:
        if x.axis == x.value.rank - 1:
            refuse(node.layer, "reads all the steps of the sequence at once")
        return self._each_step(node, x)

    def _transpose(self, node: Node, x: Timed) -> Part:
        return replace(x, value=self._copy(node, x), axis=node.attrs["order"].index(x.axis))

    def _expand(self, node: Node, x: Timed) -> Part:
        if any(index.symbols(size) & self.time for size in resized(node.output.shape, x.axis, 1)):
            refuse(node.layer, "relates every step to every other")
        return replace(x, value=self._copy(node, x, shape=resized(node.output.shape, x.axis, self.clock.size)))

    def _reshape(self, node: Node, x: Timed) -> Part:
        before, shape = product(node.inputs[0].shape[: x.axis]) * x.merged[0], node.output.shape
        for axis in range(len(shape)):
            outer = exact_quotient(before, product(shape[:axis]))
            inner = None if outer is None else exact_quotient(shape[axis], outer * x.length)
            if outer is not None and inner is not None:
                x = x if (outer, inner) == (1, 1) else self.clock.delayed(x, 0)
                value = ops.reshape(x.value, resized(shape, axis, outer * self.clock.size * inner))
                return replace(x, value=value, axis=axis, merged=(outer, inner))
        refuse(node.layer, "splits the time axis")

    def _gather(self, node: Node, x: Part, indices: Part) -> Part:
        axis = node.attrs["axis"]
        if isinstance(indices, Timed) and not isinstance(x, Timed):
            indices = self.clock.delayed(indices, 0)
            return replace(indices, value=self._copy(node, x, indices), axis=axis + indices.axis)
        if not isinstance(x, Timed) or isinstance(indices, Timed) or x.axis == axis:
            refuse(node.layer, "picks steps out of the sequence by index")
        shift = value_of(indices).rank - 1 if x.axis > axis else 0
        return replace(x, value=self._copy(node, x, indices), axis=x.axis + shift)

    def _top(self, node: Node, x: Timed) -> Part:
        if x.axis == x.value.rank - 1:
            refuse(node.layer, "sorts the steps of the sequence")
        return self._each_step(node, x)

    def _cumsum(self, node: Node, x: Timed) -> Part:
        if x.axis == node.attrs["axis"]:
            refuse(node.layer, "keeps a running sum of integers, or of a short fixed length, over the steps")
        return self._each_step(node, x)

    def _scatter(self, node: Node, *inputs: Part) -> Part:
        if any(isinstance(x, Timed) and x.axis == node.attrs["axis"] for x in inputs):
            refuse(node.layer, "moves steps of the sequence by index")
        return self._elementwise(node, *inputs)

    def _padded(self, node: Node, x: Timed, count: Index, fill: float) -> Timed:
        if not isinstance(count, int):
            refuse(node.layer, "pads by an amount that depends on the input's size")
        if node.output.shape[x.axis] != x.length + count:
            # Padding after the end must stay in the future, where the stream never gets to it.
            x = self._held_back(x)
            if not index.is_non_negative(x.length - self.available(x)):
                refuse(node.layer, "pads the end of a sequence that has been cut short")
        if count == 0:
            return replace(x, length=node.output.shape[x.axis])
        x = x if x.fill == fill else self.clock.delayed(x, 0)
        x = replace(x, value=self.clock.only_real(x, fill), fill=fill)
        return self._moved(node, x, x.value, x.first - count * x.period, x.period)

    def _pad(self, node: Node, x: Timed) -> Part:
        before, after, fill = (node.attrs[name] for name in ("before", "after", "fill"))
        others = list(zip(resized(before, x.axis, 0), resized(after, x.axis, 0), strict=True))
        if any(sides != (0, 0) for sides in others):
            x = x if x.fill == fill else self.clock.delayed(x, 0)
            x = replace(x, value=ops.pad(x.value, others, fill))
        return self._padded(node, x, before[x.axis], fill)

    def _concat(self, node: Node, *parts: Part) -> Part:
        timed = [x for x in parts if isinstance(x, Timed)]
        if node.attrs["axis"] != timed[0].axis:
            lead, values = self._aligned(node, parts, node.output.rank)
            values = [ops.expand(x, resized(x.shape, lead.axis, self.clock.size)) for x in values]
            return replace(lead, value=self._copy(node, *values))
        front = [value_of(x) for x in parts[: parts.index(timed[0])]]
        fills = {composite.uniform(x) for x in front} or {0}
        fill = fills.pop()
        if len(timed) > 1 or fills or fill is None:
            refuse(node.layer, "joins sequences in time, or pads with something other than one number")
        return self._padded(node, timed[0], sum(x.shape[timed[0].axis] for x in front), fill)

    def _slice(self, node: Node, x: Timed) -> Part:
        axis, start, size, step = (node.attrs[name] for name in ("axis", "start", "size", "step"))
        if axis != x.axis:
            return replace(x, value=self._copy(node, x))
        if step < 0:
            refuse(node.layer, "reverses the sequence")
        if isinstance(start, int) and (index.symbols(size) if self.time else size > 1):
            return self._moved(node, x, x.value, x.first + start * x.period, x.period * step)
        x = self.complete(x, node.layer)
        back = x.length - start
        if not isinstance(back, int) or not isinstance(size, int) or (back > 1 and (x.period > 1 or not self.time)):
            refuse(node.layer, "picks steps other than the latest")
        if x.period == 1:
            return Final(
                ops.narrow(self.clock.with_past(x, back - 1), axis, self.clock.size - 1, size, step), node.layer
            )
        before = ops.full(self.graph, node.output.shape, x.fill if x.first < 0 else 0, x.value.dtype)
        state, held = self.clock.remembered("last", before)
        first, count = self.clock.real_entries(x)
        latest = self.clock.take(x.value, axis, ops.reshape(first + (count - 1) * x.period, (1,)))
        self.clock.updates[state] = composite.where(ops.apply("equal", count, 0), held, latest)
        return Final(self.clock.updates[state], node.layer)

    def _reduce(self, node: Node, x: Timed) -> Part:
        if x.axis not in node.attrs["axes"]:
            return self._each_step(node, x)
        x, kind = self.complete(self.clock.delayed(x, 0), node.layer), node.attrs["kind"]
        nothing = identity(kind, x.value.dtype)
        part = ops.reduce(self.clock.only_real(x, nothing), kind, node.attrs["axes"], keep=True)
        if kind == "sum" and not self.time and is_quantised(node.output.graph):
            # It was scaled for the fixed length, and could wrap beyond it. A free length has such a check already.
            within = ops.apply("less_equal", self.clock.elapsed() + self.clock.size, self.length)
            part = ops.check(part, within, f"in int8, a sum over time may have at most {self.length} steps")
        state, total = self.clock.remembered(kind, ops.full(self.graph, part.shape, nothing, part.dtype))
        self.clock.updates[state] = ops.apply("add" if kind == "sum" else kind, total, part)
        return Final(self.clock.updates[state], node.layer)

    def _conv(self, node: Node, x: Timed) -> Part:
        if x.axis == 1 and node.op == "conv":
            refuse(node.layer, "takes the steps of the sequence as its channels")
        if x.axis < 2:
            return self._each_step(node, x)
        at, stride, dilation = x.axis - 2, node.attrs["stride"], node.attrs["dilation"]
        kernel = node.attrs["kernel"] if node.op == "pool" else node.attrs["weight"].shape[2:]
        reach = (kernel[at] - 1) * dilation[at] * x.period
        if reach:
            self.met.add("window")
        x = self.clock.delayed(x, -reach)
        spacing = dilation[at] * x.period
        every = spacing if self.clock.size == 1 else 1  # a single step needs only its own taps
        window = {"stride": resized(stride, at, 1), "dilation": resized(dilation, at, spacing // every)}
        y = self._copy(node, self.clock.with_past(x, reach, every), **window)
        return self._moved(node, x, y, x.first + reach, x.period * stride[at])

    _pool = _conv

    def _recurrent(self, node: Node, x: Part, *rest: Part) -> list[Part]:
        cell, clock = node.attrs["cell"], self.clock
        roles = "hc" if cell.kind == "lstm" else "h"
        if not isinstance(x, Timed) or x.axis != 0 or any(isinstance(each, Timed) for each in rest):
            refuse(node.layer, "runs along another axis than time")
        self.met.add("recurrent")
        if node.attrs["reverse"]:
            refuse(node.layer, "runs backwards in time, as a bidirectional layer does, and so looks into the future")
        if len(rest) > len(roles):
            refuse(node.layer, "takes the lengths of packed sequences, which a stream does not have")
        x = clock.delayed(x, 0)
        states, initial = zip(*map(clock.remembered, roles, map(value_of, rest)), strict=True)
        if (x.first, x.period) == (0, 1):
            results = list(ops.recurrent(x.value, cell, *initial))
        else:  # run over the real entries alone, and spread the results back
            first, count = clock.real_entries(x)
            real = clock.take(x.value, 0, ops.iota(self.graph, ceil_div(clock.size, x.period)) * x.period + first)
            lengths = ops.expand(count, real.shape[1:2])
            results = list(self.graph.add_all("recurrent", real, *initial, lengths, cell=cell, reverse=False))
            places = (ops.iota(self.graph, clock.size) - first) / x.period
            results = [clock.take(y, 0, places) if y.rank == 3 else y for y in results]
        clock.updates.update(zip(states, results[1:], strict=False))
        if any(y in self.needed for y in node.outputs[1 : 1 + len(roles)]) and self.available(x) != x.length:
            self.complete(x, node.layer)
            refuse(node.layer, "gives its last state for a sequence that ends before the input does")
        return [replace(x, value=y) if y.rank == 3 else Final(y, node.layer) for y in results]
