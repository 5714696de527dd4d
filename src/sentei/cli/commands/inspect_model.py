"""`sentei inspect` of a PyTorch model: its layers as they run, and its channel groups."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import sentei
from sentei.channels import Inspection
from sentei.channels.running import copy_model, repeatable, tensors_in
from sentei.cli import tasks, terminal
from sentei.cli.feeds import by_name, made_up
from sentei.cli.files import read_arrays
from sentei.cli.options import sizes
from sentei.errors import SenteiError
from sentei.shrinking.batches import BatchReader


def inspect_model(spec: str, weights: Path | None, files: list[str], shapes: list[str], as_json: bool) -> None:
    file, name = tasks.split_spec(spec)
    with tasks.users_code(file), terminal.working("tracing"):
        task = tasks.load_task(file, name, weights, need_trained=False)
        model, data = task["model"], task.get("val", task.get("train"))
        if files or shapes:
            example = _example(model, files, shapes)
        elif data is not None:
            example = tasks.one_sample(model, data)
        else:
            raise SenteiError("give an example of the model's input, with --shape or --input")
        layers = _layers(model, example)
        ignore = task.get("ignore", ())
        found = sentei.inspect(model, example, ignore=[ignore] if isinstance(ignore, str | nn.Module) else ignore)
    inputs = [list(x.shape) for x in tensors_in(example)]
    if as_json:
        terminal.show_json({**found.to_dict(), "inputs": inputs, "layers": layers})
        return
    rows = [(x["name"], x["type"], terminal.shape_text(x["shape"]), x["params"]) for x in layers]
    shown = " and ".join(map(str, inputs))
    terminal.show(f"{found.model}: {found.params:,} parameters, {found.macs:,} MACs a call on {shown}", "")
    terminal.show(terminal.table(("layer", "type", "output", "parameters"), rows, ("parameters",)))
    _show_groups(found)


def _show_groups(found: Inspection) -> None:
    if free := [(g.title, g.channels, g.units, g.dead, g.params, g.macs) for g in found.groups if not g.pinned]:
        headings = ("can be cut", "channels", "units", "dead", "parameters", "MACs")
        terminal.show("", terminal.table(headings, free, headings[1:]))
    if pinned := [(g.title, g.channels, g.pinned) for g in found.groups if g.pinned]:
        terminal.show("", terminal.table(("must stay", "channels", "why"), pinned, ("channels",)))


def _example(model: nn.Module, files: list[str], shapes: list[str]) -> tuple[Any, ...]:
    reader = BatchReader(model)
    names = reader.names or [f"input_{i}" for i in range(len(files) + len(shapes))]
    given: dict[str, np.ndarray] = {}
    for name, file in by_name(files, names):
        arrays = read_arrays(Path(file))
        given |= {name: arrays.popitem()[1]} if len(arrays) == 1 else {n: arrays[n] for n in names if n in arrays}
    for name, text in by_name(shapes, [name for name in names if name not in given]):
        given[name] = made_up(sizes(text), np.int64 if tasks.takes_tokens(model) else np.float32)
    if missing := [name for name in [*names[: len(given)], *reader.required] if name not in given]:
        raise SenteiError(f"nothing was given for the input {missing[0]!r}: the model takes {names}")
    tensors = [torch.tensor(given[name]) for name in names[: len(given)]]
    return tuple(x.to(reader.device, reader.dtype if x.is_floating_point() else None) for x in tensors)


def _layers(model: nn.Module, example: tuple[Any, ...]) -> list[dict[str, Any]]:
    """The modules with parameters of their own or no children, in the order of their first call."""
    model = copy_model(model).eval()
    layers: dict[str, dict[str, Any]] = {}

    def record(name: str, module: nn.Module, _: Any, output: Any) -> None:
        shape = next((list(y.shape) for y in tensors_in(output)), [])
        params = sum(parameter.numel() for parameter in module.parameters())
        layers.setdefault(name, {"name": name, "type": type(module).__name__, "shape": shape, "params": params})

    for name, module in model.named_modules():
        has_weights = any(True for _ in module.parameters(recurse=False)) or hasattr(module, "parametrizations")
        if (has_weights or not list(module.children())) and "parametrizations" not in name.split("."):
            module.register_forward_hook(partial(record, name or "(model)"))
    try:
        with repeatable():
            model(*example)
    except Exception as error:
        inputs = " and ".join(f"{x.dtype} {list(x.shape)}" for x in tensors_in(example))
        raise SenteiError(f"the model fails on {inputs}: {type(error).__name__}: {error}") from error
    return list(layers.values())
