"""Turning an exported program into a graph, one operator at a time."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.utils._pytree import tree_leaves, tree_map_only

from sentei.codegen.index import Expr
from sentei.errors import SenteiError, UnsupportedError
from sentei.graph.ir import Graph, Value
from sentei.graph.operators import FLOAT, INT64
from sentei.interchange.torch_in.capture import Capture, quietly
from sentei.interchange.torch_in.operators import OPERATORS, Call, Complex, Packed, apply_row, lift
from sentei.interchange.torch_in.sizes import MustBeFixed, Ratio, Symbols, as_operand, scalar_operation

# Regions that change only how gradients are kept or which floats are used, and the position of their body.
_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
_FAILED = object()
_HINTS = {
    **dict.fromkeys(("item", "_local_scalar_dense"), "a number that depends on the data"),
    "batch_sizes": "the batch_sizes of a packed sequence",
    "sorted_indices": "the sorted_indices of a packed sequence",
}


def name_of(target: Any) -> str:
    """The key in `OPERATORS`. An in-place operator goes by the name of the one that returns a new tensor."""
    if not isinstance(target, torch._ops.OpOverload):
        return str(getattr(target, "__name__", target))
    name = target.overloadpacket.__name__
    if target.namespace not in ("aten", "sentei"):
        return f"{target.namespace}.{name}"
    if name.startswith("__"):
        return name.replace("__i", "__") if target._schema.is_mutable else name
    return name.removesuffix("_")


def layer_of(node: fx.Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path.startswith("model.")]
    return paths[-1].removeprefix("model.") if paths else ""


def _live(graph: fx.Graph) -> Iterator[fx.Node]:
    live = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in live:
            live.update(node.all_input_nodes)
    return (node for node in graph.nodes if node in live)


def _writes_through_views(graph: fx.Graph) -> bool:
    """Whether an in-place operator changes a tensor that is read later under another name."""
    position = {node: i for i, node in enumerate(graph.nodes)}
    last_read: dict[int, int] = {}  # by storage, over the nodes so far
    for node, here in position.items():
        value = node.meta.get("val")
        if not isinstance(value, Tensor):
            continue
        storage = value.untyped_storage()._cdata
        schema = getattr(node.target, "_schema", None)
        if schema is not None and schema.is_mutable and last_read.get(storage, 0) > here:
            return True
        reads = [position[user] for user in node.users if name_of(user.target) != "sym_size"]
        last_read[storage] = max(last_read.get(storage, 0), *reads, 0)
    return False


def functional(program: ExportedProgram) -> ExportedProgram:
    """The program with no writes that matter. Rewriting it takes as long as tracing, so it is done only if needed."""
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, fx.GraphModule)]
    # A write inside a region may reach a tensor outside it.
    inner = (getattr(node.target, "_schema", None) for graph in graphs[1:] for node in graph.nodes)
    if not _writes_through_views(program.graph) and not any(schema and schema.is_mutable for schema in inner):
        return program
    with quietly():
        return program.run_decompositions({})


def decomposed(program: ExportedProgram) -> ExportedProgram:
    """The program with PyTorch's own definitions in place of the operators that have no lowering."""
    with quietly():
        table = torch.export.default_decompositions()
        return program.run_decompositions({op: rule for op, rule in table.items() if name_of(op) not in OPERATORS})


