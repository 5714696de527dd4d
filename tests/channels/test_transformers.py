"""Tiny configurations of Hugging Face's models. benchmarks/prune_pretrained.py has the full-size ones."""

import pytest
import torch
import transformers
from cut_checks import assert_cuts_exactly, randomised


def images(batch, length):
    return (torch.randn(batch, 3, 16, 16),)


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1:, length // 2 :] = 0
    return torch.randint(50, (batch, length)), mask


def exact_widths(coupling):
    return sorted(len(group.units) for group in coupling.groups if group.units and not group.mixed)


def test_resnet():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=6, hidden_sizes=[16, 32], depths=[2, 1], layer_type="bottleneck")
    model = randomised(transformers.ResNetForImageClassification(config))
    coupling = assert_cuts_exactly(model, images(1, 0), images(3, 0), rounds=1)
    assert exact_widths(coupling) == [4, 4, 4, 4, 6, 8, 8, 16, 32]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_distilbert(attention):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "dim": 32, "n_heads": 4, "n_layers": 2, "hidden_dim": 48}
    config = transformers.DistilBertConfig(**sizes, initializer_range=0.3, attn_implementation=attention)
    model = randomised(transformers.DistilBertForMaskedLM(config))
    assert exact_widths(assert_cuts_exactly(model, text(1, 7), text(3, 9), rounds=1)) == [4, 4, 48, 48]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_vit(attention):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 48}
    config = transformers.ViTConfig(
        **sizes, image_size=16, patch_size=8, initializer_range=0.3, attn_implementation=attention
    )
    model = randomised(transformers.ViTForImageClassification(config))
    assert exact_widths(assert_cuts_exactly(model, images(1, 0), images(3, 0), rounds=1)) == [4, 4, 48, 48]
