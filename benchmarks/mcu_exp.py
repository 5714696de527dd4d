"""exp, sigmoid and tanh on an emulated Cortex-M4: sentei's header beside newlib and the published Taylor method.

Each is a function that is not inlined, counted from its first instruction to its return, and averaged over evenly
spaced arguments. Needs arm-none-eabi-gcc with newlib.
"""

import math

import numpy as np
from timing import print_header, print_row

from sentei.fastmath.header import print_header as fastmath_header
from sentei.targets.cortex_m.cores import CORTEX_M4
from sentei.targets.cortex_m.emulator import emulate
from sentei.targets.cortex_m.toolchain import ENTRY, build

COUNT = 3501
COMPILER = "arm-none-eabi-gcc -O2 -lm"


def taylor(degree: int) -> str:
    """Dong, Tao, Cao and Lü: the floor of x log2(e) goes into the exponent, and a Taylor series gives the mantissa."""
    series = f"{1 / math.factorial(degree)}f"
    for k in reversed(range(degree)):
        series = f"{1 / math.factorial(k)}f + r * ({series})"
    return f"""
        if (x < -87.33654f) return 0.0f;
        if (x > 88.72283f) return INFINITY;
        const float t = x * 1.44269504f;
        const int32_t n = (int32_t)(t + 127.0f) - 127;
        const float r = (t - (float)n) * 0.69314718f;
        return sentei_float_of((n + 127) << 23) * ({series});
    """


# The exact function, its interval, whether its error is relative, and C bodies with libm's float form first.
TABLES = {
    "exp": (
        np.exp,
        (-87, 88),
        True,
        {
            "newlib `expf`": "return expf(x);",
            "newlib `exp` (double)": "return (float)exp((double)x);",
            "Taylor method, degree 7": taylor(7),
            "sentei": "return sentei_fast_exp(x);",
        },
    ),
    "sigmoid": (
        lambda x: 1 / (1 + np.exp(-x)),
        (-8, 8),
        False,
        {"`1 / (1 + expf(-x))`": "return 1.0f / (1.0f + expf(-x));", "sentei": "return sentei_fast_sigmoid(x);"},
    ),
    "tanh": (np.tanh, (-8, 8), False, {"newlib `tanhf`": "return tanhf(x);", "sentei": "return sentei_fast_tanh(x);"}),
}


def run(body: str, x: np.ndarray) -> tuple[float, float, np.ndarray]:
    """Instructions and cycles a call, and the results."""
    sources = {
        "fast.h": fastmath_header(),
        "f.c": f'#include <math.h>\n#include "fast.h"\nfloat f(float x) {{ {body} }}',
        "harness.c": f"""
            float f(float x);
            void {ENTRY}(float **arrays) {{ for (int i = 0; i < {x.size}; i++) arrays[1][i] = f(arrays[0][i]); }}
        """,
    }
    result = emulate(build(sources, CORTEX_M4, COMPILER), [x, np.zeros_like(x)])
    return result.total.instructions / x.size, result.total.cycles / x.size, result.arrays[1]


def main() -> None:
    print_header(["function", "code", "instructions", "cycles (estimated)", "largest error", "sentei's instructions"])
    for name, (function, interval, relative, bodies) in TABLES.items():
        x = np.linspace(*interval, COUNT, dtype=np.float32)
        exact = function(x.astype(np.float64))
        results = {label: run(body, x) for label, body in bodies.items()}
        for label, (instructions, cycles, y) in results.items():
            error = (np.abs(y - exact) / (exact if relative else 1)).max()
            share = "" if label == "sentei" else f"{1 - results['sentei'][0] / instructions:.1%} fewer"
            kind = "relative" if relative else "absolute"
            print_row([name, label, f"{instructions:,.1f}", f"{cycles:,.0f}", f"{error:.1e} {kind}", share])


if __name__ == "__main__":
    main()
