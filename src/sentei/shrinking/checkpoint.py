"""Keep each finished round in a folder, so that a run that was killed can go on to the same result.

Every round is seeded by its number and starts from earlier rounds' models. So a run resumes by starting again, and
reading each round that has a file instead of computing it.
"""

import hashlib
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sentei.channels.rebuild import describe, rebuild
from sentei.channels.running import copy_model
from sentei.errors import SenteiError
from sentei.report.records import Round, round_from_dict
from sentei.storage import container

Snapshot = tuple[dict[str, Any], dict[str, Tensor]]  # how a model differs from its class, and its tensors


def snapshot(model: nn.Module) -> Snapshot:
    description, tensors = describe(model)
    return description, {n: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for n, t in tensors.items()}


def revive(saved: Snapshot, original: nn.Module) -> nn.Module:
    model = copy_model(original)
    rebuild(model, *saved)
    return model


def fingerprint(*parts: Any) -> str:
    """A digest of tensors and plain values."""
    digest = hashlib.sha256()
    for leaf in tree_leaves(parts):
        if isinstance(leaf, Tensor):
            digest.update(leaf.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        elif isinstance(leaf, str | int | float | None):
            digest.update(repr(leaf).encode())
    return digest.hexdigest()


class Checkpoint:
    def __init__(self, folder: str | os.PathLike[str], run: str) -> None:
        self.folder, self.run = Path(folder), run
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SenteiError(f"cannot use {self.folder} as a folder for checkpoints: {error.strerror}") from error
        if not os.access(self.folder, os.W_OK):
            raise SenteiError(f"cannot write checkpoints to {self.folder}: permission denied")

    def write(self, record: Round, model: nn.Module, rate: float | None) -> None:
        description, tensors = snapshot(model)
        fields = asdict(record) | {"score": repr(record.score)}  # JSON has no NaN
        body = {"run": self.run, "round": fields, "rate": rate, "model": description}
        container.write(self._path(record.number), "round", body, tensors, "torch")

    def read(self, number: int) -> tuple[Round, Snapshot, float | None] | None:
        if not self._path(number).exists():
            return None
        file = container.read(self._path(number))
        if file.kind != "round" or file.body.get("run") != self.run:
            raise SenteiError(
                f"{self.folder} holds the checkpoints of a run with another model, data or settings; "
                "choose another folder, or delete this one to start again"
            )
        with file.interpreting():
            record = round_from_dict(file.body["round"] | {"score": float(file.body["round"]["score"])})
            return record, (file.body["model"], file.tensors("torch")), file.body["rate"]

    def _path(self, number: int) -> Path:
        return self.folder / f"round-{number}.sentei"
