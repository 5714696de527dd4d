"""Running a model a step at a time."""

from sentei.graph.ir import Graph


class StepCode:
    def __init__(self, graph: Graph, precision: str) -> None:
        raise NotImplementedError


class Stream:
    def __init__(self, code: StepCode) -> None:
        raise NotImplementedError
