"""Score a model on streamed data, with the score's sampling error.

Samples are dealt into a fixed number of folds, and the score is also computed without each fold in turn (the
jackknife). That gives an error for any metric, and for the difference between two models, in constant memory.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from sentei.errors import SenteiError
from sentei.report.records import Score
from sentei.shrinking.objective import IGNORED, Objective, float_outputs, main_output

FOLDS = 512
USER_FOLDS = 32  # the user's function is called once for each
USER_BYTES = 2**28  # outputs past this are scored in parts, and the parts averaged

CLASS_METRICS = ("accuracy", "precision", "recall", "f1")
VALUE_METRICS = ("mse", "rmse", "mae", "r2")

MetricChoice = str | tuple[Callable[[Any, Any], Any], str] | None


@dataclass(frozen=True)
class Estimate:
    value: float
    without: np.ndarray  # [folds]: the score without each fold

    def error(self, other: "Estimate | None" = None) -> float:
        """The standard error of this score, or of its difference from another model's on the same data."""
        paired = other is not None and other.without.shape == self.without.shape
        values = self.without - other.without if other is not None and paired else self.without
        values = values[np.isfinite(values)]
        return float(np.sqrt((len(values) - 1) * values.var())) if len(values) > 1 else 0.0

    def interval(self, metric: "Metric") -> Score:
        low, high = self.value - 1.96 * self.error(), self.value + 1.96 * self.error()
        if metric.function is None and metric.name in CLASS_METRICS:
            low, high = max(low, 0.0), min(high, 1.0)
        return Score(self.value, low, high)


