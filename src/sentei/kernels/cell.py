"""The weights and settings of one direction of one recurrent layer."""

from dataclasses import dataclass

import numpy as np

from sentei.kernels.activations import SIGMOID, TANH, Activation

# The order in which gates are stacked, here and in the formats that sentei reads and writes.
GATES = {"lstm": "ifgo", "gru": "rzn", "rnn": "h"}
ONNX_GATES = {"lstm": "iofg", "gru": "zrn", "rnn": "h"}
OPENCV_GATES = {"lstm": "ifog"}


def reorder_gates(stacked: np.ndarray, source: str, target: str) -> np.ndarray:
    """Restack [gates * H, ...] from one order of gate letters to another."""
    blocks = np.split(stacked, len(source))
    return np.concatenate([blocks[source.index(gate)] for gate in target])


@dataclass(frozen=True, eq=False)
class Cell:
    """With z = wx x + wh h + bias, split into the gates of `GATES`:

    lstm  c' = gate(f) c + gate(i) candidate(g);  h' = projection (gate(o) output(c'))
    gru   n = candidate(wx_n x + bias_n + gate(r) (wh_n h + hidden_bias));  h' = n + gate(z) (h - n)
    rnn   h' = candidate(z)
    """

    kind: str  # a key of GATES
    wx: np.ndarray  # [G * H, I]
    wh: np.ndarray  # [G * H, P], where P is H unless there is a projection
    bias: np.ndarray  # [G * H]
    gate: Activation = SIGMOID
    candidate: Activation = TANH
    output: Activation = TANH
    clip: float | None = None  # bounds what `gate` and `candidate` are applied to
    hidden_bias: np.ndarray | None = None  # gru: [H]
    reset_first: bool = False  # gru: the reset gate scales h before the product, wh_n (gate(r) h) + hidden_bias
    projection: np.ndarray | None = None  # lstm: [P, H]
    peephole: np.ndarray | None = None  # lstm, for i, f (old c) and o (new c): [3, H], or [3, H, H] applied as W c
    coupled: bool = False  # lstm: the forget gate is 1 - gate(i)
    cell_clip: float | None = None  # lstm: bounds c'
    narrow: bool = False  # the products may be taken in 16 bits
    # In an int8 model the matrices are int8, the biases int32 and the peepholes int16: see kernels/fixed_cell.py.
    factors: np.ndarray | None = None  # int16, for the rows of wx, then wh, then the projection
    bits: tuple[int, ...] | None = None

    @property
    def gates(self) -> int:
        return len(GATES[self.kind])

    @property
    def hidden(self) -> int:
        """H, the width of each gate and of c."""
        return int(self.wx.shape[0]) // self.gates

    @property
    def width(self) -> int:
        """P, the width of h."""
        return int(self.wh.shape[1])

    @property
    def matrices(self) -> dict[str, tuple[np.ndarray, np.ndarray | None]]:
        """The weight and bias of each product, by what it multiplies."""
        hidden_bias = None if self.hidden_bias is None else np.pad(self.hidden_bias, (2 * self.hidden, 0))
        found = {"x": (self.wx, self.bias), "h": (self.wh, hidden_bias)}
        if self.projection is not None:
            found["wide"] = (self.projection, None)
        if self.peephole is not None and self.peephole.ndim == 3:
            found["c"] = (np.concatenate(self.peephole), None)
        return found

    @property
    def macs(self) -> int:
        """Multiply-adds for one step of one sequence."""
        matrices = (self.wx, self.wh, self.projection, self.peephole)
        return sum(matrix.size for matrix in matrices if matrix is not None)
