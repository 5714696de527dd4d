"""Rebuilds a float graph in integers, one primitive at a time. Only its inputs and outputs stay float."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sentei.codegen.index import Index, evaluate, maximum, product
from sentei.errors import SenteiError
from sentei.graph import ops
from sentei.graph.ir import Graph, Node, Value
from sentei.graph.operators import ELEMENTWISE, FLOAT, INT16, INT32, INT64
from sentei.graph.quantise.cells import integer_cell
from sentei.graph.quantise.elementwise import Chains, lower_elementwise
from sentei.graph.quantise.ranges import MOVES, Observed
from sentei.graph.quantise.tensors import Tensors, refuse, widened
from sentei.graph.quantise.weights import input_width, round_rows, round_weights
from sentei.graph.rewrite import copy_node, live_nodes
from sentei.kernels.fixed import WIDEST, Fixed
from sentei.kernels.fixed_cell import CELL_WIDTH, CellBits


class Lowering:
    def __init__(self, old: Graph, seen: Observed, gains: dict[str, np.ndarray]) -> None:
        """`gains` are further fraction bits for the features of some inputs, which `old` takes as already applied."""
        self.tensors = Tensors(old, seen, self.lower)
        self.old, self.new, self.gains = old, self.tensors.new, gains
        self.chains = Chains(old)
        self.unscaled: dict[Value, tuple[Value, Callable[[Value], Fixed]]] = {}  # sums that are pooled first

    def run(self) -> Graph:
        for node in self.old.nodes:
            if any(x.data is not None and x.dtype == FLOAT and np.isnan(x.data).any() for x in node.inputs):
                raise refuse(node, f"{node.op} with a constant that is NaN")
            if node.op != "constant" and node.output not in self.chains.root:  # those wait until they are wanted
                self.lower(node)
        for name, y in self.old.outputs.items():
            with self.new.within(y.node.layer):
                if y.dtype == FLOAT:
                    x = self.tensors.narrow(y)
                    self.new.outputs[name] = self.new.add("dequantise", x.raw, bits=x.bits)
                else:
                    self.new.outputs[name] = self.tensors.other(y)
        self.new.nodes = live_nodes(self.new)
        return self.new

    def lower(self, node: Node) -> None:
        tensors = self.tensors
        with self.new.within(node.layer):
            if all(x.dtype != FLOAT for x in (*node.inputs, *node.outputs)):
                results = copy_node(self.new, node, [tensors.other(x) for x in node.inputs], {})
                tensors.others.update(zip(node.outputs, results, strict=True))
            elif node.op in ELEMENTWISE:
                self.limit_positions(node)
                lower_elementwise(tensors, self.chains, node)
            elif node.op in MOVES:
                self.move(node, tensors.stored(node.inputs[0]))
            else:
                getattr(self, node.op)(node)

    def move(self, node: Node, x: Fixed, *rest: Value, **changes: object) -> None:
        """An operator that only picks among its input's values."""
        self.tensors.put(node.output, replace(x, raw=self.new.add(node.op, x.raw, *rest, **{**node.attrs, **changes})))

    def limited(self, x: Value, size: Index, most: int, message: str) -> Value:
        """`x`, but a call fails if `size` is above `most`. Unlike a requirement, it also holds for a stream."""
        return ops.check(x, self.new.apply("less_equal", self.new.lift(size, INT64), most), f"in int8, {message}")

    def limit_positions(self, node: Node) -> None:
        """Positions that become numbers, as in a positional encoding, would saturate on a much longer input."""
        sources = [x for x in node.inputs if x.dtype.kind == "i"]
        for source in sources:
            if source.node.op == "iota":
                size, x = source.node.attrs["size"], node.inputs[0]
                most = 2 * evaluate(size, self.tensors.sizes)
                message = f"its positions were calibrated for at most {most}"
                self.tensors.others[x] = self.limited(self.tensors.other(x), size, most, message)
            sources.extend(x for x in source.node.inputs if x.dtype.kind == "i" and x not in sources)

    def input(self, node: Node) -> None:
        name, y = node.attrs["name"], node.output
        bits = self.tensors.bits(y)
        if bits is None and self.tensors.readers[y]:
            raise SenteiError(
                f"input {name!r} is zero all through the calibration data, so its scale is unknown. If it is a state, "
                "calibrate with the states of real use; if it is always zero, say so with `constants`"
            )
        x = self.new.input(name, FLOAT, y.shape)
        raw = self.new.add("quantise", x, self.new.constant((bits or 0) + self.gains.get(name, 0), INT32))
        self.tensors.put(y, Fixed(self.tensors.apply, raw, bits or 0))

    def constant(self, node: Node) -> None:
        self.tensors.put(
            node.output, self.tensors.constant(node.output, 8 * self.tensors.ranges[node.output].peak or 1.0)
        )

    def concat(self, node: Node) -> None:
        tensors = self.tensors
        finest = max(tensors.stored(x).bits for x in node.inputs if x.data is None)
        bits = tensors.bits(node.output)
        bits = finest if bits is None else bits
        alike = {tensors.stored(x).bits if x.data is None and tensors.stored(x).fits(16) else None for x in node.inputs}
        parts = [tensors.exactly(x, finest if alike == {finest} else bits) for x in node.inputs]
        raw = self.new.add("concat", *(x.raw for x in parts), **node.attrs)
        low, high = min(x.low for x in parts), max(x.high for x in parts)
        tensors.put(node.output, Fixed(tensors.apply, raw, parts[0].bits, low, high))

    def pad(self, node: Node) -> None:
        fill, bits = node.attrs["fill"], self.tensors.bits(node.output)
        plain = fill == 0 or not math.isfinite(fill) or bits is None
        x = self.tensors.narrow(node.inputs[0]) if plain else self.tensors.exactly(node.inputs[0], bits or 0)
        fill = int(np.clip(np.nan_to_num(np.rint(np.ldexp(float(fill), x.bits))), -32768, 32767))
        self.move(node, replace(x, low=min(x.low, fill), high=max(x.high, fill)), fill=fill)

    def gather(self, node: Node) -> None:
        table, indices = node.inputs[0].data, self.tensors.other(node.inputs[1])
        if table is None or table.ndim != 2 or node.attrs["axis"] != 0 or table.shape[1] < 8:
            return self.move(node, self.tensors.narrow(node.inputs[0]), indices)
        rows, factors, bits = round_rows(_finite(node, table))
        scales, picked = (
            self.new.add("gather", self.new.constant(x), indices, axis=0) for x in (factors[:, None], rows)
        )
        peak = 127 * int(factors.max())
        raw = ops.cast(picked, INT32) * ops.cast(scales, INT32)
        self.tensors.put(node.output, Fixed(self.tensors.apply, raw, bits, -peak, peak))

    def cumsum(self, node: Node) -> None:
        (x,) = node.inputs
        self.total(node, self.tensors.wide(x), x.shape[node.attrs["axis"]], node.op, node.attrs)

    def top(self, node: Node) -> None:
        self.tensors.others[node.output] = self.new.add("top", self.tensors.stored(node.inputs[0]).raw, **node.attrs)

    def scatter(self, node: Node) -> None:
        tensors, (x, indices, updates), adds = self.tensors, node.inputs, node.attrs["kind"] == "sum"
        scaled = (node.output, x, updates) if adds else (node.output,)  # terms may be larger than their sum
        bits = min((each for each in map(tensors.bits, scaled) if each is not None), default=0)
        old, new = (tensors.exactly(each, bits) for each in (x, updates))
        if not adds:
            merged = replace(old, low=min(old.low, new.low), high=max(old.high, new.high))
            return self.move(node, merged, tensors.other(indices), new.raw)
        most, axis = 2**16 - 2, node.attrs["axis"]
        count = maximum(indices.shape[axis], updates.shape[axis])
        places = self.limited(tensors.other(indices), count, most, f"a scatter adds at most {most} terms")
        total = Fixed(tensors.apply, widened(old).raw, bits, -(most + 1) * 2**15, (most + 1) * 2**15)
        self.move(node, total, places, widened(new).raw)

    def linear(self, node: Node) -> None:
        tensors, y = self.tensors, node.output
        weight, bias = (_finite(node, node.attrs[name]) for name in ("weight", "bias"))
        x, width = tensors.narrow(node.inputs[0]), input_width(weight)
        if not x.fits(width):
            x = tensors.exactly(node.inputs[0], x.safe_bits(width), width)
        rounded, bits = round_weights(weight, bias, x.bits, x.peak, tensors.rows[node, "x"])
        sums = self.new.add(node.op, x.raw, **{**node.attrs, "weight": rounded.weight, "bias": rounded.bias})
        factors = rounded.factors.reshape(-1, *(1,) * (y.rank - 2 if node.op == "conv" else 0))
        peak = rounded.largest_result(x.peak)

        def scaled(raw: Value) -> Fixed:
            return Fixed(tensors.apply, tensors.apply("mul_high", raw, factors), bits, -peak, peak)

        reader = tensors.only_reader(y)
        if node.op == "conv" and reader and _picks_from_few(reader):
            self.unscaled[y] = sums, scaled
        else:
            tensors.put(y, scaled(sums))

    conv = linear

    def pool(self, node: Node) -> None:
        (x,) = node.inputs
        if x in self.unscaled:
            sums, scaled = self.unscaled[x]
            self.tensors.put(node.output, scaled(self.new.add("pool", sums, **node.attrs)))
        elif node.attrs["kind"] == "sum":
            self.total(node, self.tensors.wide(x), math.prod(node.attrs["kernel"]), node.op, node.attrs)
        else:
            self.move(node, self.tensors.narrow(x))

    def reduce(self, node: Node) -> None:
        (x,) = node.inputs
        if node.attrs["kind"] == "sum":
            self.total(node, self.tensors.wide(x), product(x.shape[a] for a in node.attrs["axes"]), node.op, node.attrs)
        else:
            self.move(node, self.tensors.stored(x))

    def matmul(self, node: Node) -> None:
        """Two 16-bit factors fill 32 bits, so each term is shortened before it is added."""
        left, right = (self.tensors.narrow(x) for x in node.inputs)
        *outer, rows, columns = node.output.shape
        depth = left.raw.shape[-1]
        a, b = (
            widened(replace(x, raw=ops.expand(ops.unsqueeze(x.raw, axis), (*outer, rows, depth, columns))))
            for x, axis in ((left, -1), (right, -3))
        )
        self.total(node, a * b, depth, "reduce", {"kind": "sum", "axes": (len(outer) + 1,)})

    def total(self, node: Node, x: Fixed, count: Index, op: str, attrs: dict) -> None:
        """A sum of `count` terms. Where that is not known in advance, a call with too many is refused."""
        most = count
        if not isinstance(most, int):
            most = max(32768 if x.fits(16) else 4096, 16 * evaluate(count, self.tensors.sizes))
        width = WIDEST - (max(most, 1) - 1).bit_length()
        if width < 8:
            raise refuse(node, f"a sum of {most} terms")
        x = x.within(width)
        raw = ops.reshape(self.new.add(op, x.raw, **attrs), node.output.shape)
        raw = self.limited(raw, count, most, f"a sum may have at most {most} terms")
        self.tensors.put(node.output, Fixed(x.f, raw, x.bits, min(x.low, 0) * most, max(x.high, 0) * most))

    def recurrent(self, node: Node) -> None:
        tensors, sequences = self.tensors, (node.output, *node.outputs[3:])
        initial, lengths = node.inputs[1 : 1 + len(sequences)], node.inputs[1 + len(sequences) :]
        for array in vars(node.attrs["cell"]).values():
            _finite(node, array if isinstance(array, np.ndarray) else None)
        x = tensors.narrow(node.inputs[0])
        peaks = [max(tensors.ranges[a].peak, tensors.ranges[b].peak) for a, b in zip(initial, sequences, strict=True)]
        cell = integer_cell(node, x.bits, peaks, tensors.rows)
        bits = CellBits(*cell.bits or ())
        formats = {INT16: (bits.h, 16), INT32: (bits.c, CELL_WIDTH)}
        states = [tensors.exactly(state, *form).raw for state, form in zip(initial, formats.values(), strict=False)]
        rest = [*states, *map(tensors.other, lengths)]
        results = self.new.add_all("recurrent", x.raw, *rest, **{**node.attrs, "cell": cell})
        for y, raw in zip(node.outputs, results, strict=True):
            fraction, width = formats[raw.dtype]
            tensors.put(y, Fixed(tensors.apply, raw, fraction, -(1 << width - 1), (1 << width - 1) - 1))


def _picks_from_few(node: Node) -> bool:
    """Whether it is a max pooling that the convolution before it takes in. Scaling keeps order, so it can wait."""
    if node.op != "pool" or node.attrs["kind"] != "max" or set(node.attrs["dilation"]) != {1}:
        return False
    return bool(node.attrs["stride"] == node.attrs["kernel"] and math.prod(node.attrs["kernel"]) <= 4)


def _finite(node: Node, array: np.ndarray | None) -> np.ndarray:
    if array is not None and not np.isfinite(array).all():
        raise refuse(node, "weights that are NaN or infinite")
    return array  # type: ignore[return-value]
