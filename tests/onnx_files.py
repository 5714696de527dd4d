"""Small ONNX files for tests, and ONNX Runtime's answers for them."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

from sentei.codegen.index import evaluate


def save(folder, text, weights=None, opset=17, **options):
    """Write a graph in ONNX's text syntax. A weight is an array, or a shape to fill at random."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>\nmodel '
    model = onnx.parser.parse_model(header + text)
    rng = np.random.default_rng(0)
    for name, given in (weights or {}).items():
        array = (rng.standard_normal(given) / 2).astype(np.float32) if isinstance(given, tuple) else np.asarray(given)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, folder / "model.onnx", **options)
    return folder / "model.onnx"


def run_onnxruntime(path, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, dict(zip((x.name for x in session.get_inputs()), inputs, strict=True)))


def random_inputs(graph, **sizes):
    rng = np.random.default_rng(1)
    shapes = [[evaluate(size, sizes) for size in x.shape] for x in graph.inputs.values()]
    return [rng.standard_normal(shape).astype(np.float32) for shape in shapes]
