"""`run`, `export`, `bench` and `inspect` on .onnx and .sentei files, against PyTorch and ONNX Runtime."""

import io
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import sentei
from sentei.cli import files

X = np.random.default_rng(0).standard_normal((5, 6, 3)).astype(np.float32)


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 7, batch_first=True), nn.Linear(7, 4)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class TimeFirst(Sequence):
    def forward(self, x):
        return super().forward(x.transpose(0, 1))


class Pair(nn.Module):
    def forward(self, a, b):
        return {"sum": a + b, "gap": a - b}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nets")
    torch.manual_seed(0)
    model, turned, x = Sequence(), TimeFirst(), torch.tensor(X)
    turned.load_state_dict(model.state_dict())
    net = sentei.compile(model, x[:1])
    sentei.save(net, folder / "net.sentei")
    sentei.save(model, folder / "model.sentei")
    net.export(folder / "net.onnx")
    sentei.compile(folder / "net.onnx", X[:1], dynamic={"x": []}).export(folder / "fixed.onnx")
    sentei.save(sentei.compile(turned, x.transpose(0, 1)), folder / "turned.sentei")
    sentei.compile(Pair(), (x[0], x[1])).export(folder / "pair.onnx")
    np.save(folder / "x.npy", X)
    np.savetxt(folder / "x.csv", X.reshape(5, -1), delimiter=",")
    np.savetxt(folder / "steps.csv", X[0], delimiter=",")
    return folder, model


@pytest.fixture
def answer(saved, tmp_path):
    """The model in PyTorch. Its files are in the test's folder."""
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    return lambda x: saved[1](torch.tensor(x)).detach().numpy()


def close(got, wanted):
    assert np.shape(got) == wanted.shape
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def printed(outcome):
    assert outcome.status == 0, outcome.err
    return np.loadtxt(io.StringIO(outcome.out), delimiter=",", ndmin=2)


@pytest.mark.parametrize(
    "command", ["net.sentei x.npy", "net.onnx x=x.npy", "net.onnx x.csv", "fixed.onnx x.csv", "turned.sentei x.csv"]
)
def test_run_prints_what_pytorch_computes(cli, answer, command):
    close(printed(cli(f"run {command}")), answer(X))


def test_run_writes_each_kind_of_file(cli, answer):
    for name in ("y.npy", "y.npz", "y.csv"):
        assert cli(f"run net.sentei x.npy -o {name}").out == ""
    close(np.load("y.npy"), answer(X))
    np.testing.assert_array_equal(np.load("y.npz")["output"], np.load("y.npy"))
    np.testing.assert_array_equal(np.loadtxt("y.csv", np.float32, delimiter=","), np.load("y.npy"))
    assert cli("run net.sentei x.npy --argmax --json").json == {"output": answer(X).argmax(1).tolist()}


def test_rows_may_be_the_steps_of_one_sequence(cli, answer):
    assert "--stream or --sample-shape 6,3" in cli("run net.sentei steps.csv").error
    close(printed(cli("run net.sentei steps.csv --sample-shape 6,3")), answer(X[:1]))
    so_far = np.concatenate([answer(X[:1, : t + 1]) for t in range(6)])
    close(printed(cli("run net.sentei steps.csv --stream")), so_far)


def test_several_inputs_go_by_name_or_position(cli, answer):
    np.save("a.npy", X[0]), np.save("b.npy", X[1]), np.savez("both.npz", b=X[1], a=X[0])
    for inputs in ("a.npy b.npy", "b=b.npy a=a.npy", "a=a.npy b.npy", "both.npz"):
        close(cli(f"run pair.onnx {inputs} --json").json["gap"], X[0] - X[1])
    assert "nothing was given for the input 'b'" in cli("run pair.onnx a.npy").error
    assert "must be an .npz" in cli("run pair.onnx both.npz -o y.npy").error


def test_json_stays_valid_with_nan(cli, answer):
    np.save("nan.npy", X[:1] * np.nan)
    assert cli("run net.sentei nan.npy --json").json == {"output": [[None] * 4]}


def test_files_run_without_torch_and_help_without_numpy(saved):
    script = """if True:
        import contextlib, sys
        from sentei.cli import main
        for command, absent in [("--help", "numpy"), ("run net.onnx x.csv", "torch"), ("bench net.sentei", "torch")]:
            try:
                main(command.split())
            except SystemExit as end:
                assert not end.code and absent not in sys.modules, command
    """
    subprocess.run([sys.executable, "-c", script], cwd=saved[0], check=True, capture_output=True)


@pytest.mark.parametrize("command", ["", "demo", "inspect", "shrink", "run", "export", "bench"])
def test_help_ends_with_examples(cli, command):
    assert f"Examples:\n  sentei {command}" in cli(f"{command} --help").out


def test_exported_onnx_runs_elsewhere(cli, answer):
    assert cli("export net.sentei -o out.onnx --json").json["files"] == ["out.onnx"]
    close(onnxruntime.InferenceSession("out.onnx").run(None, {"x": X})[0], answer(X))


