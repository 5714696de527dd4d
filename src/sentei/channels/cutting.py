"""Remove units from a copy of a model, and check the result."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic

import numpy as np
import torch
from torch import Tensor, nn

from sentei.channels.checking import CheckError, Masked, Replay, Selection, compare
from sentei.channels.coupling import Coupling, kept
from sentei.channels.grouping import couple
from sentei.channels.rebuild import set_attribute, sync
from sentei.channels.record import DeadTest
from sentei.channels.rules import add_rules, plan_rules
from sentei.channels.running import Inputs, Model, copy_model, require_eager, tensors_in
from sentei.channels.tracer import record_model
from sentei.channels.watching import Watcher
from sentei.errors import SenteiError

MASKED_TOLERANCE = 1e-4  # of the largest output: refitted weights can be large and cancel, which magnifies rounding


@dataclass(frozen=True)
class Cut(Generic[Model]):
    model: Model
    keep: np.ndarray  # the choice that was carried out
    refused: dict[str, str]  # the groups that were left whole because they failed the check, with the failure


@dataclass
class Amendments:
    """New values for some of a model's parameters and buffers, and for attributes by module path and name."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    attributes: dict[tuple[str, str], Any] = field(default_factory=dict)

    def applied(self, model: Model) -> Model:
        amended = copy_model(model, self.tensors)
        for (path, name), value in self.attributes.items():
            if getattr(module := amended.get_submodule(path), name) != value:
                set_attribute(module, name, value)
        return amended


def trace(model: nn.Module, example_inputs: Any, ignore: Iterable[str | nn.Module] = ()) -> Coupling:
    """Find the model's channel groups. Each has passed a trial cut, or is pinned."""
    return tried(model, watch(model, example_inputs, ignore, DeadTest())[0])


def watch(
    model: nn.Module, example_inputs: Any, ignore: Iterable[str | nn.Module], test: DeadTest
) -> tuple[Coupling, list[Tensor]]:
    """The model's groups as its operators couple them, and its outputs in eval mode."""
    require_eager(model)
    inputs = Inputs.of(model, example_inputs)
    record, outputs = record_model(model, inputs, _paths(model, ignore), test)
    return couple(record, inputs), outputs


def _paths(model: nn.Module, layers: Iterable[str | nn.Module]) -> list[str]:
    modules = dict(model.named_modules(remove_duplicate=False))
    paths = []
    for layer in [layers] if isinstance(layers, str | nn.Module) else layers:
        found = [path for path, module in modules.items() if module is layer or path == layer]
        if not found:
            raise SenteiError(f"ignore names {layer!r}, which is not a module of this {type(model).__name__}")
        paths.append(found[0])
    return paths


