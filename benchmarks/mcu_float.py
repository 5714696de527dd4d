"""Float32 on an emulated Cortex-M4: sentei's C beside emx-onnx-cgen's, which gets the best of several flags.

Needs arm-none-eabi-gcc with newlib, and the `bench` extra. Cycles are estimates; see docs/microcontrollers.md.
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from mcu_models import MODELS
from timing import print_header, print_row

import sentei
from sentei.targets.cortex_m.cores import CORTEX_M4
from sentei.targets.cortex_m.emulator import emulate
from sentei.targets.cortex_m.toolchain import ENTRY, build

GCC = "arm-none-eabi-gcc"
PEER_FLAGS = [
    "-Ofast -funroll-loops",
    "-Ofast -funroll-loops -ffp-contract=off",  # a separate multiply and add can be quicker than a fused one
    "-Ofast",
    "-O3 -funroll-loops -ffp-contract=off",
    "-O3 -ffp-contract=off",
    "-Os --specs=nano.specs",  # the smallest
]


class Result(NamedTuple):
    cycles: int
    instructions: int
    ram: int
    flash: int
    flags: str


def peer_source(model: torch.nn.Module, x: torch.Tensor) -> str:
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        onnx_file, c_file = Path(name, "model.onnx"), Path(name, "model.c")
        torch.onnx.export(model, (x,), onnx_file, dynamo=False)
        options = ["--large-temp-threshold", "0", "--large-weight-threshold", "0"]  # no heap, and no file to load
        command = [Path(sys.executable).with_name("emx-onnx-cgen"), "compile", *options, onnx_file, c_file]
        subprocess.run(command, check=True, capture_output=True)
        return c_file.read_text()


def run_peer(source: str, x: np.ndarray, expected: np.ndarray, flags: str) -> Result:
    harness = f"void model(void *, void *); void {ENTRY}(void **arrays) {{ model(arrays[0], arrays[1]); }}"
    image = build({"model.c": source, "harness.c": harness}, CORTEX_M4, f"{GCC} {flags} -lm")
    run = emulate(image, [x, np.zeros_like(expected)])
    check(run.arrays[1], expected)
    return Result(run.total.cycles, run.total.instructions, image.ram + run.stack, image.flash, flags)


def check(got: np.ndarray, expected: np.ndarray) -> None:
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="the first three models, and the peer's first two flags")
    quick = parser.parse_args().quick
    print("Cycles (estimated) and instructions are for one multiply-add; RAM and flash are in bytes.")
    print("The peer's RAM and flash are its least under any of the flags.\n")
    print_header(["model", "code", "cycles", "speed-up", "instructions", "RAM", "flash"])
    for name, case in list(MODELS.items())[: 3 if quick else None]:
        model, x = case.build()
        expected = model(x).detach().numpy()
        source = peer_source(model, x)
        tried = [run_peer(source, x.numpy(), expected, flags) for flags in PEER_FLAGS[: 2 if quick else None]]
        peer = min(tried)._replace(ram=min(each.ram for each in tried), flash=min(each.flash for each in tried))
        rows = {f"emx-onnx-cgen, gcc `{peer.flags}`": peer}
        net = sentei.compile(model, (x,))
        for label, compiler in (("gcc", GCC), ("zig", "zig")):
            ours = net.measure("cortex-m4", x, compiler=compiler)
            check(ours.outputs, expected)
            rows[f"sentei, {label} `-O2`"] = Result(ours.cycles, ours.instructions, ours.ram, ours.flash, "")
        for label, row in rows.items():
            rates = [f"{row.cycles / case.macs:.2f}", f"{peer.cycles / row.cycles:.2f}×"]
            print_row([name, label, *rates, f"{row.instructions / case.macs:.2f}", f"{row.ram:,}", f"{row.flash:,}"])


if __name__ == "__main__":
    main()
