import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from toy_tasks import accuracy, classifier, mlp, parameters, points, same_weights

import sentei
from sentei.shrinking import Training


def test_max_drop_gives_a_smaller_model_within_the_drop_and_reports_true_figures():
    model, train, val = classifier()
    before, test = copy.deepcopy(model), points(400, 2)
    result = sentei.shrink(model, train, val, max_drop=0.03, steps=300, test=test)
    assert result.met and type(result.model) is nn.Sequential and same_weights(model, before)
    assert parameters(result.model) == result.run.after.params < parameters(model) / 2.5
    assert result.baseline == pytest.approx(accuracy(model, val))
    assert result.score == pytest.approx(accuracy(result.model, val))
    assert result.test_score == pytest.approx(accuracy(result.model, test))
    chosen = result.history[result.run.chosen - 1]
    assert chosen.margin > 0 and result.score >= result.baseline - 0.03 + chosen.margin
    assert result.interval[0] < result.score < result.interval[1]
    assert sum(record.steps for record in result.history) == result.run.steps <= 300
    assert [width.after for width in result.run.widths] == [result.model[i].out_features for i in (0, 2, 4)]


def test_the_test_data_does_not_steer_the_search():
    model, train, val = classifier()
    runs = [sentei.shrink(model, train, val, keep=0.3, steps=20, test=test) for test in (None, points(50, 3))]
    assert same_weights(runs[0].model, runs[1].model)


def test_training_recovers_what_a_deep_cut_loses():
    model, train, val = classifier()
    cut, trained = (sentei.shrink(model, train, val, keep=0.15, steps=steps) for steps in (0, 150))
    assert cut.run.steps == 0 and trained.run.steps == 150
    assert 0.13 < parameters(trained.model) / parameters(model) <= 0.15
    assert trained.score > cut.score + 0.02


def test_the_score_wins_over_the_size():
    model, train, val = classifier()
    result = sentei.shrink(model, train, val, min_score=0.85, max_cost=20, steps=0)
    assert not result.met and "20" in result.reason
    assert 20 < parameters(result.model) < parameters(model) and accuracy(result.model, val) >= 0.85


def test_a_goal_that_cannot_be_met_gives_the_originals_equal():
    model, train, val = classifier()
    result = sentei.shrink(model, train, val, min_score=0.9999, steps=0)
    assert not result.met and "No smaller model met" in result.reason
    assert result.model is not model and same_weights(result.model, model)


def test_a_model_without_hidden_channels_says_so():
    _, train, val = classifier()
    result = sentei.shrink(nn.Linear(6, 3), train, val)
    assert not result.met and "No channel could be removed" in result.reason and result.run.steps == 0


@pytest.mark.parametrize("baseline", [0.5, "train", "model"])
def test_the_drop_is_measured_from_the_baseline(baseline):
    model, train, val = classifier()
    other = mlp().eval()
    given = other if baseline == "model" else baseline
    result = sentei.shrink(model, train, val, max_drop=0.1, keep=0.3, steps=24, baseline=given)
    if baseline == "train":
        assert result.run.steps > sum(record.steps for record in result.history)
    else:
        assert result.baseline == pytest.approx(accuracy(other, val) if baseline == "model" else 0.5)
    assert result.run.limit == pytest.approx(result.baseline - 0.1)


def test_ignored_layers_keep_their_shape_and_weights():
    model, train, val = classifier()
    result = sentei.shrink(model, train, val, keep=0.6, steps=10, ignore=[model[4]])
    assert same_weights(result.model[4], model[4]) and result.model[0].out_features < 32


def test_the_same_seed_gives_the_same_model_and_global_state_is_untouched():
    model, train, val = classifier()
    model.train()[0].weight.requires_grad_(False)
    generator = torch.Generator().manual_seed(5)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*train), 32, True, generator=generator)

    def state():
        flushing = float(torch.tensor(1e-30) * 1e-10) == 0
        generators = torch.get_rng_state().tolist(), generator.get_state().tolist(), np.random.get_state()[1].tolist()
        return generators, random.getstate(), torch.backends.cudnn.deterministic, torch.is_grad_enabled(), flushing

    with torch.no_grad():
        before = state()
        first, again, other = (sentei.shrink(model, loader, val, keep=0.4, steps=20, seed=s).model for s in (1, 1, 2))
        assert state() == before
    assert same_weights(first, again) and not same_weights(first, other)
    assert first.training and not first[0].weight.requires_grad and first[2].weight.requires_grad


def test_training_that_diverges_is_undone():
    model, train, val = classifier()
    cut = sentei.shrink(model, train, val, keep=0.4, steps=30, training=Training("sgd", rate=1e-30))
    wild = sentei.shrink(model, train, val, keep=0.4, steps=30, training=Training("sgd", rate=1e12))
    assert same_weights(wild.model, cut.model)


def test_a_few_nan_samples_are_skipped():
    model, (x, y), val = classifier()
    x[7] = torch.nan
    result = sentei.shrink(model, (x, y), val, keep=0.4, steps=40)
    assert all(p.isfinite().all() for p in result.model.parameters()) and result.score > result.baseline - 0.05


X, Y = points(64, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": (X[:0], Y[:0])}, "train is empty"),
        ({"val": []}, "val is empty"),
        ({"train": (batch for batch in [(X, Y)])}, "one-shot"),
        ({"train": (X, Y + 1)}, "label 3 is out of range"),
        ({"val": (X, Y - 1)}, "label -1 is out of range"),
        ({"train": (X, Y[:9])}, "number of samples"),
        ({"train": (X[:, :5], Y)}, r"fails on a batch.*5\]"),
        ({"train": (X, X)}, "pass loss="),
        ({"train": (X * torch.nan, Y)}, "NaN"),
        ({"train": "data.csv"}, "must be a DataLoader"),
        ({"train": [{"input": X, "answer": Y}]}, "answer"),
        ({"loss": lambda outputs, targets: outputs.sum() * torch.nan}, "loss is NaN"),
        ({"loss": lambda outputs, targets: 1.0}, "must return a tensor"),
        ({"loss": lambda outputs, targets: outputs.detach().sum()}, "gradient"),
        ({"metric": lambda outputs, targets: 1.0}, "direction"),
        ({"metric": "auc"}, "unknown metric"),
        ({"keep": 30}, "fraction"),
        ({"max_drop": 1}, "one point is"),
        ({"max_drop": 0.1, "min_score": 0.5}, "not both"),
        ({"steps": -1}, "whole number"),
        ({"cost": "joules"}, "unknown cost"),
        ({"method": "magic"}, "unknown method"),
        ({"ignore": ["fc"]}, "not a layer"),
    ],
)
def test_bad_input_gets_an_error_that_names_the_cause(options, message):
    with pytest.raises(sentei.SenteiError, match=message):
        sentei.shrink(classifier()[0], **{"train": (X, Y), "val": (X, Y), "steps": 5, **options})
