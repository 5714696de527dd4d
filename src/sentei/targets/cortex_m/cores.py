"""The cores that can be emulated, and how each toolchain names them."""

from typing import NamedTuple

from sentei.errors import SenteiError


class Core(NamedTuple):
    name: str
    gcc_flags: str  # Clang takes them too
    zig_flags: str
    unicorn_model: str


CORTEX_M4 = Core(
    "cortex-m4",
    "-mthumb -mcpu=cortex-m4 -mfpu=fpv4-sp-d16 -mfloat-abi=hard",
    "-target thumb-freestanding-eabihf -mcpu=cortex_m4+vfp4d16sp",
    "UC_CPU_ARM_CORTEX_M4",
)
CORTEX_M0PLUS = Core(
    "cortex-m0plus",
    "-mthumb -mcpu=cortex-m0plus -mfloat-abi=soft",
    "-target thumb-freestanding-eabi -mcpu=cortex_m0plus",
    "UC_CPU_ARM_CORTEX_M0",  # the same instructions
)
CORES = {core.name: core for core in (CORTEX_M4, CORTEX_M0PLUS)}


def core_for(target: str) -> Core:
    if not isinstance(target, str) or target not in CORES:
        raise SenteiError(f"can measure on {' or '.join(map(repr, CORES))}, not on {target!r}")
    return CORES[target]
