"""Change what lives in the user's `forward`: a size written as a number, or a functional activation.

A rule ties a `Change` to a call site. A module with rules gets a subclass that runs the method concerned under a
`TorchFunctionMode`. Other modules pay nothing. A rule that no longer matches the source is an error.
"""

import functools
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from sentei.channels.activations import activate
from sentei.channels.changes import Change
from sentei.channels.sites import NO_CALL, Call, Site, SiteFinder, Visit, find_caller, has_call
from sentei.channels.subclasses import original_class, vary
from sentei.errors import SenteiError, UnsupportedError

__all__ = ["Change", "Rule", "RuleConflict", "Site", "SiteFinder", "Visit", "add_rules", "plan_rules", "rules_of"]

_RULES = "_sentei_rules"  # on a module: {method: {op: {call: changes}}}
_innermost: ContextVar["_Applier | None"] = ContextVar("innermost", default=None)


@dataclass(frozen=True)
class Rule:
    """Visit i of the site gets `changes[i % len(changes)]`, so that a loop over layers can treat each differently."""

    site: Site
    changes: tuple[Change, ...]

    def to_json(self) -> dict[str, Any]:
        return {"site": asdict(self.site), "changes": [change.to_json() for change in self.changes]}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Rule":
        return Rule(Site.from_json(data["site"]), tuple(Change.from_json(change) for change in data["changes"]))


class RuleConflict(UnsupportedError):
    """One call site would need different changes in different calls of its method."""

    def __init__(self, site: Site) -> None:
        super().__init__(f"{site} would need different changes from one call to the next")
        self.site = site


def plan_rules(wanted: Iterable[tuple[Visit, Change | None]]) -> list[Rule]:
    """Turn what each visit needs into one rule a site. Give every visit, with None where nothing changes."""
    runs: dict[Site, dict[object, dict[int, Change]]] = defaultdict(lambda: defaultdict(dict))
    for visit, change in wanted:
        runs[visit.site][visit.run][visit.index] = change or Change()
    rules = []
    for site, by_run in runs.items():
        sequences = [[run.get(i, Change()) for i in range(max(run) + 1)] for run in by_run.values()]
        if not any(map(any, sequences)):
            continue
        cycle = _shortest_cycle(sequences[0])
        if any(_shortest_cycle(sequence) != cycle for sequence in sequences[1:]):
            raise RuleConflict(site)
        rules.append(Rule(site, cycle))
    return rules


def rules_of(model: nn.Module) -> list[Rule]:
    """Every rule in the model, with module paths that start at it."""
    return [
        Rule(Site(path, method, call, op), changes)
        for path, module in model.named_modules()
        for method, by_op in vars(module).get(_RULES, {}).items()
        for op, by_call in by_op.items()
        for call, changes in by_call.items()
    ]


def add_rules(model: nn.Module, rules: Iterable[Rule]) -> None:
    """Put rules in force, in place, on top of those that the model already has."""
    for rule in rules:
        edit_rule(model, rule, Change.then)


def edit_rule(model: nn.Module, rule: Rule, combine: Callable[[Change, Change], Change]) -> None:
    """Set each visit's change to `combine(the one in force, the rule's)`. A rule that comes out empty is dropped."""
    site = rule.site
    module = model.get_submodule(site.module)
    if not has_call(original_class(module), site.method, site.call):
        raise SenteiError(
            f"{type(module).__name__}.{site.method} is not the code that sentei changed: it should have "
            f"{site.call.count} call(s) of {site.call.callee or 'anything of its own'}"
        )
    flat = {
        (method, op, call): changes
        for method, by_op in vars(module).get(_RULES, {}).items()
        for op, by_call in by_op.items()
        for call, changes in by_call.items()
    }
    old, new = flat.get((site.method, site.op, site.call), (Change(),)), rule.changes
    merged = [combine(old[i % len(old)], new[i % len(new)]) for i in range(math.lcm(len(old), len(new)))]
    flat[site.method, site.op, site.call] = _shortest_cycle(merged)

    table: dict[str, dict[str, dict[Call, tuple[Change, ...]]]] = {}  # a new one: shallow copies share the old
    for (method, op, call), changes in flat.items():
        if any(changes):
            table.setdefault(method, {}).setdefault(op, {})[call] = changes
    vars(module)[_RULES] = table
    if not table:
        del vars(module)[_RULES]
    vary(module, wrapped=tuple((method, _under_rules) for method in sorted(table)))


def _shortest_cycle(changes: list[Change]) -> tuple[Change, ...]:
    count = len(changes)
    length = next(n for n in range(1, count + 1) if count % n == 0 and changes == changes[:n] * (count // n))
    return tuple(changes[:length])


def _under_rules(method: Callable, name: str) -> Callable:
    @functools.wraps(method)
    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(value, torch.fx.Proxy) for value in (*args, *kwargs.values())):  # its methods bypass modes
            raise UnsupportedError(
                f"torch.fx would miss what sentei changed in {type(self).__name__}: use torch.export"
            )
        applier = _Applier(self, name, sys._getframe())
        token = _innermost.set(applier)
        try:
            with applier:
                result = method(self, *args, **kwargs)
        finally:
            _innermost.reset(token)
            applier.entry = None  # or the frame and the applier keep each other, and the activations, alive
        applier.check_cycles()
        return result

    # Dynamo runs rewritten copies of a method's code, in which no site would be found.
    return torch.compiler.disable(wrapper)


class _Applier(TorchFunctionMode):
    """Applies one method's rules during one call of it."""

    def __init__(self, module: nn.Module, method: str, entry: FrameType) -> None:
        super().__init__()
        self.module, self.method = module, method
        self.needs_gradients = torch.is_grad_enabled()
        self.entry: FrameType | None = entry
        self.rules: dict[str, dict[Call, tuple[Change, ...]]] = vars(module)[_RULES][method]
        self.visits: Counter[tuple[str, Call]] = Counter()

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        op = getattr(func, "__name__", "")
        call = self._current_call(op) if op in self.rules and _innermost.get() is self else None
        if call is None or call not in self.rules[op]:
            return func(*args, **kwargs)
        changes = self.rules[op][call]
        change = changes[self.visits[op, call] % len(changes)]
        self.visits[op, call] += 1
        return change.run(func, args, kwargs)

    def _current_call(self, op: str) -> Call | None:
        frames = []
        frame = sys._getframe(2)
        while frame is not self.entry:
            if frame.f_code is activate.__code__ or frame.f_back is None:
                return None
            frames.append(frame)
            frame = frame.f_back
        caller = find_caller(frames)
        if caller is None:
            return NO_CALL
        if caller.module is not self.module or caller.method != self.method:
            return None
        if caller.is_replayed and caller.call in self.rules[op] and self.needs_gradients:
            site = Site(type(self.module).__name__, self.method, caller.call, op)
            raise UnsupportedError(f"sentei changed {site}, so checkpoint a method or module around it, not a closure")
        return caller.call

    def check_cycles(self) -> None:
        for (op, call), count in self.visits.items():
            if count % (length := len(self.rules[op][call])):
                site = Site(type(self.module).__name__, self.method, call, op)
                raise SenteiError(f"{site} ran {count} times, but sentei changed it for a loop of {length}")
