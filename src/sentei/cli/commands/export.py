"""`sentei export`: a net as C, ONNX or a .sentei file, and the fast functions as a C header."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sentei import storage
from sentei.cli import terminal
from sentei.cli.feeds import sized
from sentei.cli.nets import NetSource
from sentei.cli.publishing import protect
from sentei.errors import SenteiError


@dataclass(frozen=True)
class Destination:
    path: Path
    format: str | None
    name: str | None
    target: str | None
    state: bool

    def checked_format(self) -> str:
        by_suffix = {".onnx": "onnx", ".sentei": "sentei"}.get(self.path.suffix.lower())
        format = self.format or by_suffix or "c"
        if by_suffix not in (None, format):
            raise SenteiError(f"--format {format} does not suit --out {self.path}")
        if format != "c" and (self.name or self.target):
            raise SenteiError("--name and --target are for --format c")
        if format != "onnx" and self.state:
            raise SenteiError("--state is for --format onnx")
        return format


def export_net(source: NetSource, files: list[str], shapes: list[str], to: Destination, as_json: bool) -> None:
    format = to.checked_format()
    protect([source.path], [] if format == "c" else [to.path])
    with terminal.working("exporting"):
        example = source.example(files, shapes, guess=format != "c") if format == "c" or files or shapes else None
        net = source.net(example)
        net = sized(net, example) if example else net
        net.names = source.names
        if format == "c":
            name = to.name or "model"
            net.export(to.path, "c", name=name, target=to.target or "portable")
            written = [to.path / "src" / f"{name}.{suffix}" for suffix in "hc"]
        elif format == "onnx":
            net.export(to.path, "onnx", state=to.state)
            written = [to.path]
        else:
            storage.save(net, to.path)
            written = [to.path]
    fixed = {name: list(x.shape) for name, x in (example or {}).items()} if format == "c" else {}
    _announce(format, written, fixed, as_json)


def export_fastmath(to: Destination, as_json: bool) -> None:
    from sentei import fastmath

    if to.checked_format() != "c":
        raise SenteiError("fastmath is exported as a C header only")
    if to.name or to.target:
        raise SenteiError("fastmath's header suits every target, and takes no --name")
    _announce("c", [fastmath.export(to.path)], {}, as_json)


def _announce(format: str, written: list[Path], shapes: dict[str, Any], as_json: bool) -> None:
    if as_json:
        terminal.show_json({"format": format, "files": list(map(str, written)), "shapes": shapes})
        return
    fixed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
    terminal.show(f"Wrote {' and '.join(map(str, written))}" + (f", for {fixed}" if fixed else ""))
