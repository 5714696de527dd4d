"""Turn the user's goal into a limit on the score, with room for the noise of choosing on validation data."""

import math
from dataclasses import dataclass
from numbers import Real

from sentei.errors import SenteiError
from sentei.report.records import Goal
from sentei.shrinking.metrics import Estimate

CONFIDENCE = 1.645  # standard errors: one-sided 95%
# A search tries about three candidates close to the limit, and keeps the luckiest. They share the 5% (Bonferroni).
MARGIN = 2.128


def read_goal(
    cost: str, max_drop: float | None, min_score: float | None, keep: float | None, max_cost: float | None
) -> Goal:
    given = {"max_drop": max_drop, "min_score": min_score, "keep": keep, "max_cost": max_cost}
    for name, value in given.items():
        if value is not None and (isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value)):
            raise SenteiError(f"{name} must be a finite number, not {value!r}")
    if max_drop is not None and min_score is not None:
        raise SenteiError("give max_drop or min_score, not both")
    if keep is not None and max_cost is not None:
        raise SenteiError("give keep or max_cost, not both")
    if max_drop is not None and max_drop < 0:
        raise SenteiError(f"max_drop must not be negative, but is {max_drop}")
    if keep is not None and not 0 < keep <= 1:
        raise SenteiError(f"keep is the fraction of the cost that remains, above 0 and at most 1, but is {keep}")
    if max_cost is not None and max_cost <= 0:
        raise SenteiError(f"max_cost must be positive, but is {max_cost}")
    numbers = {name: float(value) for name, value in given.items() if value is not None}
    return Goal(cost, **(numbers or {"max_drop": 0.01}))


@dataclass(frozen=True)
class Bar:
    """The score that a candidate must reach."""

    limit: float | None  # None: any score will do
    sign: int  # 1 where higher is better, otherwise -1
    allowed: float  # the drop from the baseline that `max_drop` allows; 0 for `min_score`
    reference: Estimate  # the model that candidates are compared with, on the validation data

    def margin(self, score: Estimate) -> float:
        """The room to leave. It never exceeds the allowed drop, so a model as good as the baseline passes."""
        return min(MARGIN * score.error(self.reference), self.allowed)

    def clears(self, score: float, margin: float = 0.0) -> bool:
        if not math.isfinite(score):
            return False
        return self.limit is None or self.sign * (score - self.limit) >= margin - 1e-12


def set_bar(goal: Goal, baseline: float, reference: Estimate, higher_is_better: bool, fraction: bool) -> Bar:
    """`fraction` says that the metric is a score out of 1, whose drop is absolute; other drops are relative."""
    sign = 1 if higher_is_better else -1
    if goal.max_drop is None:
        return Bar(goal.min_score, sign, 0.0, reference)
    if fraction and goal.max_drop >= 1:
        raise SenteiError(f"max_drop={goal.max_drop:g} would allow any score; one point is max_drop=0.01")
    allowed = goal.max_drop if fraction else goal.max_drop * abs(baseline)
    return Bar(baseline - sign * allowed, sign, allowed, reference)
