"""How small `shrink` gets the reference tasks, beside Torch-Pruning and a narrow model trained from scratch.

    python benchmarks/shrink_sizes.py ladder      the fewest parameters within one point, at N/10 and at N steps
    python benchmarks/shrink_sizes.py promise     max_drop=0.01 and nothing else
    python benchmarks/shrink_sizes.py untrained   a third of the size with steps=0

The whole ladder takes most of an hour on one core: use --device and --jobs, or --quick. Finished runs are kept in
the file named by --results, so the command can be stopped and run again; delete the file after changing sentei.
"""

import argparse
import json
import math
import multiprocessing
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from statistics import geometric_mean, mean

import pruning_rivals as rivals
import torch
from tasks import CACHE, TASKS, accuracy, count_parameters
from timing import print_header, print_row

import sentei

LADDER = (0.71, 0.5, 0.35, 0.25, 0.18, 0.125, 0.09, 0.0625, 0.045, 0.032)  # values of `keep`
SHORT = 0.1
# Where each walk starts and the rivals are tuned, by the share of the original's N steps that a run gets.
FIRST_KEEP = {SHORT: 0.25, 1.0: 0.09}
METHODS = ["sentei", "Torch-Pruning", "scratch"]
SCRATCH_STEPS = 2  # a model from scratch gets the original's N steps too


@dataclass(frozen=True)
class Job:
    method: str  # "original", "sentei", "Torch-Pruning" or "scratch"
    task: str
    seed: int
    keep: float | None = None
    share: float | None = None
    variant: str | None = None
    rate: float | None = None


def run_job(job: Job, device: str) -> dict:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    task = TASKS[job.task]
    (train, val, test), model = task.data(device), task.original(job.seed, device)
    steps = None if job.share is None else round(job.share * task.steps)
    started, cpu = time.perf_counter(), time.process_time()
    if job.method == "sentei":
        goal = {"max_drop": 0.01} if job.keep is None else {"keep": job.keep}
        model = sentei.shrink(model, train, val, **goal, steps=steps, seed=job.seed, progress=False).model
    elif job.method == "Torch-Pruning":
        model = rivals.torch_pruning(model, train, job.keep, steps, job.variant, job.rate, job.seed)
    elif job.method == "scratch":
        model = rivals.from_scratch(task, train, job.keep, SCRATCH_STEPS * steps, job.rate, job.seed)
    times = {"seconds": time.perf_counter() - started, "cpu": time.process_time() - cpu}
    scores = {"val": accuracy(model, val), "test": accuracy(model, test)}
    return {"job": asdict(job), "params": count_parameters(model), **scores, **times}


class Runner:
    """Runs the jobs that the results file lacks."""

    def __init__(self, path: Path, device: str, processes: int) -> None:
        self.path, self.device, self.processes = path, device, processes
        self.pool = multiprocessing.get_context("spawn").Pool(processes) if processes > 1 else None
        rows = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
        self.results = {Job(**row["job"]): row for row in rows}

    def run(self, jobs: Iterable[Job]) -> list[dict]:
        jobs = list(jobs)
        missing = [(job, self.device) for job in dict.fromkeys(jobs) if job not in self.results]
        for row in (self.pool.imap_unordered if self.pool else map)(_unpacked, missing):
            self.results[Job(**row["job"])] = row
            self.path.parent.mkdir(exist_ok=True)
            with self.path.open("a") as file:
                file.write(json.dumps(row) + "\n")
        return [self.results[job] for job in jobs]

    def drop(self, job: Job) -> float:
        """Points of test accuracy lost."""
        return 100 * (self.results[Job("original", job.task, job.seed)]["test"] - self.results[job]["test"])


def _unpacked(arguments: tuple[Job, str]) -> dict:
    return run_job(*arguments)


def ranked(runner: Runner, jobs: list[Job]) -> list[Job]:
    """The jobs that reach their size first, then by validation accuracy."""
    limit = jobs[0].keep * runner.results[Job("original", jobs[0].task, 0)]["params"]
    rows = sorted(runner.run(jobs), key=lambda row: (row["params"] > limit, -row["val"]))
    return [Job(**row["job"]) for row in rows]


def tuned(runner: Runner, method: str, task: str, share: float) -> Job:
    """A job with the rival's best settings at the first rung, on seed 0.

    Short runs try every variant at every rate. Long ones try the two best variants of those at two rates.
    """
    job = Job(method, task, 0, FIRST_KEEP[share], share)
    if method == "sentei":
        return job
    variants = [None]
    if method == "Torch-Pruning":
        short = replace(job, keep=FIRST_KEEP[SHORT], share=SHORT)
        grid = [replace(short, variant=v, rate=rate) for v in rivals.variants(TASKS[task]) for rate in rivals.RATES]
        if share == SHORT:
            return ranked(runner, grid)[0]
        variants = list(dict.fromkeys(best.variant for best in ranked(runner, grid)))[:2]
    rates = [rate for rate in rivals.RATES if rate >= TASKS[task].rate][:2]
    return ranked(runner, [replace(job, variant=variant, rate=rate) for variant in variants for rate in rates])[0]


def at_rung(runner: Runner, job: Job, keep: float) -> Job:
    """The job at another size. A rival's best rate in a short run depends on how deep the cut is."""
    job = replace(job, keep=keep)
    if job.rate and job.share == SHORT:
        return ranked(runner, [replace(job, rate=rate) for rate in rivals.RATES])[0]
    return job