@pytest.mark.parametrize("model", ["net.onnx", "net.sentei"])
def test_exported_c_has_the_shape_asked_for(cli, answer, model):
    assert cli(f"export {model} --format c --name kws --shape 2,4,3 -o c").status == 0
    Path("main.c").write_text(
        f"""#include <stdio.h>
        #include "kws.h"
        static kws_context context;
        int main(void) {{
            float x[] = {{{", ".join(map(str, X[:2, :4].ravel()))}}}, y[8];
            kws_run(&context, x, y);
            for (int i = 0; i < 8; i++) printf("%.9g ", y[i]);
        }}"""
    )
    subprocess.run(["gcc", "-Ic/src", "main.c", "c/src/kws.c", "-o", "main"], check=True)
    close(np.array(subprocess.check_output(["./main"]).split(), float), answer(X[:2, :4]).ravel())


def test_an_onnx_file_becomes_an_int8_net(cli, answer):
    assert cli("export net.onnx --precision int8 --calibration x.npy -o int8.sentei").status == 0
    net = sentei.load("int8.sentei")
    assert net.precision == "int8"
    np.testing.assert_allclose(net(X), answer(X), atol=0.02)
    assert list(cli("bench int8.sentei --json").json["seconds"]) == ["sentei"]


def test_fastmath_exports_as_a_header_that_compiles(cli):
    (header,) = cli("export fastmath -o include --json").json["files"]
    subprocess.run(["gcc", "-fsyntax-only", "-xc", header], check=True)


def test_bench_times_the_peers_on_the_same_input(cli, answer):
    found = cli("bench net.onnx --shape 2,9,3 --json").json
    assert found["inputs"] == {"x": [2, 9, 3]}
    assert found["seconds"].keys() >= {"sentei", "ONNX Runtime"} and found["difference"]["ONNX Runtime"] < 1e-5


def test_bench_on_a_core_reports_what_measure_does(cli, answer):
    measured = sentei.load("net.sentei").measure("cortex-m4", X[:1])
    np.save("one.npy", X[:1])
    out = cli("bench net.sentei --target cortex-m4 --input one.npy").out
    assert f"{measured.cycles:,}" in out and f"flash {measured.flash:,} B" in out


def test_inspect_counts_as_by_hand(cli, answer):
    found = cli("inspect net.onnx --shape 2,10,3 --json").json
    assert found["macs"] == 2 * (10 * 4 * 7 * (3 + 7) + 7 * 4)
    assert found["params"] == 4 * 7 * (3 + 7 + 1) + 7 * 4 + 4
    assert "[batch, length, 3]" in cli("inspect net.sentei").out


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run absent.onnx x.npy", "absent.onnx: No such file"),
        ("run net.onnx absent.npy", "absent.npy: No such file"),
        ("run x.npy net.onnx", "not an .onnx or .sentei file"),
        ("run model.sentei x.npy", "holds a PyTorch model, not a compiled net"),
        ("run net.onnx y=x.npy", "'y' is not one of the inputs"),
        ("run net.onnx x.npy x.npy", "2 inputs were given"),
        ("run net.onnx x.csv --drop 1", "17 input columns"),
        ("run net.onnx x.npy --drop 1", "options for CSV files"),
        ("run net.onnx x.npy -o x.npy", "would be overwritten"),
        ("run net.sentei x.npy --precision int16", "compiled already"),
        ("export net.onnx -o net.onnx", "would be overwritten"),
        ("export net.onnx -o c", "give them with --shape"),
        ("export net.onnx -o out.onnx --name kws", "are for --format c"),
        ("bench net.onnx --shape 1,6,4", "the model takes [batch, length, 3]"),
        ("bench net.onnx --shape 99999,99999,3", "over the limit"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(cli, answer, tmp_path, command, cause):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert cause in cli(command).error
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_bad_arrays_are_refused(cli, answer, monkeypatch):
    whole = Path("x.npy").read_bytes()
    Path("cut.npy").write_bytes(whole[:-4])
    Path("vast.npy").write_bytes(whole.replace(b"(5, 6, 3), }" + b" " * 12, b"(5000000000000, 6, 3), }"))
    Path("text.npy").write_text("1,2,3")
    Path("text.npz").write_text("1,2,3")
    np.save("objects.npy", np.array([{}]))
    causes = {"cut.npy": "truncated", "vast.npy": "truncated", "text.npy": "damaged", "text.npz": "damaged"}
    for name, cause in (causes | {"objects.npy": "only numbers"}).items():
        assert cause in cli(f"run net.sentei {name}").error
    with zipfile.ZipFile("packed.npz", "w") as archive:
        archive.writestr("x.npy", whole)
        archive.filelist[0].file_size = files.MOST_BYTES + 1
    assert "the limit is 8,192 MiB" in cli("run net.sentei packed.npz").error
