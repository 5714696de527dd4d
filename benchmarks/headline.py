"""From a trained model to a deployed one within a point of its test accuracy: sentei against today's tools.

The rival prunes with Torch-Pruning, and runs on the fastest of ONNX Runtime, OpenCV, OpenVINO and PyTorch, or as C from
emx-onnx-cgen. Each side walks a ladder of sizes, every run with the same steps, to the two rungs on either side of one
point. Their figures are interpolated. Models are kept in the cache folder; empty it after changing sentei.
"""

import argparse
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean, mean

import pruning_rivals as rivals
import torch
from mcu_float import GCC, PEER_FLAGS, peer_source, run_peer
from peers import enter_all, enter_net
from shrink_sizes import Job, Runner, at_rung, straddle, tuned
from tasks import CACHE, TASKS, accuracy
from timing import micros, print_header, print_row
from torch import nn

import sentei
from sentei.timing import race_entrants

RIVALS = {"rival": 1, "rounded": 8}  # widths in multiples of this; the runtimes are quicker on whole vectors
Blend = list[tuple[nn.Module, float]]  # models, and their weights in a geometric mean


class Contest:
    """One task at one budget of steps."""

    def __init__(self, name: str, share: float, seeds: range, runner: Runner) -> None:
        self.task, self.share, self.seeds = TASKS[name], share, seeds
        self.train, self.val, self.test = self.task.data()
        self.x = self.test[0][:1]
        self.steps = round(share * self.task.steps)
        runner.run([Job("original", name, 0)])
        self.runner, self.rival = runner, tuned(runner, "Torch-Pruning", name, share)

    def model(self, side: str, keep: float, seed: int) -> nn.Module:
        """`side` is a key of `RIVALS`, or the cost that sentei minimises."""
        path = CACHE / "headline" / f"{self.task.name}-{side}-{self.steps}-{keep:.4f}-{seed}.pt"
        if not path.exists():
            original = self.task.original(seed)
            if side in RIVALS:
                job = at_rung(self.runner, self.rival, keep)
                settings = (job.variant, job.rate, seed, RIVALS[side])
                model = rivals.torch_pruning(original, self.train, keep, self.steps, *settings)
            else:
                options = {"keep": keep, "cost": side, "steps": self.steps, "seed": seed, "progress": False}
                model = sentei.shrink(original, self.train, self.val, **options).model
            path.parent.mkdir(exist_ok=True)
            torch.save(model, path)
        return torch.load(path, weights_only=False).eval()

    def int8(self, model: nn.Module) -> sentei.Net:
        return sentei.compile(model, (self.x,), precision="int8", calibration=self.train[0][:1000])

    def float_accuracy(self, model: nn.Module) -> float:
        return accuracy(model, self.test)

    def int8_accuracy(self, model: nn.Module) -> float:
        return float((self.int8(model)(self.test[0]).argmax(1) == self.test[1].numpy()).mean())

    def within_a_point(self, side: str, score: Callable[[nn.Module], float]) -> Blend:
        baseline = mean(self.float_accuracy(self.task.original(seed)) for seed in self.seeds)

        def models(keep: float) -> list[nn.Module]:
            return [self.model(side, keep, seed) if keep < 1 else self.task.original(seed) for seed in self.seeds]

        rungs = straddle(lambda keep: 100 * (baseline - mean(map(score, models(keep)))), self.share)
        return [(model, weight / len(self.seeds)) for keep, weight in rungs.items() for model in models(keep)]

    def host_seconds(self, sides: dict[str, Blend]) -> dict[str, float]:
        """Each side on its quickest runtime, all in one race."""
        entrants = {}
        for side, blend in sides.items():
            for i, (model, _) in enumerate(blend):
                if side == "sentei":
                    runtimes = {side: enter_net(sentei.compile(model, (self.x,)), [self.x])}
                else:
                    runtimes = enter_all(model, [self.x])
                entrants |= {(side, i, name): each for name, each in runtimes.items()}
        with torch.no_grad():
            times = race_entrants(entrants)

        def best(side: str, i: int) -> float:
            return min(seconds for key, seconds in times.items() if key[:2] == (side, i))

        return {side: math.prod(best(side, i) ** w for i, (_, w) in enumerate(blend)) for side, blend in sides.items()}

    def rival_on_m4(self, model: nn.Module) -> tuple[int, int]:
        """Its fewest cycles, and its least flash, under any of the flags."""
        source, expected = peer_source(model, self.x), model(self.x).detach().numpy()
        tried = [run_peer(source, self.x.numpy(), expected, flags) for flags in PEER_FLAGS]
        return min(each.cycles for each in tried), min(each.flash for each in tried)

    def sentei_on_m4(self, model: nn.Module, int8: bool = False) -> tuple[int, int]:
        net = self.int8(model) if int8 else sentei.compile(model, (self.x,))
        measured = net.measure("cortex-m4", self.x, compiler=GCC)
        return measured.cycles, measured.flash


