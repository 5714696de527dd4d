"""A float recurrent cell as an integer one."""

from dataclasses import replace

import numpy as np

from sentei.graph.ir import Node
from sentei.graph.quantise.tensors import refuse
from sentei.graph.quantise.weights import round_weights
from sentei.kernels.activations import Activation
from sentei.kernels.cell import Cell
from sentei.kernels.fixed import bits_for
from sentei.kernels.fixed_cell import CELL_WIDTH, CellBits

_WITHOUT_RULE = ("elu", "softsign", "softplus")


def integer_cell(
    node: Node, input_bits: int, peaks: list[float], rows: dict[tuple[Node, str], list[np.ndarray]]
) -> Cell:
    """`peaks` are the largest h, and for an LSTM the largest c, that calibration saw."""
    cell: Cell = node.attrs["cell"]
    for activation in (cell.gate, cell.candidate, cell.output):
        if activation.name in _WITHOUT_RULE:
            raise refuse(node, f"a recurrent cell with {activation.name}")
    if cell.peephole is not None and cell.peephole.ndim == 3:
        raise refuse(node, "an LSTM with full peephole matrices")

    last = cell.output if cell.kind == "lstm" else cell.candidate
    bounded = _stays_within_one(last) and _stays_within_one(cell.gate)
    h_bits = 15 if bounded and cell.projection is None and peaks[0] <= 1 else bits_for(2 * peaks[0] or 1.0, 16)
    c_bits = bits_for(32 * max(peaks[-1], 4.0), CELL_WIDTH)  # room for streams far longer than the calibration's
    wide_bits = 15 if bounded else bits_for(2 * peaks[-1] or 1.0, 16)

    source_bits = {"x": input_bits, "h": h_bits, "wide": wide_bits}
    rounded, product_bits = {}, dict.fromkeys(source_bits, 0)
    for name, (weight, bias) in cell.matrices.items():
        rounded[name], product_bits[name] = round_weights(weight, bias, source_bits[name], 32768, rows[node, name])
    of_x, of_h = rounded["x"], rounded["h"]
    peephole, peephole_bits = None, 0
    if cell.peephole is not None:
        peephole_bits = bits_for(float(np.abs(cell.peephole).max()) * 1.001, 16)
        peephole = np.rint(np.ldexp(cell.peephole, peephole_bits)).astype(np.int16)
    assert of_x.bias is not None
    return replace(
        cell,
        wx=of_x.weight,
        wh=of_h.weight,
        bias=of_x.bias,
        hidden_bias=None if of_h.bias is None else of_h.bias[2 * cell.hidden :],
        projection=rounded["wide"].weight if "wide" in rounded else None,
        peephole=peephole,
        factors=np.concatenate([each.factors for each in rounded.values()]),
        bits=tuple(CellBits(h_bits, c_bits, wide_bits, peephole_bits, *product_bits.values())),
    )


def _stays_within_one(activation: Activation) -> bool:
    if activation.name == "clip":
        return max(abs(activation.alpha), abs(activation.beta)) <= 1
    return activation.name in ("sigmoid", "tanh", "hard_sigmoid")
