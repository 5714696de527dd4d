"""Share a cut out among the groups: always take the units that lose the least for the cost that they save."""

from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np

STRIDE = 16  # units weighed at once, since a cost with vectors or tiles falls in steps
WORTH = 0.7  # units stay only if they are worth this share of the going price: the 49th of 8-lane vectors is not

Move = tuple[int, int]  # a group, and a number of its units


def allocate(
    widths: np.ndarray, losses: Sequence[np.ndarray], cost: Callable[[np.ndarray], np.ndarray], target: float
) -> np.ndarray:
    """The widths that cost at most `target`, or the least possible.

    `losses[g][i]` is the loss of the i-th unit to leave group g. `cost` takes [cases, groups] widths to [cases].
    """
    cut = _Cut(widths, losses, cost)
    going = 0.0  # the loss for each unit of cost saved that the cut has had to accept
    while True:
        now, (moves, lost, saved) = cut.cost(), cut.options(-1)
        if not moves:
            break
        if now > target:
            going = max(going, (lost / saved).min())
            price = lost / np.minimum(saved, now - target)  # saving more than is needed is worth little
            # While far from the end, a deep model cuts several groups at a time, and a wide group several units.
            far = now - target > 4 * saved.max()
            for group, count in _cheapest(moves, price, saved, max(1, len(widths) // 4), (now - target) / 4):
                cut.widths[group] -= max(count, min(cut.widths[group] // 64, STRIDE)) if far else count
        elif (lost / saved).min() < WORTH * going:
            group, count = moves[(lost / saved).argmin()]
            cut.widths[group] -= count
        else:
            break
    # That may leave room: spend it on the most useful units that fit.
    while True:
        moves, gained, added = cut.options(1)
        good = (cut.cost() + added <= target) & (gained >= WORTH * going * added)
        if not good.any():
            return cut.widths
        group, count = moves[np.where(good, gained / np.maximum(added, 1e-9), -1).argmax()]
        cut.widths[group] += count


class _Cut:
    def __init__(
        self, widths: np.ndarray, losses: Sequence[np.ndarray], cost: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        self.full, self.widths, self._cost = widths, widths.copy(), cost
        self._totals = [np.concatenate([[0.0], np.maximum(loss, 0).cumsum()]) for loss in losses]

    def cost(self) -> float:
        return float(self._cost(self.widths[None])[0])

    def options(self, sign: int) -> tuple[list[Move], np.ndarray, np.ndarray]:
        """The moves that add (1) or remove (-1) units, and how far each changes the loss and the cost."""
        gone = self.full - self.widths
        most = np.minimum(gone if sign > 0 else self.widths - 1, STRIDE)
        moves = [(g, n) for g in range(len(gone)) for n in range(1, most[g] + 1)]
        cases = np.repeat(self.widths[None], len(moves), 0)
        for case, (g, n) in zip(cases, moves, strict=True):
            case[g] += sign * n
        losses = np.array([abs(self._totals[g][gone[g] - sign * n] - self._totals[g][gone[g]]) for g, n in moves])
        costs = sign * (self._cost(cases) - self.cost()) if moves else losses
        useful = (costs > 0) | (sign > 0)  # a removal must save something
        return list(compress(moves, useful)), losses[useful], costs[useful]


def _cheapest(moves: list[Move], price: np.ndarray, saved: np.ndarray, most: int, room: float) -> list[Move]:
    """The cheapest move, and the next in other groups: up to `most`, while together they save less than `room`."""
    chosen: dict[int, int] = {}
    for move in price.argsort(kind="stable"):
        group, count = moves[move]
        if group not in chosen:
            room -= saved[move]
            if chosen and (len(chosen) == most or room < 0):
                break
            chosen[group] = count
    return list(chosen.items())
