"""The typed builder that kernels drive. It records one function, and folds what is known when it is built."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from sentei.codegen.index import Expr, Index, symbol
from sentei.codegen.ir import (
    STATUS,
    Access,
    Array,
    Assign,
    Buffer,
    Comment,
    Fence,
    Function,
    If,
    Let,
    Loop,
    Operand,
    Pointer,
    Return,
    Routine,
    Statement,
    Store,
    Type,
    Value,
    Variable,
)
from sentei.codegen.machine import Machine

FLOAT, BOOL = np.dtype(np.float32), np.dtype(np.bool_)
INT16, INT32, INT64 = np.dtype(np.int16), np.dtype(np.int32), np.dtype(np.int64)
_COMPARISONS = {"less", "less_equal", "equal", "not_equal"}


class Builder:
    def __init__(self, machine: Machine, function: Function, faults: list[str], reserved: list[str]) -> None:
        """`faults` is shared by a program's builders; `reserved` are its size symbols, which no name may shadow."""
        self.machine = machine
        self.function = function
        self._faults = faults
        self._block = function.body
        self._names = Counter(reserved)
        self._parameters: dict[tuple[Buffer, Index], Array] = {}

    # Memory

    def bind(self, buffer: Buffer, offset: Index = 0, name: str | None = None) -> Pointer:
        """Make a place in a buffer a parameter of the function."""
        if (buffer, offset) not in self._parameters:
            array = Array(self._name(name or buffer.name), buffer.dtype, buffer, offset)
            self._parameters[buffer, offset] = array
            self.function.arrays.append(array)
        return Pointer(self._parameters[buffer, offset])

    def table(self, name: str, data: np.ndarray) -> Pointer:
        """Read-only data, such as weights."""
        return self.bind(Buffer(name, data.dtype, data.size, "constant", np.ascontiguousarray(data)))

    def scratch(self, name: str, size: Index, dtype: np.dtype = FLOAT) -> Pointer:
        """Working memory for the length of this function."""
        return self.bind(Buffer(name, dtype, size, "scratch"))

    def local(self, name: str, size: int, dtype: np.dtype = FLOAT) -> Pointer:
        """A small array on the stack."""
        self.function.arrays.append(Array(self._name(name), dtype, None, size=size))
        return Pointer(self.function.arrays[-1])

    def load(self, pointer: Pointer, lanes: int = 1, count: Index | None = None, stride: Index = 1) -> Value:
        data = pointer.array.buffer.data if pointer.array.buffer else None
        if self.machine.printed and lanes == 1 and data is not None and data.size == 1:
            return self.constant(data.item(), data.dtype)
        access = Access(pointer, stride, lanes if count is None else count)
        return self.emit("load", Type(pointer.array.dtype, lanes), detail=access)

    def store(self, pointer: Pointer, value: Value, count: Index | None = None, stride: Index = 1) -> None:
        assert value.dtype == pointer.array.dtype, f"storing {value.dtype} in {pointer.array}"
        pointer.array.written = True
        self._block.append(Store(Access(pointer, stride, value.lanes if count is None else count), value))

    def prefetch(self, pointer: Pointer) -> None:
        """Ask for a cache line that will be read soon. It may lie outside the array. Only for machines with a cache."""
        self.emit("prefetch", Type(pointer.array.dtype), detail=Access(pointer, 1, 1))

    def forget_loads(self) -> None:
        """Keep LLVM from holding loaded values in registers past this point, when there are none to spare."""
        if not self.machine.printed:
            self.emit("forget_loads", Type(BOOL))

    def variable(self, name: str, initial: Value) -> Variable:
        variable = Variable(self._name(name), initial.type)
        self.set(variable, initial)
        return variable

    def get(self, variable: Variable) -> Value:
        return self.emit("get", variable.type, detail=variable)

    def set(self, variable: Variable, value: Value) -> None:
        assert value.type == variable.type, f"assigning {value.type} to {variable}"
        self._block.append(Assign(variable, value))

    # Values

    def emit(self, op: str, type: Type, *args: Value, detail: Any = None) -> Value:
        value = Value(self, op, type, args, detail)
        self._block.append(value)
        return value

    def constant(self, number: float, dtype: np.dtype = FLOAT, lanes: int = 1) -> Value:
        return Value(self, "constant", Type(dtype, lanes), detail=dtype.type(number).item())

    def splat(self, value: Value, lanes: int) -> Value:
        """A scalar in every lane. A vector stays as it is."""
        if value.lanes == lanes:
            return value
        assert value.lanes == 1, f"cannot widen {value.type} to {lanes} lanes"
        if value.op == "constant":
            return self.constant(value.detail, value.dtype, lanes)
        return self.emit("splat", Type(value.dtype, lanes), value)

    def unify(self, *operands: Operand, lanes: int = 1) -> list[Value]:
        """The operands in one type: numbers become constants, and scalars are spread over the lanes."""
        values = [x for x in operands if isinstance(x, Value)]
        dtype, lanes = values[0].dtype if values else FLOAT, max([lanes] + [x.lanes for x in values])
        assert all(x.dtype == dtype for x in values), f"mixing {[x.type for x in values]}"
        return [self.splat(x, lanes) if isinstance(x, Value) else self.constant(x, dtype, lanes) for x in operands]

    def op(self, op: str, *operands: Operand) -> Value:
        """An instruction whose operands share one type."""
        args = self.unify(*operands)
        return self.emit(op, Type(BOOL, args[0].lanes) if op in _COMPARISONS else args[0].type, *args)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a * b + c, with one rounding or two as suits the machine."""
        x, y, z = self.unify(a, b, c)
        return self.op("fma", x, y, z) if self.machine.fused_multiply_add and x.dtype == FLOAT else z + x * y

    def select(self, condition: Value, yes: Operand, no: Operand) -> Value:
        a, b = self.unify(yes, no, lanes=condition.lanes)
        return self.emit("select", a.type, self.splat(condition, a.lanes), a, b)

    def convert(self, value: Value, dtype: np.dtype) -> Value:
        if value.dtype == dtype:
            return value
        return (
            self.op("not_equal", value, 0) if dtype == BOOL else self.emit("convert", Type(dtype, value.lanes), value)
        )

    def bitcast(self, value: Value, dtype: np.dtype) -> Value:
        return self.emit("bitcast", Type(dtype, value.lanes * value.dtype.itemsize // dtype.itemsize), value)

    def shuffle(self, value: Value, lanes: range | list[int]) -> Value:
        return self.emit("shuffle", Type(value.dtype, len(lanes)), value, detail=list(lanes))

    def number(self, index: Index, dtype: np.dtype = INT64, lanes: int = 1) -> Value:
        """An index as a value. A vector counts up from it: index, index + 1, ..."""
        if isinstance(index, int) and lanes == 1:
            return self.constant(index, dtype)
        return self.emit("index", Type(dtype, lanes), detail=index)

    def let(self, name: str, value: Index | Value) -> Index:
        """A non-negative integer as one symbol: a loaded value, or an index too long to repeat."""
        if isinstance(value, int):
            return value
        name = self._name(name)
        self._block.append(Let(name, value))
        return symbol(name)

    def opaque(self, value: Value) -> Value:
        """`value` as it was rounded, even where a C compiler has been told that float arithmetic is associative."""
        return self.emit("opaque", value.type, value) if self.machine.printed else value

    def call(self, name: str, summary: str, write: Callable[..., Value], *args: Value) -> Value:
        """`write(builder, *args)`, which touches no memory. In printed code it is one function for all its callers."""
        if not self.machine.printed:
            return write(self, *args)
        inner = Builder(self.machine, Function(name, "", summary), self._faults, [])
        parameters = [Value(inner, "parameter", x.type, name=hint) for x, hint in zip(args, "xyzuvw", strict=False)]
        result = write(inner, *parameters)
        return self.emit("call", result.type, *args, detail=Routine(name, summary, parameters, inner._block, result))

    def leave(self, result: Value) -> None:
        """Return early from what `call` runs. Only printed, scalar code can."""
        assert self.machine.printed and result.lanes == 1
        self._block.append(Return(result))

    def fence(self, values: list[Value]) -> None:
        """Keep the instructions that make these values together, where neighbouring loads overlap."""
        if self.machine.load_runs:
            self._block.append(Fence(values))

    # Control

    @contextmanager
    def loop(self, count: Index, name: str = "i") -> Iterator[Index]:
        if count == 1:
            yield 0
            return
        loop = Loop(self._name(name), count)
        with self._inside(loop.body):
            yield symbol(loop.counter)
        if isinstance(count, Expr) or count > 0:
            self._block.append(loop)

    @contextmanager
    def when(self, condition: Index | Value) -> Iterator[None]:
        """Run the body if a scalar bool is true, or an index is positive."""
        branch = If(condition)
        with self._inside(branch.body):
            yield
        if not isinstance(condition, int):
            self._block.append(branch)
        elif condition > 0:
            self._block.extend(branch.body)

    def fail_if(self, condition: Value, message: str) -> None:
        """Report a fault to the caller. The function runs on, so it must stay inside its buffers regardless."""
        if message not in self._faults:
            self._faults.append(message)
        with self.when(condition):
            self.store(self.bind(STATUS), self.constant(self._faults.index(message) + 1, INT32))

    def comment(self, text: str) -> None:
        self._block.append(Comment(text))

    @contextmanager
    def _inside(self, body: list[Statement]) -> Iterator[None]:
        outer, self._block = self._block, body
        yield
        self._block = outer

    def _name(self, hint: str) -> str:
        name = hint
        while self._names[name]:
            self._names[hint] += 1
            name = f"{hint}{self._names[hint] - 1}"
        self._names[name] = 1
        return name
