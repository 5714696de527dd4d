"""`sentei shrink`: from the user's model and data to a smaller model, its compiled net and a report."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import sentei
from sentei.cli import comparing, tasks, terminal
from sentei.cli.comparing import ABOUT, MODEL, NET, REPORT
from sentei.cli.datasets import DataFiles
from sentei.cli.progress import search_progress
from sentei.cli.publishing import protect, publish, scratch_in
from sentei.errors import SenteiError
from sentei.report import Figure
from sentei.runtime import Names

SHORTFALL = "unfinished"  # the folder for a run that must not replace an earlier one
_GOALS = ("max_drop", "min_score", "keep", "max_cost")


def run_shrink(
    spec: str,
    weights: Path | None,
    files: DataFiles | None,
    settings: dict[str, Any],
    core: str | None,
    out: Path,
    as_json: bool,
) -> bool:
    """Returns whether everything that was asked for was achieved."""
    file, name = tasks.split_spec(spec)
    outputs = [folder / each for folder in (out, out / SHORTFALL) for each in ABOUT]
    protect([weights, *(files.paths if files else ())], outputs)
    if core and not all(map(find_spec, ("unicorn", "ziglang"))):  # better now than after the search
        raise SenteiError('--target needs the emulator and its compiler: pip install "sentei[mcu]"')
    if int(os.environ.get("RANK", 0)) and torch.distributed.is_torchelastic_launched():  # only the first one writes
        with tasks.users_code(file):
            sentei.shrink(**_arguments(file, name, weights, files, settings)[0])
        return True
    with scratch_in(out) as stage, tasks.users_code(file):
        arguments, names = _arguments(file, name, weights, files, settings)
        with search_progress() as progress:
            arguments["progress"] = progress
            result = sentei.shrink(**arguments)
        sentei.save(result.model, stage / MODEL)
        figures, complete = _deploy(arguments, result, names, core, stage / NET)
        result.report(stage / REPORT, figures)
        achieved = result.met and complete and not result.run.interrupted
        if not achieved and any((out / each).exists() for each in ABOUT):
            terminal.note(f"This run fell short, so the earlier files in {out} stay.")
            out /= SHORTFALL
        written = {path: ABOUT[path.name] for path in publish(stage, out, ABOUT)}
    comparing.show_outcome(result.run, figures, written, as_json)
    return achieved


def _arguments(
    file: Path, name: str, weights: Path | None, files: DataFiles | None, settings: dict[str, Any]
) -> tuple[dict[str, Any], Names]:
    """The function's arguments, overridden by the command line's; and the names in the data."""
    torch.manual_seed(settings.get("seed", 0))
    arguments = tasks.load_task(file, name, weights)
    if settings.keys() & _GOALS:
        arguments = {key: value for key, value in arguments.items() if key not in _GOALS}
    arguments |= settings
    if files and arguments.keys() & {"train", "val", "test"}:
        raise SenteiError(f"{name}() returns data of its own, so --data has no place")
    names = Names()
    if files:
        parts, names = files.read(arguments.get("seed", 0), tasks.takes_tokens(arguments["model"]))
        arguments |= {part: arrays if len(arrays) > 1 else arrays[0] for part, arrays in parts.items()}
    if not arguments.keys() >= {"train", "val"}:
        raise SenteiError(f"{name}() gives no train and val data: return them too, or give a file with --data")
    return arguments, names


def _deploy(
    arguments: dict[str, Any], result: sentei.Result[Any], names: Names, core: str | None, path: Path
) -> tuple[list[Figure], bool]:
    """Compile and measure, as far as that goes: a model that took hours to find is kept in any case."""
    original, precision = arguments["model"], result.run.precision
    figures: list[Figure] = []
    try:
        with terminal.working("compiling"):
            example = comparing.on_cpu(tasks.one_sample(original, arguments["val"]))
            net = sentei.compile(result.model, example, precision=precision, calibration=result.calibration)
            net.names = names
            sentei.save(net, path)
            nets = sentei.compile(original, example), net
        with terminal.working("measuring"):
            figures += comparing.host_figures(original, result.model, nets, example)
            figures += comparing.device_figures(nets, example, core) if core else []
    except SenteiError as error:
        terminal.note(f"The smaller model could not be {'measured' if path.exists() else 'compiled'}: {error}")
        return figures, False
    except KeyboardInterrupt:
        return figures, False
    return figures, True
