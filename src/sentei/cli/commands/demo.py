"""`sentei demo`: the whole path on scikit-learn's handwritten digits, each read as eight rows of eight pixels."""

from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import sentei
from sentei.cli import comparing, terminal
from sentei.cli.comparing import ABOUT, MODEL, NET, REPORT
from sentei.cli.progress import search_progress, step_bar
from sentei.cli.publishing import protect, publish, scratch_in

UNITS = 96
HELD_OUT = 360  # of the 1,797 digits, for validation, and as many again for the test
TRAINING_STEPS = 600
SEARCH_STEPS = 1000
MAX_DROP = 0.015

Pair = tuple[Tensor, Tensor]


class DigitLSTM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(8, UNITS, batch_first=True)
        self.head = nn.Linear(UNITS, 10)

    def forward(self, x: Tensor) -> Tensor:  # [N, 8 rows, 8 pixels] -> [N, 10]
        return self.head(self.lstm(x)[0][:, -1])


def run_demo(out: Path, seed: int, as_json: bool) -> None:
    torch.set_num_threads(1)  # more would only slow so small a model
    torch.manual_seed(seed)
    protect([], [out / name for name in ABOUT])
    with scratch_in(out) as stage:
        train, val, test = _digits()
        terminal.note(f"1/3 Training an LSTM of {UNITS} units on handwritten digits")
        model = _trained(train)

        terminal.note(f"2/3 Searching for the smallest model within {100 * MAX_DROP:g} points of its accuracy")
        with search_progress() as progress:
            result = sentei.shrink(
                model, train, val, test=test, max_drop=MAX_DROP, steps=SEARCH_STEPS, seed=seed, progress=progress
            )

        terminal.note("3/3 Compiling it, timing it, and writing it as C")
        with terminal.working("compiling"):
            example = (test[0][:1],)
            nets = sentei.compile(model, example), sentei.compile(result.model, example)
            figures = comparing.host_figures(model, result.model, nets, example)
            sentei.save(result.model, stage / MODEL)
            sentei.save(nets[1], stage / NET)
            result.report(stage / REPORT, figures)
            nets[1].export(out / "firmware", format="c", name="digits")
        written = {path: ABOUT[path.name] for path in publish(stage, out, ABOUT)}
    comparing.show_outcome(result.run, figures, written | {out / "firmware": "the same, as a C library"}, as_json)


def _digits() -> tuple[Pair, Pair, Pair]:
    """Training, validation and test data. So few digits are soon memorised, so the training ones get noisy copies."""
    digits = load_digits()
    x, y = torch.tensor(digits.images / 8 - 0.6, dtype=torch.float32), torch.tensor(digits.target)
    test, val, train = torch.randperm(len(x)).tensor_split([HELD_OUT, 2 * HELD_OUT])
    copies = train.repeat(24)
    return (x[copies] + 0.35 * torch.randn(len(copies), 8, 8), y[copies]), (x[val], y[val]), (x[test], y[test])


def _trained(train: Pair) -> DigitLSTM:
    model, (x, y) = DigitLSTM(), train
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1.5e-2, total_steps=TRAINING_STEPS)
    with step_bar("training", TRAINING_STEPS) as bars:
        for rows in torch.randint(len(x), (TRAINING_STEPS, 64)):
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), y[rows], label_smoothing=0.1).backward()
            optimizer.step()
            schedule.step()
            bars.advance(bars.task_ids[0])
    return model.eval()
