"""The plain records of a `shrink` run: what the table, the HTML page and a checkpoint are made from."""

from dataclasses import dataclass
from typing import Any, Literal

Verdict = Literal["passed", "failed", "diverged"]


@dataclass(frozen=True)
class Goal:
    """What the user asked for. `max_cost` is in the cost's own unit, also where it was given as `keep`."""

    cost: str = "params"
    max_drop: float | None = None
    min_score: float | None = None
    keep: float | None = None
    max_cost: float | None = None


@dataclass(frozen=True)
class Size:
    """How big a model is. `macs` is for one sample; `cost` is in the unit of the goal's cost."""

    params: int
    macs: int
    cost: float


@dataclass(frozen=True)
class Score:
    """A metric's value on one data set, with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Round:
    """One candidate: cut, trained and judged."""

    number: int  # from 1
    action: str  # what was tried, in a few words
    size: Size
    score: float  # on the validation data; NaN if the candidate diverged
    margin: float  # the room left for noise: the score had to clear the limit by this much
    steps: int  # optimizer steps spent in this round
    seconds: float
    verdict: Verdict


@dataclass(frozen=True)
class Width:
    """One group of coupled channels, before and after. `pinned` is the reason why it could not be cut."""

    name: str
    before: int
    after: int
    pinned: str | None = None


@dataclass(frozen=True)
class EditRecord:
    """An activation edit that was tried."""

    kind: str  # "insert", "replace" or "move"
    where: str
    description: str
    kept: bool


@dataclass(frozen=True)
class Run:
    """Everything that is known about a finished run, without the model."""

    model: str  # the class name
    method: str
    goal: Goal
    cost_unit: str  # "parameters", "MACs", "bytes", "estimated ns" or "estimated cycles"
    metric: str
    higher_is_better: bool
    precision: str
    limit: float | None  # the worst score that the goal allows
    baseline: Score
    score: Score
    test_baseline: Score | None
    test_score: Score | None
    before: Size
    after: Size
    met: bool
    reason: str  # one sentence: why the run ended where it did
    rounds: tuple[Round, ...]
    chosen: int | None  # the number of the round that gave the model; None if it equals the original
    widths: tuple[Width, ...]
    edits: tuple[EditRecord, ...]
    steps: int  # optimizer steps spent
    budget: int  # optimizer steps allowed
    learning_rate: float | None
    seconds: float
    seed: int
    interrupted: bool = False


@dataclass(frozen=True)
class Progress:
    """What `shrink(progress=callback)` passes to the callback, a few times a second and after each round."""

    stage: str
    steps: int
    budget: int
    seconds: float
    seconds_left: float | None  # None until there is something to estimate it from
    rounds: tuple[Round, ...]


def round_from_dict(fields: dict[str, Any]) -> Round:
    """The inverse of `dataclasses.asdict` for a round."""
    return Round(**{**fields, "size": Size(**fields["size"])})
