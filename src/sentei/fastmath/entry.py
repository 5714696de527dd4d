"""Prints the LLVM module of one array function: its loops, and the built-in `f(x, out=None)` that Python calls.

The built-in takes contiguous float32 of any shape. Its `self` is a tuple: the Python function that gets every other
call, then the interned string "out".
"""

from sentei.codegen.builder import FLOAT, Builder
from sentei.codegen.index import Index, minimum, symbol
from sentei.codegen.ir import Buffer, Function, Program
from sentei.codegen.llvm import print_program
from sentei.codegen.machine import Machine
from sentei.graph.ir import Graph
from sentei.kernels import elementwise
from sentei.targets.host.cpython import CONTIGUOUS, WRITABLE
from sentei.targets.host.entry import Entry
from sentei.targets.host.processor import Processor

_TOGETHER = 4  # vectors in flight, whose long chains of dependent instructions interleave
_LONG_CALL = 1 << 16  # values, some tens of microseconds: worth letting other threads run
_BEYOND_CACHE = 2_000_000  # values; from here on, results that bypass the cache save reading `out` first


def print_module(op: str, processor: Processor) -> str:
    declarations: dict[str, str] = {}
    program = _loops(op, processor.machine)
    run = print_program(program, {}, declarations)
    entry = _ArrayEntry(declarations, Graph(), program, processor).print_function()
    return "\n".join([*declarations.values(), run, entry])


def _loops(op: str, machine: Machine) -> Program:
    """The first `plain` values go through the cache. The next `streamed` blocks, which must be aligned, bypass it."""
    sizes, lanes, block = ["plain", "streamed"], machine.lanes, _TOGETHER * machine.lanes
    plain, streamed = map(symbol, sizes)
    source, target = (Buffer(role, FLOAT, plain + streamed * block, role) for role in ("input", "output"))
    steps = [Function(op, "", ""), Function(f"{op}_streamed", "", "")]

    def sweep(b: Builder, first: Index, rounds: Index, width: int, count: Index) -> None:
        with b.loop(rounds) as i:
            x = b.load(b.bind(source) + (first + i * width), width, count)
            b.store(b.bind(target) + (first + i * width), elementwise.apply(b, op, x), count)

    b = Builder(machine, steps[0], [], sizes)
    sweep(b, 0, plain // block, block, block)
    sweep(b, plain // block * block, plain % block // lanes, lanes, lanes)
    sweep(b, plain // lanes * lanes, minimum(plain % lanes, 1), lanes, plain % lanes)
    b = Builder(machine, steps[1], [], sizes)
    b.bind(target).array.streaming = True
    sweep(b, plain, streamed, block, block)
    return Program(sizes, [source], [target], steps, [], [], {}, 0)


class _ArrayEntry(Entry):
    def print_function(self) -> str:
        has_names = self.value("icmp ne ptr %keywords, null")
        with self.when(has_names):
            count = self.call("i64", "@PyTuple_Size", "ptr %keywords")
            self.reject_if(self.any_of([self.value(f"icmp ne i64 {each}, 1") for each in (count, "%count")]))
            name = self.call("ptr", "@PyTuple_GetItem", "ptr %keywords", "i64 0")
            self.reject_if(self.value(f"icmp ne ptr {name}, {self.context(1)}"))
        self.reject_if(self.value(f"icmp ugt i64 {self.value('sub i64 %count, 1')}, 1"))
        x = self.take_array(0, FLOAT)
        rank, shape = self.field(x, "rank"), self.field(x, "shape")
        self.define("size", self.call("i64", "@PyArray_MultiplyList", f"ptr {shape}", f"i32 {rank}"))

        with self.when(self.any_of([has_names, self.value("icmp eq i64 %count, 2")])):
            self.into_given(x)
        self.compute(self.field(x, "data"), self.make_array(FLOAT, rank, shape), "false")
        self.do(f"ret ptr {self.results[0]}")
        return f"define ptr @entry(ptr %self, ptr %arguments, i64 %count, ptr %keywords) nounwind {self.body()}"

    def into_given(self, x: str) -> None:
        out = self.take_array(1, FLOAT, CONTIGUOUS | WRITABLE)
        ranks, shapes, data = ([self.field(each, name) for each in (x, out)] for name in ("rank", "shape", "data"))
        self.reject_if(self.value(f"icmp ne i32 {', '.join(ranks)}"))
        self.define("rank", self.value(f"zext i32 {ranks[0]} to i64"))
        with self.loop("axis", symbol("rank")):
            axis = self.index(symbol("axis"))
            places = [self.value(f"getelementptr i64, ptr {shape}, i64 {axis}") for shape in shapes]
            self.reject_if(self.value(f"icmp ne i64 {', '.join(self.value(f'load i64, ptr {p}') for p in places)}"))
        source, target = (self.value(f"ptrtoint ptr {each} to i64") for each in data)
        distance = self.call("i64", "@llvm.abs.i64", f"i64 {self.value(f'sub i64 {source}, {target}')}", "i1 false")
        apart = self.value(f"icmp ne i64 {distance}, 0")
        near = self.value(f"icmp ult i64 {distance}, {self.index(4 * symbol('size'))}")
        self.reject_if(self.value(f"and i1 {apart}, {near}"))
        self.compute(data[0], data[1], apart)
        self.call("void", "@Py_IncRef", f"ptr {out}")
        self.do(f"ret ptr {out}")

    def compute(self, source: str, target: str, may_stream: str) -> None:
        """New memory is in the cache already, since the system has just cleared it; so is memory changed in place."""
        size, block = symbol("size"), _TOGETHER * self.processor.machine.lanes
        thread, done = self.allocate("ptr"), self.allocate("i64")
        is_long = self.positive(size - _LONG_CALL)
        with self.when(is_long):
            self.do(f"store ptr {self.call('ptr', '@PyEval_SaveThread')}, ptr {thread}")
        flags = self.flush_denormals()

        def run(first: str, plain: Index, streamed: Index) -> None:
            arrays = [f"ptr {self.value(f'getelementptr float, ptr {each}, i64 {first}')}" for each in (source, target)]
            sizes = [f"i64 {self.index(each)}" for each in (plain, streamed)]
            self.do(f"call void @run({', '.join(arrays + ['ptr null'] * 3 + sizes)})")

        self.do(f"store i64 0, ptr {done}")
        with self.when(self.value(f"and i1 {may_stream}, {self.positive(size - _BEYOND_CACHE)}")):
            element = self.value(f"lshr i64 {self.value(f'ptrtoint ptr {target} to i64')}, 2")
            self.define("head", self.value(f"and i64 {self.value(f'sub i64 0, {element}')}, {block - 1}"))
            head, blocks = symbol("head"), size // block - 1
            run("0", head, blocks)
            self.do("fence seq_cst")  # other cores must see these stores as they would any
            self.do(f"store i64 {self.index(head + blocks * block)}, ptr {done}")
        self.define("done", self.value(f"load i64, ptr {done}"))
        run(self.index(symbol("done")), size - symbol("done"), 0)

        if flags:
            self.call("void", "@llvm.x86.sse.ldmxcsr", f"ptr {flags}")
        with self.when(is_long):
            self.call("void", "@PyEval_RestoreThread", f"ptr {self.value(f'load ptr, ptr {thread}')}")
