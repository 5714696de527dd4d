"""Call-site rules against the same change written out by hand."""

import copy
import json
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from sentei import SenteiError
from sentei.channels.rules import Change, Rule, RuleConflict, SiteFinder, add_rules, plan_rules, rules_of

X = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))


def visits(model, op, *args):
    finder, found = SiteFinder(model), []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ == op:
                found.append(finder.visit(op))
            return func(*args, **(kwargs or {}))

    with Watch():
        model(*args)
    return found


def change(model, op, changes, *args):
    add_rules(model, plan_rules(zip(visits(model, op, *(args or [X])), changes, strict=True)))
    return model


class Branching(nn.Module):
    def forward(self, x):
        if self.training:
            x = torch.tanh(x) + 1
        return torch.tanh(2 * torch.tanh(x))


def test_a_branch_does_not_shift_the_site():
    model = change(Branching().eval(), "tanh", [Change(replace="hardtanh"), None])
    assert_close(model(X), torch.tanh(2 * F.hardtanh(X)))
    assert_close(model.train()(X), torch.tanh(2 * F.hardtanh(torch.tanh(X) + 1)))


def test_a_changed_model_copies_compiles_and_exports():
    model = change(Branching().eval(), "tanh", [Change(replace="hardtanh"), Change(after="relu")])
    want = torch.tanh(2 * F.hardtanh(X)).relu()
    outer = nn.Sequential(nn.Identity(), model)
    assert isinstance(model, Branching)
    for same in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), torch.compile(outer, backend="eager")):
        assert_close(same(X), want)
    assert_close(torch.export.export(outer, (X,)).module()(X), want)
    assert_close(Branching().eval()(X), torch.tanh(2 * torch.tanh(X)))


class Loops(nn.Module):
    def forward(self, x, steps=2):
        for _ in range(steps):
            x = sum([(x * scale).tanh() for scale in (1, 2, 3)])
        return x


def test_a_loop_keeps_its_period_at_another_length():
    model = change(Loops(), "tanh", [None, Change(replace="relu"), None] * 2)
    want = X
    for _ in range(5):
        want = want.tanh() + (2 * want).relu() + (3 * want).tanh()
    assert_close(model(X, 5), want)


def test_a_loop_that_breaks_its_period_is_an_error():
    model = change(Loops(), "tanh", [None] * 5 + [Change(replace="relu")])
    with pytest.raises(SenteiError, match="ran 3 times"):
        model(X, 1)


class Coder(nn.Module):
    def encode(self, x):
        return x.view(-1, 6).sigmoid()

    def forward(self, x):
        return self.encode(x) + self.encode(-x)


def test_a_method_called_directly_obeys_its_rules():
    model = change(Coder(), "view", [Change(sizes={1: 3})] * 2)
    assert_close(model.encode(X), X.view(-1, 3).sigmoid())


def test_one_site_cannot_be_two_things():
    with pytest.raises(RuleConflict, match="view #1 in encode"):
        change(Coder(), "view", [Change(sizes={1: 3}), None])


class Sizes(nn.Module):
    def forward(self, x):
        x = x.reshape(len(x) * 6, 1).reshape(shape=(len(x), 6))
        return x[:, :4] + torch.zeros(len(x), 4)


def test_sizes_scales_and_entries_compose_and_survive_json():
    model = Sizes()
    for width, ratio in ((4, (2, 3)), (2, (1, 2))):
        x = X[:, : width * ratio[1] // ratio[0]]
        wanted = [
            *zip(visits(model, "reshape", x), [Change(scales={0: ratio}), Change(sizes={1: width})], strict=True),
            (visits(model, "__getitem__", x)[0], Change(entries={1: slice(None, width - 1)})),
            (visits(model, "zeros", x)[0], Change(sizes={1: width - 1})),
        ]
        add_rules(model, plan_rules(wanted))
    fresh = Sizes()
    add_rules(fresh, [Rule.from_json(json.loads(json.dumps(rule.to_json()))) for rule in rules_of(model)])
    assert_close(fresh(X[:3, :2]), X[:3, :1])


def test_a_module_shared_in_a_plain_sequential():
    shared = nn.Tanh()
    model = change(nn.Sequential(shared, nn.Softplus(), shared), "tanh", [Change(replace="hardtanh"), None])
    assert_close(model(X), F.softplus(F.hardtanh(X)).tanh())


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_what_would_lose_the_rules_is_refused():
    model = change(Coder(), "sigmoid", [Change(replace="relu")] * 2)
    shared = nn.Tanh()
    stack = change(nn.Sequential(shared, shared), "tanh", [Change(replace="relu"), None])
    for attempt in (
        lambda: torch.jit.script(nn.Sequential(model)),
        lambda: torch.fx.symbolic_trace(model),
        lambda: stack[:1],
    ):
        with pytest.raises(SenteiError, match="changed"):
            attempt()
    assert_close(torch.jit.trace(model, X)(X), X.abs())
    assert type(type(model)()) is Coder


def test_rules_outlive_reformatting_but_not_new_calls():
    class Reformatted(nn.Module):
        def forward(self, x):
            x = torch.tanh(x) + 1 if self.training else x.clone()
            # A comment, and a new name.
            inner = torch.tanh(x)
            return torch.tanh(2 * inner)

    class Rewritten(nn.Module):
        def forward(self, x):
            return torch.tanh(2 * torch.tanh(x))

    rules = rules_of(change(Branching().eval(), "tanh", [Change(replace="hardtanh"), None]))
    reformatted = Reformatted().eval()
    add_rules(reformatted, rules)
    assert_close(reformatted(X), torch.tanh(2 * F.hardtanh(X)))
    with pytest.raises(SenteiError, match=r"3 call\(s\) of tanh"):
        add_rules(Rewritten(), rules)
