"""What each precision does to a graph."""

from typing import Any

from sentei.errors import SenteiError
from sentei.graph import quantise
from sentei.graph.ir import Graph
from sentei.graph.passes.fold_mirrors import fold_mirrors
from sentei.graph.passes.running_sums import running_sums
from sentei.runtime.calibration import read_calibration
from sentei.targets.host.processor import this_processor

PRECISIONS = ("float32", "int16", "int8")


def check_precision(precision: str, calibration: Any) -> None:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise SenteiError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    if precision == "int8" and calibration is None:
        raise SenteiError('precision="int8" needs calibration: a few hundred typical inputs')
    if precision != "int8" and calibration is not None:
        raise SenteiError(f'calibration is only for precision="int8", not {precision!r}')


def calibrated(graph: Graph, precision: str, calibration: Any) -> Graph:
    """The graph that a `Net` keeps, saves and exports."""
    return quantise.to_int8(graph, read_calibration(graph, calibration)) if precision == "int8" else graph


def for_host(graph: Graph, precision: str) -> Graph:
    """A net's graph, or one derived from it, as the host should run it."""
    graph = running_sums(fold_mirrors(graph))
    if precision == "int16":
        return quantise.narrow_products(graph, this_processor().machine)
    return quantise.refuse_nan(graph) if precision == "int8" else graph
