"""int8 on an emulated Cortex-M4 and Cortex-M0+, for each multiply-add of the model, beside sentei's own float32.

Needs arm-none-eabi-gcc and the `mcu` extra. Cycles are estimates; see docs/microcontrollers.md.
"""

import numpy as np
import torch
from mcu_models import MODELS
from timing import print_header, print_row

import sentei
from sentei.graph.integer_reference import quantise
from sentei.graph.quantise import integer_core
from sentei.targets.cortex_m import Measurement, measure

GCC = "arm-none-eabi-gcc"


def measure_integers(net: sentei.Net, target: str, x: np.ndarray, compiler: str | None) -> Measurement:
    """NAME_run_int16, checked against the host's bits."""
    core = integer_core(net.graph)
    (input_bits,), (output_bits,) = core.input_bits.values(), core.output_bits.values()
    result = measure(core.graph, target, [quantise(x, input_bits)], compiler)
    np.testing.assert_array_equal(np.ldexp(result.outputs[0], -output_bits), net(x))
    return result


def main() -> None:
    cases = []
    for name, case in MODELS.items():
        model, x = case.build()
        net = sentei.compile(model, x, precision="int8", calibration=torch.randn(256, *x.shape[1:]))
        cases.append((name, case.macs, x.numpy(), net, sentei.compile(model, x)))
    columns = ["cycles", "instructions", "cycles from floats", "zig cycles", "zig instructions", "float32 cycles"]
    for target in ("cortex-m4", "cortex-m0plus"):
        print_header([target, *columns, "flash, kB", "RAM, kB"])
        for name, macs, x, net, floats in cases:
            gcc, zig = (measure_integers(net, target, x, compiler) for compiler in (GCC, None))
            converting, unrounded = (each.measure(target, x, compiler=GCC) for each in (net, floats))
            counts = [gcc.cycles, gcc.instructions, converting.cycles, zig.cycles, zig.instructions, unrounded.cycles]
            sizes = [f"{size / 1000:.1f}" for size in (converting.flash, converting.ram)]
            print_row([name, *(f"{count / macs:.2f}" for count in counts), *sizes])
        print()


if __name__ == "__main__":
    main()
