"""`sentei bench`: time on this CPU beside the peers that are installed, or counts on an emulated Cortex-M."""

import tempfile
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sentei.cli import terminal
from sentei.cli.feeds import Feed, checked, named_outputs
from sentei.cli.nets import NetSource
from sentei.errors import SenteiError
from sentei.report.summary import duration, times
from sentei.runtime import Net
from sentei.timing import PEERS, Entrant, enter_peers, race_entrants


def run_bench(
    source: NetSource, files: list[str], shapes: list[str], target: str, compiler: str | None, as_json: bool
) -> None:
    with terminal.working("measuring"):
        feed = source.example(files, shapes)
        net = source.net(feed)
        feed = checked(net, feed)
        found = _race(source, net, feed) if target == "host" else _emulate(net, feed, target, compiler)
    inputs = {name: list(x.shape) for name, x in feed.items()}
    if as_json:
        terminal.show_json({"target": target, "precision": net.precision, "inputs": inputs, **found})
        return
    listing = ", ".join(f"{name} {shape}" for name, shape in inputs.items())
    terminal.show(f"{source.path.name} in {net.precision}, on {listing}", "")
    (_show_race if target == "host" else _show_emulation)(found)


def _race(source: NetSource, net: Net, feed: Feed) -> dict[str, Any]:
    ours = Entrant([partial(net, *feed.values())], list(named_outputs(net.graph, net(**feed)).values()))
    with tempfile.TemporaryDirectory() as folder:
        try:
            peers, absent = enter_peers(*_for_peers(source, net, feed, Path(folder)))
        except SenteiError as error:
            peers, absent = {}, dict.fromkeys(PEERS, str(error))
        seconds = race_entrants({"sentei": ours, **peers}, rounds=60)
    gaps = {name: _difference(ours.outputs, peer.outputs) for name, peer in peers.items()}
    return {"seconds": seconds, "difference": gaps, "absent": absent}


def _for_peers(source: NetSource, net: Net, feed: Feed, folder: Path) -> tuple[Path, Feed]:
    """Peers run the user's own ONNX file, with the inputs that it declares; or else the net, written as ONNX."""
    if not source.is_onnx:
        net.export(folder / "net.onnx")
        return folder / "net.onnx", feed
    from sentei.interchange.onnx_in.file import ModelFile, dtype_of

    declared: Feed = {}
    for info in ModelFile(source.path).model.graph.input:
        tensor = info.type.tensor_type
        if info.name in feed:
            declared[info.name] = feed[info.name].astype(dtype_of(tensor.elem_type))
        elif info.name in source.constants:
            shape = (1,) * len(tensor.shape.dim)
            declared[info.name] = np.full(shape, source.constants[info.name], dtype_of(tensor.elem_type))
    return source.path, declared


def _difference(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> float | None:
    """The largest gap between two answers, as a share of that output's largest value. None if the shapes differ."""
    if [y.size for y in ours] != [y.size for y in theirs]:
        return None
    pairs = [(a.astype(float).ravel(), b.astype(float).ravel()) for a, b in zip(ours, theirs, strict=True)]
    with np.errstate(invalid="ignore"):
        return float(np.max([np.abs(a - b).max(initial=0) / (np.abs(a).max(initial=0) or 1) for a, b in pairs]))


def _show_race(found: dict[str, Any]) -> None:
    ours, rows = found["seconds"]["sentei"], []
    for name, seconds in sorted(found["seconds"].items(), key=lambda item: item[1]):
        ratio = f"{times(seconds, ours)} faster" if ours <= seconds else f"{times(ours, seconds)} slower"
        gap = found["difference"].get(name)
        against = ("", "") if name == "sentei" else (ratio, "other shapes" if gap is None else f"{gap:.0e}")
        rows.append((name, duration(seconds), *against))
    headings = ("runtime", "time a call", "sentei is", "outputs differ by")
    terminal.show(terminal.table(headings, rows, headings[1:]), "")
    terminal.show("The best of bursts taken in turns, on one thread, called from Python. The peers run in float32.")
    for reason in dict.fromkeys(found["absent"].values()):
        terminal.show(", ".join(name for name, why in found["absent"].items() if why == reason) + f": {reason}")


def _emulate(net: Net, feed: Feed, target: str, compiler: str | None) -> dict[str, Any]:
    measured = net.measure(target, *feed.values(), compiler=compiler)
    found = {field.name: getattr(measured, field.name) for field in fields(measured) if field.name != "outputs"}
    return found | {"layers": [layer._asdict() for layer in measured.layers]}


def _show_emulation(found: dict[str, Any]) -> None:
    rows = [(x["layer"] or x["function"], x["instructions"], x["cycles"], x["summary"]) for x in found["layers"]]
    headings = ("layer", "instructions", "est. cycles", "")
    table = terminal.table(headings, [*rows, ("total", found["instructions"], found["cycles"], "")], headings[1:3])
    table.rows[-1].style = "bold"
    terminal.show(table, "")
    terminal.show("{target}: flash {flash:,} B, RAM {ram:,} B ({stack:,} B of it stack)".format(**found))
    terminal.show("Instructions are counted under emulation. Cycles are estimates, with no wait states.")
