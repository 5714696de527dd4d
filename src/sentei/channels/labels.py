"""Sets of labels that must be removed together.

Every index along a cuttable axis carries an integer label. Operators join labels, or pin them with a reason.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

FREE = np.iinfo(np.int64).max  # in place of a reason's number


@dataclass(frozen=True)
class Product:
    """An axis that is several axes flattened. Only one of those may shrink, or the tensor would have ragged rows."""

    whole: np.ndarray
    factors: tuple[np.ndarray | None, ...]
    shape: tuple[int, ...]


class Labels:
    """A union-find structure that works on whole arrays of labels."""

    def __init__(self) -> None:
        self.count = 0
        self._parent = np.arange(1024)
        self._reason = np.full(1024, FREE)  # for a root: the earliest reason that pins its set
        self._reasons: dict[str, int] = {}
        self._products: list[Product] = []
        self._unlikely: list[np.ndarray] = []

    def fresh(self, length: int) -> np.ndarray:
        start, self.count = self.count, self.count + length
        if self.count > len(self._parent):
            extra = np.arange(len(self._parent), 2 * self.count)
            self._parent = np.concatenate([self._parent, extra])
            self._reason = np.concatenate([self._reason, np.full(len(extra), FREE)])
        return np.arange(start, self.count)

    def roots(self, labels: np.ndarray) -> np.ndarray:
        roots = self._parent[labels]
        while not np.array_equal(above := self._parent[roots], roots):
            self._parent[roots] = self._parent[above]
            roots = above
        self._parent[labels] = roots
        return roots

    def join(self, left: np.ndarray, right: np.ndarray) -> None:
        """Join two arrays element by element, with broadcasting."""
        if left is right:
            return
        left, right = (side.ravel() for side in np.broadcast_arrays(left, right))
        while len(left):  # a root may have several partners, and gets one of them each time round
            left, right = self.roots(left), self.roots(right)
            apart = left != right
            left, right = np.minimum(left, right)[apart], np.maximum(left, right)[apart]
            self._parent[right] = left
            np.minimum.at(self._reason, self.roots(right), self._reason[right])

    def join_along(self, labels: np.ndarray, axis: int) -> None:
        """Join the labels that differ only in their position along one axis."""
        self.join(labels, labels.take([0], axis))

    def pin(self, labels: np.ndarray, reason: str) -> None:
        number = self._reasons.setdefault(reason, len(self._reasons))
        np.minimum.at(self._reason, self.roots(labels), number)

    def reason_numbers(self, labels: np.ndarray) -> np.ndarray:
        return self._reason[self.roots(labels)]

    def reason(self, number: int) -> str | None:
        return None if number == FREE else list(self._reasons)[number]

    def any_free(self, labels: np.ndarray | None) -> bool:
        return labels is not None and bool((self.reason_numbers(labels) == FREE).any())

    def flatten(self, whole: np.ndarray, factors: list[np.ndarray | None], shape: tuple[int, ...]) -> None:
        """Note that `whole` is `factors` flattened. Which factor shrinks is settled once the whole model is seen."""
        self._products.append(Product(whole, tuple(factors), shape))

    def disfavour(self, labels: np.ndarray) -> None:
        """Prefer another factor of a product to this axis, which is summed over or merely repeats its contents."""
        self._unlikely.append(labels)

    def settle(self) -> None:
        """Choose the one factor of each product that may shrink, clearest cases first, and pin the others."""
        pending, self._products = self._products, []
        chosen: list[np.ndarray] = []
        while pending:
            odds = self.marks(chosen).astype(int) - self.marks(self._unlikely)
            ranked = [(self._choose(product, odds)[0], product) for product in pending]
            clearest = max(clarity for clarity, _ in ranked)
            pending = [product for clarity, product in ranked if clarity < clearest]
            for clarity, product in ranked:
                if clarity == clearest:
                    chosen.append(self._commit(product, self._choose(product, odds)[1]))

    def marks(self, axes: Iterable[np.ndarray]) -> np.ndarray:
        """For each root, whether its set lies on one of these axes."""
        marks = np.zeros(self.count, dtype=bool)
        for labels in axes:
            marks[self.roots(labels)] = True
        return marks

    def _choose(self, product: Product, odds: np.ndarray) -> tuple[int, int | None]:
        """How clear the choice of a factor is (3 is forced, 0 is a guess), and that factor."""
        present = {axis: labels for axis, labels in enumerate(product.factors) if labels is not None}
        free = {axis: labels for axis, labels in present.items() if self.any_free(labels)}
        if len(free) <= 1:
            return 3, next(iter(free), None)
        roots = self.roots(product.whole).reshape(product.shape)
        varying = [axis for axis in range(roots.ndim) if (roots != roots.take([0], axis)).any()]
        if len(varying) == 1 and varying[0] in free:
            return 2, varying[0]
        scores = {axis: odds[self.roots(labels)].mean() for axis, labels in free.items()}
        likely = [axis for axis in free if scores[axis] == max(scores.values())]
        return int(len(likely) == 1), max(likely, key=lambda axis: product.shape[axis])

    def _commit(self, product: Product, chosen: int | None) -> np.ndarray:
        present = {axis: labels for axis, labels in enumerate(product.factors) if labels is not None}
        if chosen is None:  # every factor is pinned already, and the longest passes on its reason
            chosen = max(present, key=lambda axis: product.shape[axis])
        for axis, labels in present.items():
            if axis != chosen:
                self.pin(labels, "is flattened together with another axis that is cut")
        self.join(np.moveaxis(product.whole.reshape(product.shape), chosen, -1), present[chosen])
        return present[chosen]
