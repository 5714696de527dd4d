"""What `prune` removes, what it must leave, and how it meets unusual models and bad arguments."""

import dataclasses
import json
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cut_checks import Net, assert_same_outputs, assert_trains, count, random_choice, randomised
from dead_channels import with_dead_channels
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import sentei
from sentei.channels import cut, trace

X, OTHER = torch.linspace(-2, 2, 18).view(3, 6), (torch.linspace(-3, 3, 30).view(5, 6).sin(),)

pytestmark = pytest.mark.filterwarnings("error:dead channels stay")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@torch.no_grad()
def kill(layer, rows=slice(0, 4), bias=True):
    layer.weight[rows] = 0
    if bias and layer.bias is not None:
        layer.bias[rows] = 0
    return layer


def three_layers(function, **parts):
    """Four channels are dead in `a` and in `b`. `function` comes between them."""
    layers = {"a": kill(nn.Linear(6, 12)), "b": kill(nn.Linear(12, 10)), "z": nn.Linear(10, 4)}
    return Net(lambda m, x: m.z(m.b(function(m, m.a(x))).relu()), **layers, **parts).eval()


def reasons(model, example=X):
    return {group.name: group.pinned for group in sentei.inspect(model, example).groups}


def widths_when_pruned(model, example=X, other=OTHER, **options):
    pruned = sentei.prune(model, example, **options)
    assert_same_outputs(pruned, model, other)
    return pruned.a.out_features, pruned.b.out_features


def test_the_two_tests_for_dead():
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 4))
    with torch.no_grad():
        model[0].weight[0] = 1e-7
        model[0].weight[1] = 9e-7  # its norm is 2.2e-6
        model[0].weight[2] = 1e-6
    assert sentei.prune(model, X)[0].out_features == 7
    assert sentei.prune(model, X, norm="max")[0].out_features == 6
    assert sentei.prune(model, X, threshold=0)[0].out_features == 8


def test_a_larger_threshold_removes_weak_channels():
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))
    with torch.no_grad():
        model[0].weight[:3] *= 0.01
    pruned = sentei.prune(model, X, threshold=0.05)
    assert pruned[0].out_features == 5
    kill(model[0], slice(3), bias=False)
    assert_same_outputs(pruned, model, OTHER)


def test_a_channel_that_nothing_listens_to_goes():
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))
    with torch.no_grad():
        model[2].weight[:, 5:] = 0
    assert torch.equal(sentei.prune(model, X)[0].weight, model[0].weight[:5])


def test_a_channel_that_is_only_off_for_the_example_stays():
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 4))
    nn.init.constant_(model[0].bias, -100)
    assert count(sentei.prune(model, X)) == count(model)


def test_no_layer_is_emptied():
    model = nn.Sequential(kill(nn.Linear(6, 8), slice(8), bias=False), nn.Sigmoid(), kill(nn.Linear(8, 5)))
    pruned = sentei.prune(model, X)
    assert (pruned[0].out_features, pruned[2].out_features) == (1, 5)
    assert_same_outputs(pruned, model, OTHER)


@pytest.mark.parametrize(
    ("reader", "width"),
    [
        (lambda: nn.Conv1d(8, 4, 3), 4),
        (lambda: nn.Conv1d(8, 4, 3, padding=1, padding_mode="replicate"), 4),
        (lambda: nn.Sequential(nn.Conv1d(8, 4, 3, bias=False), nn.BatchNorm1d(4)), 4),
        (lambda: nn.Conv1d(8, 4, 3, padding=1), 8),
        (lambda: nn.Conv1d(8, 4, 3, bias=False), 8),
        (lambda: nn.ConvTranspose1d(8, 4, 3, stride=2), 8),
        (lambda: nn.Sequential(nn.AvgPool1d(3, 1, 1), nn.Conv1d(8, 4, 1)), 8),
    ],
)
def test_a_constant_is_folded_only_where_that_is_exact(reader, width):
    model = randomised(nn.Sequential(nn.Conv1d(3, 8, 1), nn.Sigmoid(), reader()))
    kill(model[0], bias=False)
    pruned = sentei.prune(model, torch.randn(1, 3, 3))
    assert pruned[0].out_channels == width
    assert_same_outputs(pruned, model, (torch.randn(2, 3, 9),))


