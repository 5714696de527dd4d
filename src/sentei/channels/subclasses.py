"""Give one module a generated subclass of its own class.

Behaviour lives in the class, not in hooks or instance attributes, because that is what `torch.compile`, `torch.export`
and `copy.deepcopy` all respect. The module keeps its parameters and their names, and is still an instance of its class.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from sentei.channels.activations import activate
from sentei.errors import UnsupportedError


@dataclass(frozen=True)
class Variant:
    """How a generated subclass differs from its base.

    drop_in: a subclass of the torch layer, which takes that layer's place among the bases.
    wrapped: pairs of a method's name and a decorator for it.
    replace, after: the activation that `forward` computes instead, and the one that it applies to its result.
    """

    drop_in: type | None = None
    wrapped: tuple[tuple[str, Callable], ...] = ()
    replace: str | None = None
    after: str | None = None


def variant_of(module: nn.Module) -> Variant:
    return getattr(type(module), "_sentei_variant", Variant())


def original_class(module: nn.Module) -> type:
    """The class that the module had before sentei changed it."""
    return vars(type(module)).get("_sentei_base", type(module))


def vary(module: nn.Module, **changes: Any) -> None:
    """Change some fields of the module's `Variant`, in place. With none left, it gets its own class back."""
    old = variant_of(module)
    new = replace(old, **changes)
    if new == old:
        return
    if old != Variant() and original_class(module) is type(module):
        raise UnsupportedError(f"{type(module).__name__} was given a new class after sentei changed it")
    module.__class__ = _subclass(original_class(module), new)


@functools.cache
def _subclass(base: type, variant: Variant) -> type:
    if variant == Variant():
        return base
    parent: Any = base
    if variant.drop_in:
        # Under a user's subclass of the layer, so that its `super().forward` reaches the drop-in.
        bases = (variant.drop_in,) if issubclass(variant.drop_in, base) else (base, variant.drop_in)
        parent = type(base.__name__, bases, {})
    members: dict[str, Any] = {name: wrap(getattr(parent, name), name) for name, wrap in variant.wrapped}
    if variant.replace or variant.after:
        members["forward"] = _with_activations(members.get("forward") or parent.forward, variant)
        label = (variant.replace or base.__name__) + (f"+{variant.after}" if variant.after else "")
        members["_get_name"] = lambda self: label
    members["__reduce_ex__"] = lambda self, _: (_blank, (base, variant), self.__getstate__())
    members |= {"__init__": _start_afresh, "__prepare_scriptable__": _refuse_scripting}
    if variant.wrapped and base.forward is nn.Sequential.forward:  # type: ignore[attr-defined]
        members["__getitem__"] = _refuse_slices
    members |= {"_sentei_base": base, "_sentei_variant": variant, "__module__": base.__module__}
    return type(base.__name__, (parent,), members)


def _with_activations(inner: Callable, variant: Variant) -> Callable:
    instead, after = variant.replace, variant.after

    @functools.wraps(inner)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if instead:
            (x,) = *args, *kwargs.values()
            result = activate(instead, x, getattr(self, "inplace", False))
        else:
            result = inner(self, *args, **kwargs)
        return activate(after, result) if after else result

    return forward


def _start_afresh(self: Any, *args: Any, **kwargs: Any) -> None:
    """`type(model)(...)` builds a new model, which has none of the old one's changes."""
    self.__class__ = self._sentei_base
    self.__init__(*args, **kwargs)


def _refuse_scripting(self: nn.Module) -> None:
    """TorchScript would compile the source of the original class, and so compute something else."""
    raise UnsupportedError(
        f"sentei changed this {type(self).__name__}: use torch.export or torch.jit.trace, not script"
    )


def _refuse_slices(self: nn.Sequential, index: Any) -> nn.Module:
    if isinstance(index, slice):
        raise UnsupportedError("a slice of this Sequential would lose what sentei changed in it")
    return nn.Sequential.__getitem__(self, index)


def _blank(base: type, variant: Variant) -> Any:
    """An empty instance for `copy` and `pickle` to fill, since neither can look a generated class up by name."""
    return object.__new__(_subclass(base, variant))