def straddle(drop: Callable[[float], float], share: float) -> dict[float, float]:
    """Walk the ladder to the values of `keep` on either side of one point, and weigh them to interpolate there.

    `drop(keep)` is in points. A `keep` of 1 is the original. Where the ladder ends first, its last rung stands alone.
    """
    rungs, drop = (1.0, *LADDER), cache(drop)
    at = rungs.index(FIRST_KEEP[share])
    while drop(rungs[at]) > 1:
        at -= 1
    while at + 1 < len(rungs) and drop(rungs[at + 1]) <= 1:
        at += 1
    if at + 1 == len(rungs):
        return {rungs[at]: 1.0}
    within, beyond = rungs[at : at + 2]
    weight = (1 - drop(within)) / (drop(beyond) - drop(within))
    return {within: 1 - weight, beyond: weight}


def crossing(runner: Runner, job: Job, seeds: range) -> tuple[float, str]:
    """The parameters at which the mean drop crosses one point, marked if that is beyond the ladder."""

    def jobs(keep: float) -> list[Job]:
        here = at_rung(runner, job, keep) if keep < 1 else Job("original", job.task, 0)
        return [replace(here, seed=seed) for seed in seeds]

    def drop(keep: float) -> float:
        runner.run(jobs(keep))
        return mean(map(runner.drop, jobs(keep)))

    rungs = straddle(drop, job.share)
    size = math.prod(mean(row["params"] for row in runner.run(jobs(keep))) ** w for keep, w in rungs.items())
    return size, "< " if len(rungs) == 1 else ""


def ladder(runner: Runner, tasks: list[str], seeds: range, share: float, methods: list[str]) -> None:
    def cell(key: tuple[str, str]) -> tuple[float, str, Job]:
        job = tuned(runner, *key, share)
        return *crossing(runner, job, seeds), job

    methods = [method for method in methods if method != "scratch" or share == 1]
    keys = [(method, task) for method in methods for task in tasks]
    with ThreadPoolExecutor(runner.processes) as threads:  # each waits on the runner's processes
        cells = dict(zip(keys, threads.map(cell, keys), strict=True))
    print(f"\n{share:g} × N steps: the fewest parameters within one point of the original's test accuracy\n")
    print_header(["task", "original", *methods, "Torch-Pruning's variant"])
    for task in tasks:
        original, row = runner.results[Job("original", task, 0)]["params"], [cells[m, task] for m in methods]
        sizes = [f"{mark}{size:,.0f} ({original / size:.1f}×)" for size, mark, _ in row]
        settings = [job.variant for _, _, job in row if job.variant]
        print_row([task, f"{original:,}", *sizes, "; ".join(settings)])
    means = [geometric_mean(cells[method, task][0] for task in tasks) for method in methods]
    print_row([f"geometric mean, over {methods[0]}'s", "", *(f"{size / means[0]:.2f}" for size in means), ""])


def promise(runner: Runner, tasks: list[str], seeds: range) -> None:
    jobs = {task: [Job("sentei", task, seed) for seed in seeds] for task in tasks}
    runner.run(job for row in jobs.values() for job in row)
    print("\n| task | times smaller | test drop, points | seconds | CPU seconds |\n| --- | --- | --- | --- | --- |")
    for task, row in jobs.items():
        original, results = runner.results[Job("original", task, 0)]["params"], runner.run(row)
        columns = (
            [f"{original / result['params']:.1f}" for result in results],
            [f"{runner.drop(job):.2f}" for job in row],
            [f"{result['seconds']:.0f}" for result in results],
            [f"{result['cpu']:.0f}" for result in results],
        )
        print(f"| {task} | {' | '.join(', '.join(column) for column in columns)} |")


def untrained(runner: Runner, tasks: list[str], seeds: range) -> None:
    jobs = {task: [Job("sentei", task, seed, 1 / 3, 0.0) for seed in seeds] for task in tasks}
    runner.run(job for row in jobs.values() for job in row)
    print("\n| task | mean test drop, points | each seed | CPU seconds |\n| --- | --- | --- | --- |")
    for task, row in jobs.items():
        drops, cpu = [runner.drop(job) for job in row], mean(result["cpu"] for result in runner.run(row))
        print(f"| {task} | {mean(drops):.2f} | {', '.join(f'{drop:.2f}' for drop in drops)} | {cpu:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=["ladder", "promise", "untrained"])
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--shares", nargs="+", type=float, choices=list(FIRST_KEEP), default=list(FIRST_KEEP))
    parser.add_argument("--quick", action="store_true", help="one seed, and only the ladder of N/10 steps")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--results", type=Path, default=CACHE / "shrinking.jsonl")
    options = parser.parse_args()
    seeds, shares = (range(1), [SHORT]) if options.quick else (range(options.seeds), options.shares)
    TASKS["mlp"].data()  # pooled once, before the processes start
    runner = Runner(options.results, options.device, options.jobs)
    runner.run(Job("original", task, seed) for task in options.tasks for seed in seeds)
    for table in options.tables:
        if table == "ladder":
            for share in shares:
                ladder(runner, options.tasks, seeds, share, options.methods)
        else:
            {"promise": promise, "untrained": untrained}[table](runner, options.tasks, seeds)


if __name__ == "__main__":
    main()
