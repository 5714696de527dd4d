"""The exported C on many kinds of model, beside emx-onnx-cgen's: on an emulated Cortex-M4, and built for this machine.

Needs `cc`, arm-none-eabi-gcc with newlib, and the `bench` extra. On the Cortex-M4 the peer gets its best flags and
sentei `-O2`; on this machine both get their best. Cycles are estimates; see docs/microcontrollers.md.
"""

import argparse
import ctypes
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import models
import numpy as np
import torch
from mcu_float import GCC, PEER_FLAGS, check, peer_source, run_peer
from timing import micros, print_header, print_row
from torch import nn

import sentei
from sentei.targets.host.processor import this_processor
from sentei.timing import race

NATIVE_FLAGS = ["-O2", "-O3 -march=native", "-Ofast -march=native", "-Ofast -march=native -funroll-loops"]
ENTRY = """#include "model.c"
static model_context context;
void model(void *x, void *y) { model_run(&context, x, y); }
"""

CASES = {
    "LSTM 1×13 → 53": (partial(models.Sequence, nn.LSTM, 13, 53), (1, 1, 13)),
    "LSTM 1,000×3 → 7": (partial(models.Sequence, nn.LSTM, 3, 7), (1000, 1, 3)),
    "LSTM 23×11 → 17, two layers, bidirectional": (
        partial(models.Sequence, nn.LSTM, 11, 17, num_layers=2, bidirectional=True),
        (23, 1, 11),
    ),
    "LSTM 23×11 → 17, two layers": (partial(models.Sequence, nn.LSTM, 11, 17, num_layers=2), (23, 1, 11)),
    "GRU 49×10 → 37": (partial(models.Sequence, nn.GRU, 10, 37), (49, 1, 10)),
    "MLP 7-13-1, batch 257": (partial(models.mlp, 7, 13, 1), (257, 7)),
    "MLP 131-67-5, batch 5": (partial(models.mlp, 131, 67, 5), (5, 131)),
    "1-D CNN 4×13, 101 steps": (partial(models.temporal, 6, 13, 4), (1, 6, 101)),
    "depthwise keyword spotter 3×23, 49×10": (partial(models.separable, 1, [23] * 3, [1] * 2, 12), (1, 1, 49, 10)),
    "transposed convolution last, 32×32": (partial(models.upsampler, 3, 11), (1, 3, 32, 32)),
    "transformer 1×24, 31 steps": (partial(models.transformer, 6, 24, 3, 1), (1, 31, 6)),
}


def native_calls(source: Path, x: np.ndarray, expected: np.ndarray) -> dict[str, Callable[[], object]]:
    """`model(x, y)` from this file, built with each set of flags."""
    calls = {}
    for number, flags in enumerate(NATIVE_FLAGS):
        library, y = source.with_suffix(f".{number}.so"), np.zeros_like(expected)
        subprocess.run(["cc", *flags.split(), "-fPIC", "-shared", source, "-o", library, "-lm"], check=True)
        call = partial(ctypes.CDLL(str(library)).model, *(each.ctypes.data_as(ctypes.c_void_p) for each in (x, y)))
        call()
        check(y, expected)
        calls[f"{source.stem} {flags}"] = call
    return calls


def native_seconds(net: sentei.Net, target: str, peer: str, x: np.ndarray, expected: np.ndarray) -> list[float]:
    """The peer's and sentei's, each with its best flags."""
    with tempfile.TemporaryDirectory() as folder:
        net.export(folder, format="c", target=target)
        sources = {Path(folder, "peer.c"): peer, Path(folder, "src", "ours.c"): ENTRY}
        sides = []
        for path, text in sources.items():
            path.write_text(text)
            sides.append(native_calls(path, x, expected))
        times = race(sides[0] | sides[1])
    return [min(times[name] for name in side) for side in sides]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    widest = {16: "avx512", 8: "avx2"}.get(this_processor().machine.lanes, "simd128")
    parser.add_argument("--target", default=widest, help="of the C that is built for this machine")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print_header(["case", "M4 cycles: emx-onnx-cgen", "sentei", "ratio", "host µs: emx-onnx-cgen", "sentei", "ratio"])
    for name, (build, shape) in CASES.items():
        if options.only not in name:
            continue
        torch.manual_seed(0)
        model, x = build().eval(), torch.randn(shape)
        expected, net = model(x).detach().numpy(), sentei.compile(model, (x,))
        ours = net.measure("cortex-m4", x, compiler=GCC)
        check(ours.outputs, expected)
        try:
            source = peer_source(model, x)
            cycles = [min(run_peer(source, x.numpy(), expected, flags).cycles for flags in PEER_FLAGS), ours.cycles]
        except (AssertionError, subprocess.CalledProcessError) as error:
            print_row(
                [
                    name,
                    "wrong answer" if isinstance(error, AssertionError) else "fails",
                    f"{ours.cycles:,}",
                    "",
                    "",
                    "",
                    "",
                ]
            )
            continue
        seconds = native_seconds(net, options.target, source, x.numpy(), expected)
        on_device = [*(f"{each:,}" for each in cycles), f"{cycles[0] / cycles[1]:.2f}"]
        print_row([name, *on_device, *map(micros, seconds), f"{seconds[0] / seconds[1]:.2f}"])


if __name__ == "__main__":
    main()
