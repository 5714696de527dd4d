"""`shrink`, `inspect` and `demo`: what they write and print is checked against PyTorch."""

import json
import os
import runpy
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import sentei
from sentei.cli.commands import demo
from sentei.cli.datasets import DataFiles
from sentei.cli.spreadsheet import Layout

TASK = """
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(4, 32), nn.Linear(32, 3)

    def forward(self, x):
        return self.head(self.hidden(x).relu())

class Spectral(Net):
    def forward(self, x):
        return torch.special.bessel_j0(super().forward(x))

def build():
    print("a line from the user's own code")
    model, data = Net(), np.load("data.npz")
    model.load_state_dict(torch.load("weights.pt"))
    x, y = torch.tensor(data["x"]), torch.tensor(data["y"])
    return model, (x[:300], y[:300]), DataLoader(TensorDataset(x[300:], y[300:]), 50)

def with_settings():
    return dict(zip(("model", "train", "val"), build()), metric="f1", max_drop=0.5)

def interrupted():
    calls = iter(range(100))

    def loss(outputs, targets):
        if outputs.requires_grad and next(calls, None) == 50:
            raise KeyboardInterrupt
        return nn.functional.cross_entropy(outputs, targets)

    return dict(zip(("model", "train", "val"), build()), loss=loss)

def broken():
    return 1 / 0

def misspelt():
    return {"model": Net(), "training_data": None}
"""


@pytest.fixture
def task(cli):
    """A model that is always right, since it made the labels."""
    Path("task.py").write_text(TASK)
    torch.manual_seed(0)
    model, x = runpy.run_path("task.py")["Net"](), 4 * torch.randn(500, 4)
    y = model(x).argmax(1)
    torch.save(model.state_dict(), "weights.pt")
    np.savez("data.npz", x=x, y=y)
    np.savetxt("data.csv", np.c_[y, x], delimiter=";", header="kind;a;b;c;d", comments="")
    return model, x, y


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_shrink_writes_what_it_reports(cli, task):
    model, x, y = task
    found = cli("shrink task.py:build --keep 0.5 --steps 20 -o out --json").json
    assert sorted(contents("out")) == ["model.sentei", "net.sentei", "report.html"]
    small = sentei.load("out/model.sentei", type(model)())
    assert sum(p.numel() for p in small.parameters()) == found["after"]["params"] <= found["before"]["params"] / 2
    assert (small(x[300:]).argmax(1) == y[300:]).double().mean() == pytest.approx(found["score"]["value"])
    net = sentei.load("out/net.sentei")
    np.testing.assert_allclose(net(x), small(x).detach(), atol=1e-4)
    assert list(net.graph.example.values()) == [1]  # C is exported for one sample, not for the loader's batch


def test_the_command_line_overrides_the_functions_goal(cli, task):
    found = cli("shrink task.py:with_settings --keep 0.5 --steps 0 -o out --json").json
    assert (found["metric"], found["goal"]["keep"], found["goal"]["max_drop"]) == ("f1", 0.5, None)


def test_an_int8_net_is_the_one_that_was_scored_and_measured(cli, task):
    _, x, y = task
    found = cli("shrink task.py:build --keep 0.5 --steps 0 --precision int8 --target cortex-m4 -o out --json").json
    net = sentei.load("out/net.sentei")
    assert (net(x[300:]).argmax(1) == y[300:].numpy()).mean() == pytest.approx(found["score"]["value"])
    flash = next(figure for figure in found["figures"] if figure["label"] == "cortex-m4 flash")
    assert flash["after"] == net.measure("cortex-m4", x[300:301]).flash


def test_every_form_of_data_and_weights_gives_one_model(cli, task):
    model, x, y = task
    np.save("x.npy", x), np.save("y.npy", y)
    safetensors.torch.save_model(model, "weights.safetensors")
    torch.save({"epoch": 3, "state_dict": torch.nn.DataParallel(model).state_dict()}, "checkpoint.pt")
    forms = [
        "--weights weights.pt --data data.npz",
        "--weights weights.safetensors --data x.npy --labels y.npy",
        "--weights checkpoint.pt --data data.csv --label kind",
    ]
    for i, form in enumerate(forms):
        assert cli(f"shrink task.py:Net {form} --keep 0.5 --steps 0 -o out{i} --json").json["baseline"]["value"] == 1
    assert len({contents(f"out{i}")["model.sentei"] for i in range(3)}) == 1


def test_a_validation_file_is_matched_by_column_name(tmp_path):
    (tmp_path / "train.csv").write_text("a,b,y\n1,2,0\n")
    (tmp_path / "val.csv").write_text("y,B,a\n1,4,3\n")
    parts, _ = DataFiles(tmp_path / "train.csv", None, tmp_path / "val.csv", None, Layout(label=("y",))).read(0, False)
    assert [array.tolist() for array in parts["val"]] == [[[3, 4]], [1]]


