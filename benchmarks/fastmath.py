"""sentei.fastmath beside NumPy, SciPy and PyTorch: microseconds a call from Python, on one thread."""

from functools import partial

import numpy as np
import scipy.special
import torch
from timing import micros, print_header, print_row, race

from sentei import fastmath


def numpy_sigmoid(x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    y = np.negative(x, out=out)
    return np.reciprocal(np.add(np.exp(y, out=y), np.float32(1), out=y), out=y)


NUMPY = {"exp": [np.exp], "sigmoid": [numpy_sigmoid, scipy.special.expit], "tanh": [np.tanh]}


def main() -> None:
    torch.set_num_threads(1)
    print_header(["function", "values", "result", "sentei", "NumPy or SciPy", "PyTorch", "ratio"])
    for name, rivals in NUMPY.items():
        for size in (1 << 10, 1 << 16, 1 << 20, 1 << 24):
            x = np.random.default_rng(0).standard_normal(size, np.float32) * 3
            for out in (np.empty_like(x), None):
                given = {} if out is None else {"out": out}
                calls = {f"numpy{i}": partial(rival, x, **given) for i, rival in enumerate(rivals)}
                calls["sentei"] = partial(getattr(fastmath, name), x, **given)
                tensors = {key: torch.from_numpy(array) for key, array in given.items()}
                calls["torch"] = partial(getattr(torch, name), torch.from_numpy(x), **tensors)
                times = race(calls, limit=1.5)
                ours, theirs = times.pop("sentei"), times.pop("torch")
                shown = map(micros, (ours, min(times.values()), theirs))
                ratio = min(theirs, *times.values()) / ours
                print_row([name, f"{size:,}", "new" if out is None else "`out=`", *shown, f"{ratio:.2f}×"])


if __name__ == "__main__":
    main()
