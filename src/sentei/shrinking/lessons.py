"""What a cut model trains on: the samples that teach most, and the original's answers to them.

A sample that the original classifies by a wide margin gives the cut model almost no gradient. Drawing mostly the
others gains about as much as doubling the batch. The choice depends on the inputs alone, so the labels stay unbiased.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sentei.shrinking.batches import Batch
from sentei.shrinking.isolation import seeded
from sentei.shrinking.objective import main_output
from sentei.shrinking.problem import SAMPLE_BYTES, Problem

EASIEST = 0.035  # the chance that an epoch includes the easiest sample; the hardest is always in
POOL = 3  # samples looked at for each that is trained on: the mean chance is about a third
FRESH = 2048  # validation samples that are compared with the training data
CLOSE = 0.1  # the share of them that count as close calls


class Lessons:
    """Made by one pass of the original over as much of the data as `steps` steps can draw on."""

    def __init__(self, problem: Problem, steps: int) -> None:
        self.problem = problem
        self.pool = torch.empty(0, dtype=torch.int64)  # rows of the data, ascending
        self.chances: Tensor | None = None  # for each of them
        self.answers: Tensor | None = None  # too, where that is one small table
        train, objective = problem.train, problem.objective
        if not train.addressable or not steps:
            return
        wanted = steps * train.batch_size
        choosing = objective.kind != "values" and objective.user_loss is None
        if choosing or (train.is_arrays and wanted > train.addressable):
            with seeded(problem.seed, problem.device):
                self.pool = train.some_rows(POOL * wanted)
                self._look(choosing)

    def batches(self, rank: int, world: int) -> Iterator[Batch]:
        """Training batches without end. Each process must have seeded torch differently."""
        train = self.problem.train
        return train.forever(rank, world) if self.chances is None else train.at(self._draws(), train.batch_size)

    def taught(self, batch: Batch) -> Any:
        """The original's outputs for one of `batches`."""
        return self.problem.taught(batch) if self.answers is None else self.answers[self._places(batch)]

    def epoch(self) -> Tensor:
        """Rows in a random order, each included with its chance; none where all have an equal chance."""
        rows = self.pool[:0] if self.chances is None else self.pool[torch.rand(len(self.pool)) < self.chances]
        return rows[torch.randperm(len(rows))]

    def _places(self, batch: Batch) -> Tensor:
        assert batch.rows is not None
        return torch.searchsorted(self.pool, batch.rows)

    def _look(self, choosing: bool) -> None:
        problem = self.problem
        classes, doubts = torch.zeros_like(self.pool), torch.zeros(len(self.pool))
        answers: list[Tensor] = []
        # Other data may be augmented afresh each time that it is read.
        keeping = problem.train.is_arrays and len(self.pool) * problem.output_bytes <= SAMPLE_BYTES
        for batch in problem.train.at(self.pool.split(problem.batch_size), problem.batch_size):
            outputs = problem.taught(batch)
            output, places = main_output(outputs), self._places(batch)
            if output.shape[:1] != places.shape:  # its rows are not the samples
                return
            if choosing:
                classes[places], doubts[places] = problem.objective.choices(output)
            if keeping := keeping and outputs is output and (not answers or answers[0].shape[1:] == output.shape[1:]):
                answers.append(output)
        if choosing and not self._is_memorised(doubts):
            # By rank, so that the scale of the outputs does not matter. Equals share the highest of their ranks.
            ranks = torch.searchsorted(doubts.sort()[0], doubts, right=True) / len(doubts)
            sizes = classes.bincount()
            least = (EASIEST * sizes.max() / sizes[classes]).clamp(max=1)  # a rare class would be forgotten
            self.chances = least + (1 - least) * ranks.square()
        if keeping and (self.chances is not None or len(self.pool) == problem.train.addressable):
            self.answers = torch.cat(answers)  # every batch will come from the pool

    def _is_memorised(self, doubts: Tensor) -> bool:
        """Whether close calls are much rarer here than on new data. Then samples are scarce, and none can be spared."""
        problem = self.problem
        batches = problem.take(problem.val.once(problem.batch_size, shuffle=True), FRESH)
        fresh = torch.cat([problem.objective.choices(main_output(problem.taught(batch)))[1] for batch in batches])
        return bool((doubts >= fresh.quantile(1 - CLOSE)).float().mean() < 0.75 * CLOSE)

    def _draws(self) -> Iterator[Tensor]:
        size, waiting = min(self.problem.train.batch_size, len(self.pool)), self.pool[:0]
        while True:
            *whole, waiting = torch.cat([waiting, self.epoch()]).split(size)
            yield from whole
