"""Bring modules into line with their resized tensors; describe a changed model, and rebuild it in a fresh instance."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from sentei.channels.activations import check_activations
from sentei.channels.attention import sync_attention
from sentei.channels.changes import decode, encode
from sentei.channels.recurrent import RECURRENT, has_hard_gates, set_hard_gates, sync_recurrent
from sentei.channels.rules import Change, Rule, edit_rule, rules_of
from sentei.channels.running import copy_model, named_tensors, require_eager
from sentei.channels.subclasses import variant_of, vary
from sentei.errors import SenteiError, UnsupportedError

EDITS = "_sentei_edits"  # on a module: JSON records of the activation edits below it, which `adaptation` owns
_ATTRIBUTES = "_sentei_attributes"  # on a module: the names given to `set_attribute`
_BUILT = "_sentei_built"  # on a module: the settings that a cut has changed, as its constructor left them

# Settings of torch's layers, on which a fresh instance must agree with the saved model as it was before any cut.
_SETTINGS = (
    *("in_features", "out_features", "in_channels", "out_channels", "groups", "num_features", "num_groups"),
    *("num_embeddings", "embedding_dim", "input_size", "hidden_size", "proj_size", "embed_dim", "num_heads"),
    *("kernel_size", "stride", "padding", "dilation", "output_padding", "padding_mode", "ceil_mode", "output_size"),
    *("batch_first", "bidirectional", "num_layers", "nonlinearity", "add_zero_attn", "norm_first"),
    *("eps", "negative_slope", "min_val", "max_val", "approximate", "dim", "scale_factor", "mode"),
)


def set_attribute(module: nn.Module, name: str, value: Any) -> None:
    """Set a size that the tensors do not show, such as `num_groups`, so that it is saved with the model."""
    vars(module)[_BUILT] = {name: encode(getattr(module, name))} | vars(module).get(_BUILT, {})
    setattr(module, name, value)
    vars(module)[_ATTRIBUTES] = sorted({*vars(module).get(_ATTRIBUTES, ()), name})


@torch.no_grad()
def sync(model: nn.Module) -> None:
    """Set each layer's size attributes from its tensors, in place, and switch to a drop-in where one is needed."""
    modes = {module: module.training for module in model.modules()}
    for module in modes:  # reading a spectrally normalised weight in training mode would update its buffers
        module.training = False
    try:
        for module in modes:
            before = _settings(module)
            _sync_layer(module)
            if changed := {name: value for name, value in before.items() if encode(vars(module)[name]) != value}:
                vars(module)[_BUILT] = changed | vars(module).get(_BUILT, {})
    finally:
        for module, training in modes.items():
            module.training = training


def _sync_layer(layer: nn.Module) -> None:
    for hook in layer._forward_pre_hooks.values():
        if type(hook).__name__ in ("WeightNorm", "SpectralNorm") or hasattr(hook, "apply_mask"):
            hook(layer, ())  # torch's older reparametrizations keep a computed weight, which is now stale
    if isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = layer.weight.shape
    elif isinstance(layer, nn.Bilinear):
        layer.out_features, layer.in1_features, layer.in2_features = layer.weight.shape
    elif isinstance(layer, _ConvNd):
        rows, columns = layer.weight.shape[:2]
        if 1 < layer.groups == layer.in_channels == layer.out_channels != rows:  # depthwise: a channel is a group
            set_attribute(layer, "groups", rows)
        sizes = rows, columns * layer.groups
        layer.out_channels, layer.in_channels = sizes[::-1] if layer.transposed else sizes
    elif isinstance(layer, _NormBase):
        if (known := layer.weight if layer.weight is not None else layer.running_mean) is not None:
            layer.num_features = len(known)
    elif isinstance(layer, nn.LayerNorm | nn.RMSNorm) and layer.weight is not None:
        layer.normalized_shape = tuple(layer.weight.shape)
    elif isinstance(layer, nn.GroupNorm) and layer.weight is not None:
        layer.num_channels = len(layer.weight)
    elif isinstance(layer, nn.PReLU):
        layer.num_parameters = len(layer.weight)
    elif isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        layer.num_embeddings, layer.embedding_dim = layer.weight.shape
    elif isinstance(layer, RECURRENT):
        sync_recurrent(layer)
    elif isinstance(layer, nn.MultiheadAttention):
        sync_attention(layer)


