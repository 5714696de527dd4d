"""A PyTorch model in one line."""

import torch
from torch import nn


class Model(nn.Module):
    """`Model(lambda m, x: m.a(x) * m.w, a=nn.Linear(2, 2), w=torch.ones(2))`, in eval mode."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)
        self.eval()

    def forward(self, *x):
        return self.function(self, *x)
