"""What the model's outputs mean, and the loss that retrains a cut model: half the task, half the original."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import keystr, tree_any_only, tree_flatten_with_path, tree_map_only

from sentei.errors import SenteiError

IGNORED = -100  # the label of padding, as in torch's cross-entropy
TEMPERATURE = 2.0

Kind = Literal["classes", "binary", "values"]
Loss = Callable[[Any, Any], Tensor]


def float_outputs(outputs: Any) -> dict[str, Tensor]:
    """The floating-point tensors among the outputs, by their path. The main one, "logits" or else the first, leads."""
    if isinstance(outputs, Tensor):
        found = {"": outputs}
    else:
        leaves = tree_flatten_with_path(outputs, is_leaf=lambda node: isinstance(node, PackedSequence))[0]
        found = {keystr(path): leaf.data if isinstance(leaf, PackedSequence) else leaf for path, leaf in leaves}
    found = {path: leaf for path, leaf in found.items() if isinstance(leaf, Tensor) and leaf.is_floating_point()}
    if not found:
        raise SenteiError(f"the model returned a {type(outputs).__name__} with no floating-point tensor in it")
    return dict(sorted(found.items(), key=lambda item: item[0] not in ("['logits']", ".logits")))


def main_output(outputs: Any) -> Tensor:
    return next(iter(float_outputs(outputs).values()))


@dataclass(frozen=True)
class Objective:
    kind: Kind
    axis: int  # of the classes, in the main output
    probabilities: bool  # the model ends in a softmax or a sigmoid
    labelled: bool
    readable: bool  # the targets are something that the built-in losses and metrics understand
    variances: dict[str, float]  # of each of the original's outputs
    residual: float  # the original's mean squared error on the targets, for "values"
    user_loss: Loss | None
    user_scale: float  # the size of the user's loss on the original

    def without_labels(self) -> "Objective":
        """The same task, taught by the original's outputs alone."""
        return replace(self, labelled=False, user_loss=None if self.labelled else self.user_loss)

    def logits(self, output: Tensor) -> Tensor:
        """[rows, classes] for "classes", the output's own shape for "binary"."""
        if self.kind == "binary":
            return output.logit(1e-6) if self.probabilities else output
        output = output.movedim(self.axis, -1).reshape(-1, output.shape[self.axis])
        return output.clamp_min(1e-30).log() if self.probabilities else output

    def labels(self, output: Tensor, targets: Any) -> Tensor:
        """The targets, checked and laid out to match: [rows] or one-hot [rows, classes] for "classes"."""
        targets = targets.data if isinstance(targets, PackedSequence) else targets
        if not isinstance(targets, Tensor):
            raise SenteiError(f"expected a tensor of targets in every batch, but got {type(targets).__name__}")
        classes = output.shape[self.axis] if self.kind == "classes" else 1
        if targets.numel() == output.numel() and self.kind == "classes":
            return targets.to(output.dtype).movedim(self.axis, -1).reshape(-1, classes)
        if targets.numel() * classes != output.numel():
            raise SenteiError(f"targets of shape {list(targets.shape)} do not fit outputs of {list(output.shape)}")
        if self.kind == "values":
            return targets.to(output.dtype).reshape(output.shape)
        wrong = ~((targets >= 0) & (targets <= max(classes - 1, 1)))
        if self.kind == "classes" and targets.dtype.is_signed:
            wrong &= targets != IGNORED
        if wrong.any():
            raise SenteiError(
                f"the label {targets[wrong][0].item()} is out of range: "
                f"the model's output allows 0 to {max(classes - 1, 1)}"
            )
        return targets.long().flatten() if self.kind == "classes" else targets.to(output.dtype).reshape(output.shape)

    def choices(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """For each sample, on the CPU: the class that it is given most, and the doubt about that.

        The doubt runs from 0, where the first choice is far ahead of the second, to 1 where they are level.
        """
        logits = self.logits(output)
        if self.kind == "classes":
            best, classes = logits.topk(min(2, logits.shape[1]))
            margins, classes = best[:, 0] - best[:, -1], classes[:, 0]
        else:
            margins, classes = logits.abs(), (logits > 0).long()
        doubts = (1 / (1 + margins)).reshape(len(output), -1).mean(1).nan_to_num().float()
        return classes.reshape(len(output), -1).cpu().mode(1)[0], doubts.cpu()

    def task_loss(self, outputs: Any, targets: Any) -> Tensor:
        """The user's loss, or cross-entropy, binary cross-entropy or mean squared error."""
        if self.user_loss is not None:
            return self.user_loss(outputs, targets).mean()
        output = main_output(outputs)
        labels = self.labels(output, targets)
        if self.kind == "classes":
            return F.cross_entropy(self.logits(output), labels, ignore_index=IGNORED)
        if self.kind == "binary":
            return F.binary_cross_entropy_with_logits(self.logits(output), labels)
        return F.mse_loss(output, labels)

    def loss(self, outputs: Any, targets: Any, taught: Any) -> Tensor:
        """The training loss, given the original's outputs `taught`. It does not depend on the outputs' units."""
        if not self.labelled:
            return self.user_loss(outputs, taught).mean() if self.user_loss else self._imitation(outputs, taught, None)
        scale = self.user_scale if self.user_loss else self.residual if self.kind == "values" else 1.0
        return (self.task_loss(outputs, targets) / scale + self._imitation(outputs, taught, targets)) / 2

    def _imitation(self, outputs: Any, taught: Any, targets: Any) -> Tensor:
        ours, theirs = float_outputs(outputs), float_outputs(taught)
        # A model may return more in training than in eval mode: then the main outputs still correspond.
        main, teacher = next(iter(ours.values())), next(iter(theirs.values()))
        if self.kind == "classes":
            logs = [F.log_softmax(self.logits(output) / TEMPERATURE, 1) for output in (main, teacher)]
            gaps = F.kl_div(logs[0], logs[1].exp(), reduction="none").sum(1)
            if self.readable and isinstance(targets, Tensor) and targets.numel() == len(gaps) and main.dim() > 2:
                gaps = gaps[targets.flatten().long() != IGNORED]
            total = TEMPERATURE**2 * gaps.mean()
        elif self.kind == "binary":
            wanted = (self.logits(teacher) / TEMPERATURE).sigmoid()
            gap = F.binary_cross_entropy_with_logits(self.logits(main) / TEMPERATURE, wanted)
            total = TEMPERATURE**2 * (gap - F.binary_cross_entropy(wanted, wanted))
        else:
            total = F.mse_loss(main, teacher) / self.residual
        for path in list(theirs)[1:]:
            if path in ours and ours[path].shape == theirs[path].shape:
                weight = (0.25 if self.labelled else 1) / (len(theirs) - 1) / self.variances.get(path, 1.0)
                total = total + weight * F.mse_loss(ours[path], theirs[path])
        return total

    def probe(self, outputs: Any) -> Tensor:
        """A scalar whose gradient is random, with the imitation loss's curvature as its covariance.

        Its squared gradients measure how much a change matters (the Fisher information), and need no labels.
        """
        found = float_outputs(outputs)
        total = next(iter(found.values())).new_zeros(())
        for index, (path, output) in enumerate(found.items()):
            if index == 0 and self.kind != "values":
                output = self.logits(output)
                soft = output.detach() / TEMPERATURE
                p = soft.softmax(1) if self.kind == "classes" else soft.sigmoid()
                noise = torch.randn_like(p).sign() * (p if self.kind == "classes" else p * (1 - p)).sqrt()
                if self.kind == "classes":
                    noise = noise - p * noise.sum(1, keepdim=True)
                output = output.nan_to_num(neginf=0.0)
            else:
                variance = self.variances.get(path, 1.0) * len(found) * 4 if index else self.residual
                noise = torch.randn_like(output).sign() / (variance * output.shape[-1:].numel()) ** 0.5
            total = total + (output * noise).sum()
        return total


def read_objective(seen: list[tuple[Any, Any]], loss: Loss | None, wanted: str | None) -> Objective:
    """Work out the task from a few batches of the original's `(outputs, targets)`.

    `wanted` is "classes" or "values" where the metric's name settles that, and "custom" for the user's own metric.
    """
    outputs = [float_outputs(output) for output, _ in seen]
    flat = {path: torch.cat([o[path].flatten() for o in outputs if path in o]) for path in outputs[0]}
    values = next(iter(flat.values()))
    if values.isnan().any():
        raise SenteiError("the model's outputs contain NaN; look for NaN in its weights or in the validation data")
    variances = {path: float(v[v.isfinite()].var(correction=0).nan_to_num()) or 1.0 for path, v in flat.items()}
    variance = next(iter(variances.values()))
    bounded = bool(values.min() >= 0 and values.max() <= 1)
    pairs = [(main_output(o), t.data if isinstance(t, PackedSequence) else t) for o, t in seen]
    labelled = pairs[0][1] is not None
    meaning = _read_targets(pairs, wanted) if labelled else _read_unlabelled(pairs[0][0], wanted)
    if meaning is None and (loss is None or wanted in ("classes", "values")):
        output, targets = pairs[0]
        shown = f"of shape {list(targets.shape)}" if isinstance(targets, Tensor) else f"in a {type(targets).__name__}"
        raise SenteiError(
            f"cannot tell how outputs of shape {list(output.shape)} relate to targets {shown}; "
            "pass loss=, and optionally metric=, as functions of (outputs, targets)"
        )
    kind, axis = meaning or ("values", -1)
    if kind == "classes":
        bounded = bounded and all(bool(((output.sum(axis) - 1).abs() < 1e-2).all()) for output, _ in pairs)
    residual, scale = variance, 1.0
    if labelled and meaning and kind == "values":
        errors = torch.cat([(output.flatten() - targets.flatten()).square() for output, targets in pairs])
        residual = max(float(errors.nanmean().nan_to_num()), 1e-4 * variance)
    if labelled and loss is not None:
        scale = abs(sum(_check_user_loss(loss, *pair) for pair in seen)) / len(seen) or 1.0
        scale = max(2 * scale, 1e-6) if kind != "values" else scale
    objective = Objective(kind, axis, bounded, labelled, meaning is not None, variances, residual, loss, scale)
    if not any(objective.loss(output, targets, output).isfinite() for output, targets in seen):
        raise SenteiError("the loss is NaN or infinite on the original model; look for NaN in the targets")
    return objective


def _check_user_loss(loss: Loss, outputs: Any, targets: Any) -> float:
    value = loss(
        tree_map_only(Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()).clone(), outputs), targets
    )
    if not isinstance(value, Tensor):
        raise SenteiError(f"loss must return a tensor, not {type(value).__name__}")
    if not value.requires_grad and tree_any_only(Tensor, torch.is_floating_point, outputs):
        raise SenteiError("the loss has no gradient: compute it from the outputs with torch, and do not detach them")
    return float(value.detach().mean().nan_to_num(0.0, 0.0, 0.0))


