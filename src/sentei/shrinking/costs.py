"""What a model costs, as a function of the widths of its groups."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import nn

from sentei.channels.coupling import FIXED, Coupling, Term, Units
from sentei.channels.running import named_tensors
from sentei.errors import SenteiError
from sentei.report.records import Size
from sentei.runtime.precision import PRECISIONS
from sentei.shrinking.batches import Batch
from sentei.shrinking.timing import PRICES, count_flash, count_time, price_key, read_layers
from sentei.targets.c.machines import machine_for
from sentei.targets.host.processor import this_processor

UNITS = {
    "params": "parameters",
    "macs": "MACs",
    "flash": "estimated bytes",
    "host": "estimated ns",
    "cortex-m4": "estimated cycles",
}

OfWidths = Callable[[np.ndarray], np.ndarray]  # takes [cases, groups]


def check_cost(name: str, precision: str) -> None:
    if not isinstance(name, str) or name not in UNITS:
        raise SenteiError(f"unknown cost {name!r}; choose one of {', '.join(UNITS)}")
    if precision not in PRECISIONS:
        raise SenteiError(f"unknown precision {precision!r}; choose one of {', '.join(PRECISIONS)}")
    if name not in ("params", "macs") and price_key(name, precision) not in PRICES:
        raise SenteiError(f'precision="{precision}" is for the host; with cost="{name}" use "float32" or "int8"')


class Cost:
    """The cost of one sample on the cuts of one model. Call it with widths [cases, groups] to get [cases]."""

    def __init__(self, name: str, precision: str, model: nn.Module, coupling: Coupling, example: Batch) -> None:
        self.coupling, self.samples = coupling, example.samples
        self.widths = np.array([len(group.units) for group in coupling.groups], dtype=np.int64)
        self.prices = np.array(PRICES.get(price_key(name, precision), [1.0]))
        self.counts = self._counter(name, precision, model, example)  # gives [cases, prices]

    def __call__(self, widths: np.ndarray) -> np.ndarray:
        return (self.counts(widths) @ self.prices).round(3)

    def size(self) -> Size:
        macs = round(self.coupling.macs() / self.samples)
        return Size(self.coupling.params(), macs, float(self(self.widths[None])[0]))

    def _counter(self, name: str, precision: str, model: nn.Module, example: Batch) -> OfWidths:
        coupling = self.coupling
        macs = self._sum_of([Term(term.name, term.factor / self.samples, term.axes) for term in coupling.mac_terms])
        if name in ("params", "macs"):
            total = macs if name == "macs" else self._sum_of(coupling.param_terms)
            return lambda widths: total(widths)[:, None]
        layers, axes = read_layers(model, example), coupling.axes | coupling.computed_axes
        outputs, inputs = (self._lengths([(axes[x.name][axis], x.shape[axis]) for x in layers]) for axis in (0, 1))
        if name == "flash":
            tensors = named_tensors(model)
            weights = self._sum_of([term for term in coupling.param_terms if tensors[term.name].dim() > 1])
            return lambda widths: count_flash(layers, outputs(widths), weights(widths))
        machine = this_processor().machine if name == "host" else machine_for(name)
        return lambda widths: count_time(layers, outputs(widths), inputs(widths), macs(widths), machine, precision)

    def _lengths(self, axes: Sequence[tuple[Units | None, int]]) -> OfWidths:
        """The lengths [cases, axes] of axes that are given by their units and their full length."""
        slopes, fixed = np.zeros((len(self.widths), len(axes))), np.array([float(full) for _, full in axes])
        for index, (units, _) in enumerate(axes):
            if units is not None:
                counts = np.bincount(self.coupling.group_of[units[units != FIXED]], minlength=len(self.widths))
                slopes[:, index], fixed[index] = counts / np.maximum(self.widths, 1), (units == FIXED).sum()
        return lambda widths: widths @ slopes + fixed

    def _sum_of(self, terms: Sequence[Term]) -> OfWidths:
        rank = max((len(term.axes) for term in terms), default=0)
        lengths = self._lengths([((*term.axes, *[None] * rank)[axis], 1) for axis in range(rank) for term in terms])
        factors = np.array([term.factor for term in terms])
        return lambda widths: lengths(widths).reshape(len(widths), rank, len(terms)).prod(1) @ factors
