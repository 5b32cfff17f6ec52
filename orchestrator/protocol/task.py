"""A task's signature as data, so that the driver can check points without importing the task."""

import builtins
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..params import Source, Template
from .cards import CARDS

FOR_TORCH, LAUNCH_S, WORLD_SIZE, PEERS = "for_torch", "launch_s", "world_size", "peers"


@dataclass(frozen=True)
class Type:
    kind: str  # any, int, float, bool, str, path, bytes, seconds, choice, card, list, dict, union
    nullable: bool = False
    choices: tuple[Any, ...] = ()
    items: tuple["Type", ...] = ()  # a list's or a dict's values, or a union's members
    bounds: tuple[tuple[str, float], ...] = ()  # ("ge", 1)

    @property
    def takes_integers(self) -> bool:
        return self.kind == "int" or (self.kind == "union" and self.items[0].kind == "int")

    @property
    def is_numeric(self) -> bool:
        """It takes numbers, and no free text that one of their spellings could be."""
        kinds = {member.kind for member in self.items} if self.kind == "union" else {self.kind}
        return bool(kinds & {"int", "float", "bytes"}) and not kinds & {"any", "str", "path", "list"}

    def __str__(self) -> str:
        if self.kind in ("choice", "card"):
            return " | ".join(map(str, self.choices))
        if self.kind == "union":
            return " | ".join(map(str, self.items))
        return f"list of {self.items[0]}" if self.kind == "list" else self.kind


@dataclass(frozen=True)
class Param:
    name: str
    type: Type
    default: Any = None
    required: bool = False
    markers: tuple[Any, ...] = ()  # from orchestrator.params
    declared: bool = True  # False for a common parameter that the task's function does not take

    def has(self, *kinds: builtins.type) -> bool:
        return any(isinstance(marker, kinds) for marker in self.markers)

    def marker[M](self, kind: builtins.type[M]) -> M | None:
        return next((marker for marker in self.markers if isinstance(marker, kind)), None)


@dataclass(frozen=True)
class TaskRef:
    """Where a task's function is."""

    name: str  # as it stands in the results
    module: str
    function: str
    root: str | None = None  # the folder to import from; None for an installed module
    file: str | None = None
    steady: bool = False  # every step is like the one before
    runs_script: bool = False  # it runs a user's script, which may import anything and do anything

    @property
    def built_in(self) -> bool:
        return self.module.startswith("orchestrator.tasks.")


@dataclass(eq=False)
class Task:
    ref: TaskRef
    params: dict[str, Param] = field(default_factory=dict)  # its own, then the common ones
    takes_any: bool = False  # it has **kwargs
    doc: str = ""

    def takes(self, name: str) -> bool:
        return self.takes_any or name in OPTIONAL or name.partition(".")[0] in self.params

    def param(self, name: str) -> Param:
        """The type is `any` for an extra parameter, and for one that may turn out to be extra."""
        if name in self.params and name not in self.yielding:
            return self.params[name]
        if name in OPTIONAL and not self.takes_any:
            return OPTIONAL[name]
        return Param(name, Type("any", nullable=True))

    @cached_property
    def sources(self) -> tuple[str, ...]:
        """The parameters that name a file of code."""
        return tuple(name for name, param in self.params.items() if param.has(Source))

    @cached_property
    def yielding(self) -> frozenset[str]:
        """The parameters that give up their names in a point whose template has them as fields."""
        markers = (param.marker(Template) for param in self.params.values())
        return frozenset(name for marker in markers if marker for name in marker.yields)


def _common(name: str, kind: Type, default: Any = None) -> tuple[str, Param]:
    return name, Param(name, kind, default, declared=False)


COMMON = dict(
    [
        _common("seed", Type("int", bounds=(("ge", 0), ("lt", 2**63))), 0),
        _common("warmup", Type("int", bounds=(("ge", 0),)), 2),
        _common("steps", Type("int", bounds=(("ge", 1),)), 5),
        _common("repeat", Type("union", nullable=True, items=(Type("int"), Type("str")))),
        _common("env", Type("dict", nullable=True, items=(Type("str"),))),
        _common("gpu_type", Type("str", nullable=True)),
        _common("memory_limit", Type("bytes", nullable=True, bounds=(("gt", 0), ("lt", 2**63)))),
        _common("card", Type("card", nullable=True, choices=tuple(CARDS))),
    ]
)
OPTIONAL = dict(
    [
        _common(FOR_TORCH, Type("str", nullable=True)),
        _common(LAUNCH_S, Type("float", nullable=True, bounds=(("gt", 0), ("lt", 0.01)))),
        _common(WORLD_SIZE, Type("int", nullable=True, bounds=(("ge", 1), ("le", 2**16))), 1),
        _common(PEERS, Type("choice", nullable=True, choices=("real", "emulated")), "real"),
    ]
)
"""Every task takes these, but a task may have its own use for such a name. So only a point that gives one has it."""