def test_a_constant_that_grows_with_the_length_stays():
    for function in (lambda h: h.sum(1), lambda h: h.mean(1) * h.size(1), lambda h: h.cumsum(1)):
        model = Net(lambda m, x, f=function: m.z(f(m.a(x))), a=kill(nn.Linear(6, 8), bias=False), z=nn.Linear(8, 4))
        assert_same_outputs(sentei.prune(model, torch.randn(1, 1, 6)), model, (torch.randn(2, 5, 6),))


def test_a_constant_in_a_loop_of_one_step_stays():
    def loop(m, x):
        h = torch.zeros(len(x), 8)
        for step in x.unbind(1):
            h = torch.tanh(m.a(step) + m.u(h))
        return m.z(h)

    model = Net(loop, a=kill(nn.Linear(6, 8), bias=False), u=kill(nn.Linear(8, 8)), z=nn.Linear(8, 4))
    for length in (1, 2):
        assert_same_outputs(sentei.prune(model, torch.randn(2, length, 6)), model, (torch.randn(2, 5, 6),))


def test_a_layer_that_sees_two_constants_keeps_them():
    model = three_layers(lambda m, h: m.c(h.sigmoid()) + m.c(h.exp()), c=nn.Linear(12, 12))
    assert widths_when_pruned(model) == (12, 6)


def test_a_write_through_a_view_ends_a_constant():
    def overwrite(m, h):
        h[:, :4].add_(h[:, 4:8])
        return h

    assert widths_when_pruned(three_layers(overwrite))[1] == 6


def test_rms_norm_is_rescaled_and_layer_norm_keeps_its_zeros():
    assert widths_when_pruned(three_layers(lambda m, h: m.n(h), n=nn.RMSNorm(12, eps=0.1))) == (8, 6)
    assert widths_when_pruned(three_layers(lambda m, h: m.n(h), n=kill(nn.LayerNorm(12)))) == (12, 6)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, h: F.layer_norm(h, (12,)),
        lambda m, h: m.n(h),
        lambda m, h: (h - h.mean(1, keepdim=True)) * torch.rsqrt(h.var(1, keepdim=True, correction=0) + 1e-5),
    ],
)
def test_a_normalised_group_can_be_cut_on_request(function):
    parts = {"a": nn.Linear(6, 12), "n": nn.LayerNorm(12, elementwise_affine=False), "z": nn.Linear(12, 4)}
    model = Net(lambda m, x: m.z(function(m, m.a(x))), **parts)
    coupling = trace(model, X)
    assert coupling.groups[0].mixed
    keep = random_choice(coupling, np.random.default_rng(0), mixed=True)
    smaller = cut(model, coupling, keep).model
    hidden = model.a(*OTHER)[:, keep]
    normalised = F.layer_norm(hidden, hidden.shape[1:])
    torch.testing.assert_close(smaller(*OTHER), F.linear(normalised, model.z.weight[:, keep], model.z.bias))


