"""How near the estimates behind `shrink(cost=...)` come to measurement, on the reference tasks at random widths.

    python benchmarks/shrink_costs.py                    check every estimate
    python benchmarks/shrink_costs.py --fit host         print new prices for shrinking/timing.py, from other widths

The host is timed at batch 1. Cortex-M4 cycles and flash come from `net.measure`.
"""

import argparse
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from scipy.optimize import nnls
from scipy.stats import spearmanr
from tasks import TASKS
from timing import print_header, print_row, race
from torch import nn

import sentei
from sentei.channels import trace
from sentei.shrinking.batches import Batch
from sentei.shrinking.costs import Cost
from sentei.shrinking.timing import PRICES, price_key


class Separable(nn.Sequential):
    """Depthwise convolutions, which the reference tasks lack."""

    def __init__(self, widths: list[int]) -> None:
        a, b = widths
        layers = [nn.Conv2d(1, a, 3), nn.Conv2d(a, a, 3, groups=a), nn.Conv2d(a, b, 1), nn.Conv2d(b, b, 3, groups=b)]
        super().__init__(*[m for layer in layers for m in (layer, nn.ReLU())], nn.Flatten(), nn.Linear(64 * b, 10))


FAMILIES = [(task.build, task.widths, task.shape) for task in TASKS.values()] + [(Separable, (32, 32), (1, 14, 14))]


def models(count: int, seed: int) -> Iterator[tuple[nn.Module, torch.Tensor]]:
    """`count` models of each family, from an eighth of its widths to all of them; every other one with hard gates."""
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    for build, widths, shape in FAMILIES:
        for number in range(count):
            model, x = build([round(w * 8 ** -random.random()) for w in widths]).eval(), torch.randn(32, *shape)
            yield sentei.adapt(model, x, edits=("replace",)) if number % 2 else model, x


def observe(precision: str, costs: list[str], count: int, seed: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each cost, the counts [models, prices] and what was measured [models]."""
    counts: dict[str, list] = {name: [] for name in costs}
    measured: dict[str, list] = {name: [] for name in costs}
    calls = {}
    for number, (model, x) in enumerate(models(count, seed)):
        net = sentei.compile(model, x[:1], precision=precision, calibration=x if precision == "int8" else None)
        calls[str(number)] = partial(net, x[:1].numpy())
        coupling = trace(model, x)
        for name in costs:
            cost = Cost(name, precision, model, coupling, Batch((x,), {}, None, len(x)))
            counts[name].append(cost.counts(cost.widths[None])[0])
        if set(costs) - {"host"}:
            measurement = net.measure("cortex-m4", x[:1])
            measured.setdefault("cortex-m4", []).append(measurement.cycles)
            measured.setdefault("flash", []).append(measurement.flash)
    if "host" in costs:
        measured["host"] = [1e9 * seconds for seconds in race(calls).values()]
    return {name: (np.array(counts[name]), np.array(measured[name], float)) for name in costs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("costs", nargs="*", default=["host", "cortex-m4", "flash"])
    parser.add_argument("--precisions", nargs="+", default=["float32", "int16", "int8"])
    parser.add_argument("--fit", action="store_true")
    options = parser.parse_args()
    if not options.fit:
        print_header(["cost", "precision", "median error", "worst error", "rank correlation"])
    for precision in options.precisions:
        costs = [name for name in options.costs if price_key(name, precision) in PRICES]
        seen = observe(precision, costs, *((12, 0) if options.fit else (4, 1))) if costs else {}
        for name, (counts, measured) in seen.items():
            key = price_key(name, precision)
            prices = PRICES[key]
            if options.fit:
                fitted = nnls(counts / measured[:, None], np.ones(len(measured)))[0]  # least relative error
                print(f"{key}: {type(prices).__name__}({', '.join(f'{p:.3g}' for p in fitted)}),")
            else:
                estimated = counts @ np.array(prices)
                errors, rank = abs(estimated / measured - 1), spearmanr(estimated, measured).statistic
                print_row([name, precision, f"{np.median(errors):.1%}", f"{errors.max():.1%}", f"{rank:.3f}"])


if __name__ == "__main__":
    main()
