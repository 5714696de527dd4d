"""Make a run repeatable, and leave the process's global settings as they were found."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators that a model, a loader or an augmentation may draw on, then put them back."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def training_settings() -> Iterator[None]:
    """Gradients on, repeatable convolutions, and no denormals: dying channels make them, and they are slow."""
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    flushing = float(torch.tensor(1e-30, dtype=torch.float32, device="cpu") * 1e-10) == 0  # torch has no getter
    try:
        cudnn.deterministic, cudnn.benchmark = True, False
        torch.set_flush_denormal(True)
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before
        torch.set_flush_denormal(flushing)
