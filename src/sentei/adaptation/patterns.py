"""Find the edits that apply to a model.

Insert: a hidden layer reaches the next layers with no activation on the way.
Replace: a hidden activation has no flat stretch, or a recurrent layer has smooth gates.
Move: an activation comes just before a BatchNorm, or ends the branch of a residual block.
Whatever shapes the model's outputs is left alone, and so, for insert and move, is the last hidden layer.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from sentei.adaptation import substitutes as choose
from sentei.adaptation.flow import Flow, Node, watch
from sentei.adaptation.places import Places
from sentei.adaptation.records import HARD_GATES, KINDS, SMOOTH_GATES, Edit, Place, joined
from sentei.channels.activations import check_activations
from sentei.channels.recurrent import RECURRENT, has_hard_gates, kind_of
from sentei.channels.running import Inputs, require_eager
from sentei.errors import SenteiError

_LAYERS = ("layer", "block")
_TRANSPARENT = ("layout", "pool", "bias")
_NORMS = ("batch_norm", "norm")
_GATE_ROWS = re.compile(r"(weight|bias)_(ih|hh)(_l\d+(_reverse)?)?")


def find_edits(
    model: nn.Module,
    example_inputs: Any,
    *,
    edits: Iterable[str] = KINDS,
    insert: str = "relu",
    substitutes: Mapping[str, str] | None = None,
    last_hidden: bool = False,
    ignore: Iterable[str | nn.Module] = (),
) -> list[Edit]:
    """The edits that `adapt` would make. An empty list means that the model needs no adaptation."""
    require_eager(model)
    kinds = {edits} if isinstance(edits, str) else set(edits)
    if unknown := kinds - set(KINDS):
        raise SenteiError(f"unknown edit {unknown.pop()!r}: choose from {', '.join(KINDS)}")
    substitutes = dict(substitutes or {})
    check_activations(insert, *substitutes, *substitutes.values())
    ignored = _ignored_paths(model, ignore)

    inputs = Inputs.of(model, example_inputs)
    try:
        flows = [watch(model, inputs, training=False)]
    except SenteiError:
        raise
    except Exception as error:
        raise SenteiError(f"the model fails on the example inputs: {type(error).__name__}: {error}") from error
    with contextlib.suppress(Exception):  # in training it may want more inputs, such as labels
        flows.append(watch(model, inputs, training=True))

    finder = _Finder(flows[0], Places(model, flows), last_hidden)
    found = list(finder.insertions(insert)) if "insert" in kinds else []
    moves = list(finder.moves()) if "move" in kinds else []
    if "replace" in kinds:
        # A moved activation's gain belongs to what it now follows.
        scaled = {move.source: move.scaled for move in moves}
        found += [replace(e, scaled=scaled.get(e.source, e.scaled)) for e in finder.replacements(substitutes)]
        if substitutes.get("sigmoid", "hardsigmoid") == "hardsigmoid":
            found += _gate_edits(model, flows[0])
    found += [replace(move, scaled=()) for move in moves]
    return [edit for edit in found if not _touches(edit, ignored)]


class _Finder:
    def __init__(self, flow: Flow, places: Places, last_hidden: bool) -> None:
        self.places, self.last_hidden = places, last_hidden
        self.alike: dict[tuple, list[Node]] = defaultdict(list)
        for node in flow.nodes:
            self.alike[node.identity].append(node)
        self.exposed: set[Node] = set()  # reaches an output through no further layer
        self.last: set[Node] = set()  # is read by a layer that does
        for node in reversed(flow.nodes):
            passed_on = [user for user in node.users if user.role not in _LAYERS]
            if node.is_output or self.exposed.intersection(passed_on):
                self.exposed.add(node)
            if self.last.intersection(passed_on) or self.exposed.intersection(set(node.users) - set(passed_on)):
                self.last.add(node)
        self.taken: set[tuple] = set()

    def insertions(self, new: str) -> Iterator[Edit]:
        for nodes in self._groups("layer"):
            position = self._agreed(nodes, lambda node: self._insertion_point(node, new))
            if position and (place := self._claim(position)):
                gain = (choose.gain("identity", new),)
                yield Edit("insert", nodes[0].layer, "identity", new, None, place, gain, _scalable(position))

    def replacements(self, table: Mapping[str, str]) -> Iterator[Edit]:
        for nodes in self._groups("activation"):
            first, old = nodes[0], nodes[0].activation
            if not first.depth or any(node in self.exposed or node.activation != old for node in nodes):
                continue
            values = torch.cat([node.before for node in nodes[:8] if node.before is not None])
            new = table.get(old.split()[0]) or choose.substitute(old, values)
            if new and new != old and (place := self.places.of(first, instead=True)):
                scaled = _scalable(first.inputs[0]) if _next(first.inputs[0]) is first else ()
                yield Edit("replace", first.layer, old, new, place, None, (choose.gain(old, new, values),), scaled)

    def moves(self) -> Iterator[Edit]:
        for nodes in self._groups("activation"):
            first, position = nodes[0], self._agreed(nodes, self._destination)
            source = position and self.places.of(first, instead=True)
            if position and source and (target := self._claim(position)):
                name = first.activation
                yield Edit("move", first.layer, name, name, source, target, (), _scalable(position))

    def _groups(self, role: str) -> list[list[Node]]:
        return [nodes for nodes in self.alike.values() if nodes[0].role == role]

    def _agreed(self, nodes: list[Node], follow: Callable[[Node], Node | None]) -> Node | None:
        """The node to which `follow` leads, if it pairs all calls of one kind with all calls of another."""
        ends = [follow(node) for node in nodes]
        return ends[0] if ends[0] and set(ends) == set(self.alike[ends[0].identity]) else None

    def _claim(self, position: Node) -> Place | None:
        if position.identity in self.taken:
            return None
        self.taken.add(position.identity)
        return self.places.of(position, instead=False)

    def _is_open(self, node: Node) -> bool:
        return node not in self.exposed and (self.last_hidden or node not in self.last)

    def _insertion_point(self, layer: Node, new: str) -> Node | None:
        chain = [layer]
        while (node := _next(chain[-1])) and node.role in (*_TRANSPARENT, *_NORMS, "add"):
            # Before a norm, a bias or an addition, a dead channel would not stay at zero.
            chain = [*chain, node] if node.role in ("layout", "pool") else [node]
        if not self._is_open(layer) or not _only_layers_read(chain[-1]):
            return None
        measured = [(node, node.after) for node in chain if node.role != "layout" and node.after is not None]
        return min(measured, key=lambda pair: choose.disturbance(new, pair[1]))[0] if measured else None

    def _destination(self, activation: Node) -> Node | None:
        if not activation.depth or not self._is_open(activation):
            return None
        end = None
        following = _next(activation, skipping=_TRANSPARENT)
        if following and following.role == "batch_norm" and not _is_activated(following):
            end, following = following, _next(following, skipping=("layout",))
        else:
            following = _next(activation, skipping=("layout",))
        if following and _closes_a_residual_block(following, activation) and not _is_activated(following):
            return following
        return end


def _next(node: Node, skipping: Collection[str] = ()) -> Node | None:
    """The node's only user, past any with the given roles."""
    if len(node.users) != 1 or node.is_output:
        return None
    return _next(node.users[0], skipping) if node.users[0].role in skipping else node.users[0]


