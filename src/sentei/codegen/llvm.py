"""Prints a program as LLVM IR."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sentei.codegen.builder import BOOL, FLOAT, INT64
from sentei.codegen.index import Index
from sentei.codegen.ir import (
    STATUS,
    Access,
    Assign,
    Buffer,
    Function,
    If,
    Let,
    Loop,
    Pointer,
    Program,
    Statement,
    Store,
    Type,
    Value,
)
from sentei.codegen.llvm_writer import Writer

# For each operator: the instruction on floats, and on integers. A name with @ is an intrinsic.
_INSTRUCTIONS = {
    "add": ("fadd", "add"),
    "sub": ("fsub", "sub"),
    "mul": ("fmul", "mul"),
    "div": ("fdiv", "sdiv"),
    "neg": ("fneg", ""),
    "abs": ("@llvm.fabs", ""),
    "sqrt": ("@llvm.sqrt", ""),
    "floor": ("@llvm.floor", ""),
    "round": ("@llvm.roundeven", ""),
    "fma": ("@llvm.fma", ""),
    "and": ("", "and"),
    "or": ("", "or"),
    "xor": ("", "xor"),
    "shift_left": ("", "shl"),
    "shift_right": ("", "ashr"),
    "less": ("fcmp olt", "icmp slt"),
    "less_equal": ("fcmp ole", "icmp sle"),
    "equal": ("fcmp oeq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne"),
}
_BYTE = np.dtype(np.int8)  # how a bool is stored
# Without this, LLVM splits 512-bit vectors in two on processors that it tunes for 256.
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512"'


def _element(dtype: np.dtype) -> str:
    return "float" if dtype == FLOAT else "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"


def _type(type: Type) -> str:
    return _element(type.dtype) if type.lanes == 1 else f"<{type.lanes} x {_element(type.dtype)}>"


def _stored(type: Type) -> Type:
    return Type(_BYTE, type.lanes) if type.dtype == BOOL else type


def _suffix(type: Type) -> str:
    return (f"v{type.lanes}" if type.lanes > 1 else "") + ("f32" if type.dtype == FLOAT else _element(type.dtype))


def _integers(numbers: Sequence[Any], element: str = "i32") -> str:
    return f"<{len(numbers)} x {element}> <{', '.join(f'{element} {number}' for number in numbers)}>"


class _StepWriter(Writer):
    """Names are positional, so that two steps which differ only in their buffers print the same text."""

    def __init__(self, declarations: dict[str, str], function: Function, sizes: Sequence[str]) -> None:
        super().__init__(declarations)
        self.names: dict[Any, str] = {array: f"%p{i}" for i, array in enumerate(function.parameters)}
        parameters = [f"ptr noalias {name}" for name in self.names.values()]
        for i, size in enumerate(sizes):
            parameters.append(f"i64 %s{i}")
            self.define(size, f"%s{i}")
        for array in function.arrays:
            if array.buffer is None:
                self.names[array] = self.allocate(f"[{array.size * array.dtype.itemsize} x i8]", 64)
        self.statements(function.body)
        self.do("ret void")
        self.text = f"({', '.join(parameters)}) noinline {_ATTRIBUTES} {self.body()}"

    def statements(self, body: list[Statement]) -> None:
        for statement in body:
            match statement:
                case Value():
                    self.names[statement] = self.instruction(statement)
                case Store(access, value):
                    self.store(access, value)
                case Assign(variable, value):
                    if variable not in self.names:
                        self.names[variable] = self.allocate(_type(variable.type), 64)
                    self.do(f"store {self.typed(value)}, ptr {self.names[variable]}")
                case Let(name, Value() as value):
                    self.define(name, self.convert(self.operand(value), value.type, INT64))
                case Let(name, index):
                    self.define(name, self.index(index))  # type: ignore[arg-type]
                case Loop(counter, count, inner):
                    with self.loop(counter, count):
                        self.statements(inner)
                case If(condition, inner):
                    with self.when(
                        self.operand(condition) if isinstance(condition, Value) else self.positive(condition)
                    ):
                        self.statements(inner)

    def operand(self, value: Value) -> str:
        if value.op != "constant":
            return self.names[value]
        # LLVM spells a float as the bits of the equal double.
        text = "0x" + struct.pack(">d", value.detail).hex() if value.dtype == FLOAT else str(int(value.detail))
        return text if value.lanes == 1 else f"splat ({_element(value.dtype)} {text})"

    def typed(self, value: Value) -> str:
        return f"{_type(value.type)} {self.operand(value)}"

    def instruction(self, value: Value) -> str:
        type, args = _type(value.type), value.args
        match value.op:
            case "load":
                return self.load(value.detail, value.type, value.builder.machine.masks)
            case "prefetch":  # for reading, into the second-level cache, of data
                address = f"ptr {self.pointer(value.detail.pointer)}"
                return self.call("void", "@llvm.prefetch.p0", address, "i32 0", "i32 2", "i32 1")
            case "forget_loads":  # costs no instruction
                self.do('fence syncscope("singlethread") seq_cst')
                return ""
            case "get":
                return self.value(f"load {type}, ptr {self.names[value.detail]}")
            case "index":
                return self.convert(self.ramp(value.detail, 1, value.lanes), Type(INT64, value.lanes), value.dtype)
            case "splat":
                return self.splat(self.operand(args[0]), value.type)
            case "shuffle" if value.lanes == 1:
                return self.value(f"extractelement {self.typed(args[0])}, i32 {value.detail[0]}")
            case "shuffle":
                return self.value(
                    f"shufflevector {self.typed(args[0])}, {self.typed(args[0])}, {_integers(value.detail)}"
                )
            case "dot_pairs":
                return self.dot_pairs(*args)
            case "gather":
                return self.gather(value.detail, args[0])
            case "select":
                return self.value(f"select {', '.join(map(self.typed, args))}")
            case "div" if value.dtype == FLOAT and value.lanes > 1 and args[1].op != "constant":
                # LLVM 22 takes a lane of 0 / 0 to be zero, and then drops the mask that should hide it.
                divisor = self.call(type, f"@llvm.arithmetic.fence.{_suffix(value.type)}", self.typed(args[1]))
                return self.value(f"fdiv {self.typed(args[0])}, {divisor}")
            case "bitcast":
                return self.value(f"bitcast {self.typed(args[0])} to {type}")
            case "convert":
                return self.convert(self.operand(args[0]), args[0].type, value.dtype)
        name = _INSTRUCTIONS[value.op][args[0].dtype != FLOAT]
        assert name, f"no {value.op} on {args[0].dtype}"
        if name[0] == "@":
            return self.call(type, f"{name}.{_suffix(value.type)}", *map(self.typed, args))
        return self.value(f"{name} {_type(args[0].type)} {', '.join(map(self.operand, args))}")

    def dot_pairs(self, a: Value, b: Value, total: Value) -> str:
        """Plain IR that is right anywhere. On x86 LLVM makes it pmaddwd, or vpdpwssd where the processor has that."""
        lanes, wide = total.lanes, _type(Type(total.dtype, a.lanes))
        x, y = (self.convert(self.operand(each), each.type, total.dtype) for each in (a, b))
        terms = self.value(f"mul {wide} {x}, {y}")
        even, odd = (
            self.value(f"shufflevector {wide} {terms}, {wide} poison, {_integers(range(first, 2 * lanes, 2))}")
            for first in (0, 1)
        )
        return self.value(f"add {self.typed(total)}, {self.value(f'add {_type(total.type)} {even}, {odd}')}")

    def gather(self, table: Pointer, places: Value) -> str:
        lanes, vector = places.lanes, _type(places.type)
        element = _element(table.array.dtype)
        addresses = self.value(f"getelementptr {element}, ptr {self.pointer(table)}, {self.typed(places)}")
        name = f"@llvm.masked.gather.{_suffix(places.type)}.v{lanes}p0"
        everywhere = f"<{lanes} x i1> splat (i1 1)"
        return self.call(vector, name, f"<{lanes} x ptr> align 2 {addresses}", everywhere, f"{vector} poison")

    def convert(self, text: str, source: Type, dtype: np.dtype) -> str:
        if source.dtype == dtype:
            return text
        target = _type(Type(dtype, source.lanes))
        if source.dtype == FLOAT:  # out of range is poison until frozen
            return self.value(f"freeze {target} {self.value(f'fptosi {_type(source)} {text} to {target}')}")
        if source.dtype == BOOL:
            op = "uitofp" if dtype == FLOAT else "zext"
        else:
            op = "sitofp" if dtype == FLOAT else "sext" if dtype.itemsize > source.dtype.itemsize else "trunc"
        return self.value(f"{op} {_type(source)} {text} to {target}")

    def splat(self, scalar: str, type: Type) -> str:
        vector = _type(type)
        first = self.value(f"insertelement {vector} poison, {_element(type.dtype)} {scalar}, i32 0")
        return self.value(f"shufflevector {vector} {first}, {vector} poison, <{type.lanes} x i32> zeroinitializer")

    def ramp(self, start: Index, step: Index, lanes: int) -> str:
        """start, start + step, ... as i64 lanes."""
        if lanes == 1:
            return self.index(start)
        type = Type(INT64, lanes)
        steps = self.value(f"mul {_integers(range(lanes), 'i64')}, {self.splat(self.index(step), type)}")
        return self.value(f"add {_type(type)} {steps}, {self.splat(self.index(start), type)}")

    def pointer(self, pointer: Pointer) -> str:
        return self.address(self.names[pointer.array], _type(_stored(Type(pointer.array.dtype))), pointer.offset)

    def masked(self, access: Access, type: Type, contiguous: str, strided: str) -> tuple[str, str, str]:
        """The intrinsic, address and mask of an access whose count is known only at run time."""
        counts = self.splat(
            self.value(f"trunc i64 {self.index(access.count)} to i32"), Type(np.dtype("i4"), type.lanes)
        )
        mask = f"<{type.lanes} x i1> {self.value(f'icmp slt {_integers(range(type.lanes))}, {counts}')}"
        address, align = self.pointer(access.pointer), f"align {type.dtype.itemsize}"
        if access.stride == 1:
            return f"@llvm.masked.{contiguous}.{_suffix(type)}.p0", f"ptr {align} {address}", mask
        steps = f"<{type.lanes} x i64> {self.ramp(0, access.stride, type.lanes)}"
        addresses = self.value(f"getelementptr {_element(type.dtype)}, ptr {address}, {steps}")
        name = f"@llvm.masked.{strided}.{_suffix(type)}.v{type.lanes}p0"
        return name, f"<{type.lanes} x ptr> {align} {addresses}", mask

    def load(self, access: Access, wanted: Type, masks: bool) -> str:
        type = _stored(wanted)
        (pointer, stride, count), vector, align = access, _type(type), f"align {type.dtype.itemsize}"
        # LLVM would join a count such as 7 from three loads.
        if not isinstance(count, int) or (masks and stride == 1 and count.bit_count() > 1):
            text = self.call(vector, *self.masked(access, type, "load", "gather"), f"{vector} zeroinitializer")
        elif type.lanes == 1 or (stride == 1 and count > 1):
            part = _type(Type(type.dtype, count))
            text = self.value(f"load {part}, ptr {self.pointer(pointer)}, {align}")
            if count < type.lanes:
                lanes = _integers([min(lane, count) for lane in range(type.lanes)])
                text = self.value(f"shufflevector {part} {text}, {part} zeroinitializer, {lanes}")
        else:
            text, element = "zeroinitializer", _element(type.dtype)
            for lane in range(count):
                item = self.value(f"load {element}, ptr {self.pointer(pointer + lane * stride)}, {align}")
                text = self.value(f"insertelement {vector} {text}, {element} {item}, i32 {lane}")
        return text if type == wanted else self.value(f"icmp ne {vector} {text}, zeroinitializer")

    def store(self, access: Access, value: Value) -> None:
        type = _stored(value.type)
        (pointer, stride, count), align = access, f"align {type.dtype.itemsize}"
        text = f"{_type(type)} {self.convert(self.operand(value), value.type, type.dtype)}"
        if pointer.array.streaming:
            align = f"align {type.lanes * type.dtype.itemsize}, !nontemporal !{{i32 1}}"
        if not isinstance(count, int):
            name, address, mask = self.masked(access, type, "store", "scatter")
            self.call("void", name, text, address, mask)
        elif type.lanes == 1 or (stride == 1 and count > 1):
            if count < type.lanes:
                part = self.value(f"shufflevector {text}, {text}, {_integers(range(count))}")
                text = f"{_type(Type(type.dtype, count))} {part}"
            self.do(f"store {text}, ptr {self.pointer(pointer)}, {align}")
        else:
            for lane in range(count):
                item = f"{_element(type.dtype)} {self.value(f'extractelement {text}, i32 {lane}')}"
                self.do(f"store {item}, ptr {self.pointer(pointer + lane * stride)}, {align}")


def print_program(program: Program, constants: Mapping[Buffer, int], declarations: dict[str, str]) -> str:
    """Define `@run(inputs..., outputs..., constants, scratch, status, sizes...)`.

    `constants` gives each constant's place, in bytes, in the block that the caller passes.
    """
    run = Writer(declarations)
    bases = {buffer: f"%b{i}" for i, buffer in enumerate(program.inputs + program.outputs)}
    parameters = [f"ptr {name}" for name in [*bases.values(), "%constants", "%scratch", "%status"]]
    sizes = [f"i64 %s{i}" for i in range(len(program.sizes))]
    for i, size in enumerate(program.sizes):
        run.define(size, f"%s{i}")
    for let in program.lets:
        run.define(let.name, run.index(let.value))  # type: ignore[arg-type]
    places: dict[Buffer | None, tuple[str, Index]] = {STATUS: ("%status", 0)}
    places.update((buffer, (name, 0)) for buffer, name in bases.items())
    places.update((buffer, ("%constants", offset)) for buffer, offset in constants.items())
    places.update((buffer, ("%scratch", offset)) for buffer, offset in program.offsets.items())

    functions: dict[str, str] = {}
    for step in program.steps:
        text = _StepWriter(declarations, step, program.sizes).text
        name = functions.setdefault(text, f"@{step.name}.{len(functions)}")
        pointers = []
        for array in step.parameters:
            base, offset = places[array.buffer]
            start = run.index(offset + array.offset * array.dtype.itemsize)
            pointers.append(f"ptr {run.value(f'getelementptr i8, ptr {base}, i64 {start}')}")
        run.do(f"call void {name}({', '.join(pointers + sizes)})")
    run.do("ret void")
    definitions = [f"define internal void {name}{text}" for text, name in functions.items()]
    return "\n".join(
        [*definitions, f"define void @run({', '.join(parameters + sizes)}) noinline nounwind {run.body()}"]
    )
