"""What `shrink` returns."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic

from sentei.channels.running import Model
from sentei.report import Figure, as_html, as_text, write_report
from sentei.report.records import Round, Run


@dataclass(frozen=True, repr=False)
class Result(Generic[Model]):
    """The smaller model, and in `run` everything that was measured on the way."""

    model: Model
    run: Run
    calibration: list[tuple[Any, ...]] | None = None  # with precision="int8": what the scored net was compiled with

    @property
    def baseline(self) -> float:
        """The metric on the validation data before shrinking, or the baseline that was given."""
        return self.run.baseline.value

    @property
    def score(self) -> float:
        """The metric on the validation data after shrinking."""
        return self.run.score.value

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of `score`."""
        return self.run.score.low, self.run.score.high

    @property
    def test_baseline(self) -> float | None:
        return self.run.test_baseline.value if self.run.test_baseline else None

    @property
    def test_score(self) -> float | None:
        return self.run.test_score.value if self.run.test_score else None

    @property
    def met(self) -> bool:
        """Whether the goal was reached. `reason` says why, or why not."""
        return self.run.met

    @property
    def reason(self) -> str:
        return self.run.reason

    @property
    def history(self) -> tuple[Round, ...]:
        return self.run.rounds

    def report(self, path: str | os.PathLike[str], figures: Iterable[Figure] = ()) -> None:
        """Write the run as one HTML page. `figures` add what you measured yourself, such as time, flash or RAM."""
        write_report(self.run, path, figures)

    def __repr__(self) -> str:
        return as_text(self.run)

    def _repr_html_(self) -> str:
        return as_html(self.run)
