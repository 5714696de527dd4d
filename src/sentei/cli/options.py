"""The options that several commands share, and how their text is read."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

_CSV, _ONNX = "CSV files", "ONNX files"

Precision = Literal["float32", "int16", "int8"]
Core = Literal["cortex-m4", "cortex-m0plus"]

Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
Seed = Annotated[int, Option(min=0, max=2**63 - 1, show_default=False, metavar="N", help="Seeds every random choice.")]
NetFile = Annotated[Path, Argument(metavar="MODEL", help="An .onnx file, or a compiled net in a .sentei file.")]
Weights = Annotated[
    Path | None, Option(metavar="FILE", help="Load these into the model: .safetensors, a .pt state dict, or .sentei.")
]
Examples = Annotated[
    list[str] | None,
    Option("--input", metavar="[NAME=]FILE", help="An example input: .npy, .npz by name, or CSV for a net."),
]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="[NAME=]SIZES", help="An input's whole shape, such as 1,100,40, in place of an example."),
]
Threads = Annotated[int, Option(min=1, metavar="N", help="How many threads may share a large batch.")]

Constants = Annotated[
    list[str] | None,
    Option("--constant", metavar="NAME=NUMBER", help="Fix an input, as in sr=16000.", rich_help_panel=_ONNX),
]
NetPrecision = Annotated[
    Precision | None,
    Option(metavar="NAME", help="float32 (default), int16 for host speed, or int8 for devices.", rich_help_panel=_ONNX),
]
Calibration = Annotated[
    Path | None, Option(metavar="FILE", help="Typical inputs for int8: .npy, .npz or CSV.", rich_help_panel=_ONNX)
]

SampleShape = Annotated[
    str | None, Option(metavar="SIZES", help="The shape that each row stands for, such as 8,8.", rich_help_panel=_CSV)
]
Columns = Annotated[
    str | None, Option(metavar="A,B,C", help="Use only these columns, in this order.", rich_help_panel=_CSV)
]
Drop = Annotated[str | None, Option(metavar="A,B", help="Leave these columns out.", rich_help_panel=_CSV)]
Header = Annotated[
    bool | None,
    Option("--header/--no-header", help="Whether the first row names the columns.", rich_help_panel=_CSV),
]
Decimal = Annotated[
    Literal["point", "comma"] | None,
    Option(metavar="MARK", help="The decimal mark, if in doubt: point or comma.", rich_help_panel=_CSV),
]


def sizes(text: str) -> tuple[int, ...]:
    """1,8,8 or 1x8x8, with or without brackets."""
    parts = [part.strip() for part in text.strip("[]() ").rstrip(",").replace("x", ",").split(",")]
    if not all(part.isdecimal() and len(part) < 12 and int(part) > 0 for part in parts):
        raise typer.BadParameter(f"{text!r} is not a shape: write positive sizes, as in 1,100,40")
    return tuple(map(int, parts))


def names(text: str | None) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",")) if text else ()


def constants(items: list[str] | None) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for item in items or ():
        name, _, number = item.rpartition("=")
        try:
            values[name] = int(number) if number.lstrip("-").isdecimal() else float(number)
        except ValueError:
            name = ""
        if not name:
            raise typer.BadParameter(f"--constant takes a name and a number, as in sr=16000, not {item!r}")
    return values
