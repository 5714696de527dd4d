"""The samples that a cut model trains on, and the original's answers that go with them."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler
from toy_tasks import classifier, fit, mlp, points

import sentei
from sentei.shrinking.lessons import Lessons
from sentei.shrinking.problem import Problem


def drawn(model, data, steps=200, val=None):
    """The lessons, and the batches of so many steps."""
    options = {"cost": "params", "metric": None, "loss": None, "ignore": [], "precision": "float32", "seed": 0}
    lessons = Lessons(Problem(model, {"train": data, "val": val or data}, **options), steps)
    torch.manual_seed(0)
    return lessons, list(itertools.islice(lessons.batches(0, 1), steps))


def share_of_close_calls(model, x, batches):
    """Among the samples drawn, of those whose margin is below the median."""

    def margins(inputs):
        return -model(inputs).topk(2)[0].diff()

    return float((margins(torch.cat([batch.args[0] for batch in batches])) < margins(x).median()).float().mean())


FORMS = {
    "arrays": lambda x, y: (x, y),
    "dataset": TensorDataset,
    "loader": lambda x, y: DataLoader(TensorDataset(x, y), 50, shuffle=True),
    "loader with a worker": lambda x, y: DataLoader(TensorDataset(x, y), 50, num_workers=1),
}


@pytest.mark.parametrize("steps", [2, 60])  # fewer samples than the data has, and more
@pytest.mark.parametrize("form", FORMS)
def test_close_calls_are_drawn_most_with_their_own_labels_and_answers(form, steps):
    model, (x, y), _ = classifier()
    lessons, batches = drawn(model, FORMS[form](x, y), steps)
    assert 0.72 < share_of_close_calls(model, x, batches) < 0.95
    for batch in batches:
        assert batch.samples == (50 if "loader" in form else 64)
        assert torch.equal(batch.args[0], x[batch.rows]) and torch.equal(batch.targets, y[batch.rows])
        torch.testing.assert_close(lessons.taught(batch), model(batch.args[0]))


def test_a_rare_class_is_not_left_out_for_being_easy():
    model, (x, y), _ = classifier()
    margins = -model(x).topk(2)[0].diff()[:, 0]
    rare = torch.where(y == 0, margins, 0).topk(5)[1]
    rows = torch.cat([rare, (y != 0).nonzero()[:, 0]])
    labels = torch.cat([batch.targets for batch in drawn(model, (x[rows], y[rows]))[1]])
    assert (labels == 0).float().mean() > 5 / len(rows)


def test_data_that_the_original_has_memorised_is_drawn_evenly():
    x, _ = points(64, 0)
    torch.manual_seed(0)
    y = torch.randint(3, (64,))
    batches = drawn(fit(mlp(), (x,), y, steps=300), (x, y), 10, val=points(600, 1))[1]
    assert torch.cat([batch.rows for batch in batches]).bincount().tolist() == [10] * 64


def test_answers_are_right_for_samples_that_were_not_looked_at(monkeypatch):
    monkeypatch.setattr(Lessons, "_is_memorised", lambda *_: True)
    model, train, _ = classifier()
    lessons, (batch,) = drawn(model, train, 1)
    torch.testing.assert_close(lessons.taught(batch), model(batch.args[0]))


def test_a_model_that_needs_whole_batches_gets_only_those():
    class Fixed(nn.Sequential):
        def forward(self, x):
            return super().forward(x.view(48, 6))

    model, train, _ = classifier()
    loader = DataLoader(TensorDataset(*train), 48, shuffle=True, drop_last=True)
    assert sentei.shrink(Fixed(*model), loader, loader, keep=0.5, steps=10).met


def test_the_users_own_sampler_is_followed():
    model, (x, y), _ = classifier()
    loader = DataLoader(TensorDataset(x, y), 50, sampler=WeightedRandomSampler((y == 1).float(), len(y)))
    assert all((batch.targets == 1).all() for batch in drawn(model, loader, 20)[1])


def test_a_regression_draws_every_sample_equally():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(128, 4)
    lessons, batches = drawn(model, (x, torch.randn(128, 2)), 10)
    assert torch.cat([batch.rows for batch in batches]).bincount().tolist() == [5] * 128
    torch.testing.assert_close(lessons.taught(batches[0]), model(batches[0].args[0]))
