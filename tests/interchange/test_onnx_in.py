"""ONNX files against ONNX Runtime: free sizes, shape arithmetic, control flow and every recurrent option."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
import zoo
from graphs import assert_close
from onnx_files import random_inputs, run_onnxruntime, save

import sentei
from sentei.graph.evaluate import evaluate
from sentei.interchange.onnx_in import read_onnx

# Each is the body of a graph from x [N, T, 6] to y, which may use NUMBERS.
NUMBERS = {f"i{n}".replace("-", "m"): np.array([n]) for n in (-2, -1, 0, 1, 2, 3, 6)}
NUMBERS |= {"zero": np.array(0), "one": np.array(1), "end": np.array([2**63 - 1]), "half": np.float32(0.5)}
NUMBERS |= {"table": (50, 6), "k": (4, 1, 3, 2), "kt": (1, 2, 3, 3), "b": (4,), "b6": (6,), "w": (4, 6)}
SIZES = "s = Shape(x)  n = Gather(s, i0)  t = Gather(s, i1)  ts = Gather(s, one)  image = Unsqueeze(x, i1)\n"
BODIES = {
    "heads": "to = Concat<axis=0>(n, t, i2, im1)  y = Reshape(x, to)",
    "merged_rows": """r = Mul(n, t)  to = Concat<axis=0>(r, i6)  f = Reshape(x, to)
        y = Gemm<transB=1, alpha=2.0>(f, w, b)""",
    "positions": "p = Slice(table, i0, t, i0)  y = Add(x, p)",
    "range": "r = Range(zero, ts, one)  p = Gather(table, r)  y = Add(x, p)",
    "last_step": "at = Sub(ts, one)  y = Gather<axis=1>(x, at)",
    "first_half": "h = Div(t, i2)  y = Slice(x, i0, h, i1)",
    "float_half": "f = Cast<to=1>(t)  g = Mul(f, half)  c = Ceil(g)  h = Cast<to=7>(c)  y = Slice(x, h, end, i1)",
    "at_most_six": "y = Slice(x, i0, i6, i1)",
    "to_a_billion": "far = Constant<value_ints=[1000000000]>()  y = Slice(x, i1, far, i1)",
    "backwards": "far = Neg(end)  y = Slice(x, im1, far, i1, im2)",
    "size_as_data": "f = Cast<to=1>(t)  r = Sqrt(f)  y = Div(x, r)",
    "shape_as_output": "c = Size(x)  d = Mul(s, c)  y = Cast<to=1>(d)",
    "expand_as_torch_writes_it": """want = Concat<axis=0>(n, im1, i6)  keep = Equal(want, im1)
        to = Where(keep, i1, want)  y = Expand(b6, to)""",
    "zeros": "to = Concat<axis=0>(n, i1, i6)  z = ConstantOfShape(to)  y = Concat<axis=1>(z, x)",
    "pad_to_a_multiple": """r = Mod(t, i3)  more = Sub(i3, r)  p = Concat<axis=0>(i0, i0, i0, i0, more, i0)
        y = Pad(x, p)""",
    "reflect_and_crop": 'p = Concat<axis=0>(i0, i2, im1, i0, i1, i2)  y = Pad<mode="reflect">(x, p)',
    "causal_mask": """xt = Transpose<perm=[0, 2, 1]>(x)  a = MatMul(x, xt)  m = Trilu<upper=0>(a)  y = Softmax(m)""",
    "tile": "by = Concat<axis=0>(i1, i2, n)  y = Tile(x, by)",
    "same_conv": 'y = Conv<auto_pad="SAME_LOWER", strides=[2, 1]>(image, k, b)',
    "conv_transpose": "y = ConvTranspose<strides=[2, 3], pads=[1, 0, 0, 2], output_padding=[1, 0]>(image, kt)",
    "same_conv_transpose": 'y = ConvTranspose<strides=[2, 2], auto_pad="SAME_UPPER">(image, kt)',
    "ceil_pool": "y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(image)",
    "resize_by_scale": 'c = Constant<value_floats=[1.0, 1.0, 1.5, 2.0]>()  y = Resize<mode="linear">(image, , c)',
    "resize_to_size": """u = Mul(t, i2)  to = Concat<axis=0>(n, i1, u, i3)
        y = Resize<mode="cubic", coordinate_transformation_mode="align_corners">(image, , , to)""",
    "stft": "to = Concat<axis=0>(n, im1, i1)  wave = Reshape(x, to)  hop = Add(one, one)  y = STFT(wave, hop, b6)",
    "unsort": """v, at = TopK<axis=1>(x, t)  y = ScatterElements<axis=1>(x, at, x)""",
    "sequence": "parts = SplitToSequence<axis=2, keepdims=0>(x)  p = SequenceAt(parts, one)  y = Relu(p)",
    "grown_sequence": """e = SequenceEmpty()  l = SequenceInsert(e, x)  m = SequenceConstruct(x, x)
        c = SequenceLength(m)  at = Sub(c, one)  g = Neg(x)  both = SequenceInsert(l, g, at)
        y = ConcatFromSequence<axis=1, new_axis=1>(both)""",
    "quantised": "sc = Mul(half, half)  q = QuantizeLinear(x, sc)  r = Transpose(q)  y = DequantizeLinear(r, sc)",
    "if_on_rank": """r = Size(s)  c = Less(r, one)  y = If(c) <then_branch = a () => (p) { p = Det(x) },
        else_branch = b () => (q) { q = Neg(x) }>""",
    "loop": """count = Add(one, one)  y = Loop(count, , x) <body = step (int64 i, bool go, float[N, T, 6] v) =>
        (bool on, float[N, T, 6] u) { on = Identity(go)  f = Cast<to=1>(i)  m = Mul(v, b6)  u = Add(m, f) }>""",
}
UNRUNNABLE_BRANCH = ("Det(x)", "Abs(x)")  # ONNX Runtime checks the branch that is not taken


@pytest.mark.parametrize("name", BODIES)
def test_free_sizes_stay_free(name, tmp_path):
    text = f"(float[N, T, 6] x) => (y) {{ {SIZES} {BODIES[name]} }}"
    net = sentei.compile(save(tmp_path, text, NUMBERS))
    path = save(tmp_path, text.replace(*UNRUNNABLE_BRANCH), NUMBERS)
    for sizes in ({"N": 1, "T": 4}, {"N": 3, "T": 9}):
        inputs = random_inputs(net.graph, **sizes)
        assert_close([net(*inputs)], run_onnxruntime(path, inputs))


def test_shape_arithmetic_leaves_no_nodes(tmp_path):
    graph = read_onnx(save(tmp_path, f"(float[N, T, 6] x) => (y) {{ {SIZES} {BODIES['merged_rows']} }}", NUMBERS))
    assert [node.op for node in graph.nodes] == ["input", "reshape", "linear"]


@pytest.mark.parametrize("opset", [9, 11])
def test_older_operator_sets(opset, tmp_path):
    clip = "Clip<min=-0.5>(p)" if opset == 9 else "Clip(p, , half)"
    text = f"""(float[N, 4, 6] x) => (y, z) {{ u = Unsqueeze<axes=[0]>(x)  p, q = Split<axis=3, split=[2, 4]>(u)
        c = {clip}  y = Softmax<axis=2>(c)  z = ReduceSum<axes=[0, 2], keepdims=0>(q) }}"""
    path = save(tmp_path, text, {"half": np.float32(0.5)}, opset)
    graph = read_onnx(path)
    inputs = random_inputs(graph, N=3)
    assert_close(evaluate(graph, inputs), run_onnxruntime(path, inputs))


def test_local_functions_pass_their_attributes(tmp_path):
    text = """(float[N, 3] x) => (y) { h = local.Leak<slope=0.3>(x)  y = local.Leak<slope=2.0>(h) }
        <domain: "local", opset_import: ["": 17]> Leak<slope>(a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
    assert sentei.compile(save(tmp_path, text))(np.float32([[-1, 0, 2]])).tolist() == [[pytest.approx(-0.6), 0, 2]]


ACTIVATIONS = {
    "LSTM": '["HardSigmoid", "Softsign", "ScaledTanh", "Sigmoid", "Elu", "LeakyRelu"]',
    "GRU": '["HardSigmoid", "ScaledTanh", "Sigmoid", "Elu"]',
    "RNN": '["HardSigmoid", "ScaledTanh"]',
}
RECURRENT = [
    *((op, "", "") for op in ACTIVATIONS),
    *((op, 'direction="reverse", clip=0.4', "B, lengths, h") for op in ACTIVATIONS),
    *(
        (
            op,
            f'direction="bidirectional", activations={names}, activation_alpha=[0.3, 0.7], activation_beta=[0.4, 1.5]',
            "B",
        )
        for op, names in ACTIVATIONS.items()
        if op == "RNN"
    ),
    (
        "LSTM",
        f'direction="bidirectional", activations={ACTIVATIONS["LSTM"]}, activation_alpha=[0.3, 0.7, 0.8, 0.2], '
        "activation_beta=[0.4, 1.5]",
        "B, , h",
    ),
    (
        "GRU",
        f'direction="bidirectional", activations={ACTIVATIONS["GRU"]}, activation_alpha=[0.3, 0.7, 0.8], '
        "activation_beta=[0.4, 1.5]",
        "B, , h",
    ),
    ("LSTM", 'direction="bidirectional", clip=0.7', "B, lengths, h, c, P"),
    ("LSTM", "input_forget=1", "B, , , c, P"),
    ("GRU", 'direction="bidirectional", linear_before_reset=1', "B, lengths, h"),
]


def recurrent_file(folder, op, attributes, optional, layout=0):
    count, rows = 2 if "bidirectional" in attributes else 1, 7 * {"LSTM": 4, "GRU": 3, "RNN": 1}[op]
    weights = {"W": (count, rows, 5), "R": (count, rows, 7), "B": (count, 2 * rows), "P": (count, 21)}
    state = f"float[N, {count}, 7]" if layout else f"float[{count}, N, 7]"
    inputs = f"float[{'N, T' if layout else 'T, N'}, 5] x, {state} h, {state} c, int32[N] lengths"
    outputs = "y, yh, yc" if op == "LSTM" else "y, yh"
    attributes = ", ".join(filter(None, [f"hidden_size=7, layout={layout}", attributes]))
    operands = ", ".join(filter(None, ["x, W, R", optional]))
    return save(folder, f"({inputs}) => ({outputs}) {{ {outputs} = {op}<{attributes}>({operands}) }}", weights)


@pytest.mark.parametrize(("op", "attributes", "optional"), RECURRENT)
def test_recurrent_options(op, attributes, optional, tmp_path):
    path = recurrent_file(tmp_path, op, attributes, optional)
    net = sentei.compile(path)
    inputs = [*random_inputs(net.graph, T=6, N=3)[:3], np.int32([6, 1, 4])]
    expected = run_onnxruntime(path, inputs)
    assert_close(net(*inputs), expected)

    # ONNX Runtime lacks layout=1, which is the same with the batch first.
    batch_first = read_onnx(recurrent_file(tmp_path, op, attributes, optional, layout=1))
    outputs = evaluate(batch_first, [*(x.swapaxes(0, 1) for x in inputs[:3]), inputs[3]])
    assert_close(outputs, [np.moveaxis(y, -2, 0) for y in expected])


SWITCH = """(float[N, T] x, int64 rate) => (y) { %s
    y = If(c) <then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Abs(x) }> }"""


def test_if_on_a_fixed_input(tmp_path):
    path = save(tmp_path, SWITCH % "c = Equal(rate, high)", {"high": 16000})
    x = np.float32([[1, -2]])
    assert sentei.compile(path, constants={"rate": 16000})(x).tolist() == [[-1, 2]]
    assert sentei.compile(path, (x, 8000), constants={"rate": 8000})(x).tolist() == [[1, 2]]
    with pytest.raises(sentei.UnsupportedError, match=r"If with a condition .* constants=\{'rate': ...\}"):
        read_onnx(path)


def test_if_on_a_size_follows_the_example_and_refuses_the_other_path(tmp_path):
    path = save(tmp_path, SWITCH % "s = Shape<start=1>(x)  c = Less(s, limit)", {"limit": [4]})
    short, long = np.ones((1, 2), np.float32), np.ones((2, 5), np.float32)
    net = sentei.compile(path, short, constants={"rate": 0})
    assert net(long[:, :3]).sum() == -6
    assert sentei.compile(path, {"x": long}, constants={"rate": 0})(long).sum() == 10
    with pytest.raises(sentei.SenteiError, match=r"T = 5.*path depends on a size"):
        net(long)
    with pytest.raises(sentei.SenteiError, match="give example_inputs"):
        read_onnx(path, constants={"rate": 0})


def shapes_of(graph):
    return [[str(size) for size in x.shape] for x in graph.inputs.values()]


def test_free_axes(tmp_path):
    path = save(tmp_path, "(float[?, 1, ?] a, float[?, 1, 3] b) => (y, z) { y = Add(a, b)  z = Neg(a) }")
    a = np.zeros((2, 1, 3), np.float32)
    assert shapes_of(read_onnx(path)) == [["a_0", "1", "3"]] * 2
    assert (
        shapes_of(read_onnx(path, (a, a), {"a": {1: "time steps"}, 1: {-2: "time steps"}}))
        == [["2", "time_steps", "3"]] * 2
    )
    for dynamic, problem in [
        ({"c": [0]}, "inputs are 'a', 'b'"),
        ({0: [3]}, "has 3 axes"),
        ({0: [1]}, "example_inputs"),
    ]:
        with pytest.raises(sentei.SenteiError, match=problem):
            read_onnx(path, dynamic=dynamic)


def test_a_free_size_broadcasts_where_the_example_shows_it(tmp_path):
    path = save(tmp_path, "(float[N, T] x, float[M, T] mask) => (y) { y = Mul(x, mask) }")
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    np.testing.assert_array_equal(sentei.compile(path, (x[:2], x[:1]))(x, x[2:]), x * x[2:])
    with pytest.raises(sentei.SenteiError, match="mask"):
        sentei.compile(path)(x, x[2:])


def test_a_file_streams_even_if_it_spells_out_whole_lengths(tmp_path):
    text = """(float[T, N, 5] x) => (y) { t = Shape<end=1>(x)  n = Shape<start=1, end=2>(x)  each = Expand(t, n)
        lengths = Cast<to=6>(each)  y = GRU<hidden_size=2>(x, w, r, , lengths) }"""
    path = save(tmp_path, text, {"w": (1, 6, 5), "r": (1, 6, 2)})
    net = sentei.compile(path)
    (x,), stream = random_inputs(net.graph, T=4, N=3), net.stream()
    assert_close([np.stack([stream.step(step) for step in x])], run_onnxruntime(path, [x]))


def test_unsigned_pixels(tmp_path):
    net = sentei.compile(save(tmp_path, "(uint8[N, 2] x) => (y) { t = Transpose(x)  y = Cast<to=1>(t) }"))
    assert net(np.uint8([[0, 255]])).tolist() == [[0], [255]]
    with pytest.raises(sentei.UnsupportedError, match="Add with arithmetic on uint8"):
        read_onnx(save(tmp_path, "(uint8[N, 2] x) => (y) { t = Add(x, x)  y = Cast<to=1>(t) }"))


@pytest.mark.parametrize(
    ("file", "rate"), [("silero_vad", 16000), ("silero_vad", 8000), ("silero_vad_16k_op15", 16000)]
)
def test_silero_as_shipped(file, rate):
    package = find_spec("silero_vad") or pytest.skip("silero-vad is not installed")
    path = Path(package.origin).parent / "data" / f"{file}.onnx"
    net = sentei.compile(path, constants={"sr": rate})
    chunk = np.random.default_rng(0).standard_normal((2, 576 * rate // 16000), np.float32) / 10
    state = net(chunk, np.zeros((2, 2, 128), np.float32))[1]
    for got, expected in zip(net(chunk, state), run_onnxruntime(path, [chunk, state, np.array(rate)]), strict=True):
        np.testing.assert_allclose(got, expected, atol=2e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", zoo.ZOO)
def test_the_zoo_as_pytorch_exports_it(name, tmp_path):
    model, inputs = zoo.ZOO[name]()
    path, axes = tmp_path / "model.onnx", {f"x{i}": free for i, free in enumerate(zoo.DYN[name])}
    torch.onnx.export(model.eval(), inputs, path, input_names=list(axes), dynamic_axes=axes, dynamo=False)
    arrays = [x.numpy() for x in zoo.make_inputs(name, 2, 7)]
    assert_close(evaluate(read_onnx(path), arrays), run_onnxruntime(path, arrays))


def test_neither_torch_nor_onnx_is_imported_and_onnx_still_works_afterwards(tmp_path):
    path = save(tmp_path, "(float[N] x) => (y) { y = Neg(x) }")
    program = f"""if True:
        import sys, numpy, sentei
        assert sentei.compile({str(path)!r})(numpy.ones(1, "f")) == -1
        assert not {{"torch", "onnx", "ml_dtypes"}} & set(sys.modules)
        import onnx
        assert isinstance(onnx.load({str(path)!r}).graph, onnx.GraphProto)
        assert sentei.compile({str(path)!r})(numpy.ones(1, "f")) == -1"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_node_tests_of_onnx():
    script = Path(__file__).parents[2] / "scripts" / "onnx_node_tests.py"
    result = subprocess.run([sys.executable, script, "--reference"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    complete = next(line for line in result.stdout.splitlines() if line.startswith("Every test passes"))
    assert all(f" {name} (" in complete for name in ("Conv", "Gemm", "GRU", "LSTM", "RNN", "Reshape", "Slice"))
