import numpy as np
import pytest
import torch
import torch.nn.functional as F
import zoo
from torch import nn
from torch.utils._pytree import tree_leaves
from toy_tasks import parameters

import sentei
from sentei.shrinking.allocation import allocate
from sentei.shrinking.soap import Soap
from sentei.shrinking.taps import watching


@pytest.mark.parametrize("name", zoo.ZOO)
def test_every_zoo_model_shrinks_and_survives_saving(name, tmp_path):
    model = zoo.ZOO[name]()[0].eval()
    data = [zoo.make_inputs(name, 8, 4) for _ in range(2)]
    result = sentei.shrink(model, data, data, keep=0.8, steps=2)
    assert result.met and isinstance(result.model, type(model)) and result.run.steps == 2
    assert parameters(result.model) <= 0.8 * parameters(model)
    sentei.save(result.model, tmp_path / "small.sentei")
    loaded = sentei.load(tmp_path / "small.sentei", zoo.ZOO[name]()[0]).eval()
    torch.testing.assert_close(loaded(*data[0]), result.model(*data[0]))


@pytest.mark.parametrize("name", zoo.ZOO)
def test_watching_changes_no_output_and_shows_true_products(name):
    model, inputs = zoo.ZOO[name]()
    products = []
    with torch.no_grad():
        expected = model.eval()(*inputs)
        with watching(model, 3, lambda product: products.append((product, product.inputs().clone()))):
            torch.testing.assert_close(tree_leaves(model(*inputs)), tree_leaves(expected))
        for product, x in products:
            bias = product.bias and model.get_parameter(product.bias)
            torch.testing.assert_close(F.linear(x, product.weight.flatten(1), bias), product.outputs(product.output))
    assert products


class Last(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 8, batch_first=True), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


@pytest.mark.parametrize(
    ("build", "shape", "keep"),
    [
        (lambda: nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2)), (5,), 0.52),
        (lambda: nn.Sequential(nn.Conv1d(3, 8, 3), nn.ReLU(), nn.Conv1d(8, 2, 3, 2, 2, 2)), (3, 9), 0.51),
        (Last, (5, 3), 0.36),
        (lambda: nn.Sequential(nn.Conv1d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 310, 2)), (3, 312), 0.51),
    ],
)
def test_units_that_repeat_others_go_without_loss_or_training(build, shape, keep):
    torch.manual_seed(0)
    model = build().eval()
    with torch.no_grad():
        for tensor in next(model.children()).parameters():
            units = tensor.view(len(tensor) // 8, 8, -1)
            units[:, 4:] = units[:, :4]
    x, fresh = torch.randn(400, *shape), torch.randn(50, *shape)
    small = sentei.shrink(model, x, x, keep=keep, steps=0).model
    assert (small(fresh) - model(fresh)).abs().max() < 0.02 * model(fresh).std()


def test_allocation_prefers_cheap_losses_and_fills_whole_vectors():
    losses = [np.full(31, 1.0), np.full(31, 10.0)]
    assert allocate(np.array([32, 32]), losses, lambda widths: widths.sum(1), 50).tolist() == [18, 32]
    assert allocate(np.array([32, 32]), losses, lambda widths: np.ceil(widths / 8).sum(1), 6).tolist() == [16, 32]
    assert allocate(np.array([32, 32]), losses, lambda widths: widths.sum(1), 0).tolist() == [1, 1]


@pytest.mark.parametrize(("affordable", "kept"), [(48, 48), (49, 48), (50, 48), (55, 55), (56, 56)])
def test_allocation_leaves_out_a_vector_that_would_be_nearly_empty(affordable, kept):
    def cost(widths):  # as of a recurrent product
        return (np.ceil(widths / 8) * widths).sum(1)

    assert allocate(np.array([96]), [np.ones(95)], cost, cost(np.array([[affordable]]))[0]).tolist() == [kept]


def test_soap_beats_adam_on_a_badly_conditioned_problem():
    def final_loss(make_step, rate):
        torch.manual_seed(0)
        x = torch.randn(256, 12) * torch.logspace(0, -1.3, 12) @ torch.linalg.qr(torch.randn(12, 12))[0]
        y, weight = x @ torch.randn(12, 5), torch.zeros(5, 12, requires_grad=True)
        step = make_step(weight)
        for number in range(100):
            weight.grad = None
            F.mse_loss(x @ weight.T, y).backward()
            step(rate * (1 - number / 100))
        return F.mse_loss(x @ weight.T, y)

    def adam(weight):
        optimizer = torch.optim.Adam([weight], betas=(0.85, 0.95))
        return lambda rate: (optimizer.param_groups[0].update(lr=rate), optimizer.step())

    def soap(weight):
        optimizer = Soap([weight], (0.85, 0.95))
        return lambda rate: optimizer.step([rate])

    ours, theirs = (min(final_loss(step, rate) for rate in (0.1, 0.3, 1)) for step in (soap, adam))
    assert ours < theirs / 3
