"""What a model costs on a Cortex-M: its C is built, run under emulation, and counted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sentei.codegen.index import static
from sentei.errors import SenteiError
from sentei.graph.evaluate import bind_sizes
from sentei.graph.ir import Graph
from sentei.graph.streaming import step_graph
from sentei.targets.c.entries import Entry, entries_of
from sentei.targets.c.machines import machine_for
from sentei.targets.c.source import Source
from sentei.targets.cortex_m.cores import core_for


class LayerCost(NamedTuple):
    """One call to one of the generated functions."""

    layer: str  # its name in the model
    function: str  # its name in the C file
    summary: str  # operators and shapes
    instructions: int
    cycles: int


@dataclass(frozen=True)
class Measurement:
    """One call of NAME_run or NAME_step. Printing it gives a table."""

    target: str
    instructions: int  # exact
    cycles: int  # an estimate, for memory with no wait states
    flash: int  # bytes of code and weights
    ram: int  # bytes of context and stack; the caller's input and output arrays are extra
    stack: int
    outputs: Any
    layers: list[LayerCost]  # the entry point's own few instructions count with the call before them

    def __str__(self) -> str:
        rows = [("layer", "instructions", "est. cycles", "")]
        rows += [(x.layer or x.function, f"{x.instructions:,}", f"{x.cycles:,}", x.summary) for x in self.layers]
        rows.append(("total", f"{self.instructions:,}", f"{self.cycles:,}", ""))
        width = max(len(row[0]) for row in rows)
        lines = [f"{name:<{width}}  {count:>13}  {time:>13}  {about}".rstrip() for name, count, time, about in rows]
        memory = f"{self.target}: flash {self.flash:,} B, RAM {self.ram:,} B ({self.stack:,} B of it stack)"
        return "\n".join([*lines, memory])


def measure(
    graph: Graph, target: str, arrays: Sequence[np.ndarray], compiler: str | None = None, *, step: bool = False
) -> Measurement:
    """For the shapes of `arrays`. `outputs` is a list, in the graph's order."""
    core_for(target)
    sizes = bind_sizes(graph, [x.shape for x in arrays])
    if step:
        axes = step_graph(replace(graph, example=sizes)).inputs
        if any(x.shape[axes[name]] == 0 for name, x in zip(graph.inputs, arrays, strict=True) if name in axes):
            raise SenteiError("the input has no time step to measure")
        arrays = [x.take(0, axes[name]) if name in axes else x for name, x in zip(graph.inputs, arrays, strict=True)]
    entries = {entry.suffix: entry for entry in entries_of(graph, sizes)}
    chosen = entries.pop("step" if step else "run")
    return measure_entry(chosen, target, arrays, compiler, list(entries.values()))


def measure_entry(
    entry: Entry, target: str, arrays: Sequence[np.ndarray], compiler: str | None = None, others: Sequence[Entry] = ()
) -> Measurement:
    """Any one entry point; a state starts as zeros. The `others` are not linked, but the context has room for them."""
    core = core_for(target)
    try:
        from sentei.targets.cortex_m.emulator import Cost, emulate
        from sentei.targets.cortex_m.toolchain import ENTRY, build
    except ModuleNotFoundError as error:
        raise SenteiError(f'measuring needs {error.name}: install "sentei[mcu]"') from error

    source = Source("model", [entry, *others], machine_for(target))
    public = source.publics[0]
    pointers = "".join(f", arrays[{i}]" for i in range(len(public.ports)))
    status = f"*(int32_t *)arrays[{len(public.ports)}] = context.status;" if source.faults else ""
    harness = f"""
        #include "model.h"
        model_context context;
        void {ENTRY}(void **arrays) {{ {public.function}(&context{pointers}); {status} }}
    """
    image = build({"model.h": source.header(), "model.c": source.code(), "harness.c": harness}, core, compiler)

    results = list(entry.graph.outputs.values())[: len(public.ports) - len(arrays)]
    empty = [np.zeros([static(size) for size in y.shape], y.dtype) for y in results]
    run = emulate(image, [*arrays, *empty, np.zeros(1, np.int32)], {call.function for call in public.calls})
    *outputs, (fault,) = run.arrays[len(arrays) :]
    if fault:
        raise SenteiError(source.faults[fault - 1])
    if len(run.parts) != len(public.calls) + 1:
        raise SenteiError("the compiler merged the layers, so they cannot be told apart: build without -flto")
    parts = run.parts[1:]
    parts[:1] = [sum(run.parts[:2], Cost())]
    layers = [
        LayerCost(step.layer, function, step.summary, part.instructions, part.cycles)
        for (function, step), part in zip(public.calls, parts, strict=False)
    ]
    total = run.total
    ram = image.ram + run.stack
    return Measurement(target, total.instructions, total.cycles, image.flash, ram, run.stack, outputs, layers)
