"""What int16 and int8 cost in accuracy on the four reference tasks, as trained and after shrinking to a fifth."""

import numpy as np
import torch
from tasks import TASKS
from timing import print_header, print_row

import sentei


def main() -> None:
    torch.set_num_threads(1)
    columns = ["float32", "int16", "int8", "points lost in int8", "answers changed", "int16 error", "int8 error"]
    print_header(["task", *columns])
    for name, task in TASKS.items():
        train, validation, (x, labels) = task.data()
        original = task.original()
        small = sentei.shrink(original, train, validation, keep=0.2, steps=task.steps // 10, progress=False).model
        for label, model in ((name, original), (f"{name}, a fifth", small)):
            options = [{}, {"precision": "int16"}, {"precision": "int8", "calibration": train}]
            exact, *rounded = outputs = [sentei.compile(model, x[:1], **each)(x) for each in options]
            scores = [100 * np.mean(y.argmax(1) == labels.numpy()) for y in outputs]
            changed = np.sum(exact.argmax(1) != rounded[1].argmax(1))
            errors = [f"{np.abs(y - exact).max() / np.abs(exact).max():.0e}" for y in rounded]
            print_row([label, *(f"{score:.2f}" for score in scores), f"{scores[0] - scores[2]:.2f}", changed, *errors])


if __name__ == "__main__":
    main()
