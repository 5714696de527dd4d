"""Cross-compiles C into an image for the emulator."""

import importlib.util
import io
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from sentei.errors import SenteiError
from sentei.targets.cortex_m.cores import Core

ENTRY = "harness"  # void harness(void **arrays), which one of the sources defines
FLASH_START, RAM_START = 0x1000, 0x20000000
_LINKER_SCRIPT = f"""
ENTRY({ENTRY})
SECTIONS {{
  . = {FLASH_START};
  .text : {{ *(.text*) }}
  .rodata : {{ *(.rodata*) }}
  . = {RAM_START};
  .data : {{ *(.data*) }}
  .bss : {{ *(.bss*) *(COMMON) }}
  /DISCARD/ : {{ *(.ARM.exidx*) *(.ARM.extab*) }}
}}
"""


@dataclass(frozen=True)
class Image:
    core: Core
    sections: dict[int, bytes]  # by address
    functions: dict[str, range]  # the addresses of each
    flash: int  # bytes of code, constants and the initial values of variables, without the harness
    ram: int  # bytes of variables


def build(sources: Mapping[str, str], core: Core, compiler: str | None = None) -> Image:
    """Only what the harness reaches is linked.

    `compiler` is a command that takes GCC's options. Flags in it override the default, -O2. None or "zig" is ziglang's.
    """
    program, *flags = shlex.split(compiler or "") or ["zig"]
    if program != "zig":
        command = [program, *core.gcc_flags.split(), "-nostartfiles"]
    elif importlib.util.find_spec("ziglang"):
        command = [sys.executable, "-m", "ziglang", "cc", *core.zig_flags.split(), "-fomit-frame-pointer"]
    else:
        raise SenteiError('measuring needs a cross compiler: install "sentei[mcu]", or name your own as `compiler`')
    with tempfile.TemporaryDirectory(prefix="sentei-") as name:
        folder = Path(name)
        for file, text in {**sources, "link.ld": _LINKER_SCRIPT}.items():
            (folder / file).write_text(text, encoding="utf-8")
        command += ["-O2", "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections", f"-Wl,--entry={ENTRY}"]
        command += ["-T", str(folder / "link.ld"), "-o", str(folder / "image.elf")]
        command += [*(str(folder / file) for file in sources if file.endswith(".c")), *flags]
        try:
            result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise SenteiError(f"cannot run the compiler {program!r}: {error.strerror}") from error
        if result.returncode or not (folder / "image.elf").exists():
            raise SenteiError(f"{program} could not build for the {core.name}:\n{result.stderr[-2000:]}")
        return _read(ELFFile(io.BytesIO((folder / "image.elf").read_bytes())), core)


def _read(elf: ELFFile, core: Core) -> Image:
    loaded = [section for section in elf.iter_sections() if section["sh_flags"] & SH_FLAGS.SHF_ALLOC]
    functions = {
        symbol.name: range(symbol["st_value"] & ~1, (symbol["st_value"] & ~1) + symbol["st_size"])
        for table in elf.iter_sections()
        if isinstance(table, SymbolTableSection)
        for symbol in table.iter_symbols()
        if symbol["st_info"]["type"] == "STT_FUNC"
    }
    if ENTRY not in functions:
        raise SenteiError("the compiler's output has no symbols, which measuring needs: do not strip it")
    flash = sum(section["sh_size"] for section in loaded if section["sh_type"] != "SHT_NOBITS")
    ram = sum(section["sh_size"] for section in loaded if section["sh_addr"] >= RAM_START)
    sections = {section["sh_addr"]: section.data() for section in loaded}
    return Image(core, sections, functions, flash - len(functions[ENTRY]), ram)
