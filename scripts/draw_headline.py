"""Draw docs/headline.svg from the first two tables of docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parent.parent / "docs"
TASKS = {"mlp": "ReLU MLP", "tanh": "tanh MLP", "cnn": "residual CNN", "lstm": "LSTM"}
# The table that a series is in, and which of a row's ratios it takes.
SERIES = {"one x86 core": (0, 1), "Cortex-M4, float32 (estimated)": (1, 0), "Cortex-M4, int8 (estimated)": (1, 1)}


def main() -> None:
    text = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    rows = {task: re.findall(rf"^\| {task} \|.*", text, re.MULTILINE) for task in TASKS}
    plt.rcParams.update({"svg.hashsalt": "sentei", "svg.fonttype": "none", "font.size": 10})
    figure, axes = plt.subplots(figsize=(7.5, 2.9), layout="constrained")
    for place, (label, (table, column)) in enumerate(SERIES.items()):
        ratios = [float(re.findall(r"([\d.]+)×", rows[task][table])[column]) for task in TASKS]
        colour = ["#1f5fa8", "#e8a33d", "#b5432c"][place]
        bars = axes.bar(np.arange(len(TASKS)) + 0.27 * (place - 1), ratios, 0.25, label=label, color=colour)
        axes.bar_label(bars, fmt="%.1f×")
    axes.axhline(1, color="0.3", linewidth=0.8, linestyle="--")
    axes.set_xticks(range(len(TASKS)), TASKS.values())
    axes.set_ylabel("times faster than the rival")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.1)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(DOCS / "headline.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