def _read_unlabelled(output: Tensor, wanted: str | None) -> tuple[Kind, int]:
    if wanted != "classes":
        return "values", -1
    return ("binary", -1) if output.dim() < 2 or output.shape[1:].numel() == 1 else ("classes", _usual_axis(output))


def _usual_axis(output: Tensor) -> int:
    return 1 if output.dim() > 3 else -1


def _read_targets(pairs: list[tuple[Tensor, Any]], wanted: str | None) -> tuple[Kind, int] | None:
    if not all(isinstance(targets, Tensor) for _, targets in pairs):
        return None
    values = torch.cat([targets.flatten() for _, targets in pairs]).double()
    if all([n for n in o.shape if n != 1] == [n for n in t.shape if n != 1] for o, t in pairs):
        output = pairs[0][0]
        if wanted != "values" and output.dim() > 1 and values.min() >= 0:
            for axis in (_usual_axis(output), 1):
                sums = torch.cat([t.reshape(o.shape).sum(axis).flatten() for o, t in pairs])
                one_hot = wanted == "classes" or bool((values == values.round()).all())
                if output.shape[axis] > 1 and one_hot and bool(((sums - 1).abs() < 1e-3).all()):
                    return "classes", axis
        if wanted == "classes" or (wanted != "values" and bool(((values == 0) | (values == 1)).all())):
            return "binary", -1
        return "values", -1
    if wanted == "values" or not bool((values == values.round()).all()):
        return None
    # Labels lack one axis of the output. Where the shapes leave a choice, the model is right along the true one.
    axes = [axis for axis in (-1, 1) if all(_lacks_axis(output, targets, axis) for output, targets in pairs)]
    hits = [sum(int((o.argmax(axis).flatten() == t.flatten()).sum()) for o, t in pairs) for axis in axes]
    return ("classes", axes[hits.index(max(hits))]) if axes else None


def _lacks_axis(output: Tensor, targets: Tensor, axis: int) -> bool:
    if output.dim() < 2:
        return False
    rest = output.select(axis, 0).shape
    flattened = (output.dim() == 2 or targets.dim() == 1) and rest.numel() == targets.numel()
    return flattened or [n for n in rest if n != 1] == [n for n in targets.shape if n != 1]
