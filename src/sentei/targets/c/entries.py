"""Which functions a model's C interface has, and the fixed-size graph behind each."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from sentei.codegen.index import symbols
from sentei.errors import SenteiError, UnsupportedError
from sentei.graph.ir import Graph
from sentei.graph.passes import simplify
from sentei.graph.quantise import integer_core
from sentei.graph.rewrite import rewrite
from sentei.graph.streaming import step_graph


@dataclass(frozen=True)
class Entry:
    """The public function NAME_`suffix`(ctx, inputs..., outputs...)."""

    suffix: str
    about: str  # its comment in the header
    graph: Graph  # simplified, with no symbols
    states: int = 0  # how many of the graph's last inputs and outputs are a state, which the context keeps
    macros: Mapping[str, float | list[int]] = field(default_factory=dict)  # further NAME_... constants for the header


def fixed(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    free = symbols(*(size for x in graph.inputs.values() for size in x.shape)) - set(sizes)
    if free:
        raise SenteiError(f"C has fixed shapes, but {', '.join(sorted(free))} may vary: give compile example_inputs")
    return simplify(rewrite(graph, sizes=sizes))


def run_entry(graph: Graph, sizes: Mapping[str, int]) -> Entry:
    return Entry("run", "Runs the model on a whole input.", fixed(graph, sizes))


def step_entries(graph: Graph, sizes: Mapping[str, int]) -> list[Entry]:
    """None for a model that has no time axis, or that looks ahead along it."""
    try:
        streamed = step_graph(replace(graph, example=dict(sizes)))
    except UnsupportedError:
        return []
    about = "Takes one time step of a stream, and gives the model's answer at that step."
    return [Entry("step", about, fixed(streamed.graph, sizes), len(streamed.state))]


def integer_entry(entry: Entry) -> Entry | None:
    """The same function of an int8 model, without its conversions from and to float."""
    core = integer_core(entry.graph)
    if core is None:
        return None
    macros: dict[str, float | list[int]] = {}
    about = f"{entry.about} No floats are used: each number is passed as itself times 2^FRACTION_BITS, saturated."
    for role, values, known in (
        ("INPUT", core.graph.inputs, core.input_bits),
        ("OUTPUT", core.graph.outputs, core.output_bits),
    ):
        names = list(values)[: len(values) - entry.states]
        for i, name in enumerate(names):
            if name in known:
                macro, bits = f"{role}{i if len(names) > 1 else ''}_FRACTION_BITS", known[name]
                macro = f"STEP_{macro}" if entry.suffix == "step" else macro
                macros[macro] = int(bits.item()) if bits.size == 1 else bits.ravel().tolist()
                about += f" {macro} is an array of {list(bits.shape)}, which broadcasts." if bits.size > 1 else ""
    return Entry(f"{entry.suffix}_int16", about, core.graph, entry.states, macros)


def entries_of(graph: Graph, sizes: Mapping[str, int]) -> list[Entry]:
    """`run` comes first."""
    entries = [run_entry(graph, sizes), *step_entries(graph, sizes)]
    return entries + [each for each in map(integer_entry, entries) if each]
