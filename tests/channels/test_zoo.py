"""Every model of the zoo, with half of its channels dead."""

import copy

import pytest
import torch
import zoo
from cut_checks import assert_same_outputs, assert_trains, count
from dead_channels import PARAMS_WHEN_PRUNED, with_dead_channels

import sentei
from sentei.channels.rules import rules_of

NEED_RULES = {"lenet_hardcoded", "lstm_h0_2layer", "attention_qkv"}  # these write a width as a number


@pytest.mark.filterwarnings("error:dead channels stay")
@pytest.mark.parametrize("name", zoo.ZOO)
def test_dead_channels_go(name):
    model, example = with_dead_channels(name)
    before = copy.deepcopy(model.state_dict())
    pruned = sentei.prune(model, example)
    assert count(pruned) <= PARAMS_WHEN_PRUNED[name]
    assert_same_outputs(pruned, model, zoo.make_inputs(name, 5, 9))
    assert isinstance(pruned, type(model))
    assert bool(rules_of(pruned)) == (name in NEED_RULES)
    assert_trains(pruned, example)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("error:dead channels stay")
@pytest.mark.parametrize("name", zoo.ZOO)
def test_constant_channels_are_folded_or_stay(name):
    model, _ = with_dead_channels(name, keep_bias=True)
    pruned = sentei.prune(model, zoo.make_inputs(name, 1, 1))  # one step of one sample makes everything look constant
    assert_same_outputs(pruned, model, zoo.make_inputs(name, 5, 9))
    if name in ("mlp_functional", "mlp_sigmoid", "lenet_hardcoded", "transformer_encoder", "dropout_training"):
        assert count(pruned) <= PARAMS_WHEN_PRUNED[name]
