"""Share a cut out among the groups: always take the units that lose the least for the cost that they save."""

from collections.abc import Callable, Sequence

import numpy as np

STRIDE = 16  # units weighed at once, since a cost with vectors or tiles falls in steps


def allocate(
    widths: np.ndarray, losses: Sequence[np.ndarray], cost: Callable[[np.ndarray], np.ndarray], target: float
) -> np.ndarray:
    """The widths that cost at most `target`, or the least possible.

    `losses[g][i]` is the loss of the i-th unit to leave group g. `cost` takes [cases, groups] widths to [cases].
    """
    full, widths = widths, widths.copy()
    totals = [np.concatenate([[0.0], np.maximum(loss, 0).cumsum()]) for loss in losses]
    while (now := float(cost(widths[None])[0])) > target:
        moves = [(g, n) for g, width in enumerate(widths) for n in range(1, min(width - 1, STRIDE) + 1)]
        if not moves:
            break
        saved = now - cost(_moved(widths, moves, -1))
        lost = np.array([totals[g][full[g] - widths[g] + n] - totals[g][full[g] - widths[g]] for g, n in moves])
        if saved.max() <= 0:
            break
        # Saving more than is needed is worth nothing.
        price = np.where(saved > 0, lost / np.clip(saved, 1e-300, now - target), np.inf)
        # While far from the end, a deep model cuts several groups at a time, and a wide group several units.
        far = now - target > 4 * saved.max()
        for group, count in _cheapest(moves, price, saved, max(1, len(widths) // 4), (now - target) / 4):
            widths[group] -= max(count, min(widths[group] // 64, STRIDE)) if far else count
    return _refill(full, widths, totals, cost, max(target, now))


def _cheapest(
    moves: list[tuple[int, int]], price: np.ndarray, saved: np.ndarray, most: int, room: float
) -> list[tuple[int, int]]:
    """The cheapest move, and the next in other groups: up to `most`, while together they save less than `room`."""
    chosen: dict[int, int] = {}
    for move in price.argsort(kind="stable"):
        group, count = moves[move]
        if group not in chosen:
            room -= saved[move]
            if chosen and (len(chosen) == most or room < 0 or not np.isfinite(price[move])):
                break
            chosen[group] = count
    return list(chosen.items())


def _moved(widths: np.ndarray, moves: list[tuple[int, int]], sign: int) -> np.ndarray:
    cases = np.repeat(widths[None], len(moves), 0)
    groups, counts = np.array(moves).T
    cases[np.arange(len(moves)), groups] += sign * counts
    return cases


def _refill(
    full: np.ndarray,
    widths: np.ndarray,
    totals: list[np.ndarray],
    cost: Callable[[np.ndarray], np.ndarray],
    target: float,
) -> np.ndarray:
    """The last step down may leave room: spend it on the most useful units that fit."""
    while moves := [(g, 1) for g in np.flatnonzero(widths < full).tolist()]:
        fits = cost(_moved(widths, moves, 1)) <= target
        if not fits.any():
            break
        gains = np.array([totals[g][full[g] - widths[g]] - totals[g][full[g] - widths[g] - 1] for g, _ in moves])
        widths[moves[int(np.where(fits, gains, -1).argmax())][0]] += 1
    return widths
