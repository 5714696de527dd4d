"""All that an LSTM layer computes, as one value that never changes, and its graph."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sentei.codegen.index import Index, symbol
from sentei.dnn.settings import ScaleShift, Settings, as_blob
from sentei.errors import SenteiError
from sentei.graph import ops
from sentei.graph.ir import Graph, Value
from sentei.graph.operators import FLOAT
from sentei.graph.passes import simplify
from sentei.kernels.activations import FORMULAS, Activation
from sentei.kernels.cell import GATES, OPENCV_GATES, Cell, reorder_gates

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Description:
    settings: Settings
    blobs: tuple[np.ndarray, ...] = ()
    tail: Shape = ()  # the output's axes after time and batch; () is [H]
    attached: tuple[Activation | ScaleShift, ...] = ()  # applied to the output h, in order

    @cached_property
    def cells(self) -> list[Cell]:
        """One for each direction. Blobs and settings may be given in any order, so they are checked only here."""
        settings, count = self.settings, self.settings.directions
        if len(self.blobs) not in ((8,) if settings.use_peephole else (3, 5, 8)):
            wanted = "8 blobs with use_peephole" if settings.use_peephole else "3, 5 or 8 blobs"
            raise SenteiError(f"an LSTMLayer needs {wanted} (Wh, Wx, b, h0, c0, peepholes), but has {len(self.blobs)}")
        wh, wx, bias = self.blobs[:3]
        hidden = wh.shape[-1] if wh.ndim else 0
        rows = 4 * hidden * count
        if wh.shape != (rows, hidden) or wx.ndim != 2 or len(wx) != rows or bias.size != rows or not wx.size:
            gates = "8H" if settings.bidirectional else "4H"
            given = ", ".join(str(list(blob.shape)) for blob in self.blobs[:3])
            raise SenteiError(f"Wh, Wx and b must be [{gates}, H], [{gates}, I] and [{gates}], not {given}")
        if math.prod(self.tail or [hidden]) != hidden:
            raise SenteiError(f"the output shape {list(self.tail)} does not hold the layer's {hidden} units")
        cells = []
        for i, parts in enumerate(zip(*(np.split(each, count) for each in (wx, wh, bias.ravel())), strict=True)):
            wx, wh, bias = (reorder_gates(part, OPENCV_GATES["lstm"], GATES["lstm"]) for part in parts)
            bias[hidden : 2 * hidden] += settings.forget_bias
            peephole = self._peepholes(i, hidden) if settings.use_peephole else None
            clip = settings.cell_clip if settings.use_cell_clip else None
            gate, candidate, output = settings.activations
            cells.append(Cell("lstm", wx, wh, bias, gate, candidate, output, peephole=peephole, cell_clip=clip))
        return cells

    def _peepholes(self, direction: int, hidden: int) -> np.ndarray:
        """OpenCV's own layer keeps the two directions as the diagonal blocks of [2H, 2H]."""
        rows, part = self.settings.directions * hidden, slice(direction * hidden, (direction + 1) * hidden)
        if any(blob.shape not in ((rows, hidden), (rows, rows)) for blob in self.blobs[5:]):
            raise SenteiError(f"each peephole must be [{rows}, {hidden}]")
        return np.stack([(blob[part] if blob.shape[1] == hidden else blob[part, part]).T for blob in self.blobs[5:]])

    @property
    def hidden(self) -> int:
        return self.cells[0].hidden

    @property
    def leading(self) -> int:
        """The number of axes before the data's."""
        return 2 if self.settings.use_timestamp_dim else 1

    @property
    def out_tail(self) -> Shape:
        *outer, last = self.tail or [self.hidden]
        return (*outer, last * self.settings.directions)

    def sizes(self, shapes: list[Shape]) -> tuple[int, int]:
        """The length and the batch of x, or of x, h0 and c0, or an error that says why they do not fit."""
        if len(shapes) not in (1, 3):
            raise SenteiError(f"an LSTMLayer takes a list of x, or of x, h0 and c0, but got {len(shapes)} inputs")
        x, features = tuple(shapes[0]), self.cells[0].wx.shape[1]
        if len(x) <= self.leading or math.prod(x[self.leading :]) != features:
            axes = ("N, T" if self.settings.layout else "T, N") if self.leading == 2 else "N"
            raise SenteiError(f"x has shape {list(x)}, but must be [{axes}, ...] with {features} values in the rest")
        length, batch = (1, x[0]) if self.leading == 1 else (x[1], x[0]) if self.settings.layout else x[:2]
        states = shapes[1:] or [blob.shape for blob in self._initial_state()]
        count, hidden = self.settings.directions, self.hidden
        for name, shape in zip(("h0", "c0"), states, strict=False):
            if tuple(shape) not in ((count * batch, hidden), (count, batch, hidden)):
                raise SenteiError(f"{name} has shape {list(shape)}, but x needs {[count * batch, hidden]}")
        return length, batch

    def _initial_state(self) -> tuple[np.ndarray, ...]:
        """Zeros suit any batch size."""
        return self.blobs[3:5] if any(blob.any() for blob in self.blobs[3:5]) else ()

    def graph(self, shapes: list[Shape]) -> Graph:
        """For inputs like these, at any length and batch size. h0 and c0 are inputs of [directions, N, H]."""
        settings, (length, batch) = self.settings, self.sizes(shapes)
        stored = self._initial_state() if len(shapes) == 1 else ()
        graph = Graph(example={"length": length} if self.leading == 2 else {})
        n: Index = batch if stored else symbol("batch")
        graph.example.update({} if stored else {"batch": batch})
        t = symbol("length") if self.leading == 2 else 1
        front = (n,) if self.leading == 1 else (n, t) if settings.layout else (t, n)
        order = (1, 0, 2) if self.leading == 2 and settings.layout else (0, 1, 2)
        x = graph.input("x", FLOAT, (*front, *shapes[0][self.leading :]))
        x = ops.transpose(ops.with_rank(ops.reshape(x, (*front, self.cells[0].wx.shape[1])), 3), order)
        shape = (settings.directions, n, self.hidden)
        states = [ops.reshape(graph.constant(blob), shape) for blob in stored]
        states += [graph.input(name, FLOAT, shape) for name in ("h0", "c0")[: len(shapes) - 1]]
        with graph.within("lstm"):
            results = [
                ops.recurrent(x, cell, *(ops.select(s, 0, i) for s in states), reverse=settings.reverse or i == 1)
                for i, cell in enumerate(self.cells)
            ]

        def output(position: int) -> Value:
            return ops.transpose(ops.concat([each[position] for each in results], 2), order)

        h = output(0)
        for step in self.attached:
            h = h * step.scale + step.shift if isinstance(step, ScaleShift) else ops.activate(h, step)
        outputs = {"h": h, "c": output(3)} if settings.produce_cell_output else {"h": h}
        graph.outputs = {name: ops.reshape(y, (*front, *self.out_tail)) for name, y in outputs.items()}
        graph.structure = {"tuple": list(outputs)}
        return simplify(graph)

    def to_record(self, tensors: dict[str, np.ndarray]) -> dict[str, Any]:
        """As JSON. The arrays are added to `tensors`."""
        tensors.update((f"blob{i}", blob) for i, blob in enumerate(self.blobs))
        for i, step in enumerate(self.attached):
            if isinstance(step, ScaleShift):
                tensors[f"scale{i}"], tensors[f"shift{i}"] = step
        attached = [None if isinstance(step, ScaleShift) else step for step in self.attached]
        return {"settings": asdict(self.settings), "blobs": len(self.blobs), "tail": self.tail, "attached": attached}

    @staticmethod
    def from_record(record: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> "Description":
        def activation(name: str, alpha: float, beta: float) -> Activation:
            if name not in FORMULAS:
                raise ValueError(f"unknown activation {name!r}")
            return Activation(name, float(alpha), float(beta))

        def blob(name: str) -> np.ndarray:
            return as_blob(name, tensors[name])

        params = dict(record["settings"])
        gate, candidate, output = (activation(*each) for each in params.pop("activations"))
        settings = Settings(**{**vars(Settings.of(params)), "activations": (gate, candidate, output)})
        attached = [
            ScaleShift(blob(f"scale{i}"), blob(f"shift{i}")) if step is None else activation(*step)
            for i, step in enumerate(record["attached"])
        ]
        blobs = tuple(blob(f"blob{i}") for i in range(record["blobs"]))
        return Description(settings, blobs, tuple(map(int, record["tail"])), tuple(attached))
