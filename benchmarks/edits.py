"""What the activation edits add to reconstruction: `method="auto"` against `method="reconstruct"`, at the same cost."""

import argparse
from statistics import mean

import torch
from collapse import CASES
from tasks import TASKS, accuracy

import sentei

ROWS = {  # the task, its cost, the share of it to keep, and the steps
    "insert": (TASKS["tanh"], "params", 0.07, 3000),
    "move": (CASES["move"][1], "params", 0.07, 3000),
    "replace": (TASKS["tanh"], "cortex-m4", 0.07, 1000),
    "gates-m4": (TASKS["lstm"], "cortex-m4", 0.05, 1000),
    "gates-m4-tiny": (TASKS["lstm"], "cortex-m4", 0.015, 1000),
    "gates-host": (TASKS["lstm"], "host", 0.1, 1000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="row", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    print("| edit | model | cost | kept | reconstruct | parameters | auto | parameters | edits that stayed |")
    print("| --- " * 9 + "|")
    for row in args.rows or ROWS:
        task, cost, keep, steps = ROWS[row]
        train, val, test = task.data()
        cells = []
        for method in ("reconstruct", "auto"):
            options = {"cost": cost, "keep": keep, "steps": steps, "method": method, "progress": False}
            runs = [sentei.shrink(task.original(seed), train, val, seed=seed, **options) for seed in range(args.seeds)]
            cells.append(f"{mean(accuracy(result.model, test) for result in runs):.1%}")
            cells.append(f"{mean(result.run.after.params for result in runs):,.0f}")
        stayed = [edit.kept for result in runs for edit in result.run.edits]
        print(
            f"| {row} | {task.name} | {cost} | {keep:.1%} | {' | '.join(cells)} | {sum(stayed)} of {len(stayed)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
