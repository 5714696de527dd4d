"""What each activation edit gains under `method="collapse"`: the same run with and without it.

Every case is trained on Fashion-MNIST, then given one cycle of the method with the same steps. Edits are kept, and
the run has no limit on the score, so the table shows all that died and what it cost. `--default` instead runs
`shrink(model, train, val, method="collapse")` with nothing else set, on the first case.
"""

import argparse
from collections.abc import Callable, Sequence
from statistics import mean

import torch
import torch.nn.functional as F
from tasks import TASKS, ResidualCNN, Task, accuracy, count_parameters
from torch import Tensor, nn

import sentei
from sentei.adaptation.records import KINDS
from sentei.shrinking import Collapse


def mlp(widths: Sequence[int], *between: type[nn.Module]) -> nn.Module:
    """Two hidden layers, each followed by the given modules."""
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, width in zip((196, widths[0]), widths, strict=True):
        layers += [nn.Linear(inputs, width), *(kind(width) if kind is nn.BatchNorm1d else kind() for kind in between)]
    return nn.Sequential(*layers, nn.Linear(widths[1], 10))


def bare_first_layer(widths: Sequence[int]) -> nn.Module:
    model = mlp(widths, nn.ReLU)
    del model[2]
    return model


class EarlyReluCNN(ResidualCNN):
    """Every ReLU comes before its BatchNorm, and one of them ends the residual branch."""

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem_norm(F.relu(F.max_pool2d(self.stem(x), 2)))
        x = x + self.norm2(F.relu(self.conv2(self.norm1(F.relu(self.conv1(x))))))
        return self.head(self.down_norm(F.relu(self.down(x))).mean((2, 3)))


def on_mlp(name: str, build: Callable[[Sequence[int]], nn.Module]) -> Task:
    return Task(name, build, (256, 128), (1, 14, 14), 6000, 3e-3)


CASES = {
    "move": ("Linear → ReLU → BatchNorm", on_mlp("relu-norm", lambda w: mlp(w, nn.ReLU, nn.BatchNorm1d))),
    "residual": ("residual CNN, ReLU → BatchNorm", Task("early", EarlyReluCNN, (32, 32, 64), (1, 14, 14), 2000, 1e-2)),
    "insert": ("Linear → Linear", on_mlp("bare", bare_first_layer)),
    "tanh": ("Linear → tanh", Task("smooth", lambda w: mlp(w, nn.Tanh), (256, 128), (1, 14, 14), 6000, 1e-3)),
    "sigmoid": ("Linear → sigmoid", on_mlp("sigmoid", lambda w: mlp(w, nn.Sigmoid))),
    "gates": ("LSTM", TASKS["lstm"]),
}


def measure(task: Task, seed: int, adapted: bool, default: bool) -> tuple[float, float, float]:
    """The share of the parameters removed, and the test accuracy before and after."""
    train, val, test = task.data()
    model = task.original(seed)
    edits = KINDS if adapted else ()
    method = Collapse(edits) if default else Collapse(edits, cycles=1, restore="never")
    goal = {} if default else {"keep": 1e-3, "steps": 8400}  # a round of 6,000, and 1,200 of retraining if it is behind
    small = sentei.shrink(model, train, val, method=method, seed=seed, progress=False, **goal).model
    return 1 - count_parameters(small) / count_parameters(model), accuracy(model, test), accuracy(small, test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="case", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--default", action="store_true", help="the whole loop with its default goal")
    parser.add_argument("--quick", action="store_true", help="the first case, with one seed")
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    print("| model | original | removed, not adapted | accuracy | removed, adapted | accuracy |")
    print("| --- " * 6 + "|")
    for case in args.cases or (["move"] if args.quick or args.default else CASES):
        label, task = CASES[case]
        cells = []
        for adapted in (False, True):
            runs = [measure(task, seed, adapted, args.default) for seed in range(1 if args.quick else args.seeds)]
            removed, before, after = zip(*runs, strict=True)
            cells += [f"{mean(removed):.0%} ({min(removed):.0%} to {max(removed):.0%})", f"{mean(after):.1%}"]
        print(f"| {label} | {mean(before):.1%} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
