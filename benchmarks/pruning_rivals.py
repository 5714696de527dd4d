"""What a user would do without sentei: Torch-Pruning and fine-tuning, or a narrow model trained from scratch."""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
import torch_pruning as tp
from tasks import Pair, RowLSTM, Task, count_parameters, fit
from torch import nn

IMPORTANCES = {
    "magnitude": tp.importance.GroupMagnitudeImportance,
    "lamp": tp.importance.LAMPImportance,
    "taylor": tp.importance.GroupTaylorImportance,
}
RATES = (1e-3, 3e-3, 1e-2, 3e-2)


def variants(task: Task) -> list[str]:
    """An importance, and whether channels are ranked across layers or each layer loses the same share."""
    if task.name == "lstm":
        return ["by hand"]  # Torch-Pruning fails on nn.LSTM
    return [f"{importance}/{scope}" for importance in IMPORTANCES for scope in ("global", "local")]


def torch_pruning(
    original: nn.Module,
    train: Pair,
    keep: float,
    steps: int,
    variant: str,
    rate: float,
    seed: int = 0,
    multiple: int = 1,
) -> nn.Module:
    """The original, pruned to at most `keep` of its parameters in widths of a `multiple`, and fine-tuned."""

    def pruned(ratio: float) -> nn.Module:
        if variant == "by hand":
            return _prune_lstm(original, ratio, multiple)
        return _prune(original, train, ratio, variant, multiple)

    return fit(_largest(pruned, keep * count_parameters(original)), train, steps, rate, seed)


def from_scratch(task: Task, train: Pair, keep: float, steps: int, rate: float, seed: int = 0) -> nn.Module:
    """The task's model with every width scaled alike, to at most `keep` of the parameters, trained afresh."""

    def narrow(ratio: float) -> nn.Module:
        torch.manual_seed(seed)
        return task.build([max(round(width * (1 - ratio)), 1) for width in task.widths])

    model = _largest(narrow, keep * count_parameters(narrow(0)))
    return fit(model.to(train[0].device), train, steps, rate, seed)


def _largest(make: Callable[[float], nn.Module], parameters: float) -> nn.Module:
    """Bisect on the share of channels removed. Torch-Pruning skips a layer that it would empty, so keep the best."""
    low, high, tried = 0.0, 1.0, []
    for _ in range(9):
        ratio = (low + high) / 2
        tried.append(make(ratio))
        low, high = (low, ratio) if count_parameters(tried[-1]) <= parameters else (ratio, high)
    fitting = [model for model in tried if count_parameters(model) <= parameters]
    return max(fitting, key=count_parameters) if fitting else min(tried, key=count_parameters)


def _prune(original: nn.Module, train: Pair, ratio: float, variant: str, multiple: int) -> nn.Module:
    model, (x, y) = copy.deepcopy(original).eval(), train
    importance, scope = variant.split("/")
    pruner = tp.pruner.BasePruner(
        model,
        x[:2],
        IMPORTANCES[importance](),
        global_pruning=scope == "global",
        pruning_ratio=ratio,
        round_to=multiple if multiple > 1 else None,
        ignored_layers=[model.head],
    )
    if importance == "taylor":
        F.cross_entropy(model(x[:2048]), y[:2048]).backward()
    pruner.step()
    model.zero_grad()
    return model


def _prune_lstm(original: RowLSTM, ratio: float, multiple: int) -> RowLSTM:
    """Group magnitude: a unit's gate rows, its recurrent column and its column of the head."""
    old, width = original.state_dict(), original.lstm.hidden_size
    rows = torch.cat([old["lstm.weight_ih_l0"], old["lstm.weight_hh_l0"]], 1).square().sum(1).view(4, width).sum(0)
    norms = rows + old["lstm.weight_hh_l0"].square().sum(0) + old["head.weight"].square().sum(0)
    units = norms.topk(max(round(width * (1 - ratio) / multiple), 1) * multiple).indices.sort().values
    gates = torch.cat([units + gate * width for gate in range(4)])
    new = {name: tensor[gates] if name.startswith("lstm") else tensor for name, tensor in old.items()}
    for name in ("lstm.weight_hh_l0", "head.weight"):
        new[name] = new[name][:, units]
    model = RowLSTM([len(units)]).to(units.device)
    model.load_state_dict(new)
    return model
