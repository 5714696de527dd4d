"""PyTorch models as graphs, by way of `torch.export`."""

from sentei.interchange.torch_in.reading import read_torch

__all__ = ["read_torch"]
