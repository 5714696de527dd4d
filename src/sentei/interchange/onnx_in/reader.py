"""Walking a file's nodes: names, local functions, control flow, and one list of all that is unsupported."""

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from sentei.codegen import index
from sentei.errors import SenteiError, UnsupportedError
from sentei.graph import operators
from sentei.graph.ir import Graph, Value
from sentei.interchange.onnx_in.file import MOST_ELEMENTS, ModelFile
from sentei.interchange.onnx_in.sizes import NotConstantError, Sizes
from sentei.interchange.onnx_in.table import OPERATORS, Scope, Unsigned, constant

MOST_NODES = 100_000  # once loops are unrolled
_MOST_DEPTH = 32
_MISSING = object()  # what an unsupported node gives; its readers are still checked, as far as they can be

Names = ChainMap[str, Any]  # a tensor, a list of them, _MISSING, or a function that makes a weight


class BoundedGraph(Graph):
    """Refuses an absurd size before constant folding can allocate it."""

    def add_all(self, op: str, *inputs: Value, **attrs: Any) -> tuple[Value, ...]:
        if all(x.data is not None for x in inputs):
            for _, shape in operators.OPERATORS[op].infer(self, *inputs, **attrs):
                check_size(shape)
        outputs = super().add_all(op, *inputs, **attrs)
        check_size(outputs[0].shape)
        return outputs


def check_size(shape: Sequence[index.Index]) -> None:
    if math.prod(size for size in shape if isinstance(size, int) and size) > MOST_ELEMENTS:
        raise SenteiError(f"a tensor would have shape {list(shape)}; the limit is {MOST_ELEMENTS:,} elements")


class NodeError(SenteiError):
    """An error that already names its node."""


class Body:
    """A graph that is an attribute of a node, with the names around it."""

    def __init__(self, reader: "Reader", proto: Any, outer: Names, references: Mapping[str, Any]) -> None:
        self.reader, self.proto, self.outer, self.references = reader, proto, outer, references

    def __call__(self, *inputs: Any) -> list[Any]:
        names = self.outer.new_child(dict(zip((info.name for info in self.proto.input), inputs, strict=True)))
        outputs = self.reader.run_graph(self.proto, names, self.references)
        if any(y is _MISSING for y in outputs):
            raise _Incomplete
        return outputs


class _Incomplete(Exception):
    """A body holds something unsupported, which has been noted."""


