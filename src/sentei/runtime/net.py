"""A compiled model."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sentei.errors import SenteiError
from sentei.graph.batching import find_batch
from sentei.graph.ir import Graph
from sentei.runtime import results
from sentei.runtime.names import Names
from sentei.runtime.parallel import in_parallel
from sentei.runtime.precision import for_host
from sentei.runtime.stream import StepCode, Stream
from sentei.targets.host import Executable
from sentei.targets.host.arguments import arrays_for

if TYPE_CHECKING:
    from sentei.targets.cortex_m import Measurement


def check_threads(threads: int) -> None:
    if not isinstance(threads, int) or threads < 1:
        raise SenteiError(f"threads must be a whole number of at least 1, not {threads!r}")


class Net:
    """Call it as the model was called, with arrays or tensors; it returns NumPy arrays. Threads may share one.

    `sentei.compile` and `sentei.load` make them.
    """

    # As a slot, `__call__` leads straight to the generated code, with no Python frame in between.
    __slots__ = ("__call__", "__weakref__", "_steps", "graph", "names", "precision", "threads")
    __call__: Callable[..., Any]

    def __init__(self, graph: Graph, precision: str = "float32", threads: int = 1, names: Names | None = None) -> None:
        check_threads(threads)
        self.graph, self.precision, self.threads = graph, precision, threads
        self.names = names or Names()
        self._steps: StepCode | None = None
        direct = threads == 1 and (results.is_bare(graph) or results.is_flat(graph))
        call = Executable(for_host(graph, precision), bare=direct and results.is_bare(graph)).call
        if threads > 1 and (batch := find_batch(graph)):
            call = in_parallel(call, graph, batch, threads)
        assemble = results.assembler(graph)
        self.__call__ = call if direct else lambda *args, **named: assemble(call(*args, **named))

    def stream(self) -> Stream:
        """A new stream, with state of its own, for a model that never looks into the future."""
        if self._steps is None:
            self._steps = StepCode(self.graph, self.precision)
        return Stream(self._steps)

    def export(
        self,
        path: str | os.PathLike[str],
        format: str | None = None,
        *,
        name: str = "model",
        target: str = "portable",
        state: bool = False,
    ) -> None:
        """Write a folder of C (`format="c"`), or an ONNX file (`format="onnx"`, or a path that ends in .onnx).

        Args:
            name: C only: the prefix of its files and functions.
            target: C only: "portable", "cortex-m4" or "cortex-m0plus"; or with vectors, "simd128", "neon", "avx2" or
                "avx512".
            state: ONNX only: make the recurrent state further inputs and outputs.
        """
        path = Path(path)
        format = format or ("onnx" if path.suffix.lower() == ".onnx" else None)
        if format == "c" and not state:
            from sentei.targets.c import write_package

            write_package(
                self.graph, path, name=name, target=target, columns=self.names.columns, classes=self.names.classes
            )
        elif format == "onnx" and target == "portable":
            from sentei.interchange.onnx_out import write_onnx

            write_onnx(self.graph, path, state=state, names=self.names.record())
        elif format in ("c", "onnx"):
            raise SenteiError("`state` is for ONNX only, and `target` is for C only")
        else:
            raise SenteiError(f'cannot export {str(path)!r} with format={format!r}: give format="c" or format="onnx"')

    def measure(self, target: str, *inputs: Any, compiler: str | None = None, step: bool = False) -> Measurement:
        """Cross-compile the C export and run it on an emulated "cortex-m4" or "cortex-m0plus".

        Args:
            compiler: a command such as "arm-none-eabi-gcc -Os". The default is ziglang's, from the `mcu` extra.
            step: measure one step of a stream, on the first time step of the inputs.
        """
        from sentei.targets.cortex_m import measure

        measured = measure(self.graph, target, arrays_for(self.graph, inputs, {}), compiler=compiler, step=step)
        return replace(measured, outputs=results.assembler(self.graph)(measured.outputs))

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies, and other processes, compile the graph again."""
        return Net, (self.graph, self.precision, self.threads, self.names)

    def __repr__(self) -> str:
        def listing(values: dict[str, Any]) -> str:
            return ", ".join(f"{name}: {value.dtype}{list(value.shape)}" for name, value in values.items())

        return f"<Net ({listing(self.graph.inputs)}) -> ({listing(self.graph.outputs)}) in {self.precision}>"