def _is_activated(node: Node) -> bool:
    following = _next(node, skipping=_TRANSPARENT)
    return following is not None and following.role == "activation"


def _only_layers_read(node: Node) -> bool:
    users = _reachable(node.users, lambda n: n.users if n.role not in _LAYERS else [])
    roles = {user.role for user in users}
    return bool(roles) and roles <= {*_LAYERS, *_TRANSPARENT, "join", "add"}


def _closes_a_residual_block(node: Node, branch: Node) -> bool:
    """Whether `node` adds the branch to a shortcut: something shallower that comes from the same data."""
    if node.role != "add":
        return False
    shortcut, longer = sorted(node.inputs, key=lambda source: source.depth)
    if shortcut.depth == longer.depth or longer.depth != branch.depth:
        return False
    origins = [_reachable([source], lambda n: n.inputs) for source in (shortcut, branch)]
    return not origins[0].isdisjoint(origins[1])


def _reachable(start: list[Node], step: Callable[[Node], list[Node]]) -> set[Node]:
    seen, pending = set(start), list(start)
    while pending:
        new = set(step(pending.pop())) - seen
        seen |= new
        pending += new
    return seen


def _scalable(node: Node) -> tuple[str, ...]:
    """The parameters whose scale is the scale of the node's result."""
    if node.role in ("layer", *_NORMS):
        return node.weights
    if node.role in ("layout", "pool", "add", "bias") and all(_next(source) is node for source in node.inputs):
        parts = [_scalable(source) for source in node.inputs]
        if all(parts) and (node.role != "bias" or node.weights):
            return tuple(dict.fromkeys(sum(parts, node.weights)))
    return ()


def _gate_edits(model: nn.Module, flow: Flow) -> Iterator[Edit]:
    for path, layer in model.named_modules():
        if not isinstance(layer, RECURRENT) or path not in flow.calls:
            continue
        if kind_of(layer) == "RNN_RELU" or has_hard_gates(layer):
            continue
        # Reparametrized weights have other names, and go without a gain.
        names = [name for name, _ in layer.named_parameters() if not name.startswith("weight_hr")]
        scaled = tuple(joined(path, name) for name in names) if all(map(_GATE_ROWS.fullmatch, names)) else ()
        yield Edit(
            "replace", path, SMOOTH_GATES, HARD_GATES, Place(path), None, choose.gate_gains(kind_of(layer)), scaled
        )


def _ignored_paths(model: nn.Module, ignore: Iterable[str | nn.Module]) -> set[str]:
    modules = dict(model.named_modules(remove_duplicate=False))
    ignored = set()
    for item in [ignore] if isinstance(ignore, str) else ignore:
        module = modules.get(item) if isinstance(item, str) else item
        if module is None or module not in modules.values():
            raise SenteiError(f"cannot ignore {item!r}: the model has no such module")
        ignored |= set(module.modules())
    return {path for path, module in modules.items() if module in ignored}


def _touches(edit: Edit, ignored: set[str]) -> bool:
    paths = [edit.layer, *(place.module for place in (edit.source, edit.target) if place)]
    return not ignored.isdisjoint([*paths, *(name.rpartition(".")[0] for name in edit.scaled)])