def blended(blend: Blend, figures: Callable[[nn.Module], tuple[int, ...]]) -> list[float]:
    rows = [[figure**weight for figure in figures(model)] for model, weight in blend]
    return [math.prod(column) for column in zip(*rows, strict=True)]


def host_row(contest: Contest) -> tuple[list[str], list[float]]:
    sides = {side: contest.within_a_point(side, contest.float_accuracy) for side in RIVALS}
    sides["sentei"] = contest.within_a_point("host", contest.float_accuracy)
    times = contest.host_seconds(sides | {"original": [(contest.task.original(), 1.0)]})
    ours, original = times.pop("sentei"), times["original"]
    rival = min(times.values())  # pruning can make a runtime slower, and then a user would keep the original
    return [micros(seconds) for seconds in (original, rival, ours)], [original / ours, rival / ours]


def m4_row(contest: Contest) -> tuple[list[str], list[float]]:
    rival = blended(contest.within_a_point("rival", contest.float_accuracy), contest.rival_on_m4)
    floats = blended(contest.within_a_point("cortex-m4", contest.float_accuracy), contest.sentei_on_m4)
    integers = blended(
        contest.within_a_point("cortex-m4", contest.int8_accuracy), partial(contest.sentei_on_m4, int8=True)
    )
    cells = [f"{cycles:,.0f}; {flash / 1000:.1f}" for cycles, flash in (rival, floats, integers)]
    return cells, [rival[0] / floats[0], rival[0] / integers[0], rival[1] / integers[1]]


TABLES = {
    "host": (
        host_row,
        "µs a call",
        ["original", "rival", "sentei", "faster than the original", "faster than the rival"],
    ),
    "cortex-m4": (
        m4_row,
        "estimated cycles; kB of flash",
        ["rival", "sentei float32", "sentei int8", "fewer cycles, float32", "fewer cycles, int8", "less flash, int8"],
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shares", nargs="+", type=float, choices=[0.1, 1.0], default=[0.1, 1.0], help="of N steps")
    parser.add_argument("--targets", nargs="+", choices=list(TABLES), default=list(TABLES))
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, default=CACHE / "shrinking.jsonl", help="of shrink_sizes.py")
    options = parser.parse_args()
    runner = Runner(options.results, "cpu", 1)
    for share in options.shares:
        for target in options.targets:
            row, unit, columns = TABLES[target]
            print(f"\n{target}, {share:g} × N steps a run, batch 1: {unit}\n")
            print_header(["task", *columns])
            ratios = []
            for name in options.tasks:
                cells, gains = row(Contest(name, share, range(options.seeds), runner))
                print_row([name, *cells, *(f"{gain:.1f}×" for gain in gains)])
                ratios.append(gains)
            means = [f"**{geometric_mean(column):.1f}×**" for column in zip(*ratios, strict=True)]
            print_row(["geometric mean", "", "", "", *means])


if __name__ == "__main__":
    main()
