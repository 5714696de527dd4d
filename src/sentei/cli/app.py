"""The commands, their options and their help. Nothing heavy is imported until a command runs."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

import sentei
from sentei.cli import options as o
from sentei.cli.help import Command, Commands, epilog

GOAL_NOT_MET = 3  # the exit status of a `shrink` that wrote its best but fell short
_GOAL, _DATA, _CSV = "Goal (by default, --max-drop 0.01)", "Data, if the function returns only the model", "CSV files"

app = typer.Typer(
    cls=Commands,
    rich_markup_mode=None,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print("sentei", sentei.__version__)
        raise typer.Exit


@app.callback(epilog=epilog("demo", "shrink task.py:build --max-drop 0.01 -o small", "bench small/net.sentei"))
def _start(
    context: typer.Context,
    version: Annotated[bool, Option("--version", callback=_show_version, help="Print the version.")] = False,
    traceback: Annotated[bool, Option("--traceback", help="Show where an error came from.")] = False,
) -> None:
    """Shrink a trained PyTorch model, then run it on vector kernels or export it as C."""
    context.ensure_object(dict)["traceback"] = traceback


@app.command(cls=Command, epilog=epilog("demo --out demo-out"))
def demo(
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="Where to write: demo-out by default.")] = Path(
        "demo-out"
    ),
    seed: o.Seed = 0,
    as_json: o.Json = False,
) -> None:
    """Train an LSTM on digits; shrink, compile and export it."""
    from sentei.cli.commands.demo import run_demo

    run_demo(out, seed, as_json)


@app.command(
    cls=Command, epilog=epilog("inspect task.py:build", "inspect model.py:Net --shape 1,3,32,32", "inspect model.onnx")
)
def inspect(
    model: Annotated[str, Argument(metavar="MODEL", help="FILE.py:NAME for PyTorch, or an .onnx or .sentei file.")],
    weights: o.Weights = None,
    examples: o.Examples = None,
    shapes: o.Shapes = None,
    constants: o.Constants = None,
    as_json: o.Json = False,
) -> None:
    """List the layers and their cost, and what can be cut."""
    if ":" in Path(model).name or model.endswith(".py"):
        from sentei.cli.commands.inspect_model import inspect_model

        if constants:
            raise typer.BadParameter("--constant is for ONNX files")
        inspect_model(model, weights, examples or [], shapes or [], as_json)
    else:
        from sentei.cli.commands.inspect_net import inspect_net
        from sentei.cli.nets import NetSource

        if weights:
            raise typer.BadParameter("--weights is for a PyTorch model, given as FILE.py:NAME")
        inspect_net(NetSource(Path(model), o.constants(constants)), examples or [], shapes or [], as_json)


@app.command(
    cls=Command,
    epilog=epilog(
        "shrink task.py:build --max-drop 0.01 -o small",
        "shrink model.py:Net --weights net.pt --data train.npz --keep 0.25 -o small",
        "shrink model.py:Net --weights net.pt --data runs.csv --label fault -o small",
    ),
)
def shrink(
    task: Annotated[
        str,
        Argument(metavar="FILE.py:NAME", help="A function that returns (model, train, val), or only the model."),
    ],
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="Gets the model, the compiled net and the report.")],
    weights: o.Weights = None,
    max_drop: Annotated[
        float | None, Option(metavar="X", help="The score to spare: 0.01 is one point.", rich_help_panel=_GOAL)
    ] = None,
    min_score: Annotated[float | None, Option(metavar="X", help="The worst score.", rich_help_panel=_GOAL)] = None,
    keep: Annotated[
        float | None, Option(metavar="X", help="The fraction of the cost that remains.", rich_help_panel=_GOAL)
    ] = None,
    max_cost: Annotated[float | None, Option(metavar="X", help="The highest cost.", rich_help_panel=_GOAL)] = None,
    cost: Annotated[
        Literal["params", "macs", "flash", "host", "cortex-m4"] | None,
        Option(metavar="NAME", help="params (default), macs, flash, host or cortex-m4.", rich_help_panel=_GOAL),
    ] = None,
    metric: Annotated[
        str | None,
        Option(metavar="NAME", help="accuracy, precision, recall, f1, mse, rmse, mae or r2.", rich_help_panel=_GOAL),
    ] = None,
    steps: Annotated[int | None, Option(min=0, metavar="N", help="All the optimizer steps that it may spend.")] = None,
    method: Annotated[
        Literal["auto", "reconstruct", "collapse"] | None,
        Option(metavar="NAME", help="auto (default), reconstruct or collapse."),
    ] = None,
    precision: Annotated[o.Precision | None, Option(metavar="NAME", help="float32 (default), int16 or int8.")] = None,
    ignore: Annotated[list[str] | None, Option(metavar="LAYER", help="A layer to leave as it is. Repeatable.")] = None,
    target: Annotated[
        o.Core | None, Option(metavar="CORE", help="Also measure on an emulated cortex-m4 or cortex-m0plus.")
    ] = None,
    checkpoint: Annotated[Path | None, Option(metavar="DIR", help="Keep each round here, to resume from.")] = None,
    seed: Annotated[int | None, Option(min=0, max=2**63 - 1, metavar="N", help="Seeds every random choice.")] = None,
    data: Annotated[
        Path | None, Option(metavar="FILE", help="Training data: .npz, .npy or CSV.", rich_help_panel=_DATA)
    ] = None,
    labels: Annotated[
        Path | None, Option(metavar="FILE", help="The targets of an .npy.", rich_help_panel=_DATA)
    ] = None,
    val: Annotated[
        Path | None, Option(metavar="FILE", help="By default, a random fifth of --data.", rich_help_panel=_DATA)
    ] = None,
    test: Annotated[Path | None, Option(metavar="FILE", help="Scored only at the end.", rich_help_panel=_DATA)] = None,
    label: Annotated[
        str | None, Option(metavar="COLUMN", help="The targets' column, or several: A,B.", rich_help_panel=_CSV)
    ] = None,
    classes: Annotated[
        str | None, Option(metavar="A,B,C", help="Labels that are words, in the model's order.", rich_help_panel=_CSV)
    ] = None,
    sample_shape: o.SampleShape = None,
    columns: o.Columns = None,
    drop: o.Drop = None,
    header: o.Header = None,
    decimal: o.Decimal = None,
    as_json: o.Json = False,
) -> None:
    """Find the smallest model that keeps your score.

    Writes model.sentei (for PyTorch), net.sentei (compiled) and report.html.
    """
    from sentei.cli.commands.shrink import run_shrink
    from sentei.cli.datasets import DataFiles
    from sentei.cli.spreadsheet import Layout

    shape = o.sizes(sample_shape) if sample_shape else None
    layout = Layout(shape, o.names(columns), o.names(drop), header, decimal, o.names(label), o.names(classes))
    if data is None and (labels or val or test or layout != Layout()):
        raise typer.BadParameter("the options for data and for CSV files need --data")
    goal = {"max_drop": max_drop, "min_score": min_score, "keep": keep, "max_cost": max_cost}
    scoring = {"cost": cost, "metric": metric, "precision": precision}
    search = {"steps": steps, "method": method, "ignore": ignore or None, "checkpoint": checkpoint, "seed": seed}
    settings = {name: value for name, value in (goal | scoring | search).items() if value is not None}
    files = DataFiles(data, labels, val, test, layout) if data else None
    if not run_shrink(task, weights, files, settings, target, out, as_json):
        raise typer.Exit(GOAL_NOT_MET)


@app.command(
    cls=Command,
    epilog=epilog(
        "run small/net.sentei x.npy -o y.npy",
        "run small/net.sentei samples.csv --drop label --argmax",
        "run vad.onnx input=audio.npy state=zeros.npy --constant sr=16000 --json",
    ),
)
def run(
    model: o.NetFile,
    inputs: Annotated[
        list[str],
        Argument(metavar="INPUT", help="An .npy or CSV file for each input, as FILE or NAME=FILE; or one .npz."),
    ],
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="FILE", help="Write .npy, .npz or .csv in place of printing.")
    ] = None,
    argmax: Annotated[bool, Option("--argmax", help="Give the class: the largest value on the last axis.")] = False,
    stream: Annotated[bool, Option("--stream", help="Each row is one time step; answer after each.")] = False,
    threads: o.Threads = 1,
    constants: o.Constants = None,
    precision: o.NetPrecision = None,
    calibration: o.Calibration = None,
    sample_shape: o.SampleShape = None,
    columns: o.Columns = None,
    drop: o.Drop = None,
    header: o.Header = None,
    decimal: o.Decimal = None,
    as_json: o.Json = False,
) -> None:
    """Run a model on inputs from files."""
    from sentei.cli.commands.run import run_net
    from sentei.cli.nets import NetSource
    from sentei.cli.spreadsheet import Layout

    source = NetSource(model, o.constants(constants), precision, calibration, threads)
    layout = Layout(o.sizes(sample_shape) if sample_shape else None, o.names(columns), o.names(drop), header, decimal)
    run_net(source, inputs, layout, out, argmax=argmax, stream=stream, as_json=as_json)


@app.command(
    cls=Command,
    epilog=epilog(
        "export small/net.sentei --format c --name kws --target cortex-m4 -o firmware",
        "export small/net.sentei -o small.onnx",
        "export fastmath -o include",
    ),
)
def export(
    model: Annotated[
        str, Argument(metavar="MODEL", help="An .onnx or .sentei file; or fastmath, for exp, sigmoid and tanh alone.")
    ],
    out: Annotated[Path, Option("--out", "-o", metavar="PATH", help="A folder for C; a file otherwise.")],
    format: Annotated[
        Literal["c", "onnx", "sentei"] | None,
        Option(metavar="NAME", help="c, onnx or sentei. By default, as --out ends, or else c."),
    ] = None,
    name: Annotated[str | None, Option(metavar="TEXT", help="C: the prefix of its files and functions.")] = None,
    target: Annotated[
        Literal["portable", "cortex-m4", "cortex-m0plus", "simd128", "neon", "avx2", "avx512"] | None,
        Option(metavar="CORE", help="C: portable (default), cortex-m4, cortex-m0plus, simd128, neon, avx2 or avx512."),
    ] = None,
    state: Annotated[bool, Option("--state", help="ONNX: make the recurrent state inputs and outputs.")] = False,
    examples: o.Examples = None,
    shapes: o.Shapes = None,
    constants: o.Constants = None,
    precision: o.NetPrecision = None,
    calibration: o.Calibration = None,
    as_json: o.Json = False,
) -> None:
    """Write a model as C, as ONNX, or as a compiled net."""
    from sentei.cli.commands.export import Destination, export_fastmath, export_net
    from sentei.cli.nets import NetSource

    destination = Destination(out, format, name, target, state)
    if model == "fastmath":
        export_fastmath(destination, as_json)
    else:
        source = NetSource(Path(model), o.constants(constants), precision, calibration)
        export_net(source, examples or [], shapes or [], destination, as_json)


@app.command(
    cls=Command, epilog=epilog("bench model.onnx --shape 1,100,40", "bench small/net.sentei --target cortex-m4")
)
def bench(
    model: o.NetFile,
    target: Annotated[
        Literal["host", "cortex-m4", "cortex-m0plus"],
        Option(metavar="NAME", help="host, or an emulated cortex-m4 or cortex-m0plus."),
    ] = "host",
    compiler: Annotated[
        str | None, Option(metavar="COMMAND", help="For a Cortex-M, such as arm-none-eabi-gcc. By default, Zig's.")
    ] = None,
    examples: o.Examples = None,
    shapes: o.Shapes = None,
    constants: o.Constants = None,
    precision: o.NetPrecision = None,
    calibration: o.Calibration = None,
    as_json: o.Json = False,
) -> None:
    """Time a model beside other runtimes, or on a Cortex-M."""
    from sentei.cli.commands.bench import run_bench
    from sentei.cli.nets import NetSource

    if compiler and target == "host":
        raise typer.BadParameter("--compiler needs a Cortex-M as --target")
    source = NetSource(model, o.constants(constants), precision, calibration)
    run_bench(source, examples or [], shapes or [], target, compiler, as_json)
