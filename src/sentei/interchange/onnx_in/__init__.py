"""Reading an ONNX file into a graph. Neither torch nor the onnx package is imported, so that start-up stays short."""

import os
from collections.abc import Mapping
from typing import Any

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
    return merge_equal_sizes(graph)
