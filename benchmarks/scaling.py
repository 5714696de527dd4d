"""How the tools themselves scale: seconds and memory at a usual size and at ten times it, beside a peer if any."""

import argparse
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import chdir
from functools import partial

import models
import numpy as np
import onnxruntime
import torch
import torch_pruning
from timing import print_header, print_row
from torch import nn

import sentei

X = torch.randn(2, 64)
Work = Callable[[], object]


def wide(scale: int) -> nn.Module:
    """A third of a million parameters for each unit of scale."""
    return models.mlp(64, 1024 * scale, 256, 10).eval()


def deep(scale: int) -> nn.Module:
    return models.mlp(*[64] * (10 * scale + 1)).eval()


def half_dead(model: nn.Module) -> nn.Module:
    with torch.no_grad():
        for layer in model[:-1:2]:
            layer.weight[::2] = layer.bias[::2] = 0
    return model


def with_torch_pruning(model: nn.Module) -> None:
    importance = torch_pruning.importance.GroupMagnitudeImportance()
    torch_pruning.pruner.BasePruner(model, X, importance, pruning_ratio=0.5, ignored_layers=[model[-1]]).step()


def saved(thing: object) -> str:
    sentei.save(thing, "saved.sentei")
    return "saved.sentei"


def onnx_file(model: nn.Module) -> str:
    torch.onnx.export(model, (X,), "model.onnx", dynamo=False)
    return "model.onnx"


def shrinking(model: nn.Module, samples: int) -> Work:
    x = torch.randn(samples, 64)
    return partial(sentei.shrink, model, x, x[:1000], keep=0.3, steps=100, progress=False)


def calling(steps: int, batch: int) -> Work:
    net = sentei.compile(models.Sequence(nn.LSTM, 13, 53), (torch.randn(5, 2, 13),))
    return partial(net, np.ones((steps, batch, 13), np.float32))


def command(*arguments: str) -> Work:
    return partial(subprocess.run, [sys.executable, "-m", "sentei", *arguments], check=True, capture_output=True)


def running(rows: int) -> Work:
    np.savetxt("rows.csv", np.random.default_rng(0).random((rows, 64)), "%.4f", ",")
    return command("run", saved(sentei.compile(wide(1), X)), "rows.csv", "-o", "answers.npy")


def model_rows(name: str, build: Callable[[int], nn.Module]) -> dict[str, tuple]:
    """For each row, how to prepare the work at a scale; then a peer's name and the same for it."""
    return {
        f"prune, {name}": (
            lambda s: partial(sentei.prune, half_dead(build(s)), X),
            "Torch-Pruning",
            lambda s: partial(with_torch_pruning, build(s)),
        ),
        f"shrink, 100 steps, {name}": (lambda s: shrinking(build(s), 5000),),
        f"compile from PyTorch, {name}": (lambda s: partial(sentei.compile, build(s), X),),
        f"compile from ONNX, {name}": (
            lambda s: partial(sentei.compile, onnx_file(build(s))),
            "ONNX Runtime",
            lambda s: partial(onnxruntime.InferenceSession, onnx_file(build(s))),
        ),
        f"export C, {name}": (lambda s: partial(sentei.compile(build(s), X).export, "c", format="c"),),
        f"export ONNX, {name}": (
            lambda s: partial(sentei.compile(build(s), X).export, "out.onnx"),
            "torch.onnx",
            lambda s: partial(onnx_file, build(s)),
        ),
        f"save a model, {name}": (
            lambda s: partial(saved, build(s)),
            "torch.save",
            lambda s: partial(torch.save, build(s).state_dict(), "model.pt"),
        ),
        f"load a model, {name}": (lambda s: partial(sentei.load, saved(build(s)), build(s)),),
        f"load a net, {name}": (lambda s: partial(sentei.load, saved(sentei.compile(build(s), X))),),
    }


ROWS = {
    **model_rows("wider", wide),
    **model_rows("deeper", deep),
    "shrink, 100 steps, more samples": (lambda s: shrinking(wide(1), 50_000 * s),),
    "call, longer": (lambda s: calling(20_000 * s, 1),),
    "call, larger batch": (lambda s: calling(20, 1000 * s),),
    "`sentei run`, more rows of CSV": (lambda s: running(5000 * s),),
}


def measure(prepare: Callable[[int], Work], scale: int) -> tuple[float, float]:
    """Seconds, and how many MB the work adds to the peak, in a child process so that each starts alike."""
    answer = multiprocessing.SimpleQueue()

    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    def child() -> None:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            work = prepare(scale)
            before, start = peak(), time.perf_counter()
            work()
            answer.put((time.perf_counter() - start, peak() - before))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit("the measurement failed")
    return answer.get()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose names contain this")
    only = parser.parse_args().only
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):  # imports and first uses are not the work
        small = deep(1)
        net = sentei.compile(onnx_file(sentei.prune(small, X)))
        net.export("c", format="c"), net.export("out.onnx"), sentei.load(saved(sentei.compile(small, X)))
        shrinking(small, 1000)()
    print_header(["work", "seconds", "at 10×", "growth", "MB added", "at 10×", "peer: seconds; at 10×"])
    for name, (prepare, *peer) in ROWS.items():
        if only in name:
            (usual, memory), (large, more) = (measure(prepare, scale) for scale in (1, 10))
            other = f"{peer[0]}: " + "; ".join(f"{measure(peer[1], s)[0]:.3f}" for s in (1, 10)) if peer else ""
            added = ["", ""] if name.startswith("`") else [f"{memory:.0f}", f"{more:.0f}"]  # a command's is not ours
            print_row([name, f"{usual:.3f}", f"{large:.3f}", f"{large / usual:.1f}", *added, other])


if __name__ == "__main__":
    main()