@dataclass(frozen=True)
class Metric:
    name: str
    higher_is_better: bool
    objective: Objective
    function: Callable[[Any, Any], Any] | None = None

    def measure(self, pairs: Iterable[tuple[Any, Any]]) -> Estimate:
        """Score batches of `(outputs, targets)`. Without labels, the targets are the original's outputs."""
        if self.function is not None:
            return _measure_function(self.function, pairs)
        sums, seen = None, 0  # sums: [statistics, folds, classes or columns]
        for outputs, targets in pairs:
            output = main_output(outputs)
            if output.isnan().any():
                return Estimate(float("nan"), np.empty(0))
            # Rows of one sample, such as its pixels, are correlated, so they share a fold.
            samples = output.shape[0] if output.dim() else 1
            folds = torch.arange(seen, seen + samples, device=output.device) % FOLDS
            count = self._count_classes if self.name in CLASS_METRICS else self._sum_errors
            part = count(outputs, targets, folds)
            if sums is not None and sums.shape != part.shape:
                sums, part = sums.sum(2, keepdim=True), part.sum(2, keepdim=True)
            sums = part if sums is None else sums + part
            seen += samples
        assert sums is not None
        table = sums[:, :seen].cpu().numpy()
        total = table.sum(1, keepdims=True)
        with np.errstate(all="ignore"):
            return Estimate(float(self._formula(total)[0]), self._formula(total - table))

    def _count_classes(self, outputs: Any, targets: Any, folds: Tensor) -> Tensor:
        """Hits, predictions and labels of each class."""
        objective, output = self.objective, main_output(outputs)
        logits = objective.logits(output)
        if objective.kind == "binary":
            predicted = (logits > 0).long().flatten()
            wanted = objective.labels(output, targets) > 0.5 if objective.labelled else None
            labels = (objective.logits(main_output(targets)) > 0 if wanted is None else wanted).long().flatten()
        else:
            predicted = logits.argmax(1)
            labels = objective.labels(output, targets) if objective.labelled else objective.logits(main_output(targets))
            labels = labels.argmax(1) if labels.dim() == 2 else labels
        counted = labels != IGNORED
        folds = folds.repeat_interleave(len(labels) // len(folds))[counted]
        predicted, labels = predicted[counted], labels[counted]
        hits = predicted == labels
        classes = 2 if objective.kind == "binary" else logits.shape[1]
        if self.name == "accuracy":
            classes, predicted, labels = 1, predicted * 0, labels * 0
        cells = ((folds * classes + labels)[hits], folds * classes + predicted, folds * classes + labels)
        return torch.stack([cell.bincount(minlength=FOLDS * classes).view(FOLDS, classes) for cell in cells]).cpu()

    def _sum_errors(self, outputs: Any, targets: Any, folds: Tensor) -> Tensor:
        """The count, the errors, and the targets' first two moments, of each column of the output."""
        output = main_output(outputs)
        wanted = self.objective.labels(output, targets) if self.objective.labelled else main_output(targets)
        columns = output.shape[1] if output.dim() == 2 and output.shape[1] <= 4096 else 1
        output, wanted = (t.detach().cpu().double().reshape(len(folds), -1, columns) for t in (output, wanted))
        errors = (output - wanted).abs() if self.name == "mae" else (output - wanted).square()
        rows = torch.stack([torch.ones_like(errors), errors, wanted, wanted.square()]).sum(2)
        return rows.new_zeros(4, FOLDS, columns).index_add_(1, folds.cpu(), rows)

    def _formula(self, sums: np.ndarray) -> np.ndarray:
        """[statistics, cases, classes or columns] -> [cases]"""
        if self.name in VALUE_METRICS:
            count, errors, first, second = sums
            if self.name == "r2":
                return 1 - errors.sum(1) / (second - first**2 / count).sum(1)
            return (errors.sum(1) / count.sum(1)) ** (0.5 if self.name == "rmse" else 1)
        hits, predicted, labelled = sums
        if self.name == "accuracy":
            return hits[:, 0] / labelled[:, 0]
        tried = {"precision": predicted, "recall": labelled, "f1": (predicted + labelled) / 2}[self.name]
        scores = np.nan_to_num(hits / tried)
        if scores.shape[1] == 2:  # two classes: the score of class 1; more: the mean of those that occur
            return scores[:, 1]
        return scores.sum(1) / (predicted + labelled > 0).sum(1)


def wanted_task(choice: MetricChoice) -> str | None:
    """Check the user's `metric`, and return what it says about the task, for `read_objective`."""
    if choice is None:
        return None
    if isinstance(choice, str):
        if choice.lower() not in CLASS_METRICS + VALUE_METRICS:
            raise SenteiError(f"unknown metric {choice!r}; the names are {', '.join(CLASS_METRICS + VALUE_METRICS)}")
        return "classes" if choice.lower() in CLASS_METRICS else "values"
    if not (
        isinstance(choice, tuple) and len(choice) == 2 and callable(choice[0]) and choice[1] in ("higher", "lower")
    ):
        raise SenteiError(
            'a metric of your own needs its direction: metric=(function, "higher") or (function, "lower")'
        )
    return "custom"


def choose_metric(choice: MetricChoice, objective: Objective) -> Metric:
    if isinstance(choice, tuple):
        return Metric(getattr(choice[0], "__name__", "metric").strip("<>"), choice[1] == "higher", objective, choice[0])
    if choice is None and objective.labelled and not objective.readable:
        return Metric("loss", False, objective, objective.task_loss)
    usual = "r2" if not objective.labelled else "mse" if objective.kind == "values" else "accuracy"
    name = (choice or usual).lower()
    return Metric(name, name not in ("mse", "rmse", "mae"), objective)


def _measure_function(function: Callable[[Any, Any], Any], pairs: Iterable[tuple[Any, Any]]) -> Estimate:
    """Call the user's metric on all the samples at once where they stack, since it may not be a mean (AUC is not)."""
    parts: list[tuple[int, float, list[float]]] = []  # samples, score, scores without each fold
    waiting: list[tuple[Any, Any]] = []
    size, layout = 0, None
    for pair in pairs:
        if any(output.isnan().any() for output in float_outputs(pair[0]).values()):
            return Estimate(float("nan"), np.empty(0))
        pair = tree_map(lambda leaf: leaf.cpu() if isinstance(leaf, Tensor) else leaf, pair)
        if waiting and (layout is None or layout != _layout(pair) or size > USER_BYTES):
            parts.append(_score_part(function, waiting))
            waiting, size = [], 0
        waiting.append(pair)
        layout = _layout(pair)
        size += sum(leaf.nbytes for leaf in tree_leaves(pair) if isinstance(leaf, Tensor))
    parts.append(_score_part(function, waiting))
    if len(parts) == 1:
        return Estimate(parts[0][1], np.array(parts[0][2]))
    weights, scores = np.array([part[:2] for part in parts], float).T
    total = weights @ scores
    return Estimate(float(total / weights.sum()), (total - weights * scores) / (weights.sum() - weights))


def _layout(pair: tuple[Any, Any]) -> list[torch.Size] | None:
    """The shapes of one sample, or None if the batch is not tensors with one row a sample."""
    leaves = tree_leaves(pair)
    if all(isinstance(leaf, Tensor) and leaf.dim() for leaf in leaves) and len({len(leaf) for leaf in leaves}) == 1:
        return [leaf.shape[1:] for leaf in leaves]
    return None


def _score_part(function: Callable[[Any, Any], Any], pairs: list[tuple[Any, Any]]) -> tuple[int, float, list[float]]:
    def call(pair: Any) -> float:
        value = function(*pair)
        if value is None or (value.numel() if isinstance(value, Tensor) else np.size(value)) != 1:
            raise SenteiError(f"metric must return one number, not {value!r}")
        return float(value.item() if hasattr(value, "item") else value)

    if _layout(pairs[0]) is None:
        return len(main_output(pairs[0][0])), call(pairs[0]), []
    structure = tree_flatten(pairs[0])[1]
    columns = [torch.cat(column) for column in zip(*map(tree_leaves, pairs), strict=True)]
    samples = len(columns[0])
    folds = torch.arange(samples) % USER_FOLDS
    without = [
        call(tree_unflatten([column[folds != fold] for column in columns], structure))
        for fold in range(USER_FOLDS if samples >= 2 * USER_FOLDS else 0)
    ]
    return samples, call(tree_unflatten(columns, structure)), without