class Reader:
    """Adds a file's nodes to a graph."""

    def __init__(self, file: ModelFile, graph: Graph) -> None:
        self.file, self.graph, self.sizes = file, graph, Sizes(graph)
        self.functions = {(each.domain, each.name, each.overload): each for each in file.model.functions}
        imports = [*file.model.opset_import, *(each for f in file.model.functions for each in f.opset_import)]
        self.opset = next((each.version for each in imports if each.domain in ("", "ai.onnx")), 0)
        self.problems: dict[str, list[str]] = {}  # what is unsupported, and in which nodes
        self.needed_inputs: list[str] = []  # those that would help if they were constants
        self._depth = self._count = 0

    def read(self, inputs: Mapping[str, Any]) -> dict[str, Value]:
        """The outputs, by name."""
        proto = self.file.model.graph
        outputs = dict(
            zip((y.name for y in proto.output), self.run_graph(proto, ChainMap(dict(inputs)), {}), strict=True)
        )
        for name, y in outputs.items():
            if isinstance(y, Unsigned | list):
                kind = f"of {y.dtype}" if isinstance(y, Unsigned) else "that is a sequence"
                self.problems.setdefault(f"an output {kind}", []).append(name)
        if self.problems:
            raise MissingFeaturesError(self)
        return outputs

    def run_graph(self, proto: Any, names: Names, references: Mapping[str, Any]) -> list[Any]:
        for tensor in proto.initializer:
            names.maps[0].setdefault(tensor.name, cache(partial(self._weight, self.file.to_array, tensor)))
        for sparse in proto.sparse_initializer:
            names.maps[0].setdefault(
                sparse.values.name, cache(partial(self._weight, self.file.sparse_to_array, sparse))
            )
        return self._run(proto.node, [y.name for y in proto.output], names, references)

    def _weight(self, decode: Any, tensor: Any) -> Any:
        return constant(self.graph, decode(tensor))

    def _run(self, nodes: Any, outputs: list[str], names: Names, references: Mapping[str, Any]) -> list[Any]:
        self._depth += 1
        try:
            if self._depth > _MOST_DEPTH:
                raise NodeError(f"functions and branches are nested over {_MOST_DEPTH} deep")
            live, needed = _live(nodes, outputs)
            self._count += 1 + len(live)
            if self._count > MOST_NODES:
                raise NodeError(f"the model has over {MOST_NODES:,} nodes once its loops and functions are written out")
            for node in live:
                results = self._node(node, names, references)
                for position, name in enumerate(node.output):
                    if name in needed and position >= len(results):
                        self._note(f"{node.op_type} with output {position}", node)
                    names[name] = results[position] if position < len(results) else _MISSING
            return [_look_up(names, name) for name in outputs]
        finally:
            self._depth -= 1

    def _note(self, problem: str, node: Any) -> None:
        self.problems.setdefault(problem, []).append(_label(node))

    def _node(self, node: Any, names: Names, references: Mapping[str, Any]) -> list[Any]:
        try:
            with self.graph.within(_label(node)), np.errstate(all="ignore"):
                return self._lower(node, names, references)
        except NodeError:
            raise
        except UnsupportedError as error:
            self._note(f"{node.op_type} with {error}", node)
            self.needed_inputs += error.inputs if isinstance(error, NotConstantError) else []
        except _Incomplete:
            pass
        except (SenteiError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            cause = str(error).removeprefix(f"{_label(node)}: ")
            cause = cause if isinstance(error, SenteiError) else f"its inputs or attributes are malformed ({cause})"
            raise NodeError(f"{self.file.path.name}: node {_label(node)!r} ({node.op_type}): {cause}") from error
        return [_MISSING] * len(node.output)

    def _lower(self, node: Any, names: Names, references: Mapping[str, Any]) -> list[Any]:
        attributes = {}
        for attribute in node.attribute:
            if attribute.ref_attr_name:
                if attribute.ref_attr_name in references:
                    attributes[attribute.name] = references[attribute.ref_attr_name]
            elif attribute.HasField("g"):
                attributes[attribute.name] = Body(self, attribute.g, names, references)
            else:
                attributes[attribute.name] = self.file.attribute(attribute)
        inputs = [_look_up(names, name) if name else None for name in node.input]

        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            defaults = {attribute.name: self.file.attribute(attribute) for attribute in function.attribute_proto}
            local = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
            return self._run(function.node, list(function.output), ChainMap(local), defaults | attributes)

        name = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        refusals = (
            [f"{name} with {each}" for each in OPERATORS[name].refusals(attributes)] if name in OPERATORS else [name]
        )
        for refusal in refusals:
            self._note(refusal, node)
        if refusals or any(x is _MISSING for x in inputs):
            self._survey(attributes)
            raise _Incomplete
        try:
            results = OPERATORS[name](Scope(self.graph, self.sizes, self.opset, len(node.output)), inputs, attributes)
        except UnsupportedError:
            self._survey(attributes)
            raise
        return [self.sizes.simplify(y) if isinstance(y, Value) else y for y in results]

    def _survey(self, attributes: dict[str, Any]) -> None:
        """Note what is unsupported in bodies that cannot be run."""
        for body in attributes.values():
            if isinstance(body, Body):
                unknown = [*body.outer, *(info.name for info in body.proto.input)]
                self.run_graph(body.proto, ChainMap({}, dict.fromkeys(unknown, _MISSING)), body.references)


class MissingFeaturesError(UnsupportedError):
    """All that a file needs and sentei lacks. Fixing `inputs` with `constants` would remove some of it."""

    def __init__(self, reader: Reader) -> None:
        self.inputs = list(dict.fromkeys(reader.needed_inputs))
        self.features = list(reader.problems)
        lines = [f"{reader.file.path.name} needs what sentei does not support:"]
        for problem, nodes in reader.problems.items():
            others = len(set(nodes)) - 1
            lines.append(f"- {problem} (at {nodes[0]!r}{f' and {others} more' if others else ''})")
        super().__init__("\n".join(lines))


def _label(node: Any) -> str:
    return str(node.name or next(iter(node.output), "") or node.op_type)


def _look_up(names: Names, name: str) -> Any:
    if name not in names:
        raise SenteiError(f"{name!r} is used, but nothing before makes it: the file is malformed")
    return names[name]() if callable(names[name]) else names[name]


def _live(nodes: Any, outputs: list[str]) -> tuple[list[Any], set[str]]:
    """The nodes that the outputs depend on, and every name that is read."""
    live, needed = [], set(outputs)
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            live.append(node)
            needed.update(name for name in _reads(node) if name)
    return live[::-1], needed


def _reads(node: Any) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield from (y.name for y in attribute.g.output)
            for inner in attribute.g.node:
                yield from _reads(inner)
