"""Find a learning rate by short trials from the model as it stands.

The rate with the lowest loss after a few steps is far too timid for a whole run, whose decay removes the noise that a
high rate adds. So the search is for the highest rate at which the first steps do no real harm.
"""

from collections.abc import Callable

from sentei.shrinking.training import Training

HIGHEST = {"soap": 0.04, "adam": 0.01, "sgd": 0.1}
FACTOR = 3  # between the rates that are tried
TRIAL_STEPS = 6
SHARE = 0.2  # of the steps, at most


def find_rate(trial: Callable[[int, float], float], before: float, steps: int, training: Training) -> float:
    """`trial(steps, rate)` trains from the start and gives the loss, which was `before`."""
    trials = min(int(SHARE * steps) // TRIAL_STEPS, 8)
    rate = HIGHEST[training.optimizer] / (1 if trials else FACTOR)
    for _ in range(trials):
        if trial(TRIAL_STEPS, rate) <= before + 0.5 * abs(before) + 0.05:
            break
        rate /= FACTOR
    return rate
