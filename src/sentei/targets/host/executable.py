"""A graph compiled into this process."""

import contextlib
import mmap
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from sentei.codegen.index import round_up, static
from sentei.codegen.ir import Buffer, Program
from sentei.codegen.llvm import print_program
from sentei.errors import SenteiError
from sentei.graph.batching import find_batch
from sentei.graph.evaluate import bind_sizes
from sentei.graph.ir import Graph
from sentei.graph.schedule import schedule
from sentei.targets.host import cpython
from sentei.targets.host.arguments import converted
from sentei.targets.host.entry import Entry
from sentei.targets.host.processor import Processor, this_processor

_HUGE_PAGE = 2 << 20


class Executable:
    """`call(*inputs)` gives a tuple of the outputs, or with `bare` the only one. Any number of threads may call it.

    `call` keeps the code and weights alive, and they are freed with it.
    """

    def __init__(self, graph: Graph, *, bare: bool = False, processor: Processor | None = None) -> None:
        """The graph should have been through `simplify`."""
        processor = processor or this_processor()
        text, weights, faults = print_module(graph, processor, bare=bare)
        cpython.register_symbols()
        engine = processor.load(text)

        def function(otherwise: Callable[..., Any]) -> Callable[..., Any]:
            context = (otherwise, SenteiError, *faults, engine, weights)
            return cpython.builtin(engine.get_function_address("entry"), context)

        strict = function(partial(_explain, graph))
        self.call = function(lambda *args, **named: strict(*converted(graph, args, named)))


def print_module(graph: Graph, processor: Processor, *, bare: bool = False) -> tuple[str, np.ndarray, list[str]]:
    """The LLVM IR, the block of weights whose address is in it, and the message of each fault."""
    program = schedule(graph, processor.machine)
    weights, offsets = _gather_constants(program)
    declarations: dict[str, str] = {}
    run = print_program(program, offsets, declarations)
    entry = Entry(declarations, graph, program, processor).print(weights.ctypes.data, find_batch(graph), bare=bare)
    return "\n".join([*declarations.values(), run, entry]), weights, program.faults


def _explain(graph: Graph, *arrays: np.ndarray) -> None:
    """Say why the compiled code rejected these shapes."""
    bind_sizes(graph, [x.shape for x in arrays])
    raise RuntimeError(
        f"compiled code rejected inputs that passed their checks: {[(x.dtype, x.shape) for x in arrays]}"
    )


def _gather_constants(program: Program) -> tuple[np.ndarray, dict[Buffer, int]]:
    """One block of bytes with every constant aligned to a cache line, and the place of each."""
    offsets, end = {}, 0
    for buffer in program.constants:
        offsets[buffer] = end
        end += static(round_up(buffer.size * buffer.dtype.itemsize, 64))
    # Weights on one huge page spread evenly over the cache's sets; on small pages some evict others.
    huge = end > 64 << 10 and hasattr(mmap, "MADV_HUGEPAGE")
    alignment = _HUGE_PAGE if huge else 64
    size = static(round_up(end, alignment)) + alignment
    if huge:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(OSError):  # a kernel built without them
            pages.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(pages, np.uint8) if huge else np.empty(size, np.uint8)
    block = block[-block.ctypes.data % alignment :]
    for buffer, offset in offsets.items():
        assert buffer.data is not None
        block[offset : offset + buffer.data.nbytes] = buffer.data.reshape(-1).view(np.uint8)
    return block, offsets
