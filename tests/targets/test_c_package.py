"""The exported folder, used as a firmware engineer would use it."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from c_code import CLANG, STRICT, gcc, run_exported, run_program
from graphs import N, T, assert_close, build, cell, conv, dense, f, inputs_for, relu, w
from torch import nn
from torch_models import Model

import sentei
from sentei.graph import ops
from sentei.graph.evaluate import evaluate
from sentei.graph.ir import Graph
from sentei.targets.c import write_package


def graph_of(function, *shapes, dtype=np.float32, layer=""):
    graph = Graph(example={"N": 1, "T": 6})
    with graph.within(layer):
        graph.outputs = {"y": function(*(graph.input(f"x{i}", dtype, shape) for i, shape in enumerate(shapes)))}
    return graph


def small(layer=""):
    return graph_of(lambda x: f("tanh", dense(x, 3)), (N, 5), layer=layer)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def residual(m, x):
    x = m.stem(x)
    return m.head(torch.relu(x + m.block(x)).mean((2, 3)))


def torch_case(name):
    torch.manual_seed(0)
    if name == "mlp":
        return nn.Sequential(nn.Linear(37, 43), nn.ReLU(), nn.Linear(43, 21), nn.Tanh(), nn.Linear(21, 10)), (1, 37)
    if name == "lstm":
        parts = {"lstm": nn.LSTM(7, 19, 2, batch_first=True), "head": nn.Linear(19, 10)}
        return Model(lambda m, x: m.head(m.lstm(x)[0][:, -1]), **parts), (1, 9, 7)
    stem = nn.Sequential(nn.Conv2d(3, 7, 3, padding=1), nn.BatchNorm2d(7), nn.ReLU(), nn.MaxPool2d(2))
    block = nn.Sequential(nn.Conv2d(7, 5, 3, padding=1), nn.ReLU(), nn.Conv2d(5, 7, 3, padding=1))
    return Model(residual, stem=stem, block=block, head=nn.Linear(7, 10)), (1, 3, 10, 10)


@pytest.mark.parametrize("name", ["mlp", "cnn", "lstm"])
def test_matches_pytorch_at_ofast(name, tmp_path):
    model, shape = torch_case(name)
    x = torch.randn(shape)
    sentei.compile(model.eval(), (x,)).export(tmp_path, format="c", name="model", target="cortex-m4")
    expected = [model(x).detach().numpy()]
    body = "static model_context ctx; model_run(&ctx, in0, out0);"
    assert_close(run_program(tmp_path, body, [x.numpy()], expected, flags=["-Ofast"]), expected)


def test_special_functions_survive_ofast(tmp_path):
    graph = build("unary")
    inputs = [x * 5 for x in inputs_for(graph, **graph.example)]
    expected = evaluate(graph, inputs)
    assert_close(run_exported(graph, tmp_path, inputs, expected, flags=["-Ofast", "-march=native"]), expected, 1e-6)


def test_square_root_is_correctly_rounded_without_libm(tmp_path):
    x = np.random.default_rng(0).integers(0, 0x7F800000, 4000, np.int32).view(np.float32)
    x[:6] = [0, 1e-45, 1, 4, np.inf, -1]
    graph = graph_of(lambda x: f("sqrt", x), x.shape)
    np.testing.assert_array_equal(run_exported(graph, tmp_path, [x], [x])[0], evaluate(graph, [x])[0])


def test_integers_wrap_without_undefined_behaviour(tmp_path):
    x = np.array([-(2**63), 2**63 - 1, -1, 0, 3 << 40])
    graph = graph_of(
        lambda x: f("abs", -x * x + x) / x + ops.cast(ops.cast(x, np.int16) * 300, np.int64), (5,), dtype=x.dtype
    )
    np.testing.assert_array_equal(run_exported(graph, tmp_path, [x], [x])[0], evaluate(graph, [x])[0])


def test_weights_are_printed_exactly(tmp_path):
    weights = np.random.default_rng(0).integers(-(2**31), 2**31, 999).astype(np.int32).view(np.float32)
    weights = np.where(np.isnan(weights), -np.inf, weights)
    graph, ones = graph_of(lambda x: x * weights, weights.shape), np.ones_like(weights)
    assert run_exported(graph, tmp_path, [ones], [ones])[0].tobytes() == weights.tobytes()


STREAMS = {
    "lstm": lambda x: dense(ops.recurrent(x, cell("lstm", 5, 9))[0], 3),
    "causal": lambda x: ops.transpose(relu(conv(ops.pad(ops.transpose(x, (1, 2, 0)), [(2, 0)]), 3, 3)), (2, 0, 1)),
    "learnt_start": lambda x: ops.recurrent(x, cell("gru", 5, 3), x.graph.constant(w(1, 3)))[0],
}


@pytest.mark.parametrize("name", STREAMS)
def test_steps_equal_the_whole_sequence(name, tmp_path):
    graph = graph_of(STREAMS[name], (T, N, 5))
    write_package(graph, tmp_path, name="model", target="cortex-m4")
    inputs = inputs_for(graph, **graph.example)
    expected = evaluate(graph, inputs) * 2
    body = """
        model_context *ctx = malloc(sizeof *ctx);
        for (int pass = 0; pass < 2; pass++) {
            model_reset(ctx);
            for (int t = 0; t < 6; t++) {
                model_step(ctx, in0 + t * MODEL_STEP_INPUT_SIZE, out0 + t * MODEL_STEP_OUTPUT_SIZE);
                model_run(ctx, in0, out1); /* does not disturb the stream */
            }
        }
        free(ctx);
    """
    assert_close(run_program(tmp_path, body, inputs, expected), expected)


def test_a_model_that_looks_ahead_has_no_step(tmp_path):
    write_package(graph_of(lambda x: ops.recurrent(x, cell("gru", 5, 3), reverse=True)[0], (T, N, 5)), tmp_path)
    header = (tmp_path / "src/model.h").read_text()
    assert "void model_run(" in header and "void model_step(" not in header


def test_a_bad_token_sets_the_status(tmp_path):
    table = w(9, 4)
    graph = graph_of(lambda x: ops.gather(x.graph.constant(table), x, 0), (2,), dtype=np.int64)
    write_package(graph, tmp_path)
    body = """
        model_context ctx;
        model_run(&ctx, in0, out0); out1[0] = ctx.status;
        model_run(&ctx, in1, out0); out1[1] = ctx.status;
    """
    rows, status = run_program(
        tmp_path, body, [np.array([1, 2**40]), np.array([8, 0])], [table[:2], np.zeros(2, np.int32)]
    )
    assert status.tolist() == [1, 0] and np.array_equal(rows, table[[8, 0]])
    assert "1: an index is out of range" in (tmp_path / "src/model.h").read_text()


def test_two_models_link_into_one_program(tmp_path):
    graphs = {"first": small(), "second": graph_of(lambda x: f("tanh", dense(x, 4)), (N, 5))}
    for name, graph in graphs.items():
        write_package(graph, tmp_path, name=name)
    inputs = inputs_for(graphs["first"], N=1)
    expected = [evaluate(graph, inputs)[0] for graph in graphs.values()]
    body = "first_context a; second_context b; first_run(&a, in0, out0); second_run(&b, in0, out1);"
    assert_close(run_program(tmp_path, body, inputs, expected, names=graphs), expected)


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_cmake_builds_the_self_test(tmp_path):
    write_package(small(), tmp_path, name="kws")
    for command in (["cmake", "-B", "out"], ["cmake", "--build", "out"], ["out/kws_example"]):
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout == "self-test passed\n"


def test_the_self_test_notices_a_damaged_weight(tmp_path):
    write_package(small(), tmp_path, name="kws")
    sources = [tmp_path / name for name in ("src/kws.c", "src/kws.test.c", "examples/kws_main.c")]
    for code in (0, 1):
        gcc(*STRICT, "-I", tmp_path / "src", *sources, "-o", tmp_path / "main")
        assert subprocess.run([tmp_path / "main"], capture_output=True).returncode == code
        sources[0].write_text(re.sub(r"(weight\[15\].*\n +)[^,]+", r"\g<1>9.0f", sources[0].read_text()))


@pytest.mark.parametrize("name", ["unary", "gru_ragged", "gather"])
def test_clang_builds_it_for_arm_with_no_library_and_no_variables(name, tmp_path):
    from elftools.elf.elffile import ELFFile

    write_package(build(name), tmp_path, target="cortex-m4")
    flags = ["-target", "thumb-freestanding-eabihf", "-mcpu=cortex_m4+vfp4d16sp", "-O2", "-ffast-math"]
    placement = '-DMODEL_WEIGHTS=__attribute__((section(".far")))'
    gcc(*STRICT, *flags, placement, "-c", tmp_path / "src/model.c", "-o", tmp_path / "model.o", command=CLANG)
    with open(tmp_path / "model.o", "rb") as file:
        elf = ELFFile(file)
        sections = [section.name for section in elf.iter_sections() if section["sh_size"]]
        symbols = elf.get_section_by_name(".symtab").iter_symbols()
        needed = [x.name for x in symbols if x["st_shndx"] == "SHN_UNDEF" and x.name]
    assert not [section for section in sections if section.startswith((".data", ".bss"))]
    assert (".far" in sections) == (name != "unary")
    assert all(re.fullmatch("__aeabi_(mem|f2l|l2f|unwind).*", symbol) for symbol in needed), needed


def test_the_arduino_example_is_valid_cpp(tmp_path):
    write_package(small(), tmp_path, name="kws")
    (tmp_path / "board.h").write_text("""
        static struct { void begin(long) {} bool operator!() { return false; }
            template <class T> void print(T) {} template <class T> void println(T) {} } Serial;
        static unsigned long micros() { return 0; }
        static void delay(long) {}
    """)
    sketch = ["-include", tmp_path / "board.h", "-x", "c++", tmp_path / "examples/kws/kws.ino"]
    gcc("-Wall", "-Werror", "-fsyntax-only", "-I", tmp_path / "src", *sketch)


@pytest.mark.parametrize("layer", ["*/ #error", "a\n#error", "/*/ ??/\n\\", "*\\\n/ #error", "層.0 \u202e\0", "run"])
def test_layer_names_stay_in_their_comments(layer, tmp_path):
    graph = graph_of(lambda x: ops.check(dense(x, 3), f("less", ops.narrow(x, 1, 0, 3), 9), "big"), (N, 5), layer=layer)
    graph.inputs = {layer: graph.inputs["x0"]}
    write_package(graph, tmp_path, name="linear")
    gcc(*STRICT, "-fsyntax-only", tmp_path / "src/linear.c")


@pytest.mark.parametrize("name", ["", "2fast", "my-model", "_x", "../up", "né", "a\n", "math", None])
def test_bad_names_are_refused(name, tmp_path):
    with pytest.raises(sentei.SenteiError, match="the name"):
        write_package(small(), tmp_path, name=name)
    assert not contents(tmp_path)


def test_other_refusals(tmp_path):
    with pytest.raises(sentei.SenteiError, match="target must be one of"):
        write_package(small(), tmp_path, target="cortex-m3")
    unsized = small()
    unsized.example = {}
    with pytest.raises(sentei.SenteiError, match="N may vary"):
        write_package(unsized, tmp_path)
    with pytest.raises(sentei.UnsupportedError, match="256 MiB"):
        write_package(graph_of(relu, (1 << 27,)), tmp_path)
    (tmp_path / "file").write_text("mine")
    with pytest.raises(sentei.SenteiError, match="cannot export"):
        write_package(small(), tmp_path / "file")


@pytest.mark.parametrize("file", ["CMakeLists.txt", "src/model.c"])
@pytest.mark.parametrize("exported_before", [False, True])
def test_the_users_files_are_never_overwritten(file, exported_before, tmp_path):
    if exported_before:
        write_package(small(), tmp_path)
    (tmp_path / "src").mkdir(exist_ok=True)
    (tmp_path / file).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(sentei.SenteiError, match=re.escape(file)):
        write_package(build("mlp"), tmp_path)
    assert contents(tmp_path) == before


def test_an_export_replaces_its_own_files(tmp_path):
    write_package(build("mlp"), tmp_path / "old")
    source = tmp_path / "old/src/model.c"
    source.write_bytes(source.read_bytes().replace(b"\n", b"\r\n"))
    for folder in ("old", "new"):
        write_package(small(), tmp_path / folder)
    assert contents(tmp_path / "old") == contents(tmp_path / "new")


def test_another_process_writes_the_same_bytes(tmp_path):
    write_package(build("lstm_last"), tmp_path / "here", target="cortex-m4")
    script = f"""
import sys; sys.path[:0] = {sys.path}
from graphs import build
from sentei.targets.c import write_package
write_package(build("lstm_last"), sys.argv[1], target="cortex-m4")"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "there"], check=True)
    assert contents(tmp_path / "here") == contents(tmp_path / "there")


def test_equal_layers_are_printed_once(tmp_path):
    write_package(graph_of(lambda x: relu(dense(relu(dense(x, 5)), 5)), (N, 5)), tmp_path)
    code = (tmp_path / "src/model.c").read_text()
    assert (code.count("\nLAYER "), code.count("\n    linear_0(")) == (1, 2)
