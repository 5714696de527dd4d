"""Shares a large batch among threads. Compiled code releases the GIL, so Python's own threads will do."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from sentei.codegen.index import evaluate
from sentei.graph.batching import Batch
from sentei.graph.cost import work
from sentei.graph.ir import Graph
from sentei.targets.host.arguments import arrays_for

Outputs = tuple[np.ndarray, ...]
_WORTH_A_THREAD = 8_000_000  # multiply-adds: several times what it costs to start one


def in_parallel(call: Callable[..., Outputs], graph: Graph, batch: Batch, threads: int) -> Callable[..., Outputs]:
    cost, values = work(graph), list(graph.inputs.values())
    places = {
        str(size): (i, axis)
        for i, x in enumerate(values)
        for axis, size in enumerate(x.shape)
        if not isinstance(size, int)
    }
    verdicts: dict[tuple[Any, ...], int] = {}  # threads for the shapes seen so far, which keeps small calls quick

    def run(*args: Any, **named: Any) -> Outputs:
        shapes = tuple([getattr(x, "shape", None) for x in args])
        if verdicts.get(shapes) == 1:
            return call(*args, **named)
        arrays = arrays_for(graph, args, named)
        sizes = {name: arrays[i].shape[axis] for name, (i, axis) in places.items()}
        count = max(1, min(threads, sizes[batch.size], evaluate(cost, sizes) // _WORTH_A_THREAD))
        if not named and None not in shapes and len(verdicts) < 1024:
            verdicts[shapes] = count
        if count == 1:
            return call(*arrays)
        pieces = [
            [x] * count if axis is None else np.array_split(x, count, axis)
            for x, axis in zip(arrays, batch.inputs, strict=True)
        ]
        first, *others = zip(*pieces, strict=True)
        # A pool for each call leaves no threads behind, and survives a fork.
        with ThreadPoolExecutor(count - 1) as pool:
            pending = [pool.submit(call, *inputs) for inputs in others]
            results = [call(*first), *(future.result() for future in pending)]
        return tuple(
            np.concatenate(parts, axis) for parts, axis in zip(zip(*results, strict=True), batch.outputs, strict=True)
        )

    return run
