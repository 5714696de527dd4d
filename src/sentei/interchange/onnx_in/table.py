"""The table of ONNX operators. A handler's signature is its whole contract with the file.

Positional parameters are the node's inputs, and their annotations say in which form they arrive; older operator sets
give some of them as attributes. Keyword-only parameters are attributes, and a `Literal` lists the values that are
honoured. Any other attribute or value is refused, so none can be ignored.
"""

import inspect
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from sentei.codegen.index import Index
from sentei.errors import SenteiError, UnsupportedError
from sentei.graph.ir import Graph, Value
from sentei.interchange.onnx_in.sizes import Sizes

Handler = TypeVar("Handler", bound=Callable[..., Any])

# The forms of an input, besides Value, np.ndarray (a constant) and Any (as it is).
Indices = typing.Annotated[list[Index], "sizes, which may be symbolic"]
Ints = typing.Annotated[list[int], "integers that are known now"]


class Unsigned(NamedTuple):
    """An unsigned tensor, held in a wider signed one. It can be moved, cast and dequantised, but arithmetic wraps."""

    value: Value
    dtype: np.dtype


Tensor = Value | Unsigned


def held_dtype(dtype: np.dtype) -> np.dtype:
    """The graph's dtype for a file's."""
    if dtype.kind == "f":
        return np.dtype(np.float32)
    return np.dtype(f"i{2 * dtype.itemsize}") if dtype.kind == "u" else dtype


def tagged(value: Value, dtype: np.dtype) -> Tensor:
    return Unsigned(value, dtype) if dtype.kind == "u" else value


def held(tensor: Tensor) -> Value:
    return tensor.value if isinstance(tensor, Unsigned) else tensor


def constant(graph: Graph, array: np.ndarray) -> Tensor:
    with np.errstate(over="ignore"):
        return tagged(graph.constant(array, held_dtype(array.dtype)), array.dtype)


class Scope(NamedTuple):
    """What a handler may ask for, as its first parameter."""

    graph: Graph
    sizes: Sizes
    opset: int
    outputs: int  # how many the node has


@dataclass
class Operator:
    handler: Callable[..., Any]
    moves: bool  # it only moves the elements of its first input, so it suits any dtype

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.handler).parameters)

    def refusals(self, attributes: dict[str, Any]) -> Iterator[str]:
        for name, given in attributes.items():
            if name not in self.parameters or name == "scope":
                yield f"attribute {name}"
            elif typing.get_origin(form := self.parameters[name].annotation) is Literal and given not in form.__args__:
                yield f"{name}={given!r}"

    def __call__(self, scope: Scope, inputs: list[Any], attributes: dict[str, Any]) -> list[Any]:
        """Inputs that the node leaves out are None."""
        unsigned = inputs[0].dtype if self.moves and inputs and isinstance(inputs[0], Unsigned) else None
        rest = [held(x) for x in inputs] if unsigned else list(inputs)
        arguments, keywords = [], {}
        for name, parameter in self.parameters.items():
            if name == "scope":
                arguments.append(scope)
            elif parameter.kind is parameter.VAR_POSITIONAL:
                arguments += [_convert(scope, x, parameter) for x in rest]
                rest = []
            else:
                given = rest.pop(0) if rest and parameter.kind is not parameter.KEYWORD_ONLY else None
                if given is None and name not in attributes and parameter.default is parameter.empty:
                    raise SenteiError(f"it lacks its {name}")
                if parameter.kind is parameter.KEYWORD_ONLY:
                    keywords[name] = attributes.get(name, parameter.default)
                    continue
                if given is None and name in attributes:
                    given = scope.graph.constant(attributes[name], np.int64 if attributes[name] == [] else None)
                arguments.append(parameter.default if given is None else _convert(scope, given, parameter))
        if any(x is not None for x in rest):
            raise UnsupportedError(f"input {len(inputs) - 1}")
        result = self.handler(*arguments, **keywords)
        results = list(result) if type(result) is tuple else [result]
        return [Unsigned(y, unsigned) for y in results] if unsigned else results


def _convert(scope: Scope, given: Any, parameter: inspect.Parameter) -> Any:
    form, role = parameter.annotation, f"a value of {parameter.name}"
    if form is Any:
        return given
    if isinstance(given, list):
        raise SenteiError(f"its {parameter.name} is a sequence, not a tensor")
    if form in (Tensor, Tensor | None):
        return given
    if isinstance(given, Unsigned):
        raise UnsupportedError(f"arithmetic on {given.dtype}")
    if form in (np.ndarray, np.ndarray | None):
        return scope.sizes.array(given, role)
    if form in (Indices, Indices | None):
        return scope.sizes.read(given, role)
    if form in (Ints, Ints | None):
        return [scope.sizes.fixed(size, f"{parameter.name} must be known") for size in scope.sizes.read(given, role)]
    return given


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, moves: bool = False) -> Callable[[Handler], Handler]:
    """Register a handler. It returns a value, a list (one ONNX sequence) or a tuple (several outputs)."""

    def register(handler: Handler) -> Handler:
        OPERATORS.update(dict.fromkeys(names, Operator(handler, moves)))
        return handler

    return register
