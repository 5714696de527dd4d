"""Loaded models against saved ones, and the errors for files and classes that do not fit."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import zoo
from dead_channels import with_dead_channels
from saved_model import Saved
from torch import nn
from torch.testing import assert_close

import sentei
from sentei import SenteiError
from sentei.adaptation import list_edits
from sentei.storage import container

FIXTURE = Path(__file__).with_name("model-v1.sentei")
X = torch.linspace(-4, 4, 20).reshape(2, 2, 5)
# What the model gave when the file was written, with its edits and with them undone.
ADAPTED = [[0.9467167, -1.4481772, -0.1663585], [0.9808856, -1.4383528, -0.1906800]]
RESTORED = [[1.1648601, -1.4222161, -0.3151080], [1.3892232, -1.5150170, -0.4889176]]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.sentei"


def python(code):
    tests = str(Path(__file__).parents[1])
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {tests!r}); {code}"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_version_1_file_still_opens():
    fresh = Saved()
    assert sentei.load(FIXTURE, fresh) is fresh
    assert_close(fresh(X), torch.tensor(ADAPTED))
    assert_close(sentei.restore(fresh)(X), torch.tensor(RESTORED))
    assert fresh.second.weight is fresh.first.weight and len(list_edits(fresh)) == 6


def test_it_opens_in_another_process(path):
    sentei.save(sentei.load(FIXTURE, Saved()), path)
    load = f"import sentei, torch, saved_model; m = sentei.load({str(path)!r}, saved_model.Saved())"
    assert_close(
        torch.tensor(json.loads(python(f"{load}; print(m(torch.tensor({X.tolist()})).tolist())"))),
        torch.tensor(ADAPTED),
    )


def test_the_container_needs_no_torch(path):
    container.write(path, "example", {"answer": 42}, {"scalar": np.float32(2), "turned": np.eye(2, 3, 1).T})
    code = f"import sentei; sentei.load; f = sentei.storage.container.read({str(path)!r}); t = f.tensors()"
    shown = python(f"{code}; print(f.body, t['scalar'].shape, t['turned'].tolist(), 'torch' in sys.modules)")
    assert shown.strip() == "{'answer': 42} () [[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]] False"


@pytest.mark.parametrize("name", zoo.ZOO)
def test_cut_and_adapted_models_come_back(name, path):
    model, inputs = with_dead_channels(name)
    saved = sentei.adapt(sentei.prune(model, inputs), inputs, last_hidden=True)
    sentei.save(saved, path)
    loaded, other = sentei.load(path, zoo.ZOO[name]()[0]), zoo.make_inputs(name, 2, 5)
    assert_close(loaded(*other), saved(*other), rtol=0, atol=0)
    assert_close(sentei.restore(loaded)(*other), model(*other), rtol=0, atol=1e-5)
    assert repr(loaded) == repr(saved)


def test_loading_over_an_earlier_load_leaves_nothing_of_it(path):
    plain = Saved().eval()
    sentei.save(plain, path)
    assert_close(sentei.load(path, sentei.load(FIXTURE, Saved()))(X), plain(X))


def test_types_modes_and_frozen_weights_are_kept(path):
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Dropout().eval()).to(torch.bfloat16, memory_format=torch.channels_last)
    model[0].bias.requires_grad_(False)
    sentei.save(torch.compile(model), path)
    loaded = sentei.load(path, nn.Sequential(nn.Conv2d(2, 3, 2), nn.Dropout()))
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert [m.training for m in loaded] == [True, False] and not loaded[0].bias.requires_grad


class Rewritten(Saved):
    def forward(self, x):
        return self.out(x)


def changed(**members):
    model = Saved()
    for name, member in members.items():
        setattr(model, name, member)
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Linear(2, 2), "has no module 'act'"),
        (lambda: changed(extra=nn.ReLU()), "saved model has no module 'extra'"),
        (lambda: changed(act=nn.Tanh()), "act is a Tanh, not a Sigmoid"),
        (lambda: changed(second=nn.Linear(4, 4)), "not tied"),
        (lambda: Saved(classes=5), "out has out_features=5, not 3"),
        (lambda: Saved(stride=2), "conv has stride"),
        (Rewritten, "forward is not the code that sentei changed"),
    ],
)
def test_a_class_that_does_not_fit_is_refused_and_left_alone(build, message):
    model = build()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(SenteiError, match=message):
        sentei.load(FIXTURE, model)
    assert_close(dict(model.state_dict()), before)


def test_every_truncation_is_refused(path):
    data = FIXTURE.read_bytes()
    for size in [*range(12), *range(12, len(data), 251), len(data) - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(SenteiError, match="truncated"):
            sentei.load(path, Saved())


def test_every_flipped_bit_in_the_tensors_or_the_description_is_refused(path):
    data = FIXTURE.read_bytes()
    for position in [*range(0, data.index(b"frozen"), 97), *range(len(data) - 1000, len(data), 97)]:
        path.write_bytes(data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :])
        with pytest.raises(SenteiError):
            sentei.load(path, Saved())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FIXTURE.read_bytes().replace(b'version\\":1', b'version\\":9'), "format version 9.*upgrade"),
        (FIXTURE.read_bytes() + b"more", "damaged"),
        (b"PK\x03\x04" + bytes(100), "not a .sentei file"),
        (safetensors.numpy.save({"weight": np.zeros(3)}), "sentei did not write it"),
        ((2**40).to_bytes(8, "little") + b"{}", "over the limit"),
    ],
    ids=["newer", "longer", "zip", "safetensors", "oversized"],
)
def test_other_files_are_refused_by_name(path, content, message):
    path.write_bytes(content)
    with pytest.raises(SenteiError, match=message):
        sentei.load(path, Saved())


def test_mistaken_calls_are_explained(path):
    for call, message in [
        (lambda: sentei.load(FIXTURE), "pass a fresh instance"),
        (lambda: sentei.load(FIXTURE, Saved), r"Saved\(\)"),
        (lambda: sentei.load(path, Saved()), "No such file"),
        (lambda: sentei.load(path.parent, Saved()), "not a regular file"),
        (lambda: sentei.save(Saved().state_dict(), path), "not OrderedDict"),
        (lambda: sentei.save(Saved(), path / "deeper"), "No such file"),
    ]:
        with pytest.raises(SenteiError, match=message):
            call()


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SenteiError, match="No space left"):
        sentei.save(Saved(), path)
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]


def test_saving_follows_links_and_keeps_permissions(path):
    path.touch(0o600)
    link = path.with_name("latest.sentei")
    link.symlink_to(path)
    sentei.save(sentei.load(FIXTURE, Saved()), link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert_close(sentei.load(path, Saved())(X), torch.tensor(ADAPTED))
