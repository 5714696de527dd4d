"""Files that cannot be read get one clear error, and files stored in unusual ways give the usual result."""

import numpy as np
import onnx
import pytest
from onnx_files import save

import sentei
from sentei.graph.evaluate import evaluate
from sentei.interchange.onnx_in import MissingFeaturesError, read_onnx

DENSE = "(float[N, 4] x) => (y) { y = MatMul(x, w) }"
WEIGHT = np.arange(12, dtype=np.float32).reshape(4, 3) - 5
EXTERNAL = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}


def weight_of(path):
    return evaluate(read_onnx(path), [np.eye(4, dtype=np.float32)])[0]


def edit(path, change):
    model = onnx.load(path, load_external_data=False)
    change(model)
    path.write_bytes(model.SerializeToString())


def test_one_error_lists_all_that_is_missing(tmp_path):
    text = """(float[1, 1, 4, 4] x) => (y, at) {
        a = Det(x)  b = local.Mystery(a)  c = Resize<antialias=1>(b, , scales)
        d = Relu<gain=2.0>(c)  unused = NonZero(x)
        y = If(d) <then_branch = t () => (p) { p = Bernoulli(x) }, else_branch = e () => (q) { q = Det(d) }>
        m, at = MaxPool<kernel_shape=[2, 2]>(x) }"""
    with pytest.raises(MissingFeaturesError, match=r"- Det \(at 'a' and 1 more\)") as caught:
        read_onnx(save(tmp_path, text, {"scales": (4,)}, opset=18))
    assert caught.value.features == [
        "Det",
        "local.Mystery",
        "Resize with antialias=1",
        "Relu with attribute gain",
        "Bernoulli",
        "MaxPool with output 1",
    ]


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("y = Add(x, nothing)", "'nothing' is used, but nothing before makes it"),
        ("y = MatMul(w, w)", r"node 'y' \(MatMul\): wrong number of input features"),
        ("y = Conv(x)", "lacks its weight"),
        ('y = Transpose<perm="ab">(x)', r"node 'y' \(Transpose\)"),
        ("z = ConstantOfShape(huge)  y = Exp(z)", "the limit is 1,073,741,824 elements"),
        ("y = Tile(w, huge)", "the limit is"),
        ("p = Concat<axis=0>(huge, huge)  y = Pad(w, p)", "the limit is"),
        ("n = ReduceProd<keepdims=0>(huge)  one = Div(n, n)  y = Range(one, n, one)", "the limit is"),
        ("y = Loop( , , x) <body = b (i, go, v) => (on, u) { on = Identity(go)  u = Neg(v) }>", "steps to unroll"),
        ('y = local.F(x) } <domain: "local", opset_import: ["local": 1]> F(a) => (b) { b = local.F(a)', "nested over"),
    ],
)
def test_malformed_graphs(body, problem, tmp_path):
    with pytest.raises(sentei.SenteiError, match=problem):
        read_onnx(save(tmp_path, f"(float[N, 4] x) => (y) {{ {body} }}", {"w": WEIGHT, "huge": [10**6, 10**6]}))


