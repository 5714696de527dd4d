"""Prints `@entry`, the built-in function that Python calls, so that a call costs no interpreted code.

It takes contiguous NumPy arrays of exactly the right types and shapes, allocates the results and the scratch memory,
and runs the program. Any other call goes, with its arguments, to a Python function, which mends it or explains it.
The built-in's `self` is a tuple: that function, the error class, then the message of each fault.
"""

import numpy as np

from sentei.codegen.index import Expr, Index, ceil_div, maximum, minimum, product, substitute, symbol, symbols, typical
from sentei.codegen.ir import Program
from sentei.codegen.llvm_writer import Writer
from sentei.graph.batching import Batch
from sentei.graph.cost import work
from sentei.graph.ir import Graph
from sentei.targets.host.cpython import CONTIGUOUS, FIELDS
from sentei.targets.host.processor import Processor

LONGEST_AXIS = 2**31 - 1
_STACK_BYTES = 16 << 10  # scratch up to this size needs no allocation
_LONG_CALL = 1_000_000  # multiply-adds, some tens of microseconds: worth letting other threads run
_FLUSH_DENORMALS = 0x8040  # MXCSR's flush-to-zero and denormals-are-zero bits


class Entry(Writer):
    def __init__(self, declarations: dict[str, str], graph: Graph, program: Program, processor: Processor) -> None:
        super().__init__(declarations)
        self.graph, self.program, self.processor = graph, program, processor
        self.results: list[str] = []  # the arrays made so far

    def print(self, constants: int, batch: Batch | None, *, bare: bool) -> str:
        """`constants` is the address of the weights. With `bare`, the only result is returned outside a tuple."""
        self.reject_if(self.value(f"icmp ne i64 %count, {len(self.graph.inputs)}"))
        self.reject_if(self.value("icmp ne ptr %keywords, null"))
        data = [self.take_input(i, x.dtype, x.shape) for i, x in enumerate(self.graph.inputs.values())]
        for slack in self.graph.requirements:
            self.reject_if(self.positive(-slack))
        data += [self.make_result(y.dtype, y.shape) for y in self.graph.outputs.values()]

        leading = batch is not None and all(not axis for axis in batch.inputs + batch.outputs)
        share = self.share(batch.size) if batch and leading else None
        status = self.allocate("i32")
        self.do(f"store i32 0, ptr {status}")
        scratch, heap = self.make_scratch({batch.size: share} if batch and share else {})
        thread = self.allocate("ptr")
        is_long = self.positive(work(self.graph) - _LONG_CALL)
        with self.when(is_long):
            self.do(f"store ptr {self.call('ptr', '@PyEval_SaveThread')}, ptr {thread}")
        flags = self.flush_denormals()
        blocks = [f"ptr inttoptr (i64 {constants} to ptr)", f"ptr {scratch}", f"ptr {status}"]
        if batch and share:
            self.run_in_shares(data, blocks, batch, share)
        else:
            self.run(data, blocks, {})
        if flags:
            self.call("void", "@llvm.x86.sse.ldmxcsr", f"ptr {flags}")
        with self.when(is_long):
            self.call("void", "@PyEval_RestoreThread", f"ptr {self.value(f'load ptr, ptr {thread}')}")
        with self.when(self.value(f"icmp ne ptr {heap}, null")):
            self.call("void", "@PyMem_RawFree", f"ptr {heap}")
        self.finish(status, bare)
        return f"define ptr @entry(ptr %self, ptr %arguments, i64 %count, ptr %keywords) nounwind {self.body()}"

    def context(self, place: int | str) -> str:
        return self.call("ptr", "@PyTuple_GetItem", "ptr %self", f"i64 {place}")

    def release_results(self) -> None:
        for result in self.results:
            self.call("void", "@Py_DecRef", f"ptr {result}")

    def reject_if(self, condition: str) -> None:
        with self.when(condition):
            arguments = (f"ptr {self.context(0)}", "ptr %arguments", "i64 %count", "ptr %keywords")
            self.do(f"ret ptr {self.call('ptr', '@PyObject_Vectorcall', *arguments)}")

    def item(self, type: str, array: str, place: int) -> str:
        return self.value(f"load {type}, ptr {self.value(f'getelementptr {type}, ptr {array}, i64 {place}')}")

    def any_of(self, conditions: list[str]) -> str:
        total = conditions[0]
        for condition in conditions[1:]:
            total = self.value(f"or i1 {total}, {condition}")
        return total

    def field(self, owner: str, name: str) -> str:
        offset, type = FIELDS[name]
        return self.value(f"load {type}, ptr {self.value(f'getelementptr i8, ptr {owner}, i64 {offset}')}")

    def take_array(self, place: int, dtype: np.dtype, flags: int = CONTIGUOUS) -> str:
        """An argument, if it is a plain array with this dtype and these flags. The caller keeps it alive."""
        array = self.item("ptr", "%arguments", place)
        self.reject_if(self.value(f"icmp ne ptr {self.field(array, 'class')}, inttoptr (i64 {id(np.ndarray)} to ptr)"))
        given = self.field(array, "dtype")
        # An integer type may have two numbers, as long and long long do.
        numbers = sorted({each.num for each in map(np.dtype, np.typecodes["All"]) if each == dtype})
        known = self.any_of([self.value(f"icmp eq i32 {self.field(given, 'number')}, {each}") for each in numbers])
        present = self.value(f"and i32 {self.field(array, 'flags')}, {flags}")
        wrong = [
            f"xor i1 {known}, true",
            f"icmp eq i8 {self.field(given, 'byte order')}, {ord(np.dtype('f').newbyteorder().byteorder)}",
            f"icmp ne i32 {present}, {flags}",
        ]
        self.reject_if(self.any_of([self.value(each) for each in wrong]))
        return array

    def take_input(self, place: int, dtype: np.dtype, shape: tuple[Index, ...]) -> str:
        array = self.take_array(place, dtype)
        self.reject_if(self.value(f"icmp ne i32 {self.field(array, 'rank')}, {len(shape)}"))
        wrong = ["or i1 false, false"]
        for axis, size in enumerate(shape):
            given = self.item("i64", self.field(array, "shape"), axis)
            if isinstance(size, Expr) and not self.is_defined(str(size)):
                self.define(str(size), given)
                wrong.append(f"icmp ugt i64 {given}, {LONGEST_AXIS}")
            else:
                wrong.append(f"icmp ne i64 {given}, {self.index(size)}")
        self.reject_if(self.any_of([self.value(each) for each in wrong]))
        return self.field(array, "data")

    def integers(self, indices: tuple[Index, ...]) -> str:
        array = self.allocate(f"[{max(1, len(indices))} x i64]")
        for place, index in enumerate(indices):
            self.do(f"store i64 {self.index(index)}, ptr {self.value(f'getelementptr i64, ptr {array}, i64 {place}')}")
        return array

    def make_result(self, dtype: np.dtype, shape: tuple[Index, ...]) -> str:
        return self.make_array(dtype, len(shape), self.integers(shape))

    def make_array(self, dtype: np.dtype, rank: int | str, shape: str) -> str:
        """Add to `results`, and return the data. `shape` points to `rank` integers."""
        arguments = [f"ptr inttoptr (i64 {id(np.ndarray)} to ptr)", f"i32 {rank}", f"ptr {shape}"]
        arguments += [f"i32 {dtype.num}", "ptr null", "ptr null", "i32 0", "i32 0", "ptr null"]
        result = self.call("ptr", "@PyArray_New", *arguments)
        with self.when(self.value(f"icmp eq ptr {result}, null")):
            self.release_results()
            self.do("ret ptr null")
        self.results.append(result)
        return self.field(result, "data")

    def share(self, batch: str) -> Index | None:
        """How many items to run at a time, so that what passes between layers stays in the cache."""
        sizes = [b.size * b.dtype.itemsize for b in self.program.offsets if batch in symbols(b.size)]
        if not sizes:
            return None
        item = max((substitute(size, {batch: 1}) for size in sizes), key=typical)
        weights = sum(typical(b.size) * b.dtype.itemsize for b in self.program.constants)
        fit = max(self.processor.machine.cache // 2, weights) // maximum(2 * item, 1)
        # A recurrent product has only the batch to fill its tiles with.
        least = self.processor.machine.recurrent_rows if any(n.op == "recurrent" for n in self.graph.nodes) else 1
        most = maximum(fit // 24 * 24, maximum(minimum(fit, 12), least))
        self.define("share.", self.index(minimum(symbol(batch), most)))
        return symbol("share.")

    def make_scratch(self, sizes: dict[str, Index]) -> tuple[str, str]:
        """The aligned block, and what to free afterwards, which may be null."""
        for let in self.program.lets:
            self.define(let.name, self.index(substitute(let.value, sizes)))  # type: ignore[arg-type]
        needed = substitute(self.program.scratch_bytes, sizes)
        stack, slot = self.allocate(f"[{_STACK_BYTES} x i8]", 64), self.allocate("ptr")
        self.do(f"store ptr null, ptr {slot}")
        is_large = self.value(f"icmp ugt i64 {self.index(needed)}, {_STACK_BYTES}")
        with self.when(is_large):
            block = self.call("ptr", "@PyMem_RawMalloc", f"i64 {self.index(needed + 64)}")
            with self.when(self.value(f"icmp eq ptr {block}, null")):
                self.release_results()
                self.do(f"ret ptr {self.call('ptr', '@PyErr_NoMemory')}")
            self.do(f"store ptr {block}, ptr {slot}")
        heap = self.value(f"load ptr, ptr {slot}")
        inside = self.value(f"getelementptr i8, ptr {heap}, i64 63")
        aligned = self.call("ptr", "@llvm.ptrmask.p0.i64", f"ptr {inside}", "i64 -64")
        return self.value(f"select i1 {is_large}, ptr {aligned}, ptr {stack}"), heap

    def flush_denormals(self) -> str | None:
        """Silence decays into denormals, which x86 handles many times more slowly. Returns the flags to restore."""
        if not self.processor.is_x86:
            return None
        saved, changed = self.allocate("i32"), self.allocate("i32")
        self.call("void", "@llvm.x86.sse.stmxcsr", f"ptr {saved}")
        flags = self.value(f"or i32 {self.value(f'load i32, ptr {saved}')}, {_FLUSH_DENORMALS}")
        self.do(f"store i32 {flags}, ptr {changed}")
        self.call("void", "@llvm.x86.sse.ldmxcsr", f"ptr {changed}")
        return saved

    def run(self, data: list[str], blocks: list[str], sizes: dict[str, Index]) -> None:
        extents = [f"i64 {self.index(sizes.get(name, symbol(name)))}" for name in self.program.sizes]
        self.do(f"call void @run({', '.join([f'ptr {each}' for each in data] + blocks + extents)})")

    def run_in_shares(self, data: list[str], blocks: list[str], batch: Batch, share: Index) -> None:
        values = [*self.graph.inputs.values(), *self.graph.outputs.values()]
        total = symbol(batch.size)
        with self.loop("part.", ceil_div(total, share)):
            first = symbol("part.") * share
            moved = []
            for pointer, value, axis in zip(data, values, batch.inputs + batch.outputs, strict=True):
                offset = 0 if axis is None else first * product(value.shape[1:]) * value.dtype.itemsize
                moved.append(self.value(f"getelementptr i8, ptr {pointer}, i64 {self.index(offset)}"))
            self.run(moved, blocks, {batch.size: minimum(share, total - first)})

    def finish(self, status: str, bare: bool) -> None:
        fault = self.value(f"load i32, ptr {status}")
        with self.when(self.value(f"icmp ne i32 {fault}, 0")):
            self.release_results()
            message = self.context(self.value(f"add i64 {self.value(f'zext i32 {fault} to i64')}, 1"))
            self.call("void", "@PyErr_SetObject", f"ptr {self.context(1)}", f"ptr {message}")
            self.do("ret ptr null")
        if bare:
            self.do(f"ret ptr {self.results[0]}")
            return
        self.declarations["@PyTuple_Pack"] = "declare ptr @PyTuple_Pack(i64, ...)"
        items = [f"i64 {len(self.results)}", *(f"ptr {result}" for result in self.results)]
        packed = self.value(f"call ptr (i64, ...) @PyTuple_Pack({', '.join(items)})")
        self.release_results()
        self.do(f"ret ptr {packed}")
