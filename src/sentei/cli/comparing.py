"""What `demo` and `shrink` do with a result: measure it beside the original, write it out, and show it."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

import sentei
from sentei.channels.running import copy_model
from sentei.cli import terminal
from sentei.errors import SenteiError
from sentei.report import Figure, as_table
from sentei.report.records import Run
from sentei.timing import race

MODEL, NET, REPORT = "model.sentei", "net.sentei", "report.html"
ABOUT = {REPORT: "the report", MODEL: "the smaller PyTorch model", NET: "the same, compiled"}
_METHOD = "one sample, one thread, called from Python"


def on_cpu(example: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        tree_map_only(Tensor, lambda t: t.to("cpu", torch.float32 if t.is_floating_point() else None), example)
    )


def host_figures(
    original: nn.Module, small: nn.Module, nets: tuple[sentei.Net, sentei.Net], example: tuple[Any, ...]
) -> list[Figure]:
    """Time a call four ways, so that what shrinking gains and what compiling gains can be told apart."""
    arrays = tree_map_only(Tensor, lambda t: t.contiguous().numpy(), example)
    models = [copy_model(model).to("cpu", torch.float32).eval() for model in (original, small)]
    calls = [*(partial(model, *example) for model in models), *(partial(net, *arrays) for net in nets)]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.inference_mode():
            seconds = list(race({str(i): call for i, call in enumerate(calls)}, rounds=40).values())
    finally:
        torch.set_num_threads(threads)
    return [
        Figure("time in PyTorch", seconds[0], seconds[1], "seconds", _METHOD),
        Figure("time compiled", seconds[2], seconds[3], "seconds", _METHOD),
        Figure("time, PyTorch to compiled", seconds[0], seconds[3], "seconds", "shrinking and compiling together"),
    ]


def device_figures(nets: tuple[sentei.Net, sentei.Net], example: tuple[Any, ...], core: str) -> list[Figure]:
    inputs = [leaf for leaf in tree_leaves(example) if isinstance(leaf, Tensor)]
    after = nets[1].measure(core, *inputs)
    try:
        before = nets[0].measure(core, *inputs)
    except SenteiError:  # the original may not fit
        before = None
    return [
        Figure(f"{core} cycles, estimated", getattr(before, "cycles", None), after.cycles, "", "with no wait states"),
        Figure(f"{core} flash", getattr(before, "flash", None), after.flash, "bytes", "code and weights"),
        Figure(f"{core} RAM", getattr(before, "ram", None), after.ram, "bytes", "context and stack"),
    ]


def show_outcome(run: Run, figures: list[Figure], written: dict[Path, str], as_json: bool) -> None:
    if as_json:
        measured = [asdict(figure) for figure in figures]
        terminal.show_json({**asdict(run), "figures": measured, "files": list(map(str, written))})
        return
    width = max(len(str(path)) for path in written)
    listing = [f"  {path!s:<{width}}  {about}" for path, about in written.items()]
    terminal.show("", as_table(run, figures), "", "Wrote", *listing)
