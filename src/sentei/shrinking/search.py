"""Search for the smallest size that keeps the score: step down until a candidate fails, then bisect."""

import math

from torch import nn

from sentei.shrinking.session import Session, Trial

ROUNDS = 6
UNTRAINED_ROUNDS = 9  # a round without training is cheap
FEWEST_STEPS = 100  # in a round, where the budget allows
CLOSE = 1.04  # the search ends when the sizes that passed and failed are this near


def search(session: Session, start: nn.Module, steps: int) -> None:
    """Spend `steps` on cutting `start` down. The outcome is the session's best trial."""
    problem, wanted, end = session.problem, session.goal.max_cost, session.spent + steps
    if session.bar.limit is None:
        assert wanted is not None
        cut_and_train(session, start, wanted, steps)
        return
    cost = problem.cost_of(start)
    least = float(cost(cost.widths.clip(max=1)[None])[0])
    floor = max(wanted or 0, least)
    good, bad = cost.size().cost, None
    rounds = min(ROUNDS, max(steps // FEWEST_STEPS, 3)) if steps else UNTRAINED_ROUNDS
    for left in range(rounds, 0, -1):
        if good <= floor or (bad is not None and good < bad * CLOSE):
            break
        share = (end - session.spent) // left
        if bad is not None:
            target = math.sqrt(good * bad)
        elif wanted is not None:
            target, share = floor, max(share, steps // 3)
        else:
            target = max(good / (4 if left == rounds else 3), floor)
        trial = cut_and_train(session, start, target, share)
        if trial.cost >= good:  # nothing more can be cut
            break
        if trial.passed:
            good = trial.cost
            start = trial.model if steps else start  # what training has gained carries over
        else:
            bad = max(target, trial.cost)


def cut_and_train(session: Session, model: nn.Module, cost: float, steps: int) -> Trial:
    action = f"cut to {cost / session.problem.before.cost:.1%}" + (" and retrain" if steps else "")
    return session.attempt(action, lambda: session.train(session.cut(model, cost), steps))
