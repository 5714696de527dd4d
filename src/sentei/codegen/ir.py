"""What the builder makes and the printers read: functions of structured statements, and the program that calls them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from sentei.codegen.index import Index

if TYPE_CHECKING:
    from sentei.codegen.builder import Builder


class Type(NamedTuple):
    dtype: np.dtype
    lanes: int = 1


@dataclass(eq=False)
class Buffer:
    """Memory that outlives a function. `name` is a hint, made of letters, digits and underscores."""

    name: str
    dtype: np.dtype
    size: Index  # in elements
    role: Literal["input", "output", "constant", "scratch", "status"]
    data: np.ndarray | None = None  # of a constant; its shape says how it is laid out


STATUS = Buffer("status", np.dtype(np.int32), 1, "status")  # a failed check leaves 1 + its place in Program.faults


@dataclass(eq=False)
class Array:
    """Memory as one function sees it: a parameter that points `offset` elements into `buffer`, or a local array."""

    name: str  # unique in its function
    dtype: np.dtype
    buffer: Buffer | None
    offset: Index = 0
    size: int = 0  # of a local array
    written: bool = False
    streaming: bool = False  # every store is a whole, aligned vector, and bypasses the cache


@dataclass(frozen=True)
class Pointer:
    array: Array
    offset: Index = 0  # in elements

    def __add__(self, step: Index) -> Pointer:
        return Pointer(self.array, self.offset + step)


@dataclass(eq=False)
class Variable:
    """A register that can be assigned again."""

    name: str
    type: Type


@dataclass(eq=False, repr=False)
class Value:
    """The result of one instruction. A "constant" has its number in `detail`, and is in no block.

    add sub mul div neg abs sqrt floor round fma   arithmetic; integers wrap, and div rounds towards zero
    and or xor shift_left shift_right              bits, or logic on bool; shift_right keeps the sign
    less less_equal equal not_equal select         a comparison with NaN is false, except not_equal
    convert bitcast splat                          to the value's own type; float to integer rounds towards zero
    shuffle                                        the lanes that `detail` lists
    load prefetch                                  `detail` is an Access
    get                                            `detail` is a Variable
    index                                          `detail` is an Index, plus the lane's number if it is a vector
    call                                           `detail` is a Routine; only where the machine is `printed`
    opaque                                         its argument, which a C compiler may not see through
    """

    builder: Builder
    op: str
    type: Type
    args: tuple[Value, ...] = ()
    detail: Any = None
    name: str = ""  # a hint for printed code

    def named(self, name: str) -> Value:
        self.name = name
        return self

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @property
    def lanes(self) -> int:
        return self.type.lanes

    def __add__(self, other: Operand) -> Value:
        return self.builder.op("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.builder.op("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.builder.op("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.builder.op("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self.builder.op("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.builder.op("div", other, self)

    def __neg__(self) -> Value:
        return self.builder.op("neg", self)

    def __and__(self, other: Operand) -> Value:
        return self.builder.op("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return self.builder.op("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return self.builder.op("xor", self, other)

    def __lshift__(self, other: Operand) -> Value:
        return self.builder.op("shift_left", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return self.builder.op("shift_right", self, other)

    def __lt__(self, other: Operand) -> Value:
        return self.builder.op("less", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.builder.op("less", other, self)

    def __le__(self, other: Operand) -> Value:
        return self.builder.op("less_equal", self, other)

    def __ge__(self, other: Operand) -> Value:
        return self.builder.op("less_equal", other, self)

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Value | float


class Access(NamedTuple):
    """The first `count` lanes of a vector, `stride` elements apart in memory. Other lanes load as zero."""

    pointer: Pointer
    stride: Index
    count: Index  # type: ignore[assignment]


@dataclass
class Store:
    access: Access
    value: Value


@dataclass
class Assign:
    variable: Variable
    value: Value


@dataclass
class Let:
    """Names a non-negative integer, so that indices can use it as a symbol."""

    name: str
    value: Index | Value


@dataclass
class Loop:
    """`counter` is a symbol that runs from 0 up to `count`, which may be zero or less."""

    counter: str
    count: Index
    body: list[Statement] = field(default_factory=list)


@dataclass
class If:
    condition: Index | Value  # an index holds when it is positive
    body: list[Statement] = field(default_factory=list)


@dataclass
class Comment:
    text: str  # written by sentei, never by the user


@dataclass
class Fence:
    """These values are in registers before anything that follows starts. It affects speed, never results."""

    values: list[Value]


@dataclass
class Return:
    """Leaves a routine early."""

    value: Value


Statement = Value | Store | Assign | Let | Loop | If | Comment | Fence | Return


@dataclass(eq=False)
class Routine:
    """A function that every step may call. Routines of one name and type are the same."""

    name: str
    summary: str
    parameters: list[Value]
    body: list[Statement]
    result: Value


@dataclass(eq=False)
class Function:
    """One step of a program. Its arrays never overlap where one of them is written."""

    name: str  # what it does, such as "conv"; not unique
    layer: str  # the user's name for the layer: any text
    summary: str  # operators and shapes, for a comment
    arrays: list[Array] = field(default_factory=list)
    body: list[Statement] = field(default_factory=list)

    @property
    def parameters(self) -> list[Array]:
        return [array for array in self.arrays if array.buffer is not None]


@dataclass(eq=False)
class Program:
    """Steps to call in order. Inputs and outputs are contiguous, and scratch buffers share one block of memory."""

    sizes: list[str]  # the size symbols, which any step may use
    inputs: list[Buffer]
    outputs: list[Buffer]
    steps: list[Function]
    faults: list[str]  # the message of each check
    lets: list[Let]  # further symbols that the two fields below use; empty when there are no sizes
    offsets: dict[Buffer, Index]  # of each scratch buffer in the block, in bytes
    scratch_bytes: Index

    @property
    def constants(self) -> list[Buffer]:
        used = (array.buffer for step in self.steps for array in step.parameters)
        return [buffer for buffer in dict.fromkeys(used) if buffer is not None and buffer.role == "constant"]
