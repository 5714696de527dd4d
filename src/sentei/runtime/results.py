"""Gives a call's outputs back in the model's own structure."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from sentei.graph.ir import Graph


def is_bare(graph: Graph) -> bool:
    """Whether the model returns its only output as it is."""
    return len(graph.outputs) == 1 and (graph.structure is None or isinstance(graph.structure, str))


def is_flat(graph: Graph) -> bool:
    """Whether the model returns a plain tuple of all its outputs, in order."""
    return not is_bare(graph) and graph.structure in (None, {"tuple": list(graph.outputs)})


def assembler(graph: Graph) -> Callable[[Sequence[Any]], Any]:
    """A function from the outputs, in the graph's order, to what the model returns."""
    names = list(graph.outputs)

    def plan(structure: Any) -> Callable[[Sequence[Any]], Any]:
        if structure is None:
            return lambda outputs: None
        if isinstance(structure, str):
            return itemgetter(names.index(structure))
        ((kind, items),) = structure.items()
        if kind == "dict":
            fields = {key: plan(item) for key, item in items.items()}
            return lambda outputs: {key: field(outputs) for key, field in fields.items()}
        if kind == "tuple" and len(items) > 1 and all(isinstance(item, str) for item in items):
            return itemgetter(*map(names.index, items))
        parts, container = [plan(item) for item in items], tuple if kind == "tuple" else list
        return lambda outputs: container([part(outputs) for part in parts])

    return itemgetter(0) if is_bare(graph) else tuple if is_flat(graph) else plan(graph.structure)
