"""How small `shrink` gets the reference tasks, beside Torch-Pruning and a narrow model trained from scratch.

    python benchmarks/shrink_sizes.py ladder      the fewest parameters within one point, at N/10 and at N steps
    python benchmarks/shrink_sizes.py promise     max_drop=0.01 and nothing else
    python benchmarks/shrink_sizes.py untrained   a third of the size with steps=0

The whole ladder is about a thousand training runs: use --device and --jobs, or --quick. Finished runs are kept in
the file named by --results, so the command can be stopped and run again; delete the file after changing sentei.
"""

import argparse
import json
import multiprocessing
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean, mean

import pruning_rivals as rivals
import torch
from tasks import CACHE, TASKS, accuracy, count_parameters

import sentei

# The ladders of `keep`, by the share of the original's N steps that a run gets.
LADDERS = {0.1: (0.71, 0.5, 0.35, 0.25, 0.18, 0.125, 0.09, 0.0625), 1.0: (0.18, 0.125, 0.09, 0.0625, 0.045)}
TUNING_KEEP = {0.1: 0.25, 1.0: 0.09}  # where the rivals' settings are chosen, on the validation data of seed 0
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
        self.path, self.device = path, device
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
                print(json.dumps(row), file=file)
        return [self.results[job] for job in jobs]

    def drop(self, job: Job) -> float:
        """Points of test accuracy lost."""
        return 100 * (self.results[Job("original", job.task, job.seed)]["test"] - self.results[job]["test"])


def _unpacked(arguments: tuple[Job, str]) -> dict:
    return run_job(*arguments)


def tuning_jobs(method: str, task: str, share: float) -> list[Job]:
    variants = rivals.variants(TASKS[task]) if method == "Torch-Pruning" else [None]
    return [Job(method, task, 0, TUNING_KEEP[share], share, v, rate) for v in variants for rate in rivals.RATES]


def best_settings(runner: Runner, method: str, task: str, share: float) -> tuple[str | None, float | None]:
    """The rival's variant and rate with the best validation accuracy, among those that reach the size."""
    if method == "sentei":
        return None, None
    limit = TUNING_KEEP[share] * runner.results[Job("original", task, 0)]["params"]
    best = max(runner.run(tuning_jobs(method, task, share)), key=lambda row: (row["params"] <= limit, row["val"]))
    return best["job"]["variant"], best["job"]["rate"]


def crossing(points: list[tuple[float, float]]) -> tuple[float, str]:
    """The fewest parameters within one point, interpolated on (parameters, drop); marked if off the ladder."""
    points = sorted(points)
    first = next((index for index, (_, drop) in enumerate(points) if drop <= 1), None)
    if first is None or first == 0:
        return (points[-1][0], "> ") if first is None else (points[0][0], "< ")
    (small, worse), (large, better) = points[first - 1], points[first]
    return small * (large / small) ** ((worse - 1) / (worse - better)), ""


def ladder(runner: Runner, tasks: list[str], seeds: range, shares: list[float]) -> None:
    for share in shares:
        methods = ["sentei", "Torch-Pruning"] + (["scratch"] if share == 1 else [])
        runner.run(job for method in methods[1:] for task in tasks for job in tuning_jobs(method, task, share))
        settings = {(m, task): best_settings(runner, m, task, share) for m in methods for task in tasks}
        rungs = {
            key: [[Job(*key, seed, keep, share, *chosen) for seed in seeds] for keep in LADDERS[share]]
            for key, chosen in settings.items()
        }
        runner.run(job for ladder in rungs.values() for rung in ladder for job in rung)
        print(f"\n{share:g} × N steps: the fewest parameters within one point of the original's test accuracy\n")
        print(f"| task | original | {' | '.join(methods)} | Torch-Pruning's settings |")
        print("| --- " * (len(methods) + 3) + "|")
        sizes: dict[str, list[float]] = {method: [] for method in methods}
        for task in tasks:
            original, cells = runner.results[Job("original", task, 0)]["params"], []
            for method in methods:
                points = [
                    (mean(runner.results[job]["params"] for job in rung), mean(map(runner.drop, rung)))
                    for rung in rungs[method, task]
                ]
                size, mark = crossing(points)
                sizes[method].append(size)
                cells.append(f"{mark}{size:,.0f} ({original / size:.1f}×)")
            variant, rate = settings["Torch-Pruning", task]
            print(f"| {task} | {original:,} | {' | '.join(cells)} | {variant}, rate {rate:g} |")
        ratios = [geometric_mean(sizes[method]) / geometric_mean(sizes["sentei"]) for method in methods]
        print(f"| geometric mean, over sentei's | | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} | |", flush=True)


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
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--shares", nargs="+", type=float, choices=list(LADDERS), default=list(LADDERS))
    parser.add_argument("--quick", action="store_true", help="one seed, and only the ladder of N/10 steps")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--results", type=Path, default=CACHE / "shrinking.jsonl")
    options = parser.parse_args()
    seeds, shares = (range(1), [0.1]) if options.quick else (range(options.seeds), options.shares)
    TASKS["mlp"].data()  # pooled once, before the processes start
    runner = Runner(options.results, options.device, options.jobs)
    runner.run(Job("original", task, seed) for task in options.tasks for seed in seeds)
    for table in options.tables:
        if table == "ladder":
            ladder(runner, options.tasks, seeds, shares)
        else:
            {"promise": promise, "untrained": untrained}[table](runner, options.tasks, seeds)


if __name__ == "__main__":
    main()
