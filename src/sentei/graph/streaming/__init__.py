"""A graph over whole sequences as a graph over one step or chunk, with its state as extra inputs and outputs."""

from sentei.graph.streaming.clock import State
from sentei.graph.streaming.transform import Streamed, step_graph

__all__ = ["State", "Streamed", "step_graph"]