def describe(model: nn.Module) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The model as JSON and tensors. A tensor with several names is given once, under the first."""
    require_eager(model)
    tensors: dict[str, Tensor] = {}
    first_names: dict[int, str] = {}
    aliases = {}
    for name, tensor in named_tensors(model).items():
        if first_names.setdefault(id(tensor), name) == name:
            tensors[name] = tensor.detach()
        else:
            aliases[name] = first_names[id(tensor)]
    if unsaved := model.state_dict().keys() - tensors.keys() - aliases.keys():
        raise UnsupportedError(f"{min(unsaved)} is state that is neither a parameter nor a buffer")
    description = {
        "class": type(model).__name__,
        "modules": {path: _describe_module(module) for path, module in model.named_modules()},
        "rules": [rule.to_json() for rule in rules_of(model)],
        "aliases": aliases,
        "frozen": [name for name, parameter in model.named_parameters() if not parameter.requires_grad],
    }
    return description, tensors


def _describe_module(module: nn.Module) -> dict[str, Any]:
    variant = variant_of(module)
    optional = {
        "settings": _settings(module) | vars(module).get(_BUILT, {}),
        "attributes": {name: encode(getattr(module, name)) for name in vars(module).get(_ATTRIBUTES, ())},
        "replace": variant.replace,
        "after": variant.after,
        "hard_gates": has_hard_gates(module),
        "edits": vars(module).get(EDITS),
    }
    return {"layer": _layer_name(module), "training": module.training} | {k: v for k, v in optional.items() if v}


def rebuild(model: nn.Module, description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Turn a fresh instance into the described model, in place. One that does not fit is left as it was."""
    require_eager(model)
    if problem := _misfit(model, description, tensors):
        raise SenteiError(f"this {type(model).__name__} does not fit the saved {description['class']}: {problem}")
    _fill(copy_model(model), description, tensors)  # a rehearsal, so that any error comes before the first change
    _fill(model, description, tensors)


def _misfit(model: nn.Module, description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str | None:
    modules, saved_modules = dict(model.named_modules()), description["modules"]
    own, aliases = named_tensors(model), description["aliases"]
    for what, here, saved in (("module", modules, saved_modules), ("tensor", own, {**tensors, **aliases})):
        if missing := saved.keys() - here.keys():
            return f"it has no {what} {min(missing)!r}"
        if extra := here.keys() - saved.keys():
            return f"the saved model has no {what} {min(extra)!r}"
    for path, module in modules.items():
        saved, built = saved_modules[path], vars(module).get(_BUILT, {})
        if _layer_name(module) != saved["layer"]:
            return f"{path or 'the model'} is a {_layer_name(module)}, not a {saved['layer']}"
        if absent := [name for name in saved.get("attributes", ()) if name not in vars(module)]:
            return f"{path or 'the model'} has no attribute {absent[0]!r}"
        for name, value in saved.get("settings", {}).items():
            if name in vars(module) and (actual := built.get(name, encode(vars(module)[name]))) != value:
                return f"{path or 'the model'} has {name}={decode(actual)}, not {decode(value)}"
    first_names: dict[int, str] = {}
    for name, tensor in own.items():
        source = aliases.get(name, name)
        if first_names.setdefault(id(tensor), source) != source:
            return f"{name} is tied to {first_names[id(tensor)]}, which it was not when saved"
        shape = tensors[source].shape
        if len(shape) != tensor.dim():
            return f"{name} has the shape {tuple(tensor.shape)}, which no cut turns into {tuple(shape)}"
    if len(set(first_names.values())) != len(first_names):
        return "weights that were tied when saved are not tied in it"
    return None


def _fill(model: nn.Module, description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    for rule in rules_of(model):  # those of an earlier load
        edit_rule(model, rule, lambda old, new: Change())
    for name, tensor in named_tensors(model).items():
        saved = tensors[description["aliases"].get(name, name)]
        tensor.data = saved.to(tensor.device, copy=True)
        tensor.grad = None
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in description["frozen"])
    for path, module in model.named_modules():
        record = description["modules"][path]
        module.training = bool(record["training"])
        vars(module).pop(_ATTRIBUTES, None)
        for name, value in vars(module).pop(_BUILT, {}).items():  # as its constructor left it, after an earlier load
            setattr(module, name, decode(value))
        for name, value in record.get("attributes", {}).items():
            set_attribute(module, name, decode(value))
        check_activations(record.get("replace"), record.get("after"))
        vary(module, replace=record.get("replace"), after=record.get("after"))
        vars(module).pop(EDITS, None)
        if "edits" in record:
            vars(module)[EDITS] = copy.deepcopy(record["edits"])
    sync(model)
    for path, module in model.named_modules():
        if isinstance(module, RECURRENT):
            set_hard_gates(module, description["modules"][path].get("hard_gates", False))
    for rule in description["rules"]:
        edit_rule(model, Rule.from_json(rule), Change.then)


def _layer_name(module: nn.Module) -> str:
    """The torch class that the module is or extends. The user's own classes may be renamed freely."""
    return next(cls.__name__ for cls in type(module).__mro__ if getattr(nn, cls.__name__, None) is cls)


def _settings(module: nn.Module) -> dict[str, Any]:
    if _layer_name(module) == "Module":
        return {}
    values = {name: vars(module).get(name) for name in _SETTINGS}
    return {name: encode(value) for name, value in values.items() if isinstance(value, int | float | str | tuple)}
