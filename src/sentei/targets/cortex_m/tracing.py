"""Counts how often each block of instructions follows each other one.

unicorn reports every block to a hook. One written in Python would take ten times as long as the emulation, so this one
is compiled: it counts in a hash table, and calls Python only where a marked function starts.
"""

import ctypes
from collections.abc import Collection
from functools import cache
from typing import Any

import numpy as np
import unicorn
from unicorn.unicorn_py3.unicorn import uclib

from sentei.targets.cortex_m.toolchain import Image
from sentei.targets.host.processor import this_processor

Block = tuple[int, int]  # the address and length of instructions that run one after another
Edges = dict[tuple[Block, Block], int]  # how often the second ran straight after the first

# A block is one word, with its length above its address. A slot is the block before, this block, and the count.
_HOOK = """
%State = type {i64, i64, ptr, ptr, ptr}
%Slot = type {i64, i64, i64}

define void @visit(ptr %cpu, i64 %address, i32 %length, ptr %state) {
entry:
  %fields = load %State, ptr %state
  %last = extractvalue %State %fields, 0
  %mask = extractvalue %State %fields, 1
  %slots = extractvalue %State %fields, 2
  %marks = extractvalue %State %fields, 3
  %wide = zext i32 %length to i64
  %high = shl i64 %wide, 32
  %block = or i64 %high, %address
  %mixed = mul i64 %last, 40503
  %hash = add i64 %mixed, %address
  %place = and i64 %address, %mask
  %mark.at = getelementptr i8, ptr %marks, i64 %place
  %mark = load i8, ptr %mark.at
  %is.marked = icmp ne i8 %mark, 0
  br i1 %is.marked, label %tell, label %probe
tell:
  %python = extractvalue %State %fields, 4
  call void %python(i64 %address)
  br label %probe
probe:
  %try = phi i64 [%hash, %entry], [%hash, %tell], [%next, %probe]
  %next = add i64 %try, 1
  %index = and i64 %try, %mask
  %slot.at = getelementptr %Slot, ptr %slots, i64 %index
  %slot = load %Slot, ptr %slot.at
  %from = extractvalue %Slot %slot, 0
  %to = extractvalue %Slot %slot, 1
  %count = extractvalue %Slot %slot, 2
  %same.from = icmp eq i64 %from, %last
  %same.to = icmp eq i64 %to, %block
  %same = and i1 %same.from, %same.to
  %empty = icmp eq i64 %count, 0
  %found = or i1 %same, %empty
  br i1 %found, label %record, label %probe
record:
  %more = add i64 %count, 1
  %new.1 = insertvalue %Slot poison, i64 %last, 0
  %new.2 = insertvalue %Slot %new.1, i64 %block, 1
  %new = insertvalue %Slot %new.2, i64 %more, 2
  store %Slot %new, ptr %slot.at
  store i64 %block, ptr %state
  ret void
}
"""


@cache
def _engine() -> Any:
    return this_processor().load(_HOOK)


class Tracer:
    """Traces a core from now on. Each call to a marked function starts a new part."""

    def __init__(self, cpu: unicorn.Uc, image: Image, marked: Collection[str]) -> None:
        # A compiler names a specialised copy of a function as in "linear.constprop.0".
        self._starts = {span.start: span for name, span in image.functions.items() if name.split(".")[0] in marked}
        self._parts: list[Edges] = []
        # An instruction has two bytes or more, and makes at most two edges: the table never fills.
        size = 2 << max(span.stop for span in image.functions.values()).bit_length()
        self._slots, self._marks = np.zeros((size, 3), np.uint64), np.zeros(size, np.uint8)
        self._marks[list(self._starts)] = 1
        self._callback = ctypes.CFUNCTYPE(None, ctypes.c_uint64)(self._enter)
        python = ctypes.cast(self._callback, ctypes.c_void_p).value
        self._state = np.array([0, size - 1, self._slots.ctypes.data, self._marks.ctypes.data, python], np.uint64)
        # The hook for single instructions misses conditional ones. From 1 to 0 means every address.
        hook, state = (ctypes.c_void_p(x) for x in (_engine().get_function_address("visit"), self._state.ctypes.data))
        everywhere = ctypes.c_uint64(1), ctypes.c_uint64(0)
        handle = ctypes.c_size_t()
        if error := uclib.uc_hook_add(cpu._uch, ctypes.byref(handle), unicorn.UC_HOOK_BLOCK, hook, state, *everywhere):
            raise unicorn.UcError(error)

    def finish(self) -> list[Edges]:
        self._end_part()
        return self._parts

    def _enter(self, address: int) -> None:
        if _block(int(self._state[0]))[0] not in self._starts[address]:  # a call, not a loop
            self._end_part()

    def _end_part(self) -> None:
        used = np.flatnonzero(self._slots[:, 2])
        self._parts.append({(_block(a), _block(b)): count for a, b, count in self._slots[used].tolist()})
        self._slots[used] = 0


def _block(word: int) -> Block:
    return word & 0xFFFFFFFF, word >> 32
