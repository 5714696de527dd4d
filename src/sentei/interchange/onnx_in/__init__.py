"""Reading an ONNX file into a graph. Neither torch nor the onnx package is imported, so that start-up stays short."""

import os
from collections.abc import Mapping
from typing import Any

from sentei.codegen import index
from sentei.errors import SenteiError
from sentei.graph.evaluate import bind_sizes
from sentei.graph.ir import Graph
from sentei.interchange.equal_sizes import merge_equal_sizes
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
    file, ones = ModelFile(path), set[str]()
    while True:
        graph = BoundedGraph()
        inputs, example_shapes = bind_inputs(graph, file.model.graph, example_inputs, dynamic, constants, ones)
        if example_shapes:
            bind_sizes(graph, example_shapes)
        try:
            graph.outputs = Reader(file, graph).read(inputs)
        except (MemoryError, RecursionError) as error:
            raise SenteiError(f"{file.path.name} is too large to read ({type(error).__name__})") from error
        if not (stretched := _stretched(graph)):
            break
        ones |= stretched
    if example_shapes:
        bind_sizes(graph, example_shapes)
    names = [y.name for y in file.model.graph.output]
    graph.structure = names[0] if len(names) == 1 else {"tuple": names}
    graph.example = {name: size for name, size in graph.example.items() if name not in ones}
    return merge_equal_sizes(graph)


def _stretched(graph: Graph) -> set[str]:
    """The free sizes that are 1 in the example and have to broadcast there, which only a fixed 1 can do."""
    if not graph.example:
        return set()
    unmet = [
        slack for slack in graph.requirements if -slack in graph.requirements and index.evaluate(slack, graph.example)
    ]
    return {name for name in index.symbols(*unmet) if graph.example[name] == 1}