def tried(model: nn.Module, coupling: Coupling) -> Coupling:
    """Cut a part of every group, and pin those that fail the check."""
    keep = coupling.everything()
    for index, group in enumerate(coupling.groups):
        # Neighbours lose different numbers, so that code which needs them to be equal is found out.
        keep[group.units[: min(len(group.units) // 3 + 1 + index % 2, len(group.units) - 1)]] = False
    refused = cut(model, coupling, keep).refused
    for group in coupling.groups:
        if group.name in refused:
            labels = np.flatnonzero(np.isin(coupling.unit_of, group.units))
            coupling.record.labels.pin(labels, f"fails the check after the cut: {refused[group.name]}")
    return couple(coupling.record, coupling.inputs) if refused else coupling


def cut(model: Model, coupling: Coupling, keep: np.ndarray) -> Cut[Model]:
    """A copy of the model without the units that `keep` leaves out.

    The copy computes what the model does when nothing reads those units. The model may have other weights than the
    one that was traced, and be on another device.
    """
    keep = np.asarray(keep)
    if keep.dtype != bool or keep.shape != coupling.group_of.shape:
        raise SenteiError(f"keep must be {len(coupling.group_of)} booleans, one for each unit")
    if {name: tuple(p.shape) for name, p in model.named_parameters()} != coupling.record.sizes:
        raise SenteiError("the model's parameters have other shapes than when it was traced")
    for group in coupling.groups:
        if group.units and not keep[group.units].any():
            raise SenteiError(f"keep leaves '{group.name}' with no units")
    return cut_what_passes(coupling, keep, lambda choice: checked_cut(model, coupling, choice))


def cut_what_passes(coupling: Coupling, keep: np.ndarray, attempt: Callable[[np.ndarray], Model]) -> Cut[Model]:
    """Carry out a choice. If it fails, find the groups at fault by halving their list, and leave them whole."""
    passed: list[int] = []
    refused: dict[str, str] = {}
    result = None
    pending = [np.unique(coupling.group_of[~keep]).tolist()]
    while pending:
        groups = pending.pop()
        try:
            result = attempt(keep | ~np.isin(coupling.group_of, passed + groups))
            passed += groups
        except CheckError as error:
            if len(groups) > 1:
                pending += [groups[len(groups) // 2 :], groups[: len(groups) // 2]]
            else:
                refused[coupling.groups[groups[0]].name] = str(error)
    keep = keep | ~np.isin(coupling.group_of, passed)
    return Cut(attempt(keep) if result is None else result, keep, refused)


def checked_cut(
    model: Model,
    coupling: Coupling,
    keep: np.ndarray,
    amendments: Amendments | None = None,
    expected: list[Tensor] | None = None,
    tolerance: float = MASKED_TOLERANCE,
) -> Model:
    """Amend a copy of the model and cut it, or raise CheckError.

    The result must give the `expected` outputs, which by default are those of the masked model.
    """
    if keep.all():
        return copy_model(model)
    amendments = amendments or Amendments()
    selection = Selection(coupling, keep)
    sizes = {place: size(selection.count) for place, size in coupling.record.attributes.items()}
    try:
        sliced = _sliced(model, coupling, keep, amendments.tensors)
        smaller = Amendments(sliced, sizes | amendments.attributes).applied(model)
        sync(smaller)
        outputs = _add_needed_rules(smaller, selection, model)
        if expected is None:
            expected = Masked(amendments.applied(model), selection).outputs()
    except (CheckError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the user's code can object to a new width in any way
        raise CheckError(f"{type(error).__name__}: {error}") from error
    compare(outputs, expected, tolerance)
    return smaller


def _add_needed_rules(smaller: nn.Module, selection: Selection, original: nn.Module) -> list[Tensor]:
    """Give the cut model a rule wherever its code has not followed the cut, and return its outputs in eval mode."""
    replay = Replay(copy_model(smaller), selection)
    outputs = [tensor.clone() for tensor in replay.outputs(training=False)]
    if True in selection.coupling.record.steps:
        replay.outputs(training=True)
    rules = plan_rules(replay.visits)
    del replay
    if not rules:
        return outputs
    add_rules(smaller, rules)
    inputs = selection.coupling.inputs
    for other in (inputs.longer(0), inputs.longer(1)):  # a rule must not fit the example's batch or length alone
        if (error := _failure(smaller, other)) and not _failure(original, other):
            raise CheckError(f"it fails on inputs of another size: {error}")
    return tensors_in(Watcher(copy_model(smaller)).run(inputs, training=False))


def _failure(model: nn.Module, inputs: Inputs) -> str | None:
    try:
        Watcher(copy_model(model)).run(inputs, training=False)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


@torch.no_grad()
def _sliced(model: nn.Module, coupling: Coupling, keep: np.ndarray, changed: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The parameters and buffers that the cut alters, under their first names."""
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers()), **changed}
    sliced = dict(changed)
    for name, tensor in tensors.items():
        if (part := _select(tensor, coupling.axes[name], keep)) is not tensor:
            sliced[name] = part
    for magnitude, direction in coupling.record.weight_norms.items():
        if direction in sliced:  # keep the quotient of magnitude and norm as it was
            shape = tensors[magnitude].shape or [1] * tensors[direction].dim()
            dims = [dim for dim, length in enumerate(shape) if length == 1]
            before = torch.linalg.vector_norm(tensors[direction], dim=dims, keepdim=True).view(tensors[magnitude].shape)
            quotient = _select(tensors[magnitude] / before, coupling.axes[magnitude], keep)
            after = torch.linalg.vector_norm(sliced[direction], dim=dims, keepdim=True)
            sliced[magnitude] = quotient * after.view(quotient.shape)
            sliced[direction] = sliced[direction].masked_fill(after == 0, 1)  # any direction, rather than 0 / 0
    return sliced


def _select(tensor: Tensor, axes: tuple[np.ndarray | None, ...], keep: np.ndarray) -> Tensor:
    for dim, units in enumerate(axes):
        if units is not None and not (stays := kept(units, keep)).all():
            tensor = tensor.index_select(dim, torch.from_numpy(np.flatnonzero(stays)).to(tensor.device))
    return tensor
