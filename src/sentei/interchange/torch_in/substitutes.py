"""Equivalents of the PyTorch functions that trace badly. Each may return NotImplemented to let the original run."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from sentei.channels.attention import run_attention


def _listed(setting: Any) -> list[Any]:
    return list(setting) if isinstance(setting, list | tuple) else [setting]


def _whole(reduction: Callable[..., Tensor], rank: int, *args: Any, **options: Any) -> Any:
    """`F.avg_pool1d(x, x.size(2))`: as a window, the size would have to be a plain number."""
    given = dict(zip(("input", "kernel_size", "stride", "padding"), args, strict=False)) | options
    x, kernel = given["input"], _listed(given["kernel_size"])
    same = (statically_known_true(k == n) for k, n in zip(kernel * rank, x.shape[-rank:], strict=False))
    plain = len(args) <= 4 and not any(_listed(given.get("padding", 0))) and not given.get("divisor_override")
    if all(same) and plain and set(_listed(given.get("dilation", 1))) == {1}:
        return reduction(x, list(range(-rank, 0)), keepdim=True)
    return NotImplemented


def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """PyTorch's kernel for one axis reads the length as a plain number."""
    whole = _whole(torch.amax, 1, input, kernel_size, padding=padding, dilation=dilation)
    if whole is not NotImplemented:
        return whole
    window = [1, *_listed(kernel_size)], [1, *_listed(stride or kernel_size)], [0, *_listed(padding)]
    return torch.max_pool2d(input.unsqueeze(-2), *window, [1, *_listed(dilation)], ceil_mode).squeeze(-2)


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """PyTorch's reads every size as a plain number."""
    if dim is None:
        return input.flatten()[indices.flatten()]
    shape = list(torch.broadcast_shapes(input.narrow(dim, 0, 1).shape, indices.shape))
    indices, shape[dim] = indices.expand(shape), input.shape[dim]
    return input.expand(shape).gather(dim, torch.where(indices < 0, indices + shape[dim], indices))


def _attention(*args: Any, static_k: Any = None, static_v: Any = None, **options: Any) -> Any:
    """The drop-in keeps time and batch on separate axes, and takes fewer operators."""
    return run_attention(*args, **options) if static_k is None and static_v is None else NotImplemented


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((F.max_pool1d, torch.max_pool1d), _max_pool1d),
    F.max_pool2d: partial(_whole, torch.amax, 2),
    F.avg_pool1d: partial(_whole, torch.mean, 1),
    F.avg_pool2d: partial(_whole, torch.mean, 2),
    **dict.fromkeys((torch.take_along_dim, Tensor.take_along_dim), _take_along_dim),
    Tensor.data.__get__: Tensor.detach,  # type: ignore[attr-defined]  # tracing loses sight of `.data`
    F.multi_head_attention_forward: _attention,
}