def test_recurrent_layers_get_a_width_each():
    def last_states(m, x):
        h, _ = m.r(x)[1]
        return m.z(torch.cat([h[-2], h[-1]], 1))

    model = Net(last_states, r=nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True), z=nn.Linear(16, 4))
    dead = {"l0": 1, "l0_reverse": 2, "l1": 5, "l1_reverse": 3}
    with torch.no_grad():
        for name, parameter in model.r.named_parameters():
            parameter.unflatten(0, (4, 8))[:, : dead[name.split("_", 2)[2]]] = 0
    pruned = sentei.prune(model, torch.randn(3, 7, 6))
    assert [getattr(pruned.r, f"weight_hh_{name}").shape[1] for name in dead] == [7, 6, 3, 5]
    assert pruned.z.in_features == 8
    assert_same_outputs(pruned, model, (torch.randn(2, 4, 6),))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda m, h: torch.fft.fft(h).real, "no rule for fft_fft in Net.forward"),
        (lambda m, h: torch.from_numpy(h.detach().numpy()), "no rule for numpy"),
        (lambda m, h: h.softmax(1), "softmax in Net.forward runs across it"),
        (lambda m, h: h * torch.arange(12), "fixed length at mul"),
    ],
)
def test_what_has_no_rule_is_pinned_and_the_rest_is_cut(function, reason):
    model = three_layers(function)
    assert reason in reasons(model)["a"]
    assert widths_when_pruned(model) == (12, 6)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, h: h / math.sqrt(h.size(-1)),
        lambda m, h: h * (1 + 1e-9 * h.size(-1)) if m.training else h,  # too small to see, and only in training
        lambda m, h: h.relu() if h.size(-1) == 12 else h,
        lambda m, h: [h][h.size(-1) - 12],
        lambda m, h: h.view(h.numel() // 12, 12),  # no ratio corrects this for every batch size
    ],
)
def test_what_fails_the_check_is_pinned_and_the_rest_is_cut(function):
    model = three_layers(function)
    assert "fails the check" in reasons(model)["a"]
    with pytest.warns(UserWarning, match="dead channels stay.*'a'"):
        assert widths_when_pruned(model) == (12, 6)


def test_a_weight_that_is_computed_without_a_rule_is_listed():
    model = three_layers(lambda m, h: F.linear(h, m.w.matrix_exp()), w=torch.randn(12, 12) / 4)
    assert "cannot be cut" in reasons(model)["Net"]
    assert widths_when_pruned(model) == (12, 6)


def test_a_head_that_runs_only_in_training_is_cut_too():
    def forward(m, x):
        h = m.a(x).relu()
        return (m.z(h), m.aux(h.view(-1, 12))) if m.training else m.z(h)

    model = Net(forward, a=kill(nn.Linear(6, 12)), z=nn.Linear(12, 4), aux=nn.Linear(12, 3)).eval()
    pruned = sentei.prune(model, X)
    assert not pruned.training
    assert pruned.aux.in_features == 8
    assert_same_outputs(pruned.train(), model.train(), OTHER)


def test_a_layer_that_the_example_does_not_reach_keeps_its_inputs():
    model = three_layers(lambda m, h: m.c(h) if len(h) > 4 else h, c=nn.Linear(12, 12))
    assert "'c.weight' is not used" in reasons(model)["a"]
    assert widths_when_pruned(model) == (12, 6)


def test_a_model_that_needs_targets_in_training_is_cut():
    def forward(m, x, target=None):
        y = m.z(m.a(x))
        return F.mse_loss(y, target) if m.training else y

    pruned = sentei.prune(Net(forward, a=kill(nn.Linear(6, 12)), z=nn.Linear(12, 4)), X)
    assert pruned.a.out_features == 8
    assert_trains(pruned, (X, torch.zeros(3, 4)))


def test_randomness_in_eval_mode_does_not_fail_the_check():
    model = three_layers(lambda m, h: F.dropout(h, 0.5) * torch.randn_like(h))
    assert sentei.prune(model, X).a.out_features == 8


def test_state_that_the_model_keeps_between_calls():
    def delayed(m, h):
        before = m.last.clone()
        m.last.copy_(h.detach().mean(0))
        return before.expand_as(h)

    model = three_layers(delayed)
    model.register_buffer("last", torch.zeros(12))
    pruned = sentei.prune(model, X)
    assert not model.last.any()
    for _ in range(3):
        assert_same_outputs(pruned, model, OTHER)


@dataclasses.dataclass
class Answer:
    scores: torch.Tensor
    extras: dict


def test_keyword_and_nested_inputs_and_outputs():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.z = kill(nn.Linear(6, 12)), kill(nn.Linear(12, 10)), nn.Linear(10, 4)

        def forward(self, batch, *, gain=1.0):
            features = self.b(self.a(batch["pair"][0].mul_(gain) + batch["pair"][1]))
            return Answer(self.z(features), {"features": [features]})

    model, given = Model(), X.clone()
    for example in ({"batch": {"pair": (given, X)}, "gain": 2.0}, {"pair": (given, X)}, ({"pair": [given, X]},)):
        assert widths_when_pruned(model, example, ({"pair": OTHER * 2},)) == (8, 10)
    assert torch.equal(given, X)


