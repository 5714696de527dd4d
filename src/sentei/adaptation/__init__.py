"""Give a model activations that suit pruning (insert, replace, move), and take them back out."""

from sentei.adaptation.editing import adapt, apply_edits, list_edits, restore
from sentei.adaptation.patterns import find_edits
from sentei.adaptation.records import Edit

__all__ = ["Edit", "adapt", "apply_edits", "find_edits", "list_edits", "restore"]