class Lowering:
    """A node's result is a `Value`, a list of them, a size, or a PyTorch tensor while it is a constant."""

    def __init__(self, graph: Graph, capture: Capture, symbols: Symbols) -> None:
        self.graph, self.capture, self.symbols = graph, capture, symbols
        self.missing: dict[str, dict[str, None]] = defaultdict(dict)  # what is unsupported, and in which layers
        self.squeezed: list[Expr] = []
        self._lifted: dict[Tensor, Value] = {}
        self._shared: dict[Any, Any] = {}

    def lower(self) -> None:
        program = self.capture.program
        stored, inputs = {**program.state_dict, **program.constants}, iter(self.graph.inputs.values())
        signature = program.graph_signature
        arguments = [stored[spec.target] if spec.target else next(inputs) for spec in signature.input_specs]
        results = self._run(program.graph_module, arguments)
        if self.missing:
            lines = [f"  {what}, in {_some(layers)}" for what, layers in self.missing.items()]
            raise UnsupportedError("\n".join(["the model uses what sentei does not support:", *lines]))
        kinds = [spec.kind for spec in signature.output_specs]
        returned = [y for y, kind in zip(results, kinds, strict=True) if kind == OutputKind.USER_OUTPUT]
        for name, y in zip(self.capture.outputs, returned, strict=True):
            if isinstance(y, Packed):
                raise UnsupportedError("the model returns a packed sequence: pass it through pad_packed_sequence")
            if isinstance(y, Complex):
                raise UnsupportedError("the model returns a complex tensor: pass it through torch.view_as_real")
            y = as_operand(self.graph, self._value(y))
            self.graph.outputs[name] = self.graph.lift(y, INT64 if isinstance(y, int | Expr) else FLOAT)

    def _run(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        results = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in _live(module.graph):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), results.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "get_attr":
                results[node] = operator.attrgetter(str(node.target))(module)
            elif node.op == "call_function":
                with self.graph.within(layer_of(node)):
                    try:
                        results[node] = self._call(node, args, kwargs)
                    except UnsupportedError as error:
                        self.missing[str(error)][self.graph.layer] = None
                        results[node] = _FAILED

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target: Any = node.target
        name, leaves = name_of(target), tree_leaves((args, kwargs))
        if name in _REGIONS:
            body, *inputs = args[_REGIONS[name] :]
            return self._run(body, inputs)
        if isinstance(target, torch._ops.HigherOrderOperator):
            raise UnsupportedError(f"control flow by {name}")
        failed = any(leaf is _FAILED for leaf in leaves)
        constant = not failed and not any(isinstance(leaf, Value | Expr | Ratio | Packed | Complex) for leaf in leaves)
        if not isinstance(target, torch._ops.OpOverload):
            if constant or (target is operator.getitem and not failed):
                result = target(*args, **kwargs)
                if isinstance(result, UnsupportedError):  # an output that a row does not compute
                    raise result
                return result
            return _FAILED if failed else self._scalar(node, name, list(args))
        if constant and target.namespace != "sentei" and torch.Tag.nondeterministic_seeded not in target.tags:
            if target._schema.is_mutable:
                args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))
            return target(*args, **kwargs)
        if name not in OPERATORS:
            raise UnsupportedError(_HINTS.get(name, name))
        return _FAILED if failed else self._operator(node, name, args, kwargs)

    def _scalar(self, node: fx.Node, name: str, operands: list[Any]) -> Any:
        result = scalar_operation(self.graph, name, operands)
        if result is not None:
            return result
        expression = node.meta["val"].node.expr
        if names := self.symbols.names(expression):
            raise MustBeFixed(names, f"the model applies {name} to it")
        return node.meta["val"].node.pytype(self.symbols.bound(expression))

    def _value(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            if argument not in self._lifted:
                self._lifted[argument] = lift(self.graph, argument)
            return self._lifted[argument]
        return [self._value(item) for item in argument] if isinstance(argument, list) else argument

    def _operator(self, node: fx.Node, name: str, args: Any, kwargs: Any) -> Any:
        positional, keywords = [], {}
        for i, parameter in enumerate(node.target._schema.arguments):  # type: ignore[union-attr]
            if parameter.name in ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"):
                continue  # the result's dtype is known, and the rest change no value
            given = args[i] if i < len(args) else kwargs.get(parameter.name, parameter.default_value)
            given = as_operand(self.graph, self._value(given))
            if parameter.kwarg_only:
                keywords[parameter.name] = given
            else:
                positional.append(given)
        call = Call(self.graph, node.meta.get("val"), self.capture.longest_matters, self._shared, self.squeezed)
        try:
            return apply_row(name, call, positional, keywords)
        except UnsupportedError:
            raise
        except SenteiError as error:
            raise UnsupportedError(f"{name} as it is used here ({error})") from error


def _some(layers: dict[str, None]) -> str:
    names = [repr(layer) if layer else "the model's own forward" for layer in layers]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
