"""Prints NAME.h and NAME.c: a function for each layer, the weights, and the entry points that join them."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from sentei.codegen.builder import FLOAT
from sentei.codegen.c import Library, Printed
from sentei.codegen.c_expressions import literal, type_name
from sentei.codegen.c_text import INDENT, WIDTH, Names, comment, wrapped
from sentei.codegen.index import product, static
from sentei.codegen.ir import STATUS, Array, Buffer, Function
from sentei.codegen.machine import Machine
from sentei.errors import UnsupportedError
from sentei.graph.ir import Value
from sentei.graph.memory import plan_memory
from sentei.graph.schedule import schedule
from sentei.targets.c.entries import Entry
from sentei.targets.c.templating import render

LARGEST_BYTES = 256 << 20  # of the weights, or of one tensor


class Port(NamedTuple):
    """A pointer that an entry point takes."""

    name: str
    dtype: np.dtype
    size: int
    size_macro: str
    about: str
    is_input: bool

    @property
    def type(self) -> str:
        return type_name(self.dtype)

    @property
    def declaration(self) -> str:
        return f"{'const ' if self.is_input else ''}{self.type} *{self.name}"


class _Step(NamedTuple):
    function: Function
    printed: Printed
    arrays: list[Array]  # those that it really uses


class Call(NamedTuple):
    function: str
    step: Function


@dataclass
class Public:
    """An entry point as it was printed."""

    entry: Entry
    function: str
    ports: list[Port]
    signature: str
    statements: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)


class Member(NamedTuple):
    """An array in the context."""

    name: str
    dtype: np.dtype
    size: int


def numbers(data: np.ndarray, library: Library) -> str:
    """The lines of an initialiser, each value exact."""
    flat = data.ravel()
    if flat.dtype == FLOAT and np.isfinite(flat).all():
        items = [f"{item}f" for item in flat.astype(str).tolist()]
    else:
        items = [literal(item, flat.dtype, library.use) for item in flat.tolist()]
    count = 1 << ((WIDTH - len(INDENT)) // (max(map(len, items), default=1) + 2)).bit_length() - 1
    count = 6 if count == 4 and flat.dtype == FLOAT else count
    return (
        "\n".join(INDENT + ", ".join(items[i : i + count]) + "," for i in range(0, len(items), count)) or INDENT + "0"
    )


class Source:
    """Entry points share their layers and weights wherever those are equal."""

    def __init__(self, name: str, entries: Sequence[Entry], machine: Machine) -> None:
        self.name, self.machine, self.library = name, machine, Library()
        self.names = Names(f"{name}_{suffix}" for suffix in ["context", "reset", *(entry.suffix for entry in entries)])
        self.functions: dict[Printed, str] = {}
        self.definitions: list[str] = []
        self.constants: dict[tuple[np.dtype, bytes], str] = {}
        self.tables: list[str] = []
        self.scratch: dict[np.dtype, int] = {}  # elements of each type
        self.states: dict[str, Member] = {}
        self.faults: list[str] = []
        self.publics = [self._public(entry) for entry in entries]

    def header(self, *, self_test: bool = False, legends: Mapping[str, Sequence[str]] | None = None) -> str:
        """Each of the `legends` is a title, and the names at the positions of an array."""
        notes = [_legend(title, names) for title, names in (legends or {}).items() if names]
        macros = [
            (public, {f"{self.name.upper()}_{key}": _number(value) for key, value in public.entry.macros.items()})
            for public in self.publics
        ]
        return render("model.h", source=self, name=self.name, macros=macros, self_test=self_test, notes=notes)

    def code(self) -> str:
        return render("model.c", source=self, name=self.name)

    @property
    def members(self) -> list[Member]:
        """Each type has scratch of its own, so that no memory is ever read as a type it was not declared with."""
        ordered = sorted(self.scratch.items(), key=lambda item: (-item[0].itemsize, item[0].name))
        slack = self.machine.alignment * (self.machine.lanes > 1)
        return [Member(_scratch_name(dtype), dtype, size + slack // dtype.itemsize) for dtype, size in ordered if size]

    def _public(self, entry: Entry) -> Public:
        _check_sizes(entry)
        program, graph = schedule(entry.graph, self.machine), entry.graph
        inputs, outputs = len(program.inputs) - entry.states, len(program.outputs) - entry.states
        ports = self._ports(entry, list(graph.inputs.items())[:inputs], "input")
        ports += self._ports(entry, list(graph.outputs.items())[:outputs], "output")
        function = f"{self.name}_{entry.suffix}"
        parameters = [f"{self.name}_context *ctx", *(port.declaration for port in ports)]
        public = Public(entry, function, ports, wrapped(f"void {function}(", parameters, ")"))

        printed = [_Step(step, *self.library.step(step)) for step in program.steps]
        places = self._plan(printed, program.outputs[outputs:])
        given = program.inputs[:inputs] + program.outputs[:outputs]
        places.update((buffer, (port.name, 0)) for buffer, port in zip(given, ports, strict=True))
        for i, buffer in enumerate(program.inputs[inputs:]):
            state = Member(f"state{i}" + _type_suffix(buffer.dtype), buffer.dtype, static(buffer.size))
            places[buffer] = (f"ctx->{self.states.setdefault(state.name, state).name}", 0)
            assert self.states[state.name] == state, "entry points must agree on the state"

        if program.faults:
            public.statements.append(f"{INDENT}ctx->status = 0;")
        for step in printed:
            self._call(public, step, places)
        if program.faults:  # each program numbers its own faults
            known = len(self.faults)
            if self.faults[: len(program.faults)] != program.faults:
                self.faults += program.faults
                if known:
                    public.statements.append(f"{INDENT}ctx->status += ctx->status ? {known} : 0;")
        for old, new in zip(program.inputs[inputs:], program.outputs[outputs:], strict=True):
            (array, start), loop = places[new], f"for (int i = 0; i < {old.size}; i++)"
            copy = f"{places[old][0]}[i] = {array}[{f'{start} + i' if start else 'i'}];"
            public.statements.append(textwrap.indent(f"{loop} {{\n{INDENT}{copy}\n}}", INDENT))
        used = set(re.findall(r"\w+", re.sub(r"/\*.*?\*/", "", "\n".join(public.statements), flags=re.DOTALL)))
        if self.machine.lanes > 1 and (starts := [self._aligned(x) for x in self.members if x.name in used]):
            public.statements[:0] = starts
            used.add("ctx")
        public.statements[:0] = [f"{INDENT}(void){x};" for x in ["ctx", *(p.name for p in ports)] if x not in used]
        return public

    def _aligned(self, scratch: Member) -> str:
        """Found at each call, since malloc would not honour an alignment that the context declared."""
        array, type = f"ctx->{scratch.name}", type_name(scratch.dtype)
        gap = f"-(uintptr_t){array} % {self.machine.alignment} / sizeof({type})"
        return f"{INDENT}{type} *const {scratch.name} = {array} + {gap};"

    def _ports(self, entry: Entry, values: list[tuple[str, Value]], role: str) -> list[Port]:
        prefix = "_".join(filter(None, [self.name, entry.suffix.removeprefix("run").strip("_")])).upper()
        ports = []
        for i, (label, value) in enumerate(values):
            name = role + (str(i) if len(values) > 1 else "")
            about = f"{label}: {type_name(value.dtype)}{list(value.shape)}"
            size = static(product(value.shape))
            ports.append(Port(name, value.dtype, size, f"{prefix}_{name.upper()}_SIZE", about, role == "input"))
        return ports

    def _plan(self, printed: list[_Step], new_states: list[Buffer]) -> dict[Buffer, tuple[str, int]]:
        """The array and first element of each scratch buffer. A step's new state waits above them."""
        places = {STATUS: ("&ctx->status", 0)}
        scratch = [x for step in printed for x in step.arrays if x.buffer and x.buffer.role == "scratch"]
        for dtype in dict.fromkeys([x.dtype for x in scratch] + [x.dtype for x in new_states]):
            steps = [replace(step, arrays=[x for x in arrays if x.dtype == dtype]) for step, _, arrays in printed]
            _, offsets, end = plan_memory(steps, self.machine.alignment)
            for buffer in new_states:
                if buffer.dtype == dtype:
                    offsets[buffer], end = end, end + (buffer.size * dtype.itemsize + 3) // 4 * 4
            array = "ctx->" * (self.machine.lanes == 1) + _scratch_name(dtype)
            places.update((buffer, (array, static(offset) // dtype.itemsize)) for buffer, offset in offsets.items())
            self.scratch[dtype] = max(self.scratch.get(dtype, 1), static(end) // dtype.itemsize)
        return places

    def _call(self, public: Public, each: _Step, places: dict[Buffer, tuple[str, int]]) -> None:
        step, printed, arrays = each
        if not arrays:
            return
        words = re.findall("[A-Za-z0-9]+", step.layer)[-5:] or [str(len(public.calls))]
        label = "_".join([*words, "layer"] if words[0].startswith(step.name) else [step.name, *words])[:48]
        about = f"{step.layer[:200]}: {step.summary}".replace("\n", " ") if step.layer else step.summary
        if printed not in self.functions:
            again = label in self.names.taken and public.entry.suffix != "run"
            self.functions[printed] = self.names.fresh(f"{label}_{public.entry.suffix}" if again else label)
            head = wrapped(f"LAYER {self.functions[printed]}(", printed.parameters, ")")
            self.definitions.append("\n".join([comment(about), head, "{", printed.body, "}"]))
        arguments = []
        for array in arrays:
            assert array.buffer is not None
            base, start = places.get(array.buffer) or (self._constant(array, label), 0)
            start += static(array.offset)
            arguments.append(f"{base} + {start}" if start else base)
        if step.layer and (not public.calls or public.calls[-1].step.layer != step.layer):
            public.statements.append(comment(step.layer[:200].replace("\n", " "), INDENT))
        public.statements.append(wrapped(f"{self.functions[printed]}(", arguments, ");", INDENT))
        public.calls.append(Call(self.functions[printed], step))

    def _constant(self, array: Array, label: str) -> str:
        assert array.buffer is not None and array.buffer.data is not None
        data = array.buffer.data
        key = (data.dtype, data.tobytes())
        if key not in self.constants:
            self.constants[key] = self.names.fresh(f"{label}_{array.name}")
            marks = f"{self.name.upper()}_WEIGHTS"
            if self.machine.lanes > 1:
                marks += f" __attribute__((aligned({self.machine.alignment})))"
            elif data.itemsize < 4:
                marks += f" {self.name.upper()}_ALIGNED"
            head = f"static const {type_name(data.dtype)} {self.constants[key]}[{max(1, data.size)}] {marks}"
            self.tables.append(f"{head} = {{\n{numbers(data, self.library)}\n}};")
        return self.constants[key]


def _legend(title: str, names: Sequence[str]) -> str:
    return "\n".join([f"{title}:", *(f"[{i}] {' '.join(name.split())}" for i, name in enumerate(names))])


def _type_suffix(dtype: np.dtype) -> str:
    return "" if dtype == FLOAT else f"_{dtype.name}"


def _scratch_name(dtype: np.dtype) -> str:
    return "scratch" + _type_suffix(dtype)


def _number(value: float | list[int]) -> str:
    if isinstance(value, list):
        return "{" + ", ".join(map(str, value)) + "}"
    text = str(value) if isinstance(value, int) else f"{np.float32(value)!s}f"
    return f"({text})" if value < 0 else text


def _check_sizes(entry: Entry) -> None:
    """Indices are 32 bits wide, and a compiler needs gigabytes to read weights beyond the limit."""
    nodes = entry.graph.nodes
    holders = [vars(node.attrs["cell"]) if "cell" in node.attrs else node.attrs for node in nodes]
    arrays = {id(x): x for attrs in holders for x in attrs.values() if isinstance(x, np.ndarray)}
    sizes = [static(product(y.shape)) * y.dtype.itemsize for node in nodes for y in node.outputs]
    for what, size in (("weights", sum(x.nbytes for x in arrays.values())), ("largest tensor", max(sizes, default=0))):
        if size > LARGEST_BYTES:
            raise UnsupportedError(f"the model's {what} would take {size / 2**20:.0f} MiB; C export allows 256 MiB")
