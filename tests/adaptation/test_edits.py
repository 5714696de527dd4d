"""Adapted models against the same edits written out by hand, and restored models against their originals."""

import copy

import pytest
import torch
import torch.nn.functional as F
import zoo
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from sentei import SenteiError, adapt, prune, restore
from sentei.adaptation import apply_edits, find_edits, list_edits
from sentei.channels.activations import activate

X = 3 * torch.randn(32, 6, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Written(nn.Module):
    """Four layers and two norms, which each subclass wires in its own way."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.out = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        self.bn, self.bn2, self.relu = nn.BatchNorm1d(6), nn.BatchNorm1d(6), nn.ReLU(inplace=True)
        for norm in (self.bn, self.bn2):
            nn.init.normal_(norm.running_mean)
        self.eval()

    def head(self, x):
        return self.out(F.relu(self.c(x)))


class Bare(Written):
    def forward(self, x):
        return self.out(self.c(self.bn(self.b(self.a(x)))))


class Smooth(Written):
    def forward(self, x):
        return self.out(self.b(torch.tanh(self.a(x))).sigmoid()).sigmoid()


class Early(Written):
    def forward(self, x):
        return self.head(self.bn(self.a(x).tanh()))


class SharedRelu(Written):
    def forward(self, x):
        x = self.bn(self.relu(self.a(x)))
        return self.head(self.relu(self.bn2(self.b(x))))


class Residual(Written):
    def forward(self, x):
        for layer, norm in ((self.a, self.bn), (self.b, self.bn2)):
            branch = norm(F.leaky_relu(layer(x), 0.2))
            branch += x
            x = branch
        return self.head(x)


class Recurrence(Written):
    def forward(self, x, steps=3):
        h = torch.zeros_like(x)
        for _ in range(steps):
            h = torch.tanh(self.a(x) + self.b(h))
        return self.out(h)


def residual(m, x, act):
    x = act(x + m.bn(m.a(x)))
    return m.head(act(x + m.bn2(m.b(x))))


BY_HAND = {
    "insert": (Bare, {}, lambda m, x: m.out(m.c(m.bn(m.b(m.a(x).relu())).relu()))),
    "insert on request": (
        Bare,
        {"insert": "hardsigmoid", "last_hidden": True, "ignore": ["a"]},
        lambda m, x: m.out(F.hardsigmoid(m.c(F.hardsigmoid(m.bn(m.b(m.a(x))))))),
    ),
    "replace": (Smooth, {}, lambda m, x: m.out(F.hardsigmoid(m.b(F.hardtanh(m.a(x))))).sigmoid()),
    "replace on request": (
        Smooth,
        {"substitutes": {"tanh": "gelu"}},
        lambda m, x: m.out(F.hardsigmoid(m.b(F.gelu(m.a(x))))).sigmoid(),
    ),
    "move": (Early, {"edits": ["move"]}, lambda m, x: m.head(m.bn(m.a(x)).tanh())),
    "replace and move": (Early, {}, lambda m, x: m.head(F.hardtanh(m.bn(m.a(x))))),
    "shared": (SharedRelu, {}, lambda m, x: m.head(m.bn2(m.b(m.bn(m.a(x)).relu())).relu())),
    "residual": (Residual, {"edits": "move"}, lambda m, x: residual(m, x, lambda z: F.leaky_relu(z, 0.2))),
    "residual, replaced": (Residual, {}, lambda m, x: residual(m, x, F.relu)),
}


@pytest.mark.parametrize("case", BY_HAND)
def test_edits_match_the_hand_written_model(case):
    cls, options, by_hand = BY_HAND[case]
    model = cls()
    before = model(X)
    adapted = adapt(model, X, **options)
    assert isinstance(adapted, cls) and adapted.state_dict().keys() == model.state_dict().keys()
    assert_close(adapted(X[:5]), by_hand(model, X[:5]))
    assert_close(torch.compile(adapted, backend="eager")(X), by_hand(model, X))
    assert_close(torch.export.export(adapted, (X,)).module()(X), by_hand(model, X))
    assert_close(copy.deepcopy(adapted).train()(X), by_hand(copy.deepcopy(model).train(), X))
    assert torch.equal(model(X), before) and torch.equal(restore(adapted)(X), before)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_the_zoo_trains_adapted_and_restores_exactly(name):
    model, inputs = zoo.ZOO[name]()
    adapted = adapt(model.eval(), inputs, last_hidden=True, substitutes={"relu": "gelu"})
    other = zoo.make_inputs(name, 2, 5)
    restored = restore(adapted)
    assert_close(restored(*other), model(*other), rtol=0, atol=0)
    assert [type(m) for m in restored.modules()] == [type(m) for m in model.modules()]
    assert list_edits(adapted) and not list_edits(restored)
    output, original = (m(*other) for m in (adapted, model))
    assert not torch.equal(*(y["logits"] if isinstance(y, dict) else y for y in (output, original)))
    output = adapted.train()(*other)
    (output["logits"] if isinstance(output, dict) else output).square().sum().backward()
    assert next(adapted.parameters()).grad.isfinite().all()


def test_combined_edits_are_undone_singly():
    model = Early()
    adapted = adapt(model, X)
    replacement, move = list_edits(adapted)
    assert (str(replacement), str(move)) == ("replace the tanh of a with hardtanh", "move the tanh of a behind bn")
    assert_close(restore(adapted, replacement)(X), model.head(model.bn(model.a(X)).tanh()))
    assert_close(restore(adapted, [move])(X), model.head(model.bn(F.hardtanh(model.a(X)))))
    with pytest.raises(SenteiError, match="no such edit"):
        restore(restore(adapted, move), move)


def test_one_turn_of_a_loop_over_layers_is_undone_singly():
    model = Residual()
    adapted = adapt(model, X, edits=["move"])
    first = X + model.bn(F.leaky_relu(model.a(X), 0.2))
    want = model.head(F.leaky_relu(first + model.bn2(model.b(first)), 0.2))
    assert_close(restore(adapted, list_edits(adapted)[0])(X), want)


def test_a_loop_over_time_is_edited_for_any_length():
    model, h = Recurrence(), torch.zeros_like(X)
    for _ in range(5):
        h = F.hardtanh(model.a(X) + model.b(h))
    assert_close(adapt(model, X)(X, 5), model.out(h))


def test_modules_need_no_graph_break():
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.BatchNorm1d(6), nn.Linear(6, 6), nn.Linear(6, 2)).eval()
    want = model[3:](F.hardtanh(model[2](model[0](X))))
    assert_close(torch.compile(adapt(model, X), backend="eager", fullgraph=True)(X), want)


def test_the_last_hidden_layer_is_left_alone():
    model = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.BatchNorm1d(6), nn.Linear(6, 2))
    assert find_edits(model, X[:1]) == []
    assert [edit.kind for edit in find_edits(model, X[:1], last_hidden=True)] == ["move"]


def test_insertion_goes_where_it_changes_least():
    model = nn.Sequential(
        nn.Conv1d(1, 2, 1), nn.MaxPool1d(6), nn.Flatten(), nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)
    )
    nn.init.zeros_(model[0].bias)
    assert str(*find_edits(model, X[:, None])) == "insert relu after 1"  # few maxima are negative


@pytest.mark.parametrize(("shift", "closest"), [(0.0, "relu"), (-6.0, "hardtanh")])
def test_without_a_table_entry_the_closest_on_the_data_is_taken(shift, closest):
    model = nn.Sequential(nn.Linear(6, 6), nn.ELU(1.0 if shift else 0.01), nn.Linear(6, 2))
    nn.init.constant_(model[0].bias, shift)
    assert find_edits(model, 2 * X if not shift else X / 3)[0].new == closest


@torch.no_grad()
def test_a_transformers_fused_path_obeys_the_edit():
    layer = nn.TransformerEncoderLayer(6, 2, 8, activation=nn.GELU(), batch_first=True).eval()
    adapted = adapt(layer, X[None], edits=["replace"])
    layer.activation_relu_or_gelu = 0
    del layer.activation
    layer.activation = lambda x: activate(list_edits(adapted)[0].new, x)
    assert_close(adapted(X[None]), layer(X[None]))


@pytest.mark.parametrize("build", [Smooth, lambda: nn.GRUCell(6, 6), lambda: nn.LSTM(6, 6, 2)])
def test_the_gain_brings_the_adapted_model_closer_and_is_undone(build):
    model = build()
    edits, run = find_edits(model, X), lambda m: m(X)[0] if isinstance(m, nn.LSTM) else m(X)
    plain, scaled = (apply_edits(model, edits, gain=gain) for gain in (False, True))
    assert (run(scaled) - run(model)).norm() < 0.9 * (run(plain) - run(model)).norm()
    assert_close(run(restore(scaled, gain=True)), run(model))


def test_adapting_twice_and_inside_another_model():
    model = Smooth()
    twice = adapt(adapt(model, X, ignore=[model.b]), X)
    assert_close(twice(X), adapt(model, X)(X))
    assert list_edits(adapt(twice, X)) == list_edits(twice)
    assert torch.equal(restore(nn.Sequential(twice))(X), model(X))


def test_an_activation_shared_with_a_training_only_head():
    class Auxiliary(Written):
        def forward(self, x):
            y = self.head(self.bn(self.relu(self.a(x))))
            return (y, self.relu(self.b(x))) if self.training else y

    model = Auxiliary()
    adapted = adapt(model, X)
    assert_close(adapted(X), model.head(model.bn(model.a(X)).relu()))
    assert_close(adapted.train()(X)[1], model.b(X).relu())


def test_weight_norm_can_still_be_removed():
    model = Bare()
    nn.utils.parametrizations.weight_norm(model.a)
    adapted = adapt(model, X)
    nn.utils.parametrize.remove_parametrizations(adapted.a, "weight")
    assert_close(adapted(X), adapted.out(adapted.c(adapted.bn(adapted.b(adapted.a(X).relu())))))


def test_no_rule_is_put_where_gradient_checkpointing_would_lose_it():
    class Checkpointed(Written):
        saving = True

        def forward(self, x):
            def block(x):
                return torch.tanh(self.a(x))

            return self.out(checkpoint(block, x, use_reentrant=False) if self.training and self.saving else block(x))

    model = Checkpointed()
    assert find_edits(model, X) == []
    model.saving = False
    adapted = adapt(model, X).train()
    adapted.saving = True
    with pytest.raises(SenteiError, match="not a closure"):
        adapted(X)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (X, {"edits": ["swap"]}, "unknown edit 'swap'"),
        (X, {"insert": "rilu"}, "unknown activation 'rilu'"),
        (X, {"ignore": ["d"]}, "no such module"),
        (X[:, :2], {}, "fails on the example inputs"),
    ],
)
def test_bad_arguments_are_named(inputs, options, message):
    with pytest.raises(SenteiError, match=message):
        adapt(Bare(), inputs, **options)


def test_a_replaced_module_still_works_in_place():
    class Careless(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.act, self.b = nn.Linear(4, 8), nn.SiLU(inplace=True), nn.Linear(8, 3)

        def forward(self, x):
            h = self.a(x)
            self.act(h)
            return self.b(h)

    torch.manual_seed(0)
    model, x = Careless(), torch.randn(16, 4)
    adapted = adapt(model, x, edits=("replace",))
    h = adapted.a(x)
    assert not torch.equal(adapted.act(h.clone()), model.act(h.clone()))
    assert_close(adapted(x), adapted.b(adapted.act(h.clone())))
    adapted(x).sum().backward()
    with torch.no_grad():
        adapted.a.weight[:3] = 0
    assert prune(adapted, x).a.out_features == 5
