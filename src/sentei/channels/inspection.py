"""`inspect`: a model's channel groups, what each costs, and why any must stay."""

import io
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import nn

from sentei.channels.coupling import Coupling, Group
from sentei.channels.cutting import tried, watch
from sentei.channels.dead import find_dead
from sentei.channels.pruning import dead_test
from sentei.channels.record import NEGLIGIBLE


@dataclass(frozen=True)
class GroupSummary:
    name: str
    layers: tuple[str, ...]  # those that write its channels
    channels: int
    units: int  # the pieces in which it can be cut, such as heads; 0 if it is pinned
    dead: int  # the units that `prune` removes
    params: int  # what its units hold in all, which overlaps with the groups before and after it
    macs: int
    pinned: str | None
    mixed: str | None  # the operator that combines its channels without weights, such as a layer norm

    @property
    def title(self) -> str:
        return self.name + (f" (+{len(self.layers) - 1} coupled)" if len(self.layers) > 1 else "")


@dataclass(frozen=True, repr=False)
class Inspection:
    """Prints as a table."""

    model: str
    params: int
    macs: int  # of one call on the example inputs
    params_when_pruned: int
    macs_when_pruned: int
    groups: tuple[GroupSummary, ...]

    def to_dict(self) -> dict[str, Any]:
        """The same as plain data, fit for JSON."""
        return {**asdict(self), "groups": [{**asdict(group), "layers": list(group.layers)} for group in self.groups]}

    def __rich__(self) -> Table:
        title = f"{self.model}: {self.params:,} parameters, {self.macs:,} MACs a call"
        if self.params_when_pruned < self.params:
            title += f"; pruned, {self.params_when_pruned:,} and {self.macs_when_pruned:,}"
        table = Table(
            title=Text(title), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, min_width=len(title)
        )
        table.add_column("group", overflow="fold")
        for heading in ("channels", "units", "dead", "parameters", "MACs"):
            table.add_column(heading, justify="right", no_wrap=True)
        table.add_column("note", overflow="fold")
        for group in self.groups:
            counts = ["-" if group.pinned else f"{n:,}" for n in (group.units, group.dead, group.params, group.macs)]
            note = f"pinned: {group.pinned}" if group.pinned else f"mixed by {group.mixed}" if group.mixed else ""
            table.add_row(Text(group.title), f"{group.channels:,}", *counts, Text(note))
        return table

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=240, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines() if line.strip())


def inspect(
    model: nn.Module,
    example_inputs: Any,
    *,
    threshold: float = NEGLIGIBLE,
    norm: Literal["l2", "max"] = "l2",
    ignore: Iterable[str | nn.Module] = (),
) -> Inspection:
    """List the model's channel groups, their cost, and the reason for each that must stay. Arguments as for `prune`."""
    coupling = tried(model, watch(model, example_inputs, ignore, dead_test(threshold, norm))[0])
    alive, _ = find_dead(coupling)
    return Inspection(
        model=type(model).__name__,
        params=coupling.params(),
        macs=coupling.macs(),
        params_when_pruned=coupling.params(alive),
        macs_when_pruned=coupling.macs(alive),
        groups=tuple(_summary(coupling, group, alive) for group in coupling.groups),
    )


def _summary(coupling: Coupling, group: Group, alive: np.ndarray) -> GroupSummary:
    without = coupling.everything()
    without[group.units] = False
    return GroupSummary(
        name=group.name,
        layers=group.layers,
        channels=group.channels,
        units=len(group.units),
        dead=int((~alive & ~without).sum()),
        params=coupling.params() - coupling.params(without),
        macs=coupling.macs() - coupling.macs(without),
        pinned=group.pinned,
        mixed=group.mixed,
    )
