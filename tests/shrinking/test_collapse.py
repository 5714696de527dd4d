"""The collapse loop and the edit trials, on a small problem that a few units can solve."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sentei
from sentei import SenteiError
from sentei.adaptation import list_edits
from sentei.shrinking import Collapse, Training

# With a strong penalty, a high rate and a loose threshold, channels die in a few hundred steps.
QUICK = Training(rate=0.06, l2=0.04)


def clusters(count, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (count,), generator=generator)
    return 3 * F.one_hot(labels, 6) + torch.randn(count, 6, generator=generator), labels


TRAIN, VAL = clusters(1024, 0), clusters(512, 1)


def trained(model, train=TRAIN):
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(model(train[0]), train[1]).backward()
        optimizer.step()
    return model.eval()


@pytest.fixture(scope="module")
def early():
    torch.manual_seed(0)
    layers = [nn.Linear(6, 48), nn.ReLU(), nn.BatchNorm1d(48), nn.Linear(48, 8), nn.ReLU(), nn.Linear(8, 3)]
    return trained(nn.Sequential(*layers))


@pytest.fixture(scope="module")
def bare():
    torch.manual_seed(0)
    return trained(nn.Sequential(nn.Linear(6, 24), nn.Linear(24, 8), nn.ReLU(), nn.Linear(8, 3)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 16, batch_first=True), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.lstm(x.view(len(x), 2, 3))[0][:, -1])


@pytest.fixture(scope="module")
def recurrent():
    torch.manual_seed(0)
    return trained(Recurrent())


def collapse(model, steps=420, goal=None, training=QUICK, **settings):
    options = {"max_drop": 0.05} if goal is None else goal
    method = Collapse(**{"cycles": 1, "threshold": 1e-3, **settings})
    return sentei.shrink(model, TRAIN, VAL, method=method, steps=steps, training=training, progress=False, **options)


def accuracy(model):
    return float((model(VAL[0]).argmax(1) == VAL[1]).float().mean())


def actions(result):
    return [record.action for record in result.history]


def test_channels_die_and_the_score_holds(early):
    before = copy.deepcopy(early.state_dict())
    adapted = collapse(early)
    assert adapted.met and adapted.model[0].out_features <= 34 and actions(adapted)[0].startswith("adapt (relu)")
    assert accuracy(adapted.model) == pytest.approx(adapted.score) and adapted.score >= accuracy(early) - 0.05
    torch.testing.assert_close(early.state_dict(), before)


def test_restoring_gives_the_original_form_and_retrains_it(early):
    result = collapse(early, restore="always")
    assert actions(result)[1:] == ["restore the activations", "retrain"]
    assert [type(layer) for layer in result.model] == [type(layer) for layer in early]
    assert result.model[0].out_features <= 34 and accuracy(result.model) >= accuracy(early) - 0.05
    assert [(edit.kind, edit.kept) for edit in result.run.edits] == [("move", False)]


def test_the_best_rival_is_taken(bare):
    trainings = [Training("adam", 0.05, l2, distil=False) for l2 in (0.0, 0.05)]
    result = collapse(bare, 1100, insert=("hardsigmoid", "relu"), trainings=trainings, restore="never")
    rivals = result.history[:4]
    assert [record.action.split(",")[0] for record in rivals] == 2 * ["adapt (hardsigmoid)"] + 2 * ["adapt (relu)"]
    best = min((record for record in rivals if record.verdict == "passed"), key=lambda record: record.size.params)
    assert sum(p.numel() for p in result.model.parameters()) == best.size.params < rivals[0].size.params
    assert f"({list_edits(result.model)[0].new})" in best.action


def test_a_failure_is_followed_by_a_different_adaptation(bare, monkeypatch):
    monkeypatch.setattr("sentei.shrinking.collapse.ROUND_STEPS", 0)
    result = collapse(bare, 80, {"max_drop": 0.0, "baseline": 1.0}, cycles=2)
    assert actions(result) == [
        "adapt (relu), train with L2 0.04 and cut",
        "adapt (gelu), train with L2 0.04 and cut",
        "adapt (relu), train with L2 0.01 and cut",
    ]
    assert not result.met and not list_edits(result.model) and torch.equal(result.model(VAL[0]), bare(VAL[0]))


@pytest.mark.parametrize(("rule", "steps"), [({"stop_loss": 10.0}, 100), ({"stop_decrease": 10.0}, 200)])
def test_stopping_rules(bare, rule, steps):
    assert collapse(bare, **rule).history[0].steps == steps


def test_hard_gates_do_not_stay_when_the_cost_is_size(recurrent):
    model = copy.deepcopy(recurrent)
    for parameter in model.lstm.parameters():
        parameter.data[::16] = 0
    model.lstm.weight_hh_l0.data[:, 0] = model.head.weight.data[:, 0] = 0
    result = collapse(model, 40, {"keep": 0.95})
    assert "hard gates" in actions(result)[0]
    assert type(result.model.lstm) is nn.LSTM and result.model.lstm.hidden_size < 16


def test_without_steps_only_what_is_dead_already_goes(early):
    model = copy.deepcopy(early)
    model[0].weight.data[:10] = 0
    result = collapse(model, 0)
    assert result.model[0].out_features == 38 and not list_edits(result.model)
    torch.testing.assert_close(result.model(VAL[0]), model(VAL[0]), atol=1e-4, rtol=0)


def test_a_checkpoint_resumes_with_its_edits(early, tmp_path):
    goal = {"max_drop": 0.05, "checkpoint": tmp_path}
    first = collapse(early, goal=goal, restore="always")
    (tmp_path / "round-3.sentei").unlink()
    assert torch.equal(collapse(early, goal=goal, restore="always").model(VAL[0]), first.model(VAL[0]))
    with pytest.raises(SenteiError, match="another model, data or settings"):
        collapse(early, goal=goal, restore="never")


@pytest.mark.parametrize("settings", [{"edits": "swap"}, {"insert": "rilu"}, {"restore": True}, {"cycles": 0}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(SenteiError, match=r"must be|unknown activation"):
        Collapse(**settings)


def test_auto_keeps_an_insertion_that_wins_and_drops_one_that_does_not(bare, monkeypatch):
    monkeypatch.setattr("sentei.shrinking.edit_trials.SCORE_SHARE", 0.34)
    x = torch.randn(1500, 6, generator=torch.Generator().manual_seed(0))
    y = (x[:, 0] * x[:, 1] > 0).long()  # beyond any linear model
    torch.manual_seed(0)
    linear = trained(nn.Sequential(nn.Linear(6, 24), nn.Linear(24, 16), nn.Linear(16, 2)), (x, y))
    won = sentei.shrink(linear, (x[:1000], y[:1000]), (x[1000:], y[1000:]), keep=0.4, steps=300, progress=False)
    assert won.score > won.baseline + 0.1 and [str(edit) for edit in list_edits(won.model)] == ["insert relu after 0"]
    assert [edit.kept for edit in won.run.edits] == [True]

    lost = sentei.shrink(bare, TRAIN, VAL, keep=0.4, steps=300, progress=False)
    assert not list_edits(lost.model) and [edit.kept for edit in lost.run.edits] == [False]


@pytest.mark.parametrize(("method", "cost"), [("auto", "params"), ("reconstruct", "cortex-m4")])
def test_gates_are_left_alone_unless_auto_is_after_time(recurrent, method, cost):
    result = sentei.shrink(recurrent, TRAIN, VAL, keep=0.5, steps=20, method=method, cost=cost, progress=False)
    assert type(result.model.lstm) is nn.LSTM and not result.run.edits


def test_hard_gates_stay_where_only_they_are_quick_enough(recurrent):
    def shrunk(method, cycles):
        return sentei.shrink(
            recurrent, TRAIN, VAL, max_cost=cycles, cost="cortex-m4", steps=20, method=method, progress=False
        )

    least = shrunk("reconstruct", 1).run.after.cost  # of one smooth unit
    result = shrunk("auto", 0.98 * least)
    assert result.met and [edit.is_gates for edit in list_edits(result.model)] == [True]
