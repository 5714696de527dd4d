"""The processors that C can be tuned for. The code for any of them gives the right answers on the others."""

from dataclasses import replace

from sentei.codegen.machine import AVX2, AVX512, NEON, SSE, Machine
from sentei.errors import SenteiError

PORTABLE = Machine("portable", 1, ((1, 4), (4, 4)), 1, 8, fused_multiply_add=False, rounds=False, printed=True)
# 32 float registers. A fused multiply-add takes three cycles, where a multiply and an add take two.
CORTEX_M4 = replace(PORTABLE, name="cortex-m4", tiles=((1, 8), (2, 8), (4, 4)), unroll=32, load_runs=True)
CORTEX_M4 = replace(CORTEX_M4, recurrent_rows=2)  # two time steps share each load of an input weight
# Integer sums share 14 registers with the weights, the activations and their pointers.
CORTEX_M4 = replace(CORTEX_M4, dsp=True, integer_tiles=((1, 4), (4, 2)), integer_unroll=64)
# Eight registers that most instructions can reach, and every float operation is a call.
CORTEX_M0PLUS = replace(PORTABLE, name="cortex-m0plus", tiles=((1, 2), (4, 1)), unroll=8)
CORTEX_M0PLUS = replace(CORTEX_M0PLUS, few_registers=True, integer_tiles=((1, 4), (4, 1)), integer_unroll=32)

# The host's own tiles and vectors. SSE's ask for nothing that other 128-bit units lack.
_VECTORS = [replace(x, printed=True, rounds=False) for x in (replace(SSE, name="simd128"), NEON, AVX2, AVX512)]

MACHINES = {machine.name: machine for machine in (PORTABLE, CORTEX_M4, CORTEX_M0PLUS, *_VECTORS)}


def machine_for(target: str) -> Machine:
    if not isinstance(target, str) or target not in MACHINES:
        raise SenteiError(f"target must be one of {', '.join(map(repr, MACHINES))}, not {target!r}")
    return MACHINES[target]
