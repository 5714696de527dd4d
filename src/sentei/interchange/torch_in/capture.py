"""Tracing a model with `torch.export`, and noting what its Python code decided from the sizes."""

import contextlib
import inspect
import io
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.export import Dim, ExportedProgram

from sentei.channels.sites import is_users
from sentei.interchange.torch_in.opaque import OpaqueLayers, tolist
from sentei.interchange.torch_in.signature import Signature, flatten_result

Axis = tuple[str, int]  # an input's name, and one of its axes

tracing = threading.RLock()  # torch.export changes global state, and so does this module


@dataclass
class Capture:
    program: ExportedProgram
    inputs: dict[str, Tensor]  # without data, and with symbolic sizes
    outputs: list[str]
    structure: Any
    decisions: dict[Any, str]  # SymPy conditions that held at an `if` or `assert`, and where
    assumptions: list[Any]  # the SymPy conditions that PyTorch itself relied on
    longest_matters: bool  # see OpaqueLayers


class _Flat(nn.Module):
    """The model with tensors in and tensors out."""

    def __init__(self, model: nn.Module, signature: Signature, note: Callable[[Any], None]) -> None:
        super().__init__()
        self.model = model
        self.signature = signature
        self.note = note  # export undoes changes to attributes, so findings leave by a call

    def forward(self, tensors: list[Tensor]) -> list[Any]:
        outputs: dict[str, Any] = {}
        with OpaqueLayers() as opaque:
            structure = flatten_result(self.signature.call(self.model, tensors), outputs, self.signature.example)
        opaque.note_outputs(list(outputs.values()))
        self.note((list(outputs), structure, opaque.longest_matters))
        return list(outputs.values())


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def _watching(decisions: dict[Any, str]) -> Iterator[None]:
    """PyTorch's own guards mix the model's decisions with its own about strides, and omit those about a size of 1."""
    original = torch.SymBool.__bool__

    def watched(condition: torch.SymBool) -> bool:
        outcome, frame = original(condition), sys._getframe(1)
        if frame.f_code is torch.SymInt.__bool__.__code__ and frame.f_back:
            frame = frame.f_back
        if is_users(frame.f_globals):
            held = condition.node.expr if outcome else ~condition.node.expr
            decisions.setdefault(held, f"{frame.f_code.co_qualname}, line {frame.f_lineno}")
        return outcome

    with _replaced(torch.SymBool, "__bool__", watched):
        yield


def _length(thing: Any) -> Any:
    return thing.shape[0] if isinstance(thing, Tensor) and thing.dim() else len(thing)


@contextlib.contextmanager
def _symbolic_len(model: nn.Module) -> Iterator[None]:
    """Python's `len` insists on an int, so `x.view(len(x), -1)` would fix the batch. Hide it from the model's code."""
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    methods = [member for cls in classes for member in vars(cls).values() if inspect.isfunction(member)]
    scopes = {
        id(method.__globals__): method.__globals__
        for method in map(inspect.unwrap, methods)
        if inspect.isfunction(method)
    }
    users = [scope for scope in scopes.values() if is_users(scope) and "len" not in scope]
    for scope in users:
        scope["len"] = _length
    try:
        yield
    finally:
        for scope in users:
            del scope["len"]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """PyTorch prints its half-made graph when tracing fails, and warns of matters that are handled here."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def capture(model: nn.Module, signature: Signature, tensors: Mapping[str, Tensor], free: Collection[Axis]) -> Capture:
    """Trace the model on `tensors`. Each of the `free` axes stays symbolic unless the model fixes it."""
    found: list[Any] = []
    flat = _Flat(model, signature, found.append)
    shapes = [{i: Dim.AUTO for i in range(x.dim()) if (name, i) in free} or None for name, x in tensors.items()]
    decisions: dict[Any, str] = {}
    with (
        quietly(),
        _watching(decisions),
        _symbolic_len(model),
        _replaced(FakeTensor, "tolist", lambda tensor, original=FakeTensor.tolist: tolist(original, tensor)),
        # The first reads a mask's data, for a hint. The second repeats checks that the example has passed, with int().
        _replaced(nn.modules.transformer, "_detect_is_causal_mask", lambda mask, hint=None, size=None: hint is True),
        _replaced(nn.RNNBase, "check_hidden_size", lambda *args: None),
        _replaced(nn.RNNBase, "get_expected_hidden_size", lambda *args: None),
        _replaced(nn.LSTM, "get_expected_cell_size", lambda *args: None),
    ):
        program = torch.export.export(flat, ([x.clone() for x in tensors.values()],), dynamic_shapes=(shapes,))
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    fakes = [nodes[str(name)].meta["val"] for name in program.graph_signature.user_inputs]
    sizes = fakes[0].fake_mode.shape_env  # it may have merged or fixed symbols since a condition was noted
    assumptions = [sizes.replace(guard.expr) for guard in sizes.guards]
    decisions = {sizes.replace(condition): where for condition, where in decisions.items()}
    outputs, structure, longest_matters = found[-1]
    inputs = dict(zip(tensors, fakes, strict=True))
    return Capture(program, inputs, outputs, structure, decisions, assumptions, longest_matters)
