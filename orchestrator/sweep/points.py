"""Points, and how values that have been read become one."""

import os
import re
import shlex
import string
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import digests
from ..errors import InputError, suggest
from ..params import Context, Model, Source, Template, WeightsOf, When, WithRanks
from ..protocol.cards import allocator_cap
from ..protocol.orders import Peers
from ..protocol.task import COMMON, FOR_TORCH, LAUNCH_S, OPTIONAL, PEERS, WORLD_SIZE, Task
from .axis_reader import AxisReader
from .coerce import Mismatch, coerce
from .files import Models, ModelValue, PathValue
from .hidden_values import reveal_secrets
from .parameter_secrets import ParameterSecrets
from .script_arguments import ScriptArgument, get_column_value
from .spec import Axis

_OLDEST_TORCH = (2, 11)
SOURCE_TEXTS = "_source_texts"  # the keyword argument of tasks/script.py; no parameter may start with an underscore


@dataclass(slots=True)
class Point:
    """One trial's parameters. Only what differs from the defaults is held: a sweep may have a million."""

    maker: "PointMaker"
    given: dict[str, Any]  # differs from the task's defaults, and makes the id
    derived: dict[str, Any]  # follows from the rest: nulls where a parameter does not apply, the kind of weights
    has_ranks: bool = False  # it gives our `world_size` or `peers`, and not ones of the task's own
    script_arguments: dict[str, ScriptArgument] | None = None  # only those that `args` uses
    trial_id: str = field(init=False)

    def __post_init__(self) -> None:
        self.trial_id = digests.of_value([self.task.ref.name, self.identity])

    @property
    def identity(self) -> dict[str, Any]:
        """The values that distinguish this point from others of its task."""
        return self.given | {name: argument.identity for name, argument in (self.script_arguments or {}).items()}

    @property
    def task(self) -> Task:
        return self.maker.task

    @property
    def params(self) -> dict[str, Any]:
        """Every parameter, as it stands in the row."""
        return self.maker.defaults | self.given | self.derived

    @property
    def arguments(self) -> dict[str, Any]:
        """What the task's function is given. It has its own defaults, which need not be data."""
        task = self.task
        values = self.maker.located_defaults | self.given | {k: v for k, v in self.derived.items() if v is not None}
        ours = self._ranks
        if self.script_arguments:
            values[SOURCE_TEXTS] = {name: argument.text for name, argument in self.script_arguments.items()}
        return {name: value for name, value in values.items() if task.param(name).declared and name not in ours}

    @property
    def _ranks(self) -> dict[str, Any]:
        names = self.maker.rank_names(self.given) if self.has_ranks else ()
        return {name: self.value(name) for name in names}

    @property
    def world_size(self) -> int | None:
        """None where the point does not ask for ranks."""
        return self._ranks.get(WORLD_SIZE)

    @property
    def peers(self) -> Peers:
        return self._ranks.get(PEERS) or "real"

    @property
    def real_ranks(self) -> int:
        """How many processes measure it."""
        return 1 if self.peers == "emulated" else self.world_size or 1

    @property
    def cap(self) -> int | None:
        return allocator_cap(self.value("memory_limit"), self.value("card"), self.world_size)

    @property
    def launch_s(self) -> float | None:
        return self.given[LAUNCH_S] if self.maker.has_our(LAUNCH_S, self.given) else None

    @property
    def for_torch(self) -> str | None:
        """The version of torch to predict for, if the point names one."""
        if FOR_TORCH not in self.given or self.maker.owns(FOR_TORCH, self.given):
            return None
        return _torch_version(self.given[FOR_TORCH])

    def value(self, name: str) -> Any:
        """One of `params`, without building the rest."""
        return self.derived.get(name, self.given.get(name, self.maker.defaults.get(name)))

    def changed(self, **values: Any) -> "Point":
        paths = {name: value for name, value in self.derived.items() if isinstance(value, PathValue)}
        return self.maker.make(paths | self._ranks | self.given | (self.script_arguments or {}) | values)


