"""Find the coupled channel groups of a PyTorch model, and cut them."""

from sentei.channels.coupling import FIXED, Coupling, Group, Term, kept
from sentei.channels.cutting import Cut, cut, trace
from sentei.channels.inspection import GroupSummary, Inspection, inspect
from sentei.channels.pruning import prune
from sentei.channels.running import Inputs

__all__ = [
    "FIXED",
    "Coupling",
    "Cut",
    "Group",
    "GroupSummary",
    "Inputs",
    "Inspection",
    "Term",
    "cut",
    "inspect",
    "kept",
    "prune",
    "trace",
]
