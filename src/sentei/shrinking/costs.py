"""What a model costs, as a function of the widths of its groups."""

from collections.abc import Sequence

import numpy as np
from torch import nn

from sentei.channels.coupling import FIXED, Coupling, Term, Units
from sentei.errors import SenteiError
from sentei.report.records import Size
from sentei.shrinking.batches import Batch

UNITS = {
    "params": "parameters",
    "macs": "MACs",
    "flash": "bytes",
    "host": "estimated ns",
    "cortex-m4": "estimated cycles",
}
WEIGHT_BYTES = {"float32": 4, "int16": 2, "int8": 1}


def check_cost(name: str, precision: str) -> None:
    if name not in UNITS:
        raise SenteiError(f"unknown cost {name!r}; choose one of {', '.join(UNITS)}")
    if precision not in WEIGHT_BYTES:
        raise SenteiError(f"unknown precision {precision!r}; choose one of {', '.join(WEIGHT_BYTES)}")


class Cost:
    """The cost of one sample on the cuts of one model. Call it with widths [cases, groups] to get [cases]."""

    def __init__(self, name: str, precision: str, model: nn.Module, coupling: Coupling, example: Batch) -> None:
        self.coupling, self.samples = coupling, example.samples
        self.widths = np.array([len(group.units) for group in coupling.groups], dtype=np.int64)
        if name == "params":
            self._total = self._sum_of(coupling.param_terms)
        else:
            self._total = self._sum_of([Term(t.name, t.factor / self.samples, t.axes) for t in coupling.mac_terms])

    def __call__(self, widths: np.ndarray) -> np.ndarray:
        return self._total(widths)

    def size(self) -> Size:
        macs = round(self.coupling.macs() / self.samples)
        return Size(self.coupling.params(), macs, round(float(self(self.widths[None])[0]), 3))

    def _length(self, units: Units | None, full: int) -> np.ndarray:
        """An axis's length is `[*widths, 1] @ this`."""
        if units is None:
            return np.append(np.zeros(len(self.widths)), full)
        counts = np.bincount(self.coupling.group_of[units[units != FIXED]], minlength=len(self.widths))
        return np.append(counts / np.maximum(self.widths, 1), (units == FIXED).sum())

    def _sum_of(self, terms: Sequence[Term]):
        rank = max([len(term.axes) for term in terms], default=0)
        lengths = np.zeros((len(self.widths) + 1, len(terms), rank))
        lengths[-1] = 1
        for index, term in enumerate(terms):
            for axis, units in enumerate(term.axes):
                lengths[:, index, axis] = self._length(units, 1)
        factors = np.array([term.factor for term in terms])
        return lambda widths: (np.tensordot(widths, lengths[:-1], 1) + lengths[-1]).prod(2) @ factors
