"""Work on a model that is not on the CPU: on CUDA where there is a GPU, and otherwise on a mock accelerator."""

import os
import subprocess
import sys

import pytest
import torch
import zoo
from dead_channels import PARAMS_WHEN_PRUNED, with_dead_channels
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toy_tasks import classifier, parameters, same_weights

import sentei

DEVICE, MODELS = torch.device("cuda", 0) if torch.cuda.is_available() else None, list(zoo.ZOO)
if "MOCK_ACCELERATOR" in os.environ:
    from accelerator import DEVICE

    MODELS = ["resnet_inplace", "tcn_weight_norm", "lstm_packed", "attention_qkv"]  # it is slow

on_device = pytest.mark.skipif(DEVICE is None, reason="runs on the mock accelerator, in a process of its own")


@pytest.mark.skipif(DEVICE is not None, reason="there is a device")
def test_this_file_passes_on_the_mock_accelerator():
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", __file__]
    done = subprocess.run(command, env=os.environ | {"MOCK_ACCELERATOR": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and " passed, 1 skipped" in done.stdout, done.stdout + done.stderr


def is_on_device(model):
    return all(tensor.device == DEVICE for tensor in model.state_dict().values())


@on_device
def test_the_device_refuses_what_belongs_on_the_cpu():
    x = torch.ones(3, device=DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        x @ torch.ones(3)
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()


@on_device
@pytest.mark.parametrize("name", MODELS)
def test_zoo_models_shrink_and_survive_saving(name, tmp_path):
    model = zoo.ZOO[name]()[0].eval().to(DEVICE)
    data = [tuple(x.to(DEVICE) for x in zoo.make_inputs(name, 8, 4)) for _ in range(2)]
    result = sentei.shrink(model, data, data, keep=0.8, steps=2)
    assert result.met and is_on_device(result.model) and parameters(result.model) <= 0.8 * parameters(model)
    sentei.save(result.model, tmp_path / "small.sentei")
    loaded = sentei.load(tmp_path / "small.sentei", zoo.ZOO[name]()[0].to(DEVICE))
    assert is_on_device(loaded) and same_weights(loaded, result.model)


@on_device
@pytest.mark.parametrize("name", MODELS)
def test_prune(name):
    model, inputs = with_dead_channels(name)
    model, inputs = model.to(DEVICE), tuple(x.to(DEVICE) for x in inputs)
    small = sentei.prune(model, inputs)
    assert is_on_device(small) and parameters(small) <= PARAMS_WHEN_PRUNED[name]
    torch.testing.assert_close(small(*inputs), model(*inputs), atol=2e-3, rtol=2e-3)  # cuDNN may use TF32


@on_device
@pytest.mark.parametrize(
    "options",
    [
        {"metric": "f1"},
        {"cost": "host", "precision": "int16"},
        {"cost": "cortex-m4", "precision": "int8"},
        {"method": "collapse", "baseline": "train"},
        {"metric": (lambda outputs, targets: (outputs.argmax(1) == targets).float().mean(), "higher")},
    ],
    ids=["f1", "host", "int8", "collapse", "own metric"],
)
def test_options_with_a_loader_that_stays_on_the_cpu(options):
    model, train, val = classifier()
    loader = DataLoader(TensorDataset(*train), 50, shuffle=True)
    result = sentei.shrink(model.to(DEVICE), loader, val, keep=0.99, steps=12, **options)
    assert is_on_device(result.model) and result.run.steps > 0 and result.score > result.baseline - 0.1


@on_device
def test_a_search_repeats_and_resumes(tmp_path):
    model, train, val = classifier()
    model = model.insert(2, nn.Dropout(0.1)).eval().to(DEVICE)
    state = torch.get_device_module(DEVICE).get_rng_state()
    search = {"max_drop": 0.1, "steps": 15}
    runs = [sentei.shrink(model, train, val, **search, checkpoint=folder) for folder in (None, tmp_path, tmp_path)]
    assert all(run.met and is_on_device(run.model) and same_weights(run.model, runs[0].model) for run in runs)
    assert torch.equal(state, torch.get_device_module(DEVICE).get_rng_state())
