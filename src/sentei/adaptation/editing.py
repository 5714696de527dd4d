"""Make edits, list them and undo them. No weight changes unless a gain is asked for, so undoing is exact."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from sentei.adaptation.patterns import find_edits
from sentei.adaptation.records import KINDS, Edit, Place
from sentei.channels.rebuild import EDITS
from sentei.channels.recurrent import set_hard_gates
from sentei.channels.rules import Change, Rule, edit_rule
from sentei.channels.running import Model, copy_model, require_eager
from sentei.channels.subclasses import vary
from sentei.errors import SenteiError


def adapt(
    model: Model,
    example_inputs: Any,
    *,
    edits: Iterable[str] = KINDS,
    insert: str = "relu",
    substitutes: Mapping[str, str] | None = None,
    last_hidden: bool = False,
    ignore: Iterable[str | nn.Module] = (),
) -> Model:
    """A copy of the model with activations that suit pruning. It needs training before it scores well again.

    edits: the kinds to make, out of "insert", "replace" and "move".
    insert: the activation for hidden layers that have none.
    substitutes: replacements by name, such as {"relu": "gelu"}, ahead of the built-in choice.
    last_hidden: also insert and move at the last hidden layer.
    ignore: modules, or their names, to leave alone.
    """
    found = find_edits(
        model,
        example_inputs,
        edits=edits,
        insert=insert,
        substitutes=substitutes,
        last_hidden=last_hidden,
        ignore=ignore,
    )
    return apply_edits(model, found)


def apply_edits(model: Model, edits: Iterable[Edit], *, gain: bool = False) -> Model:
    """A copy with some of the edits from `find_edits`. With `gain`, weights are scaled to suit the new activations."""
    model, present = copy_model(model), list_edits(model)
    added = [edit for edit in dict.fromkeys(edits) if edit not in present]
    _set_edits(model, present + added)
    for edit in added if gain else ():
        _scale(model, edit, 1)
    return model


def restore(model: Model, edits: Edit | Iterable[Edit] | None = None, *, gain: bool = False) -> Model:
    """A copy with all the edits undone, or only those given. With `gain`, weights are scaled to suit the old ones."""
    require_eager(model)
    present = list_edits(model)
    undone = present if edits is None else [edits] if isinstance(edits, Edit | str) else list(dict.fromkeys(edits))
    if absent := [edit for edit in undone if edit not in present]:
        raise SenteiError(f"the model has no such edit: {absent[0]}; list_edits(model) gives those that it has")
    model = copy_model(model)
    _set_edits(model, [edit for edit in present if edit not in undone])
    for edit in undone if gain else ():
        _scale(model, edit, -1)
    return model


def list_edits(model: nn.Module) -> list[Edit]:
    """The edits in force in a model and its parts. They last through training, cutting, saving and loading."""
    return [
        Edit.from_json(record).rebased(path)
        for path, module in model.named_modules()
        for record in vars(module).get(EDITS, ())
    ]


def _set_edits(model: nn.Module, edits: list[Edit]) -> None:
    """Clear every edit and make the given ones: a move and a replacement of one activation depend on each other."""
    for edit in list_edits(model):
        _write(model, edit, None, None)
    for module in model.modules():
        vars(module).pop(EDITS, None)
    substitutes = {edit.source: edit.new for edit in edits if edit.kind == "replace"}
    for edit in sorted(edits, key=lambda edit: edit.kind == "move"):
        if edit.kind == "move":
            _write(model, edit, "identity", substitutes.get(edit.source, edit.old))
        else:
            _write(model, edit, edit.new, edit.new)
    if edits:
        vars(model)[EDITS] = [edit.to_json() for edit in edits]


def _write(model: nn.Module, edit: Edit, at_source: str | None, at_target: str | None) -> None:
    if edit.is_gates:
        set_hard_gates(model.get_submodule(edit.layer), at_source is not None)
        return
    if edit.source:
        _set(model, edit.source, replace=at_source)
    if edit.target:
        _set(model, edit.target, after=at_target)


def _set(model: nn.Module, place: Place, **fields: Any) -> None:
    if place.site is None:
        vary(model.get_submodule(place.module), **fields)
        return
    marks = Rule(place.site, tuple(Change(after="identity") if meant else Change() for meant in place.visits))
    edit_rule(model, marks, lambda current, mark: replace(current, **fields) if mark else current)


@torch.no_grad()
def _scale(model: nn.Module, edit: Edit, power: int) -> None:
    for name in edit.scaled:
        for block, gain in zip(model.get_parameter(name).chunk(len(edit.gain)), edit.gain, strict=True):
            block *= gain**power
