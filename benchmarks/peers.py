"""Races sentei against ONNX Runtime, OpenCV, OpenVINO and PyTorch on one PyTorch model, on one thread."""

import tempfile
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import sentei
from sentei.timing import PEERS, Entrant, enter_peers, race_entrants

NAMES = [*PEERS, "PyTorch"]
torch.set_num_threads(1)
torch.set_flush_denormal(True)
warnings.filterwarnings("ignore")


def error_of(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The largest error, as a share of the largest output. Peers may order or shape their outputs differently."""
    return max(
        min((np.abs(y.ravel() - x.ravel()).max() for y in outputs if y.size == x.size), default=np.inf)
        / np.abs(x).max()
        for x in expected
    )


def enter_torch(model: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> Entrant:
    """Eager and frozen, to be timed under `torch.no_grad`."""
    frozen = torch.jit.freeze(torch.jit.trace(model, tuple(inputs), check_trace=False))
    for _ in range(3):  # the executor optimises after profiling its first runs
        frozen(*inputs)
    outputs = [y.numpy() for y in tree_leaves(model(*inputs))]
    return Entrant([partial(model, *inputs), partial(frozen, *inputs)], outputs)


def enter_net(net: sentei.Net, inputs: Sequence[torch.Tensor]) -> Entrant:
    arrays = [x.numpy() for x in inputs]
    return Entrant([partial(net, *arrays)], tree_leaves(net(*arrays)))


@torch.no_grad()
def enter_all(model: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> dict[str, Entrant]:
    """Every peer that gets the right answer. They get the model at fixed shapes, which suits them best."""
    feed = {f"x{i}": x.numpy() for i, x in enumerate(inputs)}
    # Without gradients, attention takes a fused path that the exporter does not know.
    with tempfile.TemporaryDirectory() as folder, torch.enable_grad():
        path = Path(folder, "model.onnx")
        torch.onnx.export(model.eval(), tuple(inputs), path, input_names=list(feed), dynamo=False, opset_version=17)
        entrants, _ = enter_peers(path, feed)
    entrants["PyTorch"] = enter_torch(model, inputs)
    expected = entrants["PyTorch"].outputs
    return {name: entrant for name, entrant in entrants.items() if error_of(entrant.outputs, expected) < 1e-3}


@torch.no_grad()
def compare(
    model: torch.nn.Module, inputs: Sequence[torch.Tensor], nets: dict[str, sentei.Net], **options: float
) -> tuple[dict[str, float], dict[str, float]]:
    """Seconds a call for the peers and the nets, and each net's error against PyTorch."""
    entrants = enter_all(model, inputs)
    ours = {name: enter_net(net, inputs) for name, net in nets.items()}
    errors = {name: error_of(each.outputs, entrants["PyTorch"].outputs) for name, each in ours.items()}
    return race_entrants(entrants | ours, **options), errors