def test_held_out_samples_keep_their_labels_and_are_not_trained_on(tmp_path):
    np.savez(tmp_path / "d.npz", X_train=np.arange(50), y_train=np.arange(50) + 100, X_test=[7], y_test=[107])
    parts, _ = DataFiles(tmp_path / "d.npz", None, None, None, Layout()).read(0, False)
    assert sorted([*parts["train"][0], *parts["val"][0]]) == list(range(50)) and len(parts["val"][0]) == 10
    assert all((x + 100 == y).all() for x, y in parts.values()) and len(parts) == 3


def test_a_missed_goal_has_its_own_status(cli, task):
    outcome = cli("shrink task.py:build --max-cost 1 --steps 0 -o out")
    assert outcome.status == 3 and "Goal not met" in outcome.out and "report.html" in contents("out")


def test_an_interrupted_run_does_not_replace_an_earlier_one(cli, task):
    Path("out").mkdir()
    Path("out/model.sentei").write_text("earlier")
    assert cli("shrink task.py:interrupted --keep 0.5 --steps 200 -o out").status == 3
    assert Path("out/model.sentei").read_text() == "earlier" and len(contents("out/unfinished")) == 3


def test_a_model_that_cannot_be_compiled_is_still_written(cli, task):
    outcome = cli("shrink task.py:Spectral --weights weights.pt --data data.npz --keep 0.5 --steps 0 -o out")
    assert outcome.status == 3 and "could not be compiled" in outcome.err and "bessel_j0" in outcome.err
    assert sorted(contents("out")) == ["model.sentei", "report.html"]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("task.py", "as in task.py:build"),
        ("net.onnx", "needs the model's PyTorch code"),
        ("absent.py:build", "no file absent.py"),
        ("task.py:absent", "defines no 'absent'"),
        ("task.py:broken", f"task.py, line {TASK.splitlines().index('    return 1 / 0') + 1}: ZeroDivisionError"),
        ("task.py:misspelt", "'training_data', which is not an argument"),
        ("task.py:build --data data.npz", "data of its own"),
        ("task.py:build --keep 2", "keep is the fraction"),
        ("task.py:Net --data data.npz", "untrained"),
        ("task.py:Net --weights weights.pt", "no train and val data"),
        ("task.py:Net --weights weights.pt --data data.csv", "the model fails on a batch"),
        ("task.py:Net --weights trap.pt --data data.npz", "runs no pickled code"),
        ("task.py:Net --weights cut.pt --data data.npz", "damaged"),
        ("task.py:Net --weights part.pt --data data.npz", "it lacks ['hidden.weight'"),
        ("task.py:Net --weights out/model.sentei --data data.npz", "would be overwritten"),
    ],
)
def test_a_failed_shrink_leaves_earlier_output_whole(cli, task, command, cause):
    torch.save(Trap(), "trap.pt")
    torch.save({"head.bias": torch.zeros(3)}, "part.pt")
    Path("cut.pt").write_bytes(Path("weights.pt").read_bytes()[:900])
    Path("out").mkdir()
    Path("out/model.sentei").write_text("earlier")
    assert cause in cli(f"shrink {command} -o out").error
    assert contents("out") == {"model.sentei": b"earlier"} and not Path("sprung").exists()


def test_inspect_lists_layers_and_groups(cli, task):
    for arguments in ("task.py:build", "task.py:Net --shape 1,4"):
        found = cli(f"inspect {arguments} --json").json
        assert [(x["name"], x["shape"], x["params"]) for x in found["layers"]] == [
            ("hidden", [1, 32], 4 * 32 + 32),
            ("head", [1, 3], 32 * 3 + 3),
        ]
        assert [(group["name"], bool(group["pinned"])) for group in found["groups"]] == [
            ("hidden", False),
            ("head", True),
        ]
    assert "is an output of the model" in cli("inspect task.py:build").out
    assert "the model fails on torch.float32 [1, 5]" in cli("inspect task.py:Net --shape 1,5").error


def test_the_demo_shrinks_threefold_and_reports_a_true_test_score(cli):
    found = cli("demo --out out --json").json
    assert found["met"] and found["before"]["params"] >= 3 * found["after"]["params"]
    torch.manual_seed(0)
    x, y = demo._digits()[2]
    right = (sentei.load("out/net.sentei")(x).argmax(1) == y.numpy()).mean()
    assert right == pytest.approx(found["test_score"]["value"]) and right > 0.96
    assert "digits" in json.loads(Path("out/firmware/.sentei-export.json").read_text())["models"]
