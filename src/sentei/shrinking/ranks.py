"""The processes of a `torchrun` job. Rank 0 decides and the others follow; alone, every step here is a no-op."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from sentei.errors import SenteiError

T = TypeVar("T")


class Ranks:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        if dist.is_available() and dist.is_torchelastic_launched() and not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.world = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)

    def decide(self, decision: Callable[[], T]) -> T:
        """Rank 0 calls `decision`; every rank gets its answer, or its error."""
        if self.world == 1:
            return decision()
        box: list[Any] = [None]
        if self.rank == 0:
            try:
                box[0] = decision()
            except SenteiError as error:
                box[0] = error
        dist.broadcast_object_list(box, 0, device=self.device if dist.get_backend() == "nccl" else None)
        if isinstance(box[0], SenteiError):
            raise box[0]
        return box[0]

    def follow(self, model: nn.Module) -> None:
        """Give every rank the weights and buffers of rank 0."""
        if self.world > 1:
            for tensor in model.state_dict().values():
                shared = tensor.contiguous()
                dist.broadcast(shared, 0)
                tensor.copy_(shared)

    def wrap(self, model: nn.Module) -> nn.Module:
        """The model as it trains. The wrapper fixes the parameters' shapes, so each cut needs a new one."""
        return model if self.world == 1 else DistributedDataParallel(model, find_unused_parameters=True)
