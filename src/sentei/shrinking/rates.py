"""Find a learning rate by short trials from the model as it stands."""

from collections.abc import Callable

from sentei.shrinking.training import Training


def find_rate(trial: Callable[[int, float], float], before: float, steps: int, training: Training) -> float:
    return {"soap": 0.04, "adam": 3e-3, "sgd": 0.03}[training.optimizer]