class PointMaker:
    """Makes the points of one task."""

    def __init__(self, task: Task, models: Models, secrets: ParameterSecrets | None = None) -> None:
        self.task, self._models, self._secrets = task, models, secrets or ParameterSecrets()
        base = Path(task.ref.file).parent if task.ref.file else Path.cwd()
        self.notes: dict[str, None] = {}  # for the user, on how values were read
        self._templates = [name for name, param in task.params.items() if param.has(Template)]
        self._reader = AxisReader(task, models, self.notes)
        self.count_values = self._reader.count_values
        self.defaults = {name: self._hide_secrets(name, param.default) for name, param in task.params.items()}
        # Defaults that the function cannot supply itself: a model to fetch, a common parameter declared without one.
        self.located_defaults = {}
        for name, param in task.params.items():
            if param.default is not None and (param.has(Model, Source) or name in COMMON):
                axis = Axis(name, [param.default], f"{task.ref.name}: the default of {name}", base)
                self.defaults[name] = self.located_defaults[name] = self.read(axis)[0]
            elif name in COMMON:
                self.located_defaults[name] = None
        self._required = [name for name, param in task.params.items() if param.required]
        self._marked = [(p.name, marker) for p in task.params.values() for marker in p.markers]
        self._with_ranks = {name: marker.value for name, marker in self._marked if isinstance(marker, WithRanks)}
        self._marked = [(name, m) for name, m in self._marked if isinstance(m, When | Context | WeightsOf | Template)]

    def read(self, axis: Axis, locate: bool = True) -> list[Any]:
        """Return the axis's values as AxisReader converts them, with their secrets hidden."""
        return list(self._hide_secrets(axis.name, self._reader.read(axis, locate)))

    def _hide_secrets(self, name: str, value: Any) -> Any:
        is_choice = name in self.task.params and self.task.params[name].type.kind == "choice"
        return value if is_choice else self._secrets.hide(name, value)

    def make(self, values: dict[str, Any]) -> Point:
        """`values` were read by `read`; a dotted name goes into its mapping."""
        try:
            return self._make(values)
        except InputError as error:
            raise InputError(f"{error}{self._reader.split_template}") from None

    def _make(self, values: dict[str, Any]) -> Point:
        given = {name: get_column_value(value) for name, value in values.items() if "." not in name}
        script_arguments = {name: value for name, value in values.items() if isinstance(value, ScriptArgument)}
        for dotted in (name for name in values if "." in name):
            name, _, key = dotted.partition(".")
            given[name] = (given.get(name) or self.defaults.get(name) or {}) | {key: values[dotted]}
            script_arguments.pop(name, None)
        if script_arguments:
            fields = self._template_fields(given)
            script_arguments = {name: value for name, value in script_arguments.items() if name in fields}
        if missing := [name for name in self._required if name not in given]:
            raise InputError(f"{self.task.ref.name}: needs a value for {missing[0]}; add {missing[0]}=VALUE")
        if FOR_TORCH in given and not self.owns(FOR_TORCH, given):
            self._settle_for_torch(given)
        if self.has_our(LAUNCH_S, given):
            _settle_launch_s(given)
        ranks = self._settle_ranks(given) if WORLD_SIZE in given or PEERS in given else {}
        defaults = self._settle_yielding(given) if self.task.yielding else self.defaults
        derived = (self._derive(defaults | given, given) if self._marked else {}) | ranks
        if ranks.get(WORLD_SIZE, 1) > 1:
            derived |= {name: value for name, value in self._with_ranks.items() if given.get(name) is None}
        # A path that reads like the default still has its own folder to be relative to.
        derived |= {n: v for n, v in given.items() if isinstance(v, PathValue) and v == defaults.get(n)}
        given = {
            n: v for n, v in given.items() if n not in defaults or n in self._required or not _same(v, defaults[n])
        }
        return Point(self, given, derived, bool(ranks), script_arguments or None)

    def owns(self, name: str, given: dict[str, Any]) -> bool:
        """Whether the task declares this name, or has it in the braces of a template."""
        return name in self.task.params or name in self._template_fields(given)

    def has_our(self, name: str, given: dict[str, Any]) -> bool:
        """Whether the point gives an optional parameter, and it is not the task's own or one of its `**kwargs`."""
        return name in given and not self.owns(name, given) and not (self.task.takes_any and not self._templates)

    def _template_fields(self, given: dict[str, Any]) -> set[str]:
        return {used for name in self._templates for used in _fields(name, given.get(name, self.defaults[name]))}

    def _settle_for_torch(self, given: dict[str, Any]) -> None:
        if self.task.takes_any and not self._templates:  # the function gets it too, and may mean something else by it
            return
        if (value := given.pop(FOR_TORCH)) is None:
            return
        given[FOR_TORCH] = _torch_version(value)
        if given[FOR_TORCH] is None:
            raise InputError(
                f"{FOR_TORCH}: '{value}' is not a version of torch from 2.11 on; write it as 2.13, "
                "and in quotes if it ends in 0"
            )

    def rank_names(self, given: dict[str, Any]) -> list[str]:
        """Those of `world_size` and `peers` that are ours. Neither is, if the task has its own `world_size`."""
        if self.owns(WORLD_SIZE, given) or (self.task.takes_any and not self._templates):
            return []
        return [name for name in (WORLD_SIZE, PEERS) if not self.owns(name, given)]

    def _settle_ranks(self, given: dict[str, Any]) -> dict[str, Any]:
        """Returns their checked values, or nothing if the point asks for no ranks. Defaults leave `given`."""
        ours = self.rank_names(given)
        if not ours and self.task.takes_any and not self._templates:
            if WORLD_SIZE in given and WORLD_SIZE not in self.task.params:
                self.notes[f"{WORLD_SIZE}: goes to the task's **kwargs, so the task runs in one process"] = None
        elif not ours and PEERS in given and not self.owns(PEERS, given):
            raise InputError(f"{PEERS}: {self.task.ref.name} has its own {WORLD_SIZE}, so it has no ranks; rename that")
        values = {}
        for name in ours:
            try:
                values[name] = coerce(given.pop(name, None), OPTIONAL[name].type)
            except Mismatch as problem:
                raise InputError(f"{name}: {problem}") from None
        if not any(values.values()):
            return {}
        given |= {name: value for name, value in values.items() if value not in (None, OPTIONAL[name].default)}
        if self.task.ref.runs_script and WORLD_SIZE not in given:  # under torchrun's variables it is another job
            given[WORLD_SIZE] = 1
        return {name: value or OPTIONAL[name].default for name, value in values.items()}

    def _settle_yielding(self, given: dict[str, Any]) -> dict[str, Any]:
        """Check the values of the yielding parameters that no field has taken. Returns the defaults that apply."""
        fields = self._template_fields(given)
        for name in self.task.yielding & given.keys():
            value = given[name]
            if isinstance(value, PathValue) and name in fields:  # it was read as a path, and is the script's own text
                given[name] = os.path.expanduser(value.typed) if value.typed.startswith("~/") else value.typed
            if isinstance(value, PathValue) or name in fields:
                continue
            try:
                given[name] = coerce(given[name], self.task.params[name].type)
            except Mismatch as problem:
                raise InputError(f"{name}: {problem}") from None
        return {name: value for name, value in self.defaults.items() if name not in self.task.yielding & fields}

    def _derive(self, values: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        derived: dict[str, Any] = {}
        for name, marker in self._marked:
            if isinstance(marker, Template):
                self._check_template(name, values, marker)
                continue
            model = values.get(getattr(marker, "model", ""))
            if isinstance(marker, When):
                applies = all(values.get(other) in allowed for other, allowed in marker.values.items())
            else:
                applies = (
                    not isinstance(marker, Context) or not isinstance(model, ModelValue) or model.checkpoint.reads_text
                )
            if not applies and name not in self._required:
                given.pop(name, None)
                derived[name] = None
            elif isinstance(marker, WeightsOf) and isinstance(model, ModelValue):
                usual = self.defaults[name] or ("pretrained" if model.checkpoint.has_weights else "random")
                if values[name] in (None, usual):
                    given.pop(name, None)
                derived[name] = values[name] or usual
                if derived[name] == "pretrained":
                    try:
                        derived[marker.model] = self._models.with_weights(model)
                    except Mismatch as problem:
                        raise InputError(f"{name}=pretrained: {problem}") from None
        return derived

    def _check_template(self, name: str, values: dict[str, Any], marker: Template) -> None:
        fields = _fields(name, values[name])
        extra = [other for other in values if other not in self.task.params]
        known = [*extra, *marker.own, *(n for n in COMMON if self.task.params[n].declared)]
        known += [other for other in marker.yields if other in values]
        if unknown := [used for used in fields if used not in known]:
            raise InputError(f"{name}: nothing gives {{{unknown[0]}}} a value; {suggest(unknown[0], known)}")
        if unused := [other for other in extra if other not in (*fields, *OPTIONAL)]:
            raise InputError(
                f"{unused[0]}: {name} never uses it, so every value would run the same; "
                f"add {{{unused[0]}}} to {name}, or remove it"
            )


def _fields(name: str, text: str | None) -> list[str]:
    """The names in the braces of the template `name`."""
    try:
        pieces = [piece for word in shlex.split(reveal_secrets(text) or "") for piece in string.Formatter().parse(word)]
    except ValueError as error:
        raise InputError(f"{name}: '{text}': {error}; write a literal brace twice") from None
    return [piece[1] for piece in pieces if piece[1] is not None]


def _settle_launch_s(given: dict[str, Any]) -> None:
    try:
        value = coerce(given.pop(LAUNCH_S), OPTIONAL[LAUNCH_S].type)
    except Mismatch as problem:
        raise InputError(f"{LAUNCH_S}: {problem}") from None
    if value is not None:
        given[LAUNCH_S] = value


def _torch_version(value: Any) -> str | None:
    """None unless it is a version for which there are rules, or a later one."""
    found = re.fullmatch(r"v?((\d+)\.(\d+)(\..*)?)", str(value).strip())
    return found[1] if found and (int(found[2]), int(found[3])) >= _OLDEST_TORCH else None


def _same(a: Any, b: Any) -> bool:
    return bool(a == b) and isinstance(a, bool) == isinstance(b, bool)
