"""Find where an edit attaches: to a whole module where that is possible, and to a call site otherwise."""

from collections import defaultdict

from torch import nn
from torch.nn.utils import parametrize

from sentei.adaptation.flow import Flow, Node
from sentei.adaptation.records import Place
from sentei.channels.rules import Change, RuleConflict, plan_rules, rules_of

# Their fused kernels skip their own submodules, unless a call-site rule is in force.
_FUSED = (nn.TransformerEncoderLayer, nn.MultiheadAttention)


class Places:
    def __init__(self, model: nn.Module, flows: list[Flow]) -> None:
        self._flows = flows
        self._through_sites = {
            path
            for root, m in model.named_modules()
            if isinstance(m, _FUSED)
            for path, _ in m.named_modules(prefix=root)
        }
        # A generated subclass would hide the class that `remove_parametrizations` looks for.
        self._through_sites |= {path for path, m in model.named_modules() if parametrize.is_parametrized(m)}
        self._barred = {rule.site for rule in rules_of(model) if any(c.replace or c.after for c in rule.changes)}
        self._barred.update(*(flow.replayed for flow in flows))
        self._visits = defaultdict(list)
        for flow in flows:
            for visit, node in flow.visits:
                self._visits[visit.site].append((visit, node))

    def of(self, node: Node, instead: bool) -> Place | None:
        """The place, if any, of every call like this one, for an activation `instead` of it or after it."""
        if node.visit is None or node.visit.site in self._barred:
            return None
        calls = [call for flow in self._flows for call in flow.calls.get(node.module, ())]
        if node.module not in self._through_sites and all(
            result and result.identity == node.identity and (is_alone or not instead) for result, is_alone in calls
        ):
            return Place(node.module)
        marked = Change(after="identity")
        wanted = [(v, marked if n and n.identity == node.identity else None) for v, n in self._visits[node.visit.site]]
        try:
            (rule,) = plan_rules(wanted)
        except RuleConflict:
            return None
        return Place(rule.site.module, rule.site, tuple(map(bool, rule.changes)))
