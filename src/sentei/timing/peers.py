"""Other CPU runtimes, each set up to run an ONNX file as fast as it can in float32 on one thread."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from sentei.timing.clock import race

Feed = Mapping[str, np.ndarray]  # in the order of the file's inputs


@dataclass(frozen=True)
class Entrant:
    """A runtime that is ready to be timed."""

    calls: Sequence[Callable[[], Any]]  # ways to run it once; the fastest counts
    outputs: Sequence[np.ndarray]


def _onnxruntime(path: str, feed: Feed) -> Entrant:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    outputs = session.run(None, dict(feed))
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    for output, array in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_output(output.name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    return Entrant([partial(session.run_with_iobinding, binding), partial(session.run, None, dict(feed))], outputs)


def _opencv(path: str, feed: Feed) -> Entrant:
    import cv2

    cv2.setNumThreads(1)
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    net = cv2.dnn.readNetFromONNX(path)
    names = net.getUnconnectedOutLayersNames()
    blobs = {name: cv2.Mat(array, wrap_channels=False) for name, array in feed.items()}

    def call() -> Any:
        for name, blob in blobs.items():
            net.setInput(blob, name)
        return net.forward(names)

    return Entrant([call], [np.array(output) for output in call()])


def _openvino(path: str, feed: Feed) -> Entrant:
    # Importing OpenVINO would otherwise report to its maker. With this module unavailable, it uses a stub.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in feed.items()})
    settings = {"INFERENCE_NUM_THREADS": 1, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(model, "CPU", {**settings, "ENABLE_CPU_PINNING": False}).create_infer_request()
    outputs = [np.array(output) for output in request.infer(dict(feed)).values()]
    # The inputs stay bound, and the base class's method skips the Python wrapper's dispatch.
    return Entrant([partial(openvino._pyopenvino.InferRequest.infer, request, {}, True, False)], outputs)


# The name to show, the module to look for, and how to set it up.
PEERS: dict[str, tuple[str, Callable[[str, Feed], Entrant]]] = {
    "ONNX Runtime": ("onnxruntime", _onnxruntime),
    "OpenCV": ("cv2", _opencv),
    "OpenVINO": ("openvino", _openvino),
}


def enter_peers(path: str | os.PathLike[str], feed: Feed) -> tuple[dict[str, Entrant], dict[str, str]]:
    """The installed peers that run the file, and for each of the others why not."""
    entrants, absent = {}, {}
    for name, (module, prepare) in PEERS.items():
        if find_spec(module) is None:
            absent[name] = "not installed"
            continue
        try:
            entrants[name] = prepare(os.fspath(path), feed)
        except Exception as error:  # each has its own error types
            absent[name] = "failed: " + " ".join(str(error).split())[:200]
    return entrants, absent


def race_entrants(entrants: Mapping[str, Entrant], **options: Any) -> dict[str, float]:
    """Seconds a call for each, by its fastest way. The options are those of `race`."""
    ways = {name: {f"{name} {i}": call for i, call in enumerate(each.calls)} for name, each in entrants.items()}
    times = race({way: call for calls in ways.values() for way, call in calls.items()}, **options)
    return {name: min(times[way] for way in calls) for name, calls in ways.items()}
