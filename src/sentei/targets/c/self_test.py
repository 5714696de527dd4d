"""A known input and its answer, for the test that runs on the board."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from sentei.codegen.builder import FLOAT
from sentei.codegen.c import Library
from sentei.codegen.index import static
from sentei.errors import SenteiError
from sentei.graph.evaluate import evaluate
from sentei.graph.ir import Graph
from sentei.targets.c.source import Port, Source, numbers
from sentei.targets.c.templating import render

_TOLERANCE = 1e-4  # of an output's largest value


class _Known(NamedTuple):
    port: Port
    values: str
    tolerance: str


def _candidates(graph: Graph) -> Iterator[list[np.ndarray]]:
    """Inputs from the most varied to the least, since a model may refuse some. They are the same on every machine."""
    for low, whole in ((-1.0, 2), (0.125, 2), (0.125, 1)):
        inputs = []
        for x in graph.inputs.values():
            shape = [static(size) for size in x.shape]
            noise = (np.arange(1, np.prod(shape, dtype=np.int64) + 1) ** 2 * 40503 % 65521 % 256).reshape(shape)
            inputs.append((low + noise / 128 if x.dtype == FLOAT else (noise + 1) % whole).astype(x.dtype))
        yield inputs


def print_self_test(source: Source) -> str | None:
    """None if the model refuses every input that was tried."""
    run, found = source.publics[0], None
    for inputs in _candidates(run.entry.graph):
        with suppress(SenteiError):
            found = inputs + evaluate(run.entry.graph, inputs)
            if all(np.isfinite(array).all() for array in found):
                break
    if found is None:
        return None
    library, known = Library(), []
    for port, array in zip(run.ports, found, strict=True):
        largest = np.abs(array[np.isfinite(array)].astype(float)).max(initial=1e-2)
        known.append(_Known(port, numbers(array, library), f"{_TOLERANCE * largest:.1e}f"))
    return render("self_test.c", source=source, name=source.name, known=known, helpers=library.text())
