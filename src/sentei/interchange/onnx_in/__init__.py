"""Reading an ONNX file into a graph. Neither torch nor the onnx package is imported, so that start-up stays short."""

import os
from collections.abc import Mapping
from typing import Any

from sentei.codegen import index
from sentei.errors import SenteiError
from sentei.graph.evaluate import bind_sizes
from sentei.graph.ir import Graph
from sentei.graph.rewrite import rewrite
from sentei.interchange.free_axes import Dynamic
from sentei.interchange.onnx_in import control, elementwise, layers, movement, recurrent, reductions, windows  # noqa: F401
from sentei.interchange.onnx_in.file import ModelFile
from sentei.interchange.onnx_in.inputs import bind_inputs
from sentei.interchange.onnx_in.reader import BoundedGraph, MissingFeaturesError, Reader
from sentei.interchange.onnx_in.table import OPERATORS

__all__ = ["OPERATORS", "MissingFeaturesError", "read_onnx"]


def read_onnx(
    path: str | os.PathLike[str],
    example_inputs: Any = None,
    dynamic: Dynamic | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Graph:
    """The graph of an ONNX file.

    Axes are free where the file leaves them free, unless `dynamic` says otherwise. `constants` fixes inputs by name.
    `example_inputs` (an array, a tuple or a dict) is needed only where the model's path depends on its sizes.
    """
    file, graph = ModelFile(path), BoundedGraph()
    inputs, example_shapes = bind_inputs(graph, file.model.graph, example_inputs, dynamic, constants)
    if example_shapes:
        bind_sizes(graph, example_shapes)
    try:
        graph.outputs = Reader(file, graph).read(inputs)
    except (MemoryError, RecursionError) as error:
        raise SenteiError(f"{file.path.name} is too large to read ({type(error).__name__})") from error
    names = [y.name for y in file.model.graph.output]
    graph.structure = names[0] if len(names) == 1 else {"tuple": names}
    if example_shapes:
        bind_sizes(graph, example_shapes)
    result = rewrite(graph)
    while equal := _equal_sizes(result):
        result = rewrite(result, sizes=equal)
    return result


def _equal_sizes(graph: Graph) -> dict[str, index.Index]:
    """A size symbol that must equal a number or an earlier symbol. Files often name one batch size several times."""
    order = list(dict.fromkeys(str(size) for x in graph.inputs.values() for size in x.shape))
    for slack in graph.requirements:
        if -slack in graph.requirements:
            name = max(index.symbols(slack), key=order.index)
            other = index.symbol(name) - slack
            if (isinstance(other, int) and other >= 0) or (str(other) in order and str(other) != name):
                return {name: other}
    return {}
