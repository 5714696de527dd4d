"""Watch a forward pass, and record which operator feeds which."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from sentei.channels.activations import ACTIVATIONS
from sentei.channels.running import Inputs, copy_model, named_tensors, repeatable, tensors_in
from sentei.channels.sites import Site, SiteFinder, Visit

SAMPLE = 4096  # values kept from each tensor, for comparing activations

_ROLES = {
    "layer": "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    "product": "matmul mm addmm bmm einsum",  # a layer if one factor is a weight
    "block": "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell run_stack bilinear embedding "
    "multi_head_attention_forward run_attention",
    "batch_norm": "batch_norm",
    "norm": "layer_norm group_norm instance_norm rms_norm",
    "pool": "mean amax interpolate "
    + " ".join(f"{kind}_pool{n}d" for kind in ("max", "avg", "adaptive_max", "adaptive_avg") for n in (1, 2, 3)),
    "layout": "view reshape flatten unflatten transpose permute squeeze unsqueeze contiguous clone to float pad "
    "__getitem__ dropout dropout1d dropout2d dropout3d",
    "join": "cat concat stack",
    "add": "add",
}
_ROLE_OF = {op: role for role, ops in _ROLES.items() for op in ops.split()}
_NUMBERS = {  # the arguments that an activation's name must carry
    "hardtanh": {"min_val": -1.0, "max_val": 1.0},
    "leaky_relu": {"negative_slope": 0.01},
    "elu": {"alpha": 1.0},
    "celu": {"alpha": 1.0},
    "softplus": {"beta": 1.0, "threshold": 20.0},
}


@dataclass(eq=False)
class Node:
    """One call of an operator on data. `role` is a key of `_ROLES`, "activation", "input" or "other"."""

    op: str
    role: str
    inputs: list["Node"]
    visit: Visit | None = None
    module: str = ""  # the innermost module that was running
    layer: str = ""  # the nearest layer at or before it, along first arguments
    parameters: tuple[str, ...] = ()  # the names of those among its arguments
    weights: tuple[str, ...] = ()  # the same, but only if scaling them scales its result and nothing else
    activation: str = ""
    before: Tensor | None = None  # a sample of an activation's argument
    after: Tensor | None = None  # a sample of the result
    users: list["Node"] = field(default_factory=list)
    is_output: bool = False
    depth: int = 0  # the most layers on any path from the inputs

    @property
    def identity(self) -> tuple:
        """Equal for the calls that an edit must treat alike: the turns of a loop over time, and both modes."""
        return self.op, self.module, self.layer, self.visit and self.visit.site


@dataclass
class Flow:
    """The nodes, in the order in which they ran.

    calls: for each call of each module, the node that it returned, and whether that was all it did to its one argument.
    """

    nodes: list[Node] = field(default_factory=list)
    replayed: set[Site] = field(default_factory=set)
    visits: list[tuple[Visit, Node | None]] = field(default_factory=list)
    calls: dict[str, list[tuple[Node | None, bool]]] = field(default_factory=dict)


def watch(model: nn.Module, inputs: Inputs, training: bool) -> Flow:
    """Run a private copy of the model."""
    model = copy_model(model).train(training)
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.eval()  # the same operator, and it accepts a batch of one
    inputs = inputs.copied(model)
    recorder = _Recorder(model, SiteFinder(model))
    for tensor in tensors_in((inputs.args, inputs.kwargs)):
        recorder.remember(tensor, Node("input", "input", []))
    with repeatable(), recorder:
        outputs = inputs.call(model)
    for node in recorder.producers(outputs):
        node.is_output = True
    readers = Counter(name for name, _ in {(name, n.identity) for n in recorder.flow.nodes for name in n.parameters})
    for node in recorder.flow.nodes:
        if any(readers[name] > 1 for name in node.weights):  # tied: scaling it would change another layer
            node.weights = ()
    return recorder.flow


class _Recorder(TorchFunctionMode):
    def __init__(self, model: nn.Module, finder: SiteFinder) -> None:
        super().__init__()
        self.flow, self.finder = Flow(replayed=finder.replayed), finder
        self.made_by: dict[int, tuple[weakref.ref, Node]] = {}
        self.parameters = {id(t): name for name, t in named_tensors(model).items() if isinstance(t, nn.Parameter)}
        self.running: list[tuple[str, int]] = [("", 0)]
        for path, module in model.named_modules():
            module.register_forward_pre_hook(lambda *_, path=path: self.running.append((path, len(self.flow.nodes))))
            module.register_forward_hook(self._leave, prepend=True, with_kwargs=True)

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        path, start = self.running.pop()
        result = next(self.producers(output), None) if isinstance(output, Tensor) else None
        is_alone = len(args) == 1 and not kwargs and self.flow.nodes[start:] == [result]
        self.flow.calls.setdefault(path, []).append((result, is_alone))

    def remember(self, tensor: Tensor, node: Node) -> None:
        self.made_by[id(tensor)] = weakref.ref(tensor), node

    def producers(self, value: Any) -> Iterator[Node]:
        for tensor in tensors_in(value):
            entry = self.made_by.get(id(tensor))
            if entry and entry[0]() is tensor:
                yield entry[1]

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        op = getattr(func, "__name__", "")
        name = op if op.endswith("__") else op.removesuffix("_")
        inputs, given = list(self.producers((args, kwargs))), tensors_in((args, kwargs))
        role = "activation" if name in ACTIVATIONS else _ROLE_OF.get(name, "other")
        visit = self.finder.visit(op) if role != "other" else None
        before = _sample(given[0]) if role == "activation" else None  # it may be about to change in place
        result = func(*args, **kwargs)
        outputs = args[:1] if op == "__setitem__" else tensors_in(result)
        node = None
        if inputs and outputs and not op.startswith("new_") and not op.endswith("_like"):  # those read only a shape
            if role == "product":
                role = "layer" if len(inputs) < len(given) else "other"
            node = Node(op, role, inputs, visit, self.running[-1][0], before=before)
            self._describe(node, given)
            if role == "activation":
                node.activation = _activation_name(name, args[1:], kwargs)
            elif role != "other" and len(outputs) == 1 and outputs[0].is_floating_point():
                node.after = _sample(outputs[0])
            for tensor in outputs:
                self.remember(tensor, node)
            self.flow.nodes.append(node)
        if visit:
            self.flow.visits.append((visit, node))
        return result

    def _describe(self, node: Node, given: list[Tensor]) -> None:
        own = node.parameters = tuple(self.parameters[id(t)] for t in given if id(t) in self.parameters)
        is_layer = node.role in ("layer", "block")
        if node.role in ("batch_norm", "norm") or len(own) + len(node.inputs) == len(given):
            node.weights = own
        if node.role == "add" and len(node.inputs) == 1:
            node.role = "bias"
        node.layer = node.inputs[0].layer
        if is_layer:
            plain = next((name for name in own if not name.rpartition(".")[2].startswith(("weight", "bias"))), None)
            node.layer = plain or node.module
        node.depth = max(source.depth for source in node.inputs) + is_layer
        for source in dict.fromkeys(node.inputs):
            source.users.append(node)


def _sample(tensor: Tensor) -> Tensor:
    flat = tensor.detach().flatten()
    if len(flat) > SAMPLE:
        flat = flat[torch.randint(len(flat), (SAMPLE,), generator=torch.Generator().manual_seed(0))]
    return flat.to("cpu", torch.float32, copy=True).nan_to_num(0.0, 0.0, 0.0)


def _activation_name(name: str, args: tuple, kwargs: dict[str, Any]) -> str:
    if name == "gelu" and kwargs.get("approximate") == "tanh":
        return "gelu_tanh"
    defaults = _NUMBERS.get(name, {})
    numbers = defaults | dict(zip(defaults, args, strict=False)) | {k: kwargs[k] for k in defaults if k in kwargs}
    if name == "hardtanh" and list(numbers.values()) == [0, 6]:
        return "relu6"
    return name if numbers == defaults else " ".join([name, *(repr(float(n)) for n in numbers.values())])
