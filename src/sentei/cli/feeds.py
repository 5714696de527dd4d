"""A net's inputs and outputs as arrays by name."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sentei.cli.files import MOST_BYTES
from sentei.errors import SenteiError
from sentei.graph.evaluate import bind_sizes
from sentei.graph.ir import Graph
from sentei.runtime import Net
from sentei.targets.host.arguments import arrays_for

Feed = dict[str, np.ndarray]  # in the order of the model's inputs


def checked(net: Net, feed: Feed) -> Feed:
    """The feed in the net's own types, or an error that says why it does not fit."""
    return dict(zip(net.graph.inputs, arrays_for(net.graph, (), feed), strict=True))


def sized(net: Net, feed: Feed) -> Net:
    """The net with the feed's sizes as its example, which is what C is exported for."""
    example = bind_sizes(net.graph, [array.shape for array in checked(net, feed).values()])
    if example == net.graph.example:
        return net
    return Net(replace(net.graph, example=example), net.precision, net.threads, net.names)


def named_outputs(graph: Graph, result: Any) -> Feed:
    """What a call returned, in whatever structure, by the graph's names."""
    found: Feed = {}

    def collect(structure: Any, value: Any) -> None:
        if isinstance(structure, str):
            found[structure] = value
        elif structure is not None:
            (parts,) = structure.values()
            for key in parts if isinstance(parts, dict) else range(len(parts)):
                collect(parts[key], value[key])

    names = list(graph.outputs)
    collect(graph.structure or (names[0] if len(names) == 1 else {"tuple": names}), result)
    return {name: found[name] for name in names}


def made_up(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Noise for floats. Integers are ones, which suit tokens, lengths and masks alike."""
    if math.prod(shape) * 4 > MOST_BYTES:
        raise SenteiError(f"an input of shape {list(shape)} is over the limit of {MOST_BYTES >> 30} GiB")
    if np.dtype(dtype).kind == "f":
        return np.random.default_rng(0).standard_normal(shape, np.float32)
    return np.ones(shape, dtype)


def by_name(items: list[str], names: Sequence[str]) -> list[tuple[str, str]]:
    """Pair each item with an input: NAME=TEXT with that one, and the others with the rest, in order."""
    named, plain = {}, []
    for item in items:
        name, equals, text = item.partition("=")
        if not equals or Path(item).exists():
            plain.append(item)
        elif name in names and name not in named:
            named[name] = text
        else:
            fault = "is given twice" if name in named else f"is not one of the inputs {list(names)}"
            raise SenteiError(f"{name!r} {fault}")
    rest = [name for name in names if name not in named]
    if len(plain) > len(rest):
        raise SenteiError(f"{len(items)} inputs were given for the model's {list(names)}")
    return [*named.items(), *zip(rest, plain, strict=False)]
