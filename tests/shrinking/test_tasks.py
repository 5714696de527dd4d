"""Any task and any form of data. Each score is compared with one that is computed here, or by scikit-learn."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from toy_tasks import accuracy, classifier, fit, mlp, parameters, points

import sentei


def shrunk(model, data, **options):
    result = sentei.shrink(model, data, data, **{"keep": 0.6, "steps": 8, **options})
    assert parameters(result.model) <= 0.6 * parameters(model) and 0 < result.run.steps <= 8
    result.model.requires_grad_(False)
    return result


class Streamed(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


FORMS = {
    "float64 arrays": lambda x, y: (x.double().numpy(), y.double().numpy()),
    "a column of int32 labels": lambda x, y: (x.numpy(), y.int().numpy()[:, None]),
    "one-hot labels": lambda x, y: (x, F.one_hot(y).float()),
    "lists": lambda x, y: (x, y.tolist()),
    "dataset": lambda x, y: TensorDataset(x, y),
    "iterable dataset": Streamed,
    "loader": lambda x, y: DataLoader(TensorDataset(x, y), 50, shuffle=True),
    "sorted loader": lambda x, y: DataLoader(TensorDataset(x[y.argsort()], y.sort().values), 20),
    "loader of dicts": lambda x, y: DataLoader([{"image": a, "label": b} for a, b in zip(x, y, strict=True)], 50),
    "list of samples": lambda x, y: list(zip(x, y.tolist(), strict=True)),
    "list of batches": lambda x, y: list(zip(x.split(50), y.split(50), strict=True)),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_data(form):
    model, _, val = classifier()
    result = shrunk(model, FORMS[form](*val))
    assert result.score == pytest.approx(accuracy(result.model, val)) and result.score > result.baseline - 0.05


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = classifier()[0]

    def forward(self, left, right):
        return {"features": left, "logits": self.body(torch.cat([left, right], 1))}


@pytest.mark.parametrize(
    "form",
    [
        lambda a, b, y: (a, b, y),
        lambda a, b, y: ((a, b), y),
        lambda a, b, y: ({"right": b, "left": a}, y),
        lambda a, b, y: {"left": a, "right": b, "labels": y},
        lambda a, b, y: DataLoader([((p, q), r) for p, q, r in zip(a, b, y, strict=True)], 100),
    ],
)
def test_several_inputs_and_outputs(form):
    x, y = points(300, 1)
    result = shrunk(Two(), form(x[:, :2], x[:, 2:], y))
    assert result.score == pytest.approx(accuracy(result.model.body, (x, y)))


@pytest.mark.parametrize("name", ["precision", "recall", "f1"])
@pytest.mark.parametrize("binary", [False, True])
def test_class_metrics_match_scikit_learn(name, binary):
    model, _, (x, y) = classifier()
    if binary:
        torch.manual_seed(0)
        y = (y == 0).long()
        model = fit(mlp(1).append(nn.Sigmoid()), (x,), y[:, None].float(), F.binary_cross_entropy, 10)
    result = shrunk(model, (x, y), metric=name)
    predicted = result.model(x)[:, 0] > 0.5 if binary else result.model(x).argmax(1)
    score = getattr(metrics, f"{name}_score")(y, predicted, average="binary" if binary else "macro")
    assert result.score == pytest.approx(score)


def test_the_interval_of_an_accuracy_is_the_binomial_one():
    model, _, val = classifier()
    result = shrunk(model, val)
    error = np.sqrt(result.score * (1 - result.score) / len(val[0]))
    assert result.interval[1] - result.score == pytest.approx(1.96 * error, rel=0.1)


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        (None, metrics.mean_squared_error),
        ("mae", metrics.mean_absolute_error),
        ("r2", lambda y, p: metrics.r2_score(y, p, multioutput="variance_weighted")),
    ],
)
def test_regression(name, reference):
    torch.manual_seed(0)
    x = torch.randn(300, 6)
    y = x[:, :2].abs() + torch.tensor([0.0, 3.0])
    result = shrunk(fit(mlp(2), (x,), y, F.mse_loss, 30), (x, y), metric=name, max_drop=0.5)
    assert result.score == pytest.approx(reference(y, result.model(x)), rel=1e-4)
    assert result.run.limit == pytest.approx(result.baseline - 0.5 if name == "r2" else 1.5 * result.baseline)


def test_without_labels_the_model_imitates_the_original():
    model, _, (x, _) = classifier()
    result = shrunk(model, x)
    expected = metrics.r2_score(model(x).detach(), result.model(x), multioutput="variance_weighted")
    assert result.baseline == 1 and result.score == pytest.approx(expected) and expected > 0.95


def test_unlabelled_training_data_with_labelled_validation_data():
    model, (x, _), val = classifier()
    result = sentei.shrink(model, x, val, keep=0.5, steps=8)
    assert result.score == pytest.approx(accuracy(result.model, val))


def test_the_users_metric_sees_all_the_samples_at_once():
    def auc(outputs, targets):
        return metrics.roc_auc_score(targets == 0, outputs[:, 0])

    model, _, (x, y) = classifier()
    result = shrunk(model, DataLoader(TensorDataset(x, y), 20), metric=(auc, "higher"), loss=nn.MultiMarginLoss())
    assert result.run.metric == "auc" and result.score == pytest.approx(auc(result.model(x), y))


def test_the_users_loss_is_the_metric_for_targets_of_their_own_form():
    def loss(outputs, targets):
        return (F.cross_entropy(outputs, targets["label"], reduction="none") * targets["weight"]).mean()

    model, _, (x, y) = classifier()
    targets = {"label": y, "weight": x[:, 0].abs()}
    result = shrunk(model, (x, targets), loss=loss)
    assert not result.run.higher_is_better and result.score == pytest.approx(loss(result.model(x), targets))


def test_labels_for_each_pixel():
    torch.manual_seed(0)
    x = torch.randn(40, 3, 3, 3)  # every axis could be the classes
    y = x.argmax(1)
    model = fit(
        nn.Sequential(nn.Conv2d(3, 16, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 3, 1)), (x,), y, steps=20
    )
    result = shrunk(model, (x, y))
    assert result.score == pytest.approx(accuracy(result.model, (x, y))) and result.score > 0.85


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(3, 12, batch_first=True), nn.Linear(12, 3)

    def forward(self, x):
        return self.head(self.gru(x)[0])


@pytest.mark.parametrize("padded", [False, True])
def test_labels_for_each_step_of_ragged_sequences(padded):
    def pad(samples):
        x, y = zip(*samples, strict=True)
        return nn.utils.rnn.pad_sequence(x, True), nn.utils.rnn.pad_sequence(y, True, -100)

    torch.manual_seed(0)
    x = [torch.randn(2 + i % 3, 3) for i in range(48)]
    y = [steps.argmax(1) for steps in x]
    result = shrunk(Tagger(), DataLoader(list(zip(x, y, strict=True)), 16, collate_fn=pad) if padded else (x, y))
    hits = torch.cat([result.model(a[None])[0].argmax(1) == b for a, b in zip(x, y, strict=True)])
    assert result.score == pytest.approx(hits.double().mean())


def test_a_huge_data_set_is_never_read_whole():
    class Huge(torch.utils.data.Dataset):
        reads = 0

        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            self.reads += 1
            return x[index % 512], y[index % 512]

    model, (x, y), val = classifier()
    data = Huge()
    assert sentei.shrink(model, data, val, keep=0.5, steps=5).met and data.reads < 30_000


def test_a_forward_that_writes_into_its_input_spoils_nothing():
    class Scaled(nn.Sequential):
        def forward(self, x):
            return super().forward(x.div_(2))

    model, _, (x, y) = classifier()
    batches = [(2 * x, y)]
    result = shrunk(Scaled(*model), batches)
    assert torch.equal(batches[0][0], 2 * x) and result.baseline == pytest.approx(accuracy(model, (x, y)))


def test_batches_of_one_sample_with_batch_norm():
    model, _, (x, y) = classifier()
    result = shrunk(model.insert(1, nn.BatchNorm1d(32)).eval(), DataLoader(TensorDataset(x[:65], y[:65]), 64))
    assert result.score > result.baseline - 0.1