def test_what_is_not_a_model(tmp_path):
    path = save(tmp_path, DENSE, {"w": WEIGHT})
    whole = path.read_bytes()
    for content in (b"", whole[: len(whole) // 2], whole[:-20], b"PK\x03\x04 a checkpoint", b"<!DOCTYPE html>"):
        path.write_bytes(content)
        with pytest.raises(sentei.SenteiError, match="not an ONNX model, or it is truncated"):
            read_onnx(path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(sentei.SenteiError, match="Git LFS pointer"):
        read_onnx(path)
    for missing in (tmp_path / "absent.onnx", tmp_path):
        with pytest.raises(sentei.SenteiError, match="cannot read"):
            read_onnx(missing)


def test_damage_anywhere_is_read_or_refused(tmp_path):
    text = """(float[N, 2, 5] x) => (y) { c = Conv<pads=[1, 1], strides=[2]>(x, k)  s = Shape(c)  r = Reshape(c, s)
        y = GRU<hidden_size=1, direction="reverse">(r, w, u) }"""
    path = save(tmp_path, text, {"k": (1, 2, 3), "w": (1, 3, 3), "u": (1, 3, 1)})
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for position in range(len(whole)):
        path.write_bytes(whole[:position] + rng.bytes(1) + whole[position + 1 :])
        try:
            read_onnx(path)
        except sentei.SenteiError:
            refused += 1
    assert 0 < refused < len(whole)


@pytest.mark.parametrize(("dims", "problem"), [([4, 4], "has 48 bytes"), ([2**40, 3], "limit"), ([-4, -3], "limit")])
def test_weights_of_the_wrong_size(dims, problem, tmp_path):
    path = save(tmp_path, DENSE, {"w": WEIGHT})
    edit(path, lambda model: model.graph.initializer[0].dims.__setitem__(slice(None), dims))
    with pytest.raises(sentei.SenteiError, match=problem):
        read_onnx(path)


@pytest.mark.parametrize("kind", ["FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "INT8", "UINT8", "INT64", "BOOL"])
def test_weights_in_typed_fields(kind, tmp_path):
    code = getattr(onnx.TensorProto, kind)
    values = WEIGHT.astype(np.int64).astype(onnx.helper.tensor_dtype_to_np_dtype(code))
    path = save(tmp_path, "(float[N, 4] x) => (y) { f = Cast<to=1>(w)  y = MatMul(x, f) }")
    edit(path, lambda model: model.graph.initializer.append(onnx.helper.make_tensor("w", code, (4, 3), values)))
    np.testing.assert_array_equal(weight_of(path), values.astype(np.float32))


def test_external_data(tmp_path):
    path = save(tmp_path, DENSE, {"first": (5,), "w": WEIGHT}, **EXTERNAL)
    np.testing.assert_array_equal(weight_of(path), WEIGHT)
    data = tmp_path / "weights.bin"
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(sentei.SenteiError, match="that file is too short"):
        read_onnx(path)
    data.unlink()
    with pytest.raises(sentei.SenteiError, match=r"'weights\.bin', which is missing"):
        read_onnx(path)


def test_external_data_in_a_cache_of_links(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    save(blobs, DENSE, {"w": WEIGHT}, **EXTERNAL)
    for name in ("model.onnx", "weights.bin"):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / name[::-1]))
    np.testing.assert_array_equal(weight_of(snapshot / "model.onnx"), WEIGHT)


@pytest.mark.parametrize("location", ["../elsewhere.bin", "{}/elsewhere.bin", "link.bin"])
def test_external_data_outside_the_folder(location, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    path = save(folder, DENSE, {"w": WEIGHT}, **EXTERNAL)
    (folder / "link.bin").symlink_to((folder / "weights.bin").rename(tmp_path / "elsewhere.bin"))
    edit(path, lambda model: setattr(model.graph.initializer[0].external_data[0], "value", location.format(tmp_path)))
    with pytest.raises(sentei.SenteiError, match="outside the model's folder"):
        read_onnx(path)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"constants": {"z": 1}}, "inputs are 'x', 'k'"),
        ({"constants": {"k": 1.5}}, "which holds int64"),
        ({"constants": {"k": [1, 2]}}, r"shape \[2\] for input 'k'"),
        ({"example_inputs": (np.zeros((2, 4)),) * 3}, "has 3 arrays"),
        ({"example_inputs": (np.zeros((2, 5)), 1)}, r"has shape \[2, 5\]"),
        ({"example_inputs": (np.zeros(4), 1)}, r"has shape \[4\]"),
    ],
)
def test_wrong_arguments(arguments, problem, tmp_path):
    with pytest.raises(sentei.SenteiError, match=problem):
        read_onnx(save(tmp_path, "(float[N, 4] x, int64 k) => (y) { y = Gather(x, k) }"), **arguments)
