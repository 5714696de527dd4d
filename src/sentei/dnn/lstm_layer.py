"""The layer itself. Its members have the names that `cv2` gives them, and docs/opencv.md lists the differences."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from sentei.atomic import write_atomically
from sentei.codegen import index
from sentei.dnn.description import Description, Shape
from sentei.dnn.settings import ScaleShift, Settings, as_blob, read_activation, read_scale_shift
from sentei.errors import SenteiError, UnsupportedError
from sentei.graph.ir import Graph
from sentei.graph.operators import FLOAT
from sentei.graph.quantise import integer_core
from sentei.graph.schedule import schedule
from sentei.runtime import Net, Stream
from sentei.runtime.precision import calibrated, for_host
from sentei.storage import container
from sentei.storage.graphs import read_graph, write_graph
from sentei.targets.host.arguments import as_array
from sentei.targets.host.processor import this_processor

Path = str | os.PathLike[str]
_KIND = "lstm_layer"


class LSTMLayer:
    """An LSTM with OpenCV's blobs, parameters and gate order (i, f, o, g). It keeps no state between calls.

    It is compiled on first use, for any length and batch size, and again after any change.
    """

    def __init__(self, params: Mapping[str, Any] | None = None) -> None:
        params = {} if params is None else params
        if not isinstance(params, Mapping):
            raise SenteiError(f"the parameters of an LSTMLayer are a dict, not {type(params).__name__}")
        self.preferableTarget = "portable"  # what `initC` tunes for
        self._describe(Description(Settings.of(params)))
        self.setParamsFrom(params)

    @classmethod
    def create(cls, params: Mapping[str, Any] | None = None) -> LSTMLayer:
        return cls(params)

    def _describe(self, description: Description) -> None:
        self._description = description
        self._nets: dict[tuple[int, Shape], Net] = {}  # by the number of inputs and the data's axes
        self._latest: Net | None = None
        self._quantised: Graph | None = None

    def _change(self, **changes: Any) -> None:
        self._describe(replace(self._description, **changes))

    def setParamsFrom(self, params: Mapping[str, Any]) -> None:
        """Take the name, the type and the blobs, and as in OpenCV nothing else."""
        self.blobs = params.get("blobs", ())
        self.name, self.type = str(params.get("name", "")), str(params.get("type", "LSTM"))

    @property
    def blobs(self) -> tuple[np.ndarray, ...]:
        """Wh, Wx, b; then h0 and c0; then three peepholes. They are read-only: assign a new list to change them."""
        return self._description.blobs

    @blobs.setter
    def blobs(self, blobs: Sequence[Any]) -> None:
        if not isinstance(blobs, list | tuple):
            raise SenteiError(f"blobs must be a list of arrays, not {type(blobs).__name__}")
        self._change(blobs=tuple(as_blob(f"blob {i}", blob) for i, blob in enumerate(blobs)))

    def setWeights(self, Wh: Any, Wx: Any, b: Any) -> None:
        """Any initial state and peepholes stay."""
        self.blobs = [Wh, Wx, b, *self.blobs[3:]]

    def setOutShape(self, outTailShape: Sequence[int] = ()) -> None:
        """The axes of the output after time and batch. Their product must be H."""
        if not isinstance(outTailShape, list | tuple) or not all(_is_size(n, 1) for n in outTailShape):
            raise SenteiError(f"the output shape must be a list of positive sizes, not {outTailShape!r}")
        description = replace(self._description, tail=tuple(map(int, outTailShape)))
        if self.blobs:
            _ = description.cells
        self._describe(description)

    def setUseTimstampsDim(self, use: bool = True) -> None:
        self._change(settings=replace(self._description.settings, use_timestamp_dim=bool(use)))

    def setProduceCellOutput(self, produce: bool = False) -> None:
        self._change(settings=replace(self._description.settings, produce_cell_output=bool(produce)))

    def inputNameToIndex(self, inputName: str) -> int:
        return {"x": 0}.get(inputName.lower(), -1)

    def outputNameToIndex(self, outputName: str) -> int:
        return {"h": 0, "c": 1}.get(outputName.lower(), -1)

    # Running

    def forward(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        """From [x] or [x, h0, c0] to [h], or with `produce_cell_output` to [h, c]."""
        if self._latest is not None and type(inputs) is list:
            try:
                return list(self._latest(*inputs))
            except SenteiError:
                pass  # other inputs than last time
        arrays = self._arrays(inputs)
        return list(self._net([x.shape for x in arrays])(*arrays))

    def finalize(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        """Compile now for inputs like these, and return zeros in the shapes of the outputs."""
        shapes = [x.shape for x in self._arrays(inputs)]
        self._net(shapes)
        return [np.zeros(shape, FLOAT) for shape in self._output_shapes(shapes)]

    def run(self, inputs: Sequence[Any], internals: Any = None) -> Any:
        """`finalize` and `forward`. Given `internals`, which are not needed, it returns them too, as `cv2` does."""
        outputs = self.forward(inputs)
        return outputs if internals is None else (outputs, internals)

    def stream(self) -> Stream:
        """A stream that carries h and c from step to step."""
        if not self._description.settings.use_timestamp_dim:
            raise UnsupportedError("a layer without use_timestamp_dim has no time axis to stream")
        return self.initHost().stream()

    def _arrays(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        if not isinstance(inputs, list | tuple) or len(inputs) not in (1, 3):
            raise SenteiError("an LSTMLayer takes a list of inputs: [x], or [x, h0, c0]")
        x, *states = [as_array(name, given, FLOAT) for name, given in zip(("x", "h0", "c0"), inputs, strict=False)]
        description = self._description
        _, batch = description.sizes([each.shape for each in (x, *states)])
        return [x, *(each.reshape(description.settings.directions, batch, description.hidden) for each in states)]

    def _net(self, shapes: list[Shape]) -> Net:
        key = len(shapes), shapes[0][self._description.leading :]
        if key not in self._nets:
            if self._quantised is None:
                self._nets[key] = Net(self._description.graph(shapes))
            elif key == (len(self._quantised.inputs), self._quantised.inputs["x"].shape[self._description.leading :]):
                self._nets[key] = Net(self._quantised, "int8")
            else:
                raise SenteiError(f"the layer was quantised for the inputs {list(self._quantised.inputs.values())}")
        self._latest = self._nets[key]
        return self._latest

    # Sizes

    def _output_shapes(self, shapes: list[Shape]) -> list[Shape]:
        description = self._description
        shape = (*shapes[0][: description.leading], *description.out_tail)
        return [shape] * (1 + description.settings.produce_cell_output)

    def getMemoryShapes(self, inputs: Sequence[Shape], requiredOutputs: int = 0) -> tuple[bool, list, list]:
        """False, since it does not work in place; the outputs' shapes; and the floats of scratch that a call takes."""
        shapes = _shapes(inputs)
        length, batch = self._description.sizes(shapes)
        graph = (
            self._description.graph(shapes) if self._quantised is None else for_host(self._net(shapes).graph, "int8")
        )
        scratch = schedule(graph, this_processor().machine)
        sizes = {"length": length, "batch": batch}
        for let in scratch.lets:
            sizes[let.name] = index.evaluate(let.value, sizes)  # type: ignore[arg-type]
        return False, self._output_shapes(shapes), [(index.ceil_div(index.evaluate(scratch.scratch_bytes, sizes), 4),)]

    def updateMemoryShapes(self, inputs: Sequence[Shape]) -> bool:
        """Check that inputs of these shapes fit. Nothing else is needed: the code takes any length and batch size."""
        self._description.sizes(_shapes(inputs))
        return True

    def getFLOPS(self, inputs: Sequence[Shape], outputs: Any = None) -> int:
        """Two for each multiply-add, and one for each other operation or activation."""
        description, settings = self._description, self._description.settings
        length, batch = description.sizes(_shapes(inputs))
        each_unit = 9 + 2 * settings.use_cell_clip  # five activations, three products and a sum
        each_unit += sum(2 if isinstance(step, ScaleShift) else 1 for step in description.attached)
        return length * batch * sum(2 * cell.macs + each_unit * cell.hidden for cell in description.cells)

    # Fusion

    def setActivation(self, layer: Any) -> bool:
        """Apply an activation to the output h: a type such as "ReLU", or a dict with its parameters. None detaches."""
        if layer is None:
            self.unsetAttached()
        elif activation := read_activation(layer):
            self._change(attached=(*self._description.attached, activation))
            return True
        return False

    def tryFuse(self, top: Any) -> bool:
        """Apply a scale and a shift to each channel of h: a pair of them, or the dict of a Scale or BatchNorm layer."""
        step, description = read_scale_shift(top), self._description
        if step is None or not {each.size for each in step} <= {1, description.hidden * len(description.cells)}:
            return False
        self._change(attached=(*description.attached, step))
        return True

    def tryAttach(self, layer: Any) -> bool:
        """`setActivation` or `tryFuse`, whichever suits."""
        return layer is not None and (self.setActivation(layer) or self.tryFuse(layer))

    def unsetAttached(self) -> None:
        self._change(attached=())

    def getScaleShift(self) -> tuple[np.ndarray, np.ndarray]:
        """What has been fused ahead of any activation, as one scale and shift. Both are empty if nothing has."""
        scale = shift = np.empty(0, FLOAT)
        for step in self._description.attached:
            if not isinstance(step, ScaleShift):
                break
            if not scale.size:
                scale = np.ones(self._description.hidden * len(self._description.cells), FLOAT)
                shift = scale * 0
            scale, shift = scale * step.scale, shift * step.scale + step.shift
        return scale, shift

    # Integers

    def tryQuantize(self, inputs: Sequence[Any]) -> bool:
        """Switch to int8, with scales chosen from typical `inputs`, until the next change. False if it cannot."""
        arrays = self._arrays(inputs)
        try:
            graph = calibrated(self._description.graph([x.shape for x in arrays]), "int8", [tuple(arrays)])
        except UnsupportedError:
            return False
        self._describe(self._description)
        self._quantised = graph
        return True

    def getScaleZeropoint(self) -> tuple[float, int]:
        """The value of one step of the integers behind h, and the integer that is zero. (1.0, 0) unless quantised."""
        core = None if self._quantised is None else integer_core(self._quantised)
        return 1.0 if core is None else float(2.0 ** -core.output_bits["h"]), 0

    # Back ends

    def supportBackend(self, backendId: str | int) -> bool:
        """ "host", "c" or "onnx". OpenCV's DNN_BACKEND_DEFAULT, which is 0, is the host."""
        return backendId in (0, "host", "c") or (backendId == "onnx" and self._quantised is None)

    def initHost(self, inputs: Sequence[Shape] | None = None) -> Net:
        """The compiled `Net`, for inputs of these shapes. The default is x alone, or what was quantised."""
        description = self._description
        if inputs is None and self._quantised is not None:
            sizes = self._quantised.example
            inputs = [tuple(index.evaluate(n, sizes) for n in x.shape) for x in self._quantised.inputs.values()]
        if inputs is None:
            batch = self.blobs[3].size // (description.hidden * len(description.cells)) if self.blobs[3:] else 1
            front = (batch, 1) if description.settings.layout else (1, batch)
            inputs = [(*(front if description.leading == 2 else [batch]), description.cells[0].wx.shape[1])]
        description.sizes(shapes := _shapes(inputs))
        return self._net(shapes)

    def initC(self, path: Path, inputs: Sequence[Shape], name: str = "lstm") -> None:
        """Write a folder of C for inputs of these shapes, tuned for `preferableTarget`."""
        from sentei.targets.c import write_package

        net, (length, batch) = self.initHost(inputs), self._description.sizes(_shapes(inputs))
        example = {key: {"length": length, "batch": batch}[key] for key in net.graph.example}
        write_package(replace(net.graph, example=example), path, name=name, target=self.preferableTarget)

    def initONNX(self, path: Path, inputs: Sequence[Shape] | None = None) -> None:
        """Write an ONNX file, which is the way to CUDA, OpenVINO, CANN and WebNN."""
        self.initHost(inputs).export(path, "onnx")

    # Files

    def write(self) -> bytes:
        """What `save` puts in a file."""
        tensors: dict[str, np.ndarray] = {}
        body = {"name": self.name, "type": self.type, "target": self.preferableTarget}
        body |= self._description.to_record(tensors)
        quantised = None if self._quantised is None else write_graph(self._quantised, tensors)
        return container.encode(_KIND, {**body, "int8": quantised}, tensors)

    def read(self, data: bytes) -> None:
        """Become the layer that `write` gave."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise SenteiError(f"expected the bytes that LSTMLayer.write gave, not {type(data).__name__}")
        self._restore(container.decode(bytes(data)))

    def save(self, filename: Path) -> None:
        write_atomically(filename, self.write())

    @classmethod
    def load(cls, filename: Path) -> LSTMLayer:
        layer = cls()
        layer._restore(container.read(filename))
        return layer

    @classmethod
    def loadFromString(cls, data: bytes) -> LSTMLayer:
        layer = cls()
        layer.read(data)
        return layer

    def _restore(self, file: container.Container) -> None:
        if file.kind != _KIND:
            raise SenteiError(f"{file.path} holds a {file.kind}, not an LSTMLayer")
        with file.interpreting():
            body, tensors = file.body, file.tensors()
            description = Description.from_record(body, tensors)
            quantised = None if body["int8"] is None else read_graph(body["int8"], tensors)
            self.name, self.type, self.preferableTarget = (str(body[key]) for key in ("name", "type", "target"))
        self._describe(description)
        self._quantised = quantised

    def clear(self) -> None:
        """Drop the blobs, and all that depends on them. The parameters stay."""
        self._describe(Description(self._description.settings))

    def empty(self) -> bool:
        return not self.blobs

    def getDefaultName(self) -> str:
        return _KIND


def _is_size(size: Any, least: int = 0) -> bool:
    return isinstance(size, Integral) and int(size) >= least


def _shapes(inputs: Any) -> list[Shape]:
    nested = isinstance(inputs, list | tuple) and all(isinstance(shape, list | tuple) for shape in inputs)
    if not nested or not all(_is_size(size) for shape in inputs for size in shape):
        raise SenteiError(f"expected a list of the inputs' shapes, such as [(10, 1, 8)], not {inputs!r:.80}")
    return [tuple(map(int, shape)) for shape in inputs]
