"""The user's model, data and measures: everything that is fixed for a run, and what can be asked of a candidate."""

import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

import sentei
from sentei.channels import trace
from sentei.channels.running import Inputs, copy_model, tensors_in
from sentei.errors import SenteiError
from sentei.shrinking.batches import Batch, BatchReader
from sentei.shrinking.costs import Cost
from sentei.shrinking.data import Source
from sentei.shrinking.isolation import seeded
from sentei.shrinking.metrics import Estimate, MetricChoice, choose_metric, wanted_task
from sentei.shrinking.objective import Loss, main_output, read_objective
from sentei.shrinking.taps import weights_by_name

SAMPLE_MACS = 2e9  # the work of one pass over the samples that guide a cut
SAMPLES = (256, 8192)  # the fewest and the most of them
SAMPLE_BYTES = 2**27
SAMPLE_BATCHES = 512
FIRST_SAMPLES = 256  # from which the task is read
BATCH_MACS = 3e8  # the work of a batch outside training, where the user has not batched the data


class Problem:
    def __init__(
        self,
        model: nn.Module,
        data: dict[str, Any],
        *,
        cost: str,
        metric: MetricChoice,
        loss: Loss | None,
        ignore: Sequence[str],
        precision: str,
        seed: int,
    ) -> None:
        self.cost_name, self.precision, self.ignore, self.seed = cost, precision, list(ignore), seed
        self.original = working_copy(model)
        under = tuple(f"{name}." if name else "" for name in ignore)
        self.frozen = frozenset(n for n in weights_by_name(self.original) if n.startswith(under) or n in ignore)
        reader = BatchReader(self.original)
        self.device = reader.device
        sources = {name: Source(value, name, reader) for name, value in data.items()}
        self.train, self.val, self.test = sources["train"], sources["val"], sources.get("test")
        self._costs: weakref.WeakKeyDictionary[nn.Module, Cost] = weakref.WeakKeyDictionary()
        wanted = wanted_task(metric)
        with seeded(seed, self.device):
            first = itertools.islice(self.sound(self.train.once(4, shuffle=True)), 4)
            self.example = max(first, key=lambda batch: batch.samples > 1)  # BatchNorm cannot train on one
            self.output_bytes = _bytes(self._first_outputs(self.example)) // self.example.samples
            seen = self._look_at(self.sound(self.train.once(16, shuffle=True)))
            self.objective = read_objective(seen, loss, wanted)
            # The training data may lack the labels that the validation data has.
            judged = self._look_at(self.val.once(16, shuffle=True))
            same = (judged[0][1] is not None) == self.objective.labelled
            self.metric = choose_metric(metric, self.objective if same else read_objective(judged, loss, wanted))
            if not same and not self.objective.labelled:
                self.objective = self.metric.objective.without_labels()
        self.before = self.cost_of(self.original).size()
        self.batch_size = int(np.clip(BATCH_MACS / max(self.before.macs, 1), 16, 512))

    def _look_at(self, batches: Iterator[Batch]) -> list[tuple[Any, Any]]:
        """The original's outputs and the targets, for enough samples to tell what the task is."""
        wanted = min(FIRST_SAMPLES, SAMPLE_BYTES // max(self.output_bytes, 1))
        return [(self._first_outputs(batch), batch.targets) for batch in self.take(batches, wanted)]

    def take(self, batches: Iterator[Batch], samples: int) -> list[Batch]:
        """Batches up to a number of samples, or until they and their outputs would take too much memory."""
        taken: list[Batch] = []
        held = 0
        for batch in batches:
            taken.append(batch)
            samples -= batch.samples
            held += _bytes((batch.args, batch.kwargs, batch.targets)) + batch.samples * self.output_bytes
            if len(taken) > 1 and (samples <= 0 or held >= SAMPLE_BYTES or len(taken) == SAMPLE_BATCHES):
                break
        return taken

    def _first_outputs(self, batch: Batch) -> Any:
        try:
            return self.taught(batch)
        except (RuntimeError, TypeError, ValueError, IndexError, KeyError, AttributeError) as error:
            shapes = tree_map_only(Tensor, lambda t: f"{t.dtype} {list(t.shape)}", [*batch.args, *batch.kwargs.items()])
            raise SenteiError(f"the model fails on a batch, given the inputs {shapes}: {error}") from error

    @torch.no_grad()
    def taught(self, batch: Batch) -> Any:
        """The original's outputs."""
        return batch.feed(self.original)

    def sound(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Skip training batches whose inputs give the original NaN: one would spoil BatchNorm's statistics for good."""
        skipped, found = 0, False
        for batch in batches:
            finite = all(
                math.isfinite(t.sum()) for t in tensors_in((batch.args, batch.kwargs)) if t.is_floating_point()
            )
            if finite or not main_output(self._first_outputs(batch)).isnan().any():
                skipped, found = 0, True
                yield batch
            elif (skipped := skipped + 1) == 200:
                found = False
                break
        if not found:
            raise SenteiError("nearly every batch of train has NaN or infinity in its inputs")

    def cost_of(self, model: nn.Module) -> Cost:
        """The model's groups and cost. They are remembered, so change a model's structure only in a copy."""
        if model not in self._costs:
            coupling = trace(model, Inputs(self.example.args, self.example.kwargs), ignore=self.ignore)
            self._costs[model] = Cost(self.cost_name, self.precision, model, coupling, self.example)
        return self._costs[model]

    def sample(self, share: float = 1.0, rows: Tensor | None = None) -> list[Batch]:
        """Random training batches: a share of what it takes to guide a cut. That does not grow with the data.

        They come from the start of `rows`, if those are enough.
        """
        wanted = int(share * np.clip(SAMPLE_MACS / max(self.before.macs, 1), *SAMPLES))
        size = max(min(self.batch_size, wanted // 4, (self.train.rows or wanted) // 8), 8)
        if rows is None or len(rows) < wanted:
            return self.take(self.sound(self.train.once(size, shuffle=True)), wanted)
        return self.take(self.sound(self.train.at(rows.split(size), size)), wanted)

    def evaluate(self, model: nn.Module, source: Source, precision: str = "float32") -> Estimate:
        """The model's score. Every call sees the same batches in the same order, so scores can be compared in pairs."""
        run = model.eval() if precision == "float32" else self._compiled(model, precision)
        with seeded(self.seed, self.device), torch.no_grad():
            return self.metric.measure(self._pairs(run, source))

    def _pairs(self, run: Any, source: Source) -> Iterator[tuple[Any, Any]]:
        for batch in source.once(self.batch_size):
            yield batch.feed(run), batch.targets if self.metric.objective.labelled else self.taught(batch)

    @cached_property
    def calibration(self) -> list[tuple[Any, ...]] | None:
        """The inputs that set the scales of every int8 candidate."""
        if self.precision != "int8":
            return None
        with seeded(self.seed, self.device):
            return [self._for_net(batch) for batch in self.sample(0.5)]

    def _for_net(self, batch: Batch) -> tuple[Any, ...]:
        ordered = self.train.reader.in_order(batch)
        return tree_map_only(Tensor, lambda t: t.to("cpu", torch.float32 if t.is_floating_point() else None), ordered)

    def _compiled(self, model: nn.Module, precision: str) -> Any:
        """The model as it will be deployed, with tensors in and out."""
        model = copy_model(model).to("cpu", torch.float32).eval()
        net = sentei.compile(model, self._for_net(self.example), precision=precision, calibration=self.calibration)

        def run(*args: Any, **kwargs: Any) -> Any:
            inputs = tree_map_only(Tensor, Tensor.numpy, self._for_net(Batch(args, kwargs, None, 0)))
            return tree_map_only(np.ndarray, lambda array: torch.tensor(array, device=self.device), net(*inputs))

        return run


def _bytes(value: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(value))


def working_copy(model: nn.Module) -> nn.Module:
    """A copy in eval mode whose weights all take gradients."""
    model = copy_model(model).eval()
    if any(parameter.device.type == "mps" for parameter in model.parameters()):  # it has no float64 for the refits
        model.cpu()
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
        parameter.grad = None
    return model
