"""Prune three pretrained Hugging Face models, and report the time, the memory and the change in their outputs.

    python benchmarks/prune_pretrained.py

Trained models have few dead channels, so a quarter of the hidden channels, feed-forward units and attention heads are
zeroed first. Each model runs on one thread in its own process, whose peak memory includes PyTorch and the original.
"""

import multiprocessing
import resource
import sys
import time

import torch
from torch import nn

import sentei

RESNET, DISTILBERT, VIT = "microsoft/resnet-50", "distilbert/distilbert-base-uncased", "google/vit-base-patch16-224"
HEAD_SIZE = 64


def load(name):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    task = transformers.AutoModelForMaskedLM if name == DISTILBERT else transformers.AutoModelForImageClassification
    return task.from_pretrained(name).eval()


def make_inputs(name, batch, length):
    if name != DISTILBERT:
        return {"pixel_values": torch.randn(batch, 3, 224, 224)}
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1:, length // 2 :] = 0
    return {"input_ids": torch.randint(1000, 20000, (batch, length)), "attention_mask": mask}


def quarter(width):
    """The same channels for equal widths, so that the layers on a residual path agree."""
    return torch.randperm(width, generator=torch.Generator().manual_seed(width))[: width // 4]


@torch.no_grad()
def zero_a_quarter(model):
    """Zero the channels, and return how many parameters the model should have once they are cut."""
    left = {name: parameter.numel() for name, parameter in model.named_parameters()}
    layers = dict(model.named_modules())
    for name in left:
        path, _, kind = name.rpartition(".")
        layer, parameter = layers[path], model.get_parameter(name)
        if isinstance(layer, nn.BatchNorm2d):
            parameter[quarter(len(parameter))] = 0
            left[name] *= 3 / 4
        elif "resnet" in path:
            left[name] *= 3 / 4 if layer.in_channels == 3 else 9 / 16
        elif path.endswith(("v_lin", "value", "v_proj")):
            parameter.unflatten(0, (-1, HEAD_SIZE))[quarter(len(parameter) // HEAD_SIZE)] = 0
            left[name] *= 3 / 4
        elif isinstance(layer, nn.Linear) and layer.out_features == 4 * layer.in_features:
            parameter[quarter(len(parameter))] = 0
            left[name] *= 3 / 4
        elif path.endswith(("q_lin", "k_lin", "query", "key", "q_proj", "k_proj")):
            left[name] *= 3 / 4  # the rest of a dead head
        elif isinstance(layer, nn.Linear) and (".layer" in path or path == "classifier.1"):
            left[name] *= 3 / 4 if kind == "weight" else 1  # it only reads dead channels
    return round(sum(left.values()))


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def measure(name):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = load(name)
    expected = zero_a_quarter(model)
    example = make_inputs(name, 1, 32)
    start, cpu_start = time.perf_counter(), time.process_time()
    pruned = sentei.prune(model, example)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    other = make_inputs(name, 2, 48)
    with torch.no_grad():
        before, after = model(**other).logits, pruned(**other).logits
    error = float((before - after).abs().max() / before.abs().max())
    sizes = f"{count(model):,} | {count(pruned):,} | {expected:,}"
    return f"| {name} | {sizes} | {error:.1e} | {seconds:.1f} | {cpu_seconds:.1f} | {peak / 1e9:.2f} |"


def main():
    print("| model | parameters | pruned | by hand | error / largest output | seconds | CPU seconds | peak GB |")
    print("| --- " * 8 + "|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for row in pool.imap(measure, (RESNET, DISTILBERT, VIT)):
            print(row, flush=True)


if __name__ == "__main__":
    main()
