"""From a PyTorch model or an ONNX file to a `Net`."""

import os
from collections.abc import Mapping
from typing import Any

from sentei.errors import SenteiError
from sentei.graph.passes import simplify
from sentei.runtime.net import Net, check_threads
from sentei.runtime.precision import calibrated, check_precision


def compile(
    source: Any,
    example_inputs: Any = None,
    *,
    precision: str = "float32",
    calibration: Any = None,
    dynamic: Any = None,
    constants: Mapping[str, Any] | None = None,
    threads: int = 1,
) -> Net:
    """Compile a PyTorch model, as it behaves in eval mode, or the ONNX file at a path.

    Args:
        example_inputs: a tuple of arguments, or one tensor. A PyTorch model needs them; C is exported for their shapes.
        precision: "float32"; "int16" for speed on the host; or "int8" for devices, which needs `calibration`.
        calibration: typical inputs, from which the integer scales are chosen.
        dynamic: the free axes of each input, where the guess of batch and length is wrong.
        constants: values for inputs that never change, by name.
        threads: how many threads may share a large batch.
    """
    check_precision(precision, calibration)
    check_threads(threads)
    # Each importer loads on demand: the one for PyTorch brings torch with it.
    if isinstance(source, str | os.PathLike):
        from sentei.interchange.onnx_in import read_onnx

        graph = read_onnx(source, example_inputs, dynamic, constants)
    elif hasattr(source, "named_modules"):
        from sentei.interchange.torch_in import read_torch

        graph = read_torch(source, example_inputs, dynamic, constants)
    else:
        raise SenteiError(f"compile takes a torch.nn.Module or the path of an ONNX file, not {type(source).__name__}")
    return Net(calibrated(simplify(graph), precision, calibration), precision, threads)
