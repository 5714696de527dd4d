"""Follow the channels of a model through a real forward pass, in eval mode and in training mode."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from sentei.channels.operators import RULES
from sentei.channels.record import CallKey, DeadTest, Record
from sentei.channels.running import Inputs, copy_model, named_tensors, tensors_in
from sentei.channels.shadows import Axis, Call, NoRuleError, Shadow, Shadows, labels_of
from sentei.channels.watching import Watcher
from sentei.errors import SenteiError

OUTPUT = "is an output of the model"


class Tracer(Watcher):
    def __init__(self, model: nn.Module, test: DeadTest) -> None:
        super().__init__(model)
        self.record = Record()
        self.shadows = Shadows(self.record, test)
        self.calls = 0
        self.seen_by: dict[str, dict[int, np.ndarray]] = defaultdict(dict)  # the axes in reach of each module's code
        self.training = False
        self.record.labels.pin(np.arange(0), OUTPUT)  # the earliest reason is the one shown, and this is the plainest
        self._label_weights()

    def _label_weights(self) -> None:
        for name, tensor in named_tensors(self.model).items():
            if tensor not in self.shadows and not tensor.is_sparse:
                axes = [
                    Axis(self.record.labels.fresh(length), self.shadows.constants(tensor.detach(), dim))
                    if length > 1
                    else None
                    for dim, length in enumerate(tensor.shape)
                ]
                is_scalar = isinstance(tensor, nn.Parameter) and tensor.numel() == 1 and tensor.is_floating_point()
                fill = float(tensor.detach()) if is_scalar else math.nan
                self.shadows.put(tensor, Shadow(axes, learned=True, name=name, fill=fill))
            self.record.tensors[name] = tuple(map(labels_of, self.shadows.get(tensor).axes))
        self.record.sizes = {name: tuple(parameter.shape) for name, parameter in self.model.named_parameters()}

    def follow(self, inputs: Inputs, training: bool) -> Any:
        self.record.steps[training] = {}
        self.training = training
        output = self.run(inputs, training)
        for tensor in tensors_in(output):
            self._note_use(self.shadows.get(tensor), None)
            self._pin(self.shadows.get(tensor), OUTPUT)
        return output

    def handle(self, key: CallKey, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.calls += 1
        call = Call(self.shadows, self.running[-1], key[1], self.calls, func, args, kwargs)
        call.result = func(*args, **kwargs)
        for tensor in call.tensors:
            normalised = call.name == "batch_norm" and tensor is call.input and isinstance(args[1], Tensor)
            self._note_use(call.shadow(tensor), call.shadow(args[1]).name if normalised else None)
        results = tensors_in(call.result)
        try:
            if call.name not in RULES or any(tensor.is_nested for tensor in (*call.tensors, *results)):
                raise NoRuleError
            RULES[call.name](call)
        except Exception:  # also a form of the call that the rule does not foresee, such as sparse weights
            for tensor in call.tensors:
                self._pin(call.shadow(tensor), f"there is no rule for {call.place}")
            for tensor in results:
                if not tensor.is_nested:
                    call.put(tensor, [None] * tensor.dim())
        else:
            self.record.steps[self.training][key] = call.step
            if not self.training:
                self.record.macs += call.macs
        self._note_reach(call.path, results)
        return call.result

    def returned(self, path: str, module: nn.Module, output: Any) -> None:
        self._note_reach(self.running[-1][0], tensors_in(output))
        if isinstance(module, nn.Transformer) and (stream := self.shadows.get(output).axes[-1]):
            self.record.attributes[path, "d_model"] = lambda count: count(stream.labels)  # it checks its inputs by this
        computed = {f"{path}.{name}": value for name, value in vars(module).items() if name.startswith("weight")}
        if isinstance(module, ParametrizationList):
            computed = {path.replace("parametrizations.", ""): output}
        for name, weight in computed.items():
            if isinstance(weight, Tensor) and weight in self.shadows:
                self.record.computed[name.lstrip(".")] = tuple(map(labels_of, self.shadows.get(weight).axes))

    def _note_use(self, shadow: Shadow, running_mean: str | None) -> None:
        if shadow.name:
            self.record.uses[shadow.name].add(self.calls)
        if shadow.read:
            shadow.read.followers.append((self.calls if running_mean else 0, running_mean))
        if shadow.pin_on_use:
            self.record.labels.pin(*shadow.pin_on_use)

    def _note_reach(self, path: str, tensors: list[Tensor]) -> None:
        reach = self.seen_by[path]
        for tensor in tensors:
            shadow = self.shadows.get(tensor)
            reach.update({id(axis.labels): axis.labels for axis in (*shadow.axes, *(shadow.rows or ())) if axis})

    def _pin(self, shadow: Shadow, reason: str) -> None:
        for axis in (*shadow.axes, *(shadow.rows or ())):
            if axis is not None:
                self.record.labels.pin(axis.labels, reason)

    def pin_for_idle_layers(self) -> None:
        """A layer that did not run may run on other inputs, so it keeps whatever it could be reading."""
        for name, shape in self.record.sizes.items():
            if name in self.record.uses or not shape:
                continue
            owner = name
            while owner and owner not in self.seen_by:
                owner = owner.rpartition(".")[0]
            lengths = set(shape[:2]) | {shape[-1]}
            for labels in self.seen_by[owner].values():
                if len(labels) in lengths:
                    self.record.labels.pin(labels, f"'{name}' is not used on the example inputs, and may depend on it")

    def pin_for_open_loops(self) -> None:
        """Weights that only ever read an initial state belong to a loop of one step. Its next state may be any axis."""
        record, labels = self.record, self.record.labels
        unwritten = ~labels.marks(written for _, written in record.writers)
        dangling = unwritten & labels.marks(read.labels for read in record.reads if read.weight)
        states = [axis for axis in record.made.values() if dangling[labels.roots(axis)].all() and labels.any_free(axis)]
        lengths = set(map(len, states))
        for axis in record.axes.values():
            if len(axis) in lengths:
                labels.pin(axis, "may be the state of a loop that the example inputs run only once")

    def pin_ignored(self, paths: Iterable[str]) -> None:
        for path in paths:
            for name in named_tensors(self.model.get_submodule(path)):
                for labels in self.record.tensors[f"{path}.{name}".lstrip(".")]:
                    if labels is not None:
                        self.record.labels.pin(labels, f"'{path}' is ignored")


def record_model(
    model: nn.Module, inputs: Inputs, ignore: Iterable[str], test: DeadTest
) -> tuple[Record, list[Tensor]]:
    """Trace a copy of the model. Also return the tensors that it gives in eval mode."""
    tracer = Tracer(copy_model(model), test)
    tracer.pin_ignored(ignore)
    try:
        outputs = [tensor.clone() for tensor in tensors_in(tracer.follow(inputs, training=False))]
    except Exception as error:
        raise SenteiError(f"the model fails on the example inputs: {type(error).__name__}: {error}") from error
    if not any(tensor.numel() for tensor in outputs):
        raise SenteiError("the model returns no tensors with values on the example inputs, so no cut can be checked")
    if all(tensor.isnan().all() for tensor in outputs):
        raise SenteiError("the model returns only NaN on the example inputs, so no cut can be checked")
    try:
        tracer.follow(inputs, training=True)
    except Exception:  # it may want targets; the layers that only training reaches then count as idle
        del tracer.record.steps[True]
    tracer.pin_for_idle_layers()
    tracer.record.labels.settle()
    tracer.pin_for_open_loops()
    return tracer.record, outputs