def test_ignored_layers_keep_their_shapes():
    model = three_layers(lambda m, h: h)
    assert widths_when_pruned(model, ignore=["a"]) == (12, 6)
    assert widths_when_pruned(model, ignore=[model.z]) == (8, 10)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_copy_keeps_dtype_modes_and_frozen_weights(dtype):
    model = three_layers(lambda m, h: h.sigmoid()).to(dtype).train()
    model.b.eval().requires_grad_(False)
    with torch.inference_mode():
        pruned = sentei.prune(model, X.to(dtype))
    assert (pruned.a.out_features, pruned.a.weight.dtype) == (8, dtype)
    assert (pruned.a.training, pruned.b.training, pruned.b.weight.requires_grad) == (True, False, False)
    assert not {p.data_ptr() for p in pruned.parameters()} & {p.data_ptr() for p in model.parameters()}
    assert_trains(pruned, (X.to(dtype),))


def test_random_generators_are_left_as_found():
    def draw(prune):
        model = three_layers(lambda m, h: h)
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        prune and sentei.prune(model, X)
        return torch.rand(1).item(), random.random(), np.random.rand()

    assert draw(True) == draw(False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: sentei.prune(m, torch.zeros(3, 7)), "fails on the example inputs.*shapes"),
        (lambda m: sentei.prune(m.state_dict(), X), "expected a torch.nn.Module"),
        (lambda m: sentei.prune(m, X, threshold=-1), "threshold"),
        (lambda m: sentei.prune(m, X, threshold=math.nan), "threshold"),
        (lambda m: sentei.prune(m, X, norm="l1"), "norm"),
        (lambda m: sentei.prune(m, X, ignore=["q"]), "'q'"),
        (lambda m: sentei.prune(m, X * math.nan), "NaN"),
        (lambda m: sentei.prune(m, X[:0]), "no tensors"),
        (lambda m: sentei.prune(nn.LazyLinear(3), X), "not initialised"),
        (lambda m: sentei.prune(m.to("meta"), X), "meta"),
        (lambda m: cut(m, (c := trace(m, X)), ~c.everything()), "no units"),
        (lambda m: cut(m, trace(m, X), np.ones(3, bool)), "booleans"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(sentei.SenteiError, match=message):
        call(three_layers(lambda m, h: h))


@pytest.mark.parametrize("name", ["mobilenetv2", "grouped_conv", "unet", "attention_qkv", "gcn", "lstmcell_loop"])
def test_inspect_counts_what_torch_counts(name):
    def macs(model):
        with FlopCounterMode(display=False) as counter:
            model(*example)
        return counter.get_total_flops() // 2

    model, example = with_dead_channels(name)
    found, pruned = sentei.inspect(model, example), sentei.prune(model, example)
    assert (found.params, found.macs) == (count(model), macs(model))
    assert (found.params_when_pruned, found.macs_when_pruned) == (count(pruned), macs(pruned))


def test_a_group_of_one_channel_says_so():
    layers = {"a": nn.GRU(6, 1), "b": nn.LSTM(1, 1), "z": nn.Linear(1, 4)}
    found = reasons(Net(lambda m, x: m.z(m.b(m.a(x[None])[0])[0]), **layers))
    assert list(found.values()) == ["has only one channel", "has only one channel", "is an output of the model"]


def test_inspect_gives_a_table_and_plain_data():
    found = sentei.inspect(three_layers(lambda m, h: h), X)
    first = json.loads(json.dumps(found.to_dict()))["groups"][0]
    assert (first["name"], first["units"], first["dead"], first["params"]) == ("a", 12, 4, 12 * (6 + 1 + 10))
    rows = [line.split() for line in str(found).splitlines()]
    assert ["a", "12", "12", "4", "204", "576"] in rows
    assert " ".join(rows[-1]) == "z 4 - - - - pinned: is an output of the model"
