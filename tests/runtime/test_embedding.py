"""A net is safe to embed: odd arrays, bad arguments, threads and memory."""

import contextlib
import copy
import gc
import pickle
import re
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from graphs import CASES, N, T, assert_close, build, dense, inputs_for, softmax

import sentei
from sentei import Net, SenteiError
from sentei.codegen.machine import AVX512, NEON
from sentei.graph import ops
from sentei.graph.batching import find_batch
from sentei.graph.evaluate import evaluate
from sentei.graph.ir import Graph
from sentei.graph.passes import simplify
from sentei.targets.host.executable import print_module
from sentei.targets.host.processor import Processor, this_processor


def net_of(function, *shapes, dtype=np.float32, **options):
    graph = Graph()
    graph.outputs["y"] = function(*(graph.input(name, dtype, shape) for name, shape in zip("xz", shapes, strict=False)))
    return Net(simplify(graph), **options)


@pytest.fixture(scope="module")
def mlp():
    return Net(simplify(build("mlp")))


def unaligned(x):
    raw = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    raw[...] = x
    return raw


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


FORMS = {
    "strided": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "fortran": np.asfortranarray,
    "read-only": read_only,
    "float64": lambda x: x.astype(np.float64),
    "big-endian": lambda x: x.astype(">f4"),
    "little-endian": lambda x: x.astype(np.dtype("f4").newbyteorder("<")),
    "unaligned": unaligned,
    "subclass": lambda x: x.view(np.recarray),
    "unpickled": lambda x: pickle.loads(pickle.dumps(x)),
    "memoryview": memoryview,
    "list": np.ndarray.tolist,
    "tensor": lambda x: torch.tensor(x, requires_grad=True),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_array(mlp, form):
    (x,) = inputs_for(mlp.graph, N=3)
    np.testing.assert_array_equal(mlp(FORMS[form](x))[0], mlp(x)[0])


@pytest.mark.parametrize("dtype", ["l", "q", ">i8", "u8", "i4"])
def test_any_spelling_of_an_integer(dtype):
    graph = Graph()
    graph.outputs = {"y": graph.input("x", np.int64, (N,)) * 2}
    assert sentei.Net(graph)(np.array([1, 300], dtype)).tolist() == [2, 600]


def test_inputs_by_name():
    net = net_of(lambda x, z: x - z, (N, 2), (N, 2))
    x, z = np.float32([[5, 6]]), np.float32([[1, 3]])
    assert net(x, z=z).tolist() == net(z=z, x=x).tolist() == [[4, 3]]


def test_nested_inputs_go_as_the_model_takes_them():
    class Nested(torch.nn.Module):
        def forward(self, x, last_state, extra):
            return x + 2 * last_state[0] + 3 * last_state[1] + 4 * extra["a"] + 5 * extra["b"]

    x, h, c, a, b = torch.randn(5, 2, 3, generator=torch.Generator().manual_seed(0))
    net = sentei.compile(Nested(), (x, (h, c), {"a": a, "b": b}))
    expected = Nested()(x, (h, c), {"a": a, "b": b}).numpy()
    assert_close([net(x, (h, c), {"b": b, "a": a})], [expected])
    assert_close([net(x, extra={"b": b, "a": a}, last_state=[h, c])], [expected])
    assert_close([net(x, h, c, a, b)], [expected])


@pytest.mark.parametrize(
    ("args", "named", "message"),
    [
        ([np.zeros((3, 36), "f4")], {}, r"shape \[3, 36\], but the model takes \[N, 37\]"),
        ([np.zeros(37, "f4")], {}, r"shape \[37\]"),
        ([np.zeros((3, 37), "i4")], {}, "dtype int32, but the model takes float32"),
        ([np.zeros((3, 37), "c8")], {}, "dtype complex64"),
        (["text"], {}, "dtype <U4"),
        ([None], {}, "dtype object"),
        ([[[1.0], [1.0, 2.0]]], {}, "not an array"),
        ([], {}, "takes the inputs 'x0'"),
        ([np.zeros((3, 37), "f4")] * 2, {}, "got 2 by position"),
        ([], {"other": 1}, "'other'"),
    ],
)
def test_bad_arguments(mlp, args, named, message):
    with pytest.raises(SenteiError, match=message):
        mlp(*args, **named)


def test_sizes_must_agree_and_suffice():
    with pytest.raises(SenteiError, match="N is 2 elsewhere"):
        net_of(lambda x, z: x + z, (N,), (N,))(np.zeros(2, "f4"), np.zeros(3, "f4"))
    with pytest.raises(SenteiError, match="T = 2: a window of 3"):
        net_of(lambda x: ops.pool(x, "max", (3,)), (N, 1, T))(np.zeros((1, 1, 2), "f4"))
    with pytest.raises(SenteiError, match="at most"):
        net_of(lambda x: x + 1, (N, T))(np.zeros((0, 1 << 40), "f4"))


def test_a_result_too_large_for_memory():
    net = net_of(lambda x: ops.reduce(softmax(ops.unsqueeze(x, 1) * ops.expand(x, (N, N))), "sum", [0, 1]), (N,))
    with pytest.raises(MemoryError):
        net(np.zeros(1 << 24, "f4"))


def test_an_index_out_of_range():
    net = net_of(lambda x: ops.gather(x.graph.constant(np.arange(5.0)), x, 0), (N,), dtype=np.int64)
    assert net(np.array([4, -5], np.int8)).tolist() == [4, 0]
    for bad in (5, -6, 1 << 62):
        with pytest.raises(SenteiError, match="out of range"):
            net(np.array([0] * 10 + [bad]))


@pytest.mark.parametrize("name", ["mlp", "conv_pool", "pool", "lstm", "gru", "attention", "reduce"])
def test_nan_reaches_the_outputs_that_it_should(name):
    graph = build(name)
    inputs = inputs_for(graph, N=3, T=9)
    inputs[0].flat[inputs[0].size // 2] = np.nan
    expected = evaluate(graph, inputs)
    assert np.isnan(expected[0]).any()
    assert_close(Net(simplify(graph))(*inputs), expected)


@pytest.mark.skipif(not this_processor().is_x86, reason="other processors handle denormals at full speed")
def test_denormals_are_flushed_only_inside_the_call():
    tiny = np.float32([1e-40])
    assert net_of(lambda x: x * 2, (N,))(tiny).tolist() == [0]
    assert (tiny * 2).view(np.int32)[0] > 0


def test_many_threads_share_a_net():
    net = Net(simplify(build("lstm_wide")))
    batches = [inputs_for(net.graph, N=n, T=60) for n in range(1, 17)]
    expected = [net(*inputs) for inputs in batches]
    with ThreadPoolExecutor(8) as pool:
        for got, want in zip(pool.map(lambda inputs: net(*inputs), batches * 4), expected * 4, strict=True):
            np.testing.assert_array_equal(got[0], want[0])


def test_a_long_call_lets_other_threads_run():
    net = Net(simplify(build("lstm_wide")))
    (x,) = inputs_for(net.graph, N=8, T=4000)
    waiting, ran = threading.Event(), []
    thread = threading.Thread(target=lambda: (waiting.wait(), ran.append(True)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # now only a call that releases the GIL gives the other thread its turn
    try:
        thread.start()
        waiting.set()
        for _ in range(50):
            if not ran:
                net(x)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        thread.join()


@pytest.mark.parametrize(("name", "sizes"), [("mlp", {"N": 9001}), ("lstm", {"N": 67, "T": 300})])
def test_threads_split_a_batch(name, sizes):
    graph = simplify(build(name))
    inputs = inputs_for(graph, **sizes)
    assert_close(Net(graph, threads=3)(*inputs), Net(graph)(*inputs))


def test_only_independent_items_make_a_batch():
    found = {name: getattr(find_batch(simplify(build(name))), "size", None) for name in CASES}
    assert {found[name] for name in ("mlp", "attention", "lstm", "lstm_last", "conv_pool", "gather")} == {"N"}
    assert {found[name] for name in ("reduce", "reduce_long", "reshape")} == {None}


def test_a_large_batch_runs_in_shares():
    graph = build("residual")
    inputs = inputs_for(graph, N=301)
    assert_close(Net(simplify(graph))(*inputs), evaluate(graph, inputs))


def test_calls_leak_nothing():
    table = np.ones((5, 4000), np.float32)
    net = net_of(lambda x: dense(ops.gather(x.graph.constant(table), x, 0), 3), (N,), dtype=np.int64)
    arguments = [np.arange(5), np.arange(6), np.arange(5)[::-1], np.zeros(3)]

    def calls():
        for x in arguments * 200:
            with contextlib.suppress(SenteiError):
                net(x)

    calls()
    counts = [sys.getrefcount(x) for x in arguments]
    tracemalloc.start()
    calls()
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 4000
    assert [sys.getrefcount(x) for x in arguments] == counts


def test_a_dropped_net_frees_its_code():
    net = net_of(lambda x: x + 1, (N,))
    engine = weakref.ref(next(item for item in net.__call__.__self__ if hasattr(item, "get_function_address")))
    del net
    assert engine() is None


def test_copies_work(mlp):
    (x,) = inputs_for(mlp.graph, N=2)
    for other in (copy.deepcopy(mlp), pickle.loads(pickle.dumps(mlp))):
        np.testing.assert_array_equal(other(x)[0], mlp(x)[0])


@pytest.mark.parametrize(
    ("processor", "instruction"),
    [
        (Processor(NEON, "aarch64-unknown-linux-gnu", "cortex-a72", "+neon"), r"fmla\s+v\d+\.4s"),
        (Processor(AVX512, "x86_64-unknown-linux-gnu", "icelake-server", ""), r"vfmadd\w+ps\s.*%zmm"),
    ],
    ids=["neon", "avx512"],
)
@pytest.mark.parametrize("name", ["lstm", "attention"])
def test_other_processors_get_vector_code(name, processor, instruction):
    assert re.search(instruction, processor.assembly(print_module(simplify(build(name)), processor)[0]))


@pytest.mark.parametrize("options", [{"precision": "half"}, {"threads": 0}, {"threads": 1.5}])
def test_bad_options(options):
    with pytest.raises(SenteiError, match=next(iter(options))):
        sentei.compile(torch.nn.ReLU(), torch.zeros(1, 2), **options)


def test_a_source_that_is_no_model():
    with pytest.raises(SenteiError, match="not dict"):
        sentei.compile({})
