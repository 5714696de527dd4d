"""A net made from a CSV file keeps the names of its columns and classes, and other files are matched to them."""

import pickle
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import sentei
from sentei.cli import main
from sentei.cli.spreadsheet import Layout, read_sheet
from sentei.runtime import Names
from sentei.storage import container

TASK = """
import torch

def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
"""
NAMES = Names(("speed", "oil temp", "load"), ("new", "worn", 'very "worn"'), ("day", "fault"))
X = np.random.default_rng(0).normal(0, 8, (60, 3)).round(2)


def write(path, header, labels=None):
    cells = dict(zip(NAMES.columns, X.T, strict=True)) | {"day": ["Mon"] * len(X), "fault": labels or ["?"] * len(X)}
    columns = [cells.get(name.lower().replace("_", " "), X[:, 0]) for name in header.split(",")]
    Path(path).write_text("\n".join([header, *(",".join(map(str, row)) for row in zip(*columns, strict=True))]))


@pytest.fixture(scope="module")
def shrunk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    (folder / "machine.py").write_text(TASK)
    build = runpy.run_path(folder / "machine.py")["build"]
    labels = [NAMES.classes[i] for i in build()(torch.tensor(X).float()).argmax(1)]
    write(folder / "train.csv", "day,speed,oil temp,fault,load", labels)
    data = ["--data", f"{folder}/train.csv", "--label", "fault", "--drop", "day", "--classes", ",".join(NAMES.classes)]
    with pytest.raises(SystemExit) as end:
        main(["shrink", f"{folder}/machine.py:build", *data, "--keep", "0.6", "--steps", "0", "-o", str(folder)])
    assert not end.value.code
    return folder, sentei.load(folder / "model.sentei", build())(torch.tensor(X).float()).detach().numpy()


@pytest.fixture
def answer(cli, shrunk):
    """The smaller model's outputs in PyTorch. Its net is in the test's folder."""
    shutil.copy(shrunk[0] / "net.sentei", ".")
    return shrunk[1]


def outputs(outcome):
    (found,) = outcome.json.values()
    return found


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("speed,oil temp,load", ""),
        ("load,speed,oil temp", ""),
        ("fault,Oil_Temp,LOAD,day,speed", ""),
        ("load,id,speed,oil temp", "--drop id"),
        ("load,speed,oil temp", "--columns 1,2,3"),
        ("load,rpm,oil temp", "--columns rpm,3,load"),
    ],
)
def test_columns_in_any_order_give_the_models_answer(cli, answer, header, options):
    write("x.csv", header)
    np.testing.assert_allclose(outputs(cli(f"run net.sentei x.csv {options} --json")), answer, atol=1e-4)


@pytest.mark.parametrize(
    ("header", "options", "cause"),
    [
        ("speed,load", "", "lacks columns that the model takes: 'oil temp'"),
        ("speed,load,fault", "", "lacks columns that the model takes: 'oil temp'"),
        ("speed,oil temp,load,id", "", "does not take: 'id'"),
        ("rpm,oil temp,load", "", "lacks the model's columns 'speed', and has 'rpm'"),
        ("speed,oil temp,load,speed", "", "names repeat"),
        ("rpm,load,oil temp", "--columns 1,2,3", "'load' of x.csv in place 2"),
    ],
)
def test_other_columns_are_refused_by_name(cli, answer, header, options, cause):
    write("x.csv", header)
    assert cause in cli(f"run net.sentei x.csv {options}").error
    if not options:
        assert cause in cli("bench net.sentei --input x.csv").error


def test_a_file_with_no_header_goes_by_position_and_is_told_the_order(cli, answer):
    np.savetxt("x.csv", X, delimiter=",")
    outcome = cli("run net.sentei x.csv --json")
    np.testing.assert_allclose(outputs(outcome), answer, atol=1e-4)
    assert "'speed', 'oil temp', 'load'" in outcome.err


@pytest.mark.parametrize(("header", "columns"), [("t,T", ("T", "t")), ("700.5,420", ("420", "700.5"))])
def test_names_may_be_numbers_or_differ_only_in_case(tmp_path, header, columns):
    (tmp_path / "x.csv").write_text(f"{header}\n2,1\n")
    assert read_sheet(tmp_path / "x.csv", Layout(), Names(columns)).values.tolist() == [[1, 2]]


def test_argmax_gives_the_classes_names(cli, answer):
    write("x.csv", "load,speed,oil temp")
    assert outputs(cli("run net.sentei x.csv --argmax -o y.npy --json")) == [NAMES.classes[i] for i in answer.argmax(1)]
    np.testing.assert_array_equal(np.load("y.npy"), answer.argmax(1))


def test_names_survive_every_copy(cli, answer):
    write("x.csv", "load,speed,oil temp")
    for command in ("net.sentei --shape 4,3 -o a.sentei", "a.sentei -o b.onnx", "b.onnx -o c.sentei"):
        assert cli(f"export {command}").status == 0
    assert pickle.loads(pickle.dumps(sentei.load("c.sentei"))).names == NAMES
    np.testing.assert_allclose(outputs(cli("run b.onnx x.csv --json")), answer, atol=1e-4)
    assert cli("inspect net.sentei --json").json["columns"] == list(NAMES.columns)


def test_names_stay_comments_in_c(answer):
    net = sentei.load("net.sentei")
    net.names = Names(("a */ oops", "b\n#error\\", "??/"), NAMES.classes)
    net.export("firmware", "c")
    assert " * [1] worn\n" in Path("firmware/src/model.h").read_text()
    subprocess.run(["gcc", "-std=c99", "-Wall", "-Werror", "-fsyntax-only", "firmware/src/model.c"], check=True)


def test_damaged_names_are_refused(answer):
    file = container.read("net.sentei")
    container.write("net.sentei", "net", file.body | {"names": {"columns": "abc"}}, file.tensors())
    with pytest.raises(sentei.SenteiError, match=r"is damaged.*list of strings"):
        sentei.load("net.sentei")
