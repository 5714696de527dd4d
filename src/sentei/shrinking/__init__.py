"""The shrinking loop: choose channels, refit, train, judge, resume and distribute."""

from sentei.shrinking.api import shrink
from sentei.shrinking.collapse import Collapse
from sentei.shrinking.result import Result
from sentei.shrinking.training import Training

__all__ = ["Collapse", "Result", "Training", "shrink"]
