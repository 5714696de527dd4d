"""From a model and an example to a graph: trace with every plausible axis free, and fix those that cannot be."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from sentei.channels.running import copy_model, repeatable, require_eager, unwrapped
from sentei.codegen import index
from sentei.codegen.index import Index
from sentei.errors import SenteiError, UnsupportedError
from sentei.graph.evaluate import evaluate
from sentei.graph.ir import Graph
from sentei.graph.rewrite import live_nodes
from sentei.interchange.free_axes import Dynamic, free_axes
from sentei.interchange.torch_in import axes
from sentei.interchange.torch_in.capture import Axis, Capture, capture, tracing
from sentei.interchange.torch_in.lowering import Lowering, decomposed, functional
from sentei.interchange.torch_in.operators import dtype_of
from sentei.interchange.torch_in.rerolling import reroll
from sentei.interchange.torch_in.signature import Signature, flatten_result
from sentei.interchange.torch_in.sizes import MustBeFixed, Symbols


def read_torch(
    model: nn.Module, example_inputs: Any, dynamic: Dynamic | None = None, constants: Mapping[str, Any] | None = None
) -> Graph:
    """What the model computes in eval mode. The model itself is not touched."""
    if isinstance(model, torch.jit.ScriptModule):
        raise UnsupportedError("a TorchScript model cannot be read: pass the Python module, or an ONNX file of it")
    require_eager(model)
    if example_inputs is None:
        raise SenteiError("a PyTorch model needs example_inputs")
    with tracing, repeatable():
        model = copy_model(unwrapped(model)).cpu()
        model.eval()
        return reroll(_Reader(model, Signature(model, example_inputs, constants), dynamic).read())


def _agree(ours: list[np.ndarray], theirs: list[np.ndarray], tolerance: float) -> bool:
    """Axes of size 1 aside, since `squeeze()` drops a batch of one."""

    def close(a: np.ndarray, b: np.ndarray) -> bool:
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        return a.shape == b.shape and np.allclose(a, b, 0, tolerance * scale, equal_nan=True)

    return len(ours) == len(theirs) and all(close(a.squeeze(), b.squeeze()) for a, b in zip(ours, theirs, strict=True))


def _array(x: Any) -> np.ndarray:
    return torch.as_tensor(x).detach().double().numpy()


def _with_noise(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """An example is often zeros, which would hide most differences."""
    return {name: x + torch.rand_like(x) if x.is_floating_point() else x for name, x in tensors.items()}


class _Reader:
    def __init__(self, model: nn.Module, signature: Signature, dynamic: Dynamic | None) -> None:
        self.model, self.signature, self.example = model, signature, signature.example
        self.runner = copy_model(model)  # real runs may fill caches, which the trace must not find
        chosen = free_axes(dynamic, {name: x.dim() for name, x in self.example.items()})
        self.named = {(name, axis): symbol for name, each in chosen.items() for axis, symbol in each.items()}
        self.guessed = {axis for axis in axes.guess_axes(model, self.example) if axis[0] not in chosen}
        self.free = self.guessed | self.named.keys()

    def read(self) -> Graph:
        self._check_example()
        while True:
            wide = axes.widest(self.example, self.free, lambda tensors: self._try(tensors) is not None)
            self._fix({axis for axis in self.free - wide if self._size(axis) < 2}, "the model fails at other sizes")
            traced = self._capture(axes.widened(self.example, wide))
            if traced is None:
                continue
            # An axis that was widened and then fixed, or tied to one that was not, no longer describes the example.
            others = {axes.symbol_at(traced, axis) for axis in self.free - wide} | {None}
            if stale := {axis for axis in wide if axes.symbol_at(traced, axis) in others}:
                self._fix(stale, "the model's code fixes it, as a Python loop over it does")
                continue
            graph = self._lower_freely(traced, wide)
            if graph is None:
                continue
            if not wide or self._reproduces(graph, _with_noise(self.example)):
                return graph
            self._fix({max(wide, key=lambda axis: axis[::-1])}, "the model treats a size of 1 differently")

    def _size(self, axis: Axis) -> int:
        return self.example[axis[0]].shape[axis[1]]

    def _fix(self, fixed: set[Axis], reason: str) -> None:
        for name, axis in sorted(fixed & self.named.keys()):
            raise UnsupportedError(f"axis {axis} of input {name!r} cannot be free: {reason}")
        self.free -= fixed

    def _answer(self, tensors: Mapping[str, Tensor]) -> list[np.ndarray]:
        outputs: dict[str, Any] = {}
        flatten_result(self.signature.call(self.runner, [x.clone() for x in tensors.values()]), outputs, {})
        return [_array(y) for y in outputs.values()]

    def _try(self, tensors: Mapping[str, Tensor]) -> list[np.ndarray] | None:
        try:
            return self._answer(tensors)
        except Exception:
            return None

    def _check_example(self) -> None:
        try:
            first = self._answer(self.example)
        except SenteiError:
            raise
        except Exception as error:
            raise SenteiError(f"the model fails on example_inputs: {type(error).__name__}: {error}") from error
        if not first:
            raise SenteiError("the model returns no tensor")
        self._try(_with_noise(self.example))
        if not _agree(self._try(self.example) or [], first, 1e-6):
            raise UnsupportedError(
                "in eval mode the model answers the same input differently the second time: it draws random numbers, "
                "or keeps state between calls. Pass any state in and out of forward"
            )

    def _reproduces(self, graph: Graph, tensors: Mapping[str, Tensor]) -> bool:
        expected = self._try(tensors)
        try:
            return expected is not None and _agree(
                evaluate(graph, [_array(x) for x in tensors.values()]), expected, 1e-2
            )
        except SenteiError:
            return False

    def _capture(self, tensors: Mapping[str, Tensor]) -> Capture | None:
        """None means that fewer axes are now free, and that it is worth another try."""
        try:
            traced = capture(self.model, self.signature, tensors, self.free)
            traced.program = functional(traced.program)
            return traced
        except SenteiError:
            raise
        except Exception as error:
            where = _users_line(error)
            if isinstance(error, GuardOnDataDependentSymNode):
                raise UnsupportedError(f"a branch or a size depends on the values in a tensor{where}") from error
            guessed = self.free & self.guessed
            if not guessed:
                cause = str(error).strip().partition("\n")[0]
                raise UnsupportedError(f"the model cannot be traced{where}: {type(error).__name__}: {cause}") from error
            self.free -= {axis for axis in guessed if axis[1]} or guessed
            return None

    def _lower_freely(self, traced: Capture, wide: set[Axis]) -> Graph | None:
        """None means that a widened axis has to be fixed, which needs a new trace."""
        if lost := {axis for axis in self.named if axes.symbol_at(traced, axis) is None}:
            self._fix(lost, "the model's weights or code fix it, as a Python loop over it does")
        names, whole = axes.name_symbols(traced, self.free, self.named), True
        while True:
            try:
                graph = self._lower(traced, names)
                if not (twins := _twins(graph, self.named.values())):
                    return graph
                names = {symbol: twins.get(name, name) for symbol, name in names.items()}
            except MustBeFixed as problem:
                named = {axis: names.get(axes.symbol_at(traced, axis)) for axis in self.free}
                # Fixing some may be enough, so the batch and the user's choices are the last to go.
                spared = {name for axis, name in named.items() if axis[1] == 0 or axis in self.named}
                fixed = {axis for axis, name in named.items() if name in (problem.symbols - spared or problem.symbols)}
                self._fix(fixed, str(problem))
                if fixed & wide:
                    return None
                names = axes.name_symbols(traced, self.free, self.named)
            except UnsupportedError as error:
                if not whole:
                    raise
                try:
                    traced.program, whole = decomposed(traced.program), False
                except Exception:
                    raise error from None

    def _lower(self, traced: Capture, names: Mapping[Any, str]) -> Graph:
        graph = Graph(structure=traced.structure)
        sizes: dict[Any, Index] = {}
        for name, x in self.example.items():
            shape: list[Index] = []
            for i, size in enumerate(x.shape):
                symbol = axes.symbol_at(traced, (name, i))
                if symbol in names and graph.example.setdefault(names[symbol], size) != size:
                    raise SenteiError(f"dynamic ties axes as {names[symbol]!r}, but their sizes in the example differ")
                shape.append(index.symbol(names[symbol]) if symbol in names else size)
                if symbol is not None:
                    sizes[symbol] = shape[-1]
            graph.input(name, dtype_of(x.dtype), tuple(shape))
        symbols = Symbols(sizes)
        for name, fake in traced.inputs.items():
            for size in fake.shape:  # an axis that follows from others is fixed, and so they must be
                if isinstance(size, torch.SymInt) and not size.node.expr.is_Symbol and symbols.names(size.node.expr):
                    raise MustBeFixed(symbols.names(size.node.expr), f"the size of {name!r} is worked out from it")
        lowering = Lowering(graph, traced, symbols)
        lowering.lower()
        graph.nodes = live_nodes(graph)
        self._keep_assumptions(graph, traced, symbols)
        self._check_freedom(graph)
        self._keep_decisions(graph, traced, symbols)
        self._check_squeezes(graph, lowering.squeezed)
        return graph

    def _keep_assumptions(self, graph: Graph, traced: Capture, symbols: Symbols) -> None:
        """PyTorch assumes an equality wherever a size became a plain number. Its other guards are about strides."""
        reason = "the model's code uses its value as a plain number"
        for condition in traced.assumptions:
            if getattr(condition, "rel_op", "") == "==" and condition.rhs.is_number:
                for slack in symbols.slacks(condition, reason):
                    graph.require(slack, f"the model was traced at a size for which {_spell(condition, symbols)}")

    def _check_freedom(self, graph: Graph) -> None:
        """Fix the sizes with which the graph rejects the example, or any larger input."""
        guessed = graph.example.keys() - self.named.values()
        for slack, reason in graph.requirements.items():
            used = index.symbols(slack)
            if index.evaluate(slack, graph.example) < 0:
                raise MustBeFixed(used, reason)
            if -slack in graph.requirements and used & guessed:
                doubled = {name: size * 2 if name in used else size for name, size in graph.example.items()}
                if index.evaluate(slack, doubled) != 0:
                    raise MustBeFixed(used & guessed, reason)
        for y in graph.outputs.values():  # x.view(-1, 784) would let the batch grow with the picture
            for atom in (atom for size in y.shape for monomial in index.terms(size) for atom in monomial):
                if atom.op == "div" and len(used := index.symbols(*atom.args) & guessed) > 1:
                    raise MustBeFixed(used, "the model merges it with the batch")

    def _keep_decisions(self, graph: Graph, traced: Capture, symbols: Symbols) -> None:
        """Every call must take the branches that the trace took, unless a size of 1 is shown to make no difference."""
        needed = {}
        for condition, where in traced.decisions.items():
            reason = f"it was traced where {_spell(condition, symbols)}, which {where} tests"
            needed.update(dict.fromkeys(symbols.slacks(condition, reason), reason))
        harmless: dict[str, bool] = {}
        for slack, reason in needed.items():
            used = index.symbols(slack)
            if len(used) == 1 and _only_excludes_one(slack):
                (name,) = used
                if name not in harmless:
                    harmless[name] = self._reproduces(graph, self._cut_down(graph, {name: 1}))
                if harmless[name]:
                    continue
            if index.evaluate(slack, graph.example) < 0:
                raise MustBeFixed(used, reason)
            graph.require(slack, reason)

    def _check_squeezes(self, graph: Graph, sizes: Collection[Index]) -> None:
        """Where PyTorch squeezes a free axis away, later axes move. Refuse that size if the values then differ."""
        for size in dict.fromkeys(sizes):
            used = {name: graph.example[name] for name in index.symbols(size)}
            trials = ({name: min(n, most) for name, most in used.items()} for n in range(1, max(used.values()) + 1))
            smallest = next((trial for trial in trials if index.evaluate(size, trial) == 1), None)
            if smallest is None:
                continue
            tensors = self._cut_down(graph, smallest)
            if self._try(tensors) is not None and not self._reproduces(graph, tensors):
                reason = f"the model squeezes an axis of size {size}, and computes something else when that is 1"
                if index.evaluate(size, used) == 1:
                    raise MustBeFixed(used, reason)
                graph.require(size - 2, reason)

    def _cut_down(self, graph: Graph, sizes: Mapping[str, int]) -> dict[str, Tensor]:
        """The example with noise, and with these smaller values of some symbols."""
        tensors = {
            key: self.example[key][tuple(slice(sizes.get(str(size))) for size in x.shape)]
            for key, x in graph.inputs.items()
        }
        return _with_noise(tensors)


def _twins(graph: Graph, preferred: Collection[str]) -> dict[str, str]:
    """A symbol that must always equal another, and that other."""
    names = sorted(graph.example, key=lambda name: name not in preferred)
    for kept, dropped in itertools.combinations(names, 2):
        gap = index.symbol(kept) - index.symbol(dropped)
        if gap in graph.requirements and -gap in graph.requirements:
            return {dropped: kept}
    return {}


def _only_excludes_one(slack: Index) -> bool:
    return index.typical(slack, 1) < 0 and all(index.typical(slack, size) >= 0 for size in (*range(2, 66), 2**30))


def _spell(condition: Any, symbols: Symbols) -> str:
    text = f"{condition.lhs} {condition.rel_op} {condition.rhs}" if hasattr(condition, "rel_op") else str(condition)
    for symbol in sorted(condition.free_symbols, key=lambda symbol: -len(symbol.name)):
        text = text.replace(symbol.name, str(symbols.sizes.get(symbol, symbol)))
    return text


def _users_line(error: BaseException) -> str:
    """The innermost place in the traceback that is not PyTorch's or sentei's code."""
    where, entry = "", error.__traceback__
    while entry is not None:
        module = entry.tb_frame.f_globals.get("__name__", "")
        if module and module.partition(".")[0] not in ("torch", "sentei", "contextlib", "sympy"):
            where = f" (in {entry.tb_frame.f_code.co_qualname}, line {entry.tb_lineno})"
        entry = entry.tb_next
    return where
