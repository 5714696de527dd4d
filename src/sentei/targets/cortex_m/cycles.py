"""Estimates cycles from the instruction timings in Arm's reference manuals, for memory with no wait states.

Cortex-M4: most instructions take 1. A load takes 2, or 1 straight after another load that does not give its address.
A transfer of N registers takes 1 + N. A float multiply-add takes 3, a float division or root 14, and a float result
that the next instruction uses costs 1 more. Where the manual gives a range, this takes the middle: 7 for an integer
division, and 2 to refill the pipeline after a jump.

Cortex-M0+, with the one-cycle multiplier: loads and stores take 2, N registers 1 + N, and a jump 1 more.
"""

import re
from functools import cache
from typing import NamedTuple

import capstone
from capstone import arm_const

from sentei.targets.cortex_m.cores import CORTEX_M4, Core

_MULTIPLE = re.compile("v?(push|pop|ldm|stm).*")
_MULTIPLY_ADD = re.compile("vfn?m[as]|vn?ml[as]")
_FLOAT_ARITHMETIC = re.compile("vfn?m[as]|vn?ml[as]|vadd|vsub|vn?mul|vcvtr?|vdiv|vsqrt")
_M4_CYCLES = {"ldrd": 3, "strd": 3, "vstr": 2, "vdiv": 14, "vsqrt": 14, "sdiv": 7, "udiv": 7, "tbb": 2, "tbh": 2}


class Instruction(NamedTuple):
    name: str  # without its condition or width
    registers: tuple[str, ...]  # operands, the destination first
    address: tuple[str, ...]  # the registers that give the address of a load or store

    @property
    def is_single_load(self) -> bool:
        return self.name == "vldr" or (self.name.startswith("ldr") and self.name != "ldrd")


@cache
def _disassembler() -> capstone.Cs:
    disassembler = capstone.Cs(capstone.CS_ARCH_ARM, capstone.CS_MODE_THUMB | capstone.CS_MODE_MCLASS)
    disassembler.detail = True
    return disassembler


def decode(code: bytes) -> list[Instruction]:
    instructions, done = [], 0
    for each in _disassembler().disasm(code, 0):
        registers = [x.reg for x in each.operands if x.type == arm_const.ARM_OP_REG]
        address = [r for x in each.operands if x.type == arm_const.ARM_OP_MEM for r in (x.mem.base, x.mem.index) if r]
        instructions.append(
            Instruction(each.insn_name(), *(tuple(map(each.reg_name, x)) for x in (registers, address)))
        )
        done += each.size
    assert done == len(code), f"cannot decode {code[done : done + 4].hex()}"
    return instructions


def jump_cycles(core: Core) -> int:
    return 2 if core == CORTEX_M4 else 1


def cycles(core: Core, this: Instruction, before: Instruction | None) -> int:
    """`before` is the instruction that ran just before, unless that was a jump."""
    name = this.name
    if _MULTIPLE.fullmatch(name):
        moved = this.registers if name.endswith(("push", "pop")) else this.registers[1:]
        return 1 + sum(2 if register[0] == "d" else 1 for register in moved) + _stall(this, before)
    if core != CORTEX_M4:
        return 2 if name[:3] in ("ldr", "str") or name == "bl" else 1
    if this.is_single_load:
        if this.registers[0][0] == "d":
            return 3
        return 1 if before and before.is_single_load and before.registers[0] not in this.address else 2
    if name == "vmov" and len(this.registers) > 2:
        return 2
    return (3 if _MULTIPLY_ADD.fullmatch(name) else _M4_CYCLES.get(name, 1)) + _stall(this, before)


def _stall(this: Instruction, before: Instruction | None) -> int:
    if before is None or not _FLOAT_ARITHMETIC.fullmatch(before.name) or this.name[0] != "v":
        return 0
    reads_first = _MULTIPLY_ADD.fullmatch(this.name) or this.name.startswith(("vstr", "vcmp", "vpush"))
    loads = this.name.startswith(("vldm", "vpop"))
    return int(not loads and before.registers[0] in this.registers[0 if reads_first else 1 :])
