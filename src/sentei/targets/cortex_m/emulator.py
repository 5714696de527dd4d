"""Runs an image under unicorn, and counts what it executes."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import unicorn
from unicorn import arm_const

from sentei.errors import SenteiError
from sentei.targets.cortex_m import cycles
from sentei.targets.cortex_m.toolchain import ENTRY, FLASH_START, RAM_START, Image
from sentei.targets.cortex_m.tracing import Block, Edges, Tracer

_RETURN = 0x100  # below the code. The harness returns to one NOP here, so that its last jump is traced too
_ARRAYS_START = 0x60000000
_STACK_TOP, _STACK_BYTES = 0x40000000, 1 << 20
_PAINT = b"\xa5"  # fills the stack, to show how much of it was used
_PAGE = 1 << 12


@dataclass(frozen=True)
class Cost:
    instructions: int = 0
    cycles: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.instructions + other.instructions, self.cycles + other.cycles)


@dataclass(frozen=True)
class Run:
    arrays: list[np.ndarray]  # as the code left them
    stack: int  # bytes
    parts: list[Cost]  # before the first call to a marked function, then from each such call to the next

    @property
    def total(self) -> Cost:
        return sum(self.parts, Cost())


def emulate(image: Image, arrays: Sequence[np.ndarray], marked: Collection[str] = ()) -> Run:
    """Call the harness with a table of pointers to the arrays. The harness's own instructions are not counted."""
    # UC_MODE_MCLASS would silently make it a Cortex-M33.
    cpu = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB)
    cpu.ctl_set_cpu_model(getattr(arm_const, image.core.unicorn_model))
    pointers = _load(cpu, image, arrays)
    cpu.reg_write(arm_const.UC_ARM_REG_R0, _ARRAYS_START)
    cpu.reg_write(arm_const.UC_ARM_REG_SP, _STACK_TOP)
    cpu.reg_write(arm_const.UC_ARM_REG_LR, _RETURN | 1)

    tracer = Tracer(cpu, image, marked)
    try:
        cpu.emu_start(image.functions[ENTRY].start | 1, _RETURN + 2)
    except unicorn.UcError as error:
        place = cpu.reg_read(arm_const.UC_ARM_REG_PC)
        raise SenteiError(f"the code faulted at {place:#x} on the {image.core.name}: {error}") from error

    stack = bytes(cpu.mem_read(_STACK_TOP - _STACK_BYTES, _STACK_BYTES)).lstrip(_PAINT)
    results = [
        np.frombuffer(cpu.mem_read(pointer, x.nbytes or 1), x.dtype, x.size).reshape(x.shape)
        for pointer, x in zip(pointers, arrays, strict=True)
    ]
    return Run(results, -(-len(stack) // 4) * 4, _costs(cpu, image, tracer.finish()))


def _load(cpu: unicorn.Uc, image: Image, arrays: Sequence[np.ndarray]) -> list[int]:
    def reserve(start: int, end: int, access: int) -> None:
        cpu.mem_map(start, (end - start) // _PAGE * _PAGE + _PAGE, access)

    ends = [address + len(data) for address, data in image.sections.items()]
    writable = unicorn.UC_PROT_READ | unicorn.UC_PROT_WRITE
    reserve(0, max(end for end in ends if end < RAM_START), unicorn.UC_PROT_READ | unicorn.UC_PROT_EXEC)
    reserve(RAM_START, max(RAM_START, *ends), writable)
    for address, data in image.sections.items():
        cpu.mem_write(address, data)
    cpu.mem_write(_RETURN, b"\x00\xbf")
    reserve(_STACK_TOP - _STACK_BYTES, _STACK_TOP, writable)
    cpu.mem_write(_STACK_TOP - _STACK_BYTES, _PAINT * _STACK_BYTES)

    sizes = [4 * len(arrays), *(x.nbytes for x in arrays)]
    _, *pointers, end = itertools.accumulate((size // 8 * 8 + 8 for size in sizes), initial=_ARRAYS_START)
    reserve(_ARRAYS_START, end, writable)
    cpu.mem_write(_ARRAYS_START, np.array(pointers, "<u4").tobytes())
    for pointer, x in zip(pointers, arrays, strict=True):
        cpu.mem_write(pointer, x.tobytes())
    return pointers


def _costs(cpu: unicorn.Uc, image: Image, parts: list[Edges]) -> list[Cost]:
    core, harness = image.core, image.functions[ENTRY]

    @cache
    def decoded(block: Block) -> list[cycles.Instruction]:
        return cycles.decode(bytes(cpu.mem_read(*block))) if block[0] >= FLASH_START and block[0] not in harness else []

    @cache
    def edge_cycles(source: Block, block: Block) -> int:
        """The jump that ends `source`, if it is taken, and the instructions of `block`."""
        earlier, jumps = decoded(source), sum(source) != block[0]
        before = [earlier[-1] if earlier and not jumps else None, *decoded(block)]
        inside = sum(cycles.cycles(core, this, last) for this, last in zip(decoded(block), before, strict=False))
        return inside + (cycles.jump_cycles(core) if earlier and jumps else 0)

    return [
        Cost(
            sum(count * len(decoded(block)) for (_, block), count in edges.items()),
            sum(count * edge_cycles(*edge) for edge, count in edges.items()),
        )
        for edges in parts
    ]
