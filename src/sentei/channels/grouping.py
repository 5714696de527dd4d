"""Turn a trace's joined labels into numbered units and named groups."""

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np

from sentei.channels.coupling import FIXED, Coupling, Group, Term, Units
from sentei.channels.record import Record, TensorLabels
from sentei.channels.running import Inputs


def couple(record: Record, inputs: Inputs) -> Coupling:
    """Group the sets of labels that lie on exactly the same axes. If each group keeps a unit, no axis is emptied."""
    labels = record.labels
    roots = labels.roots(np.arange(labels.count))
    is_read = labels.marks(read.labels for read in record.reads)
    for _, written in record.writers:
        labels.pin(written[~is_read[roots[written]]], "nothing reads it on the example inputs")
    reasons = labels.reason_numbers(roots)

    # A sum of one random number for each axis that a set lies on tells its company apart.
    company = np.zeros(labels.count, dtype=np.uint64)
    random = np.random.default_rng(0)
    for axis in record.axes.values():
        company[roots[axis]] += random.integers(2**63, dtype=np.uint64)
    for _, written in record.writers:  # axes of length 1 are not recorded, so unrelated layers would look alike
        if len(written) == 1 and not labels.any_free(written):
            company[roots[written]] += random.integers(2**63, dtype=np.uint64)

    members: dict[tuple[int, int], dict[int, None]] = {}  # by company and reason: the roots, in their layer's order
    layers: dict[tuple[int, int], dict[str, int]] = {}
    for name, written in {(name, id(axis)): (name, axis) for name, axis in record.writers}.values():
        keys = list(zip(company[roots[written]].tolist(), reasons[written].tolist(), strict=True))
        for key, root in zip(keys, roots[written].tolist(), strict=True):
            members.setdefault(key, {})[root] = None
        for key, channels in Counter(keys).items():
            layers.setdefault(key, {}).setdefault(name, channels)

    mixed = np.full(labels.count, -1)
    for number, (_, axis) in reversed(list(enumerate(record.mixes))):
        mixed[roots[axis]] = number
    unit_of_root = np.full(labels.count, FIXED)
    groups: list[Group] = []
    group_of: list[int] = []
    names: Counter[str] = Counter()
    for key, found in members.items():
        sets = list(found)
        name, channels = next(iter(layers[key].items()))
        pinned = labels.reason(key[1])
        if not pinned and len(sets) == 1:
            pinned = "has only one channel" if channels == 1 else "its channels can only go all together"
        units = range(len(group_of), len(group_of) + (0 if pinned else len(sets)))
        unit_of_root[sets[: len(units)]] = units
        group_of += [len(groups)] * len(units)
        names[name] += 1
        name += f" part {names[name]}" * (names[name] > 1)
        mix = record.mixes[mixed[sets[0]]][0] if mixed[sets[0]] >= 0 else None
        groups.append(Group(name, units, channels, tuple(layers[key]), pinned, mix))

    unit_of = unit_of_root[roots]
    params = [_term(name, math.prod(shape), record.tensors[name], unit_of) for name, shape in record.sizes.items()]
    return Coupling(
        groups=tuple(groups),
        group_of=np.array(group_of, dtype=np.int64),
        axes={name: _units(axes, unit_of) for name, axes in record.tensors.items()},
        computed_axes={name: _units(axes, unit_of) for name, axes in record.computed.items()},
        param_terms=tuple(params),
        mac_terms=_merged(_term(*macs, unit_of) for macs in record.macs),
        inputs=inputs,
        record=record,
        unit_of=unit_of,
    )


def _units(axes: TensorLabels, unit_of: np.ndarray) -> tuple[Units | None, ...]:
    return tuple(None if axis is None or (unit_of[axis] == FIXED).all() else unit_of[axis] for axis in axes)


def _term(name: str, total: float, axes: TensorLabels, unit_of: np.ndarray) -> Term:
    shrinking = tuple(units for units in _units(axes, unit_of) if units is not None)
    return Term(name, total / math.prod(map(len, shrinking)), shrinking)


def _merged(terms: Iterable[Term]) -> tuple[Term, ...]:
    """One term for all the calls of a layer."""
    merged: dict[tuple, Term] = {}
    for term in terms:
        key = (term.name, *(axis.tobytes() for axis in term.axes))
        merged[key] = Term(term.name, term.factor + (merged[key].factor if key in merged else 0), term.axes)
    return tuple(merged.values())
