"""Times calls against one another."""

import time
from collections.abc import Callable, Mapping
from itertools import repeat


def race(
    calls: Mapping[str, Callable[[], object]], rounds: int = 25, burst: float = 2e-3, limit: float = 4.0
) -> dict[str, float]:
    """Seconds a call for each: the best of `rounds` bursts, taken in turns so that all meet the same conditions.

    Slow calls get fewer rounds, at least three, to end in about `limit` seconds.
    """
    counts = {}
    for name, call in calls.items():
        call()
        counts[name] = max(1, int(burst / _time(call, max(1, int(burst / 10 / _time(call, 1))))))
    best = dict.fromkeys(calls, float("inf"))
    deadline = time.perf_counter() + limit
    for done in range(rounds):
        if done >= 3 and time.perf_counter() > deadline:
            break
        for name, call in calls.items():
            _time(call, counts[name])  # the caches take many calls to settle on its weights again
            best[name] = min(best[name], _time(call, counts[name]))
    return best


def _time(call: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in repeat(None, count):
        call()
    return (time.perf_counter() - start) / count
