"""The record of one edit, which travels with the model and is saved with it."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from sentei.channels.sites import Site

KINDS = ("insert", "replace", "move")
SMOOTH_GATES, HARD_GATES = "sigmoid and tanh gates", "hard gates"


@dataclass(frozen=True)
class Place:
    """A whole module, or some visits of a call site in it: visit i is meant if `visits[i % len(visits)]`."""

    module: str
    site: Site | None = None
    visits: tuple[bool, ...] = ()

    def __str__(self) -> str:
        return str(self.site or self.module)

    def rebased(self, prefix: str) -> "Place":
        path = joined(prefix, self.module)
        return Place(path, self.site and replace(self.site, module=path), self.visits)

    def to_json(self) -> dict[str, Any]:
        return {"module": self.module, "site": self.site and asdict(self.site), "visits": list(self.visits)}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Place":
        return Place(data["module"], data["site"] and Site.from_json(data["site"]), tuple(data["visits"]))


@dataclass(frozen=True)
class Edit:
    """One change to the activation of `layer`, from `old` to `new`.

    source: where the user's activation is; None for an insertion.
    target: what an inserted or moved activation now follows; None for a replacement.
    gain: the factors for `scaled`, the parameters just before the activation, that soften the change. There is one for
        each gate of a recurrent layer.
    """

    kind: str
    layer: str
    old: str
    new: str
    source: Place | None = None
    target: Place | None = None
    gain: tuple[float, ...] = ()
    scaled: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.kind == "insert":
            return f"insert {self.new} after {self.target}"
        if self.kind == "move":
            return f"move the {self.old} of {self.layer} behind {self.target}"
        return f"replace the {self.old} of {self.layer or 'the model'} with {self.new}"

    @property
    def is_gates(self) -> bool:
        return self.new == HARD_GATES

    def rebased(self, prefix: str) -> "Edit":
        """The same edit, as seen from a model that holds this one at `prefix`."""
        return replace(
            self,
            layer=joined(prefix, self.layer),
            source=self.source and self.source.rebased(prefix),
            target=self.target and self.target.rebased(prefix),
            scaled=tuple(joined(prefix, name) for name in self.scaled),
        )

    def to_json(self) -> dict[str, Any]:
        places = {"source": self.source and self.source.to_json(), "target": self.target and self.target.to_json()}
        return {**vars(self), **places, "gain": list(self.gain), "scaled": list(self.scaled)}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Edit":
        places = {name: data[name] and Place.from_json(data[name]) for name in ("source", "target")}
        return Edit(**{**data, **places, "gain": tuple(data["gain"]), "scaled": tuple(data["scaled"])})


def joined(prefix: str, path: str) -> str:
    return f"{prefix}.{path}".strip(".")
