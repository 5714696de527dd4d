"""What each precision does to a graph."""

from typing import Any

from sentei.errors import SenteiError
from sentei.graph.ir import Graph

PRECISIONS = ("float32",)


def check_precision(precision: str, calibration: Any) -> None:
    if precision not in PRECISIONS:
        raise SenteiError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")


def calibrated(graph: Graph, precision: str, calibration: Any) -> Graph:
    """The graph that a `Net` keeps, saves and exports."""
    return graph


def for_host(graph: Graph, precision: str) -> Graph:
    """A net's graph, or one derived from it, as the host should run it."""
    return graph
