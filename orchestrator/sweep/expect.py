"""Reads a sweep's `expect` into gates. analysis/gates.py judges them after the run."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, get_args

from ..errors import InputError, suggest
from ..params import Model, Source
from ..protocol.answers import RENAMABLE_FIELDS, LimitedBy
from ..protocol.columns import OWN, RESERVED, ResultSource
from ..protocol.messages import RankFigures, Sample, StageFigures
from ..protocol.status import Status
from ..protocol.task import Task, Type
from ..units import parse_seconds, unit_of
from . import keys, locate
from .coerce import SHORT_NUMBER, Mismatch, coerce
from .document import is_null, natural
from .expand import FIT_COLUMNS
from .sizes import is_usual_size
from .spec import Spec, place_of
from .value_lists import spread

STATUSES = tuple(status.value for status in Status)
_KEYS = keys.kinds(keys.GATE)
_COLUMNS = {
    "trials": (),
    "stages": StageFigures._fields,
    "series": Sample._fields,
    "ranks": RankFigures._fields,
    "fits": (*FIT_COLUMNS, *RENAMABLE_FIELDS),
}
_CHOICES = {
    "status": STATUSES,
    "source": get_args(ResultSource),
    "device": ("cuda", "cpu"),
    "limited_by": get_args(LimitedBy),
}


@dataclass
class Gate:
    """Every row of `table` that matches `where` has one of `statuses`, or a `metric` within the bounds."""

    table: str = "trials"
    where: dict[str, list[Any]] = field(default_factory=dict)
    statuses: list[str] = field(default_factory=list)
    metric: str = "status"
    low: float | None = None
    high: float | None = None
    target: float | None = None
    tolerance: str | None = None  # as it was typed
    optional: bool = False  # left out, rather than failed, when no row matches
    doubts: list[str] = field(default_factory=list)  # names that may be a metric's, but look like a slip


def read_amount(value: Any, name: str) -> float:
    """A number in the unit of the column `name`: 14GiB for a size, 250ms for a time."""
    unit, text = unit_of(name), str(value).strip()
    if unit == "bytes" or (unit is None and re.fullmatch(r"[\d.]+ *[kmgt]i?b", text, re.IGNORECASE)):
        return coerce(value, Type("bytes"))
    if SHORT_NUMBER.fullmatch(text) and (name in FIT_COLUMNS or is_usual_size(name)):
        return int(coerce(text, Type("int")))
    may_be_time = unit == "seconds" or not (name.endswith("_per_s") or text.endswith(("m", "M")))  # or millions
    if may_be_time and (seconds := parse_seconds(text.lstrip("+-"))) is not None:
        return -seconds if text.startswith("-") else seconds
    if isinstance(flag := natural(value), bool):
        return int(flag)
    try:
        return coerce(value, Type("float"))
    except Mismatch as problem:
        raise Mismatch(f"{problem}; write it as 250ms or 1.5s" if unit else str(problem)) from None


def read_gates(spec: Spec, tasks: Sequence[Task]) -> list[Gate]:
    return [_Reader(given, f"expect[{i}]", spec.source, tasks).read() for i, given in enumerate(spec.expect)]


class _Reader:
    def __init__(self, given: dict[str, Any], path: str, source: str, tasks: Sequence[Task]) -> None:
        self._given, self._path, self._source, self._tasks = given, path, source, tasks
        self._gate = Gate()

    def read(self) -> Gate:
        gate, given = self._gate, self._given
        for key in given:
            if key not in _KEYS:
                is_param = any(key in task.params for task in self._tasks)
                raise self._bad(key, f"unknown key; {'put it under where' if is_param else suggest(str(key), _KEYS)}")
        if ("metric" in given) == ("status" in given):
            raise self._bad(None, "a gate has either a metric or a status; to judge only ok rows, put it under where")
        if "table" in given:
            gate.table = self._value("table", _KEYS["table"])
        if "optional" in given:
            gate.optional = self._value("optional", _KEYS["optional"])
        if "status" in given:
            self._read_status()
        else:
            self._read_metric()
        where = given.get("where")
        if not is_null(where) and not isinstance(where, dict):
            raise self._bad("where", f"'{natural(where)}' is not a mapping; write it as {{name: value}}")
        for key, values in (where if isinstance(where, dict) else {}).items():
            named = {f"env.{n}": v for n, v in values.items()} if key == "env" and isinstance(values, dict) else {}
            for name, value in (named or {str(key): values}).items():
                try:
                    gate.where[name] = self._allowed(name, value if isinstance(value, list | tuple) else [value])
                except Mismatch as problem:
                    raise InputError(
                        f"{place_of(self._source, key, f'{self._path}.where.{name}')}: {problem}"
                    ) from None
        return gate

    def _bad(self, name: str | None, problem: str) -> InputError:
        key = next((key for key in self._given if name in (key, None)), None)  # as read, it knows its line
        return InputError(f"{place_of(self._source, key, f'{self._path}.{name}' if name else self._path)}: {problem}")

    def _value(self, key: str, kind: Type | None = None, given: Any = None) -> Any:
        """Without `kind`, an amount of the metric."""
        given = self._given[key] if given is None else given
        try:
            return coerce(given, kind) if kind else read_amount(given, self._gate.metric)
        except Mismatch as problem:
            raise self._bad(key, str(problem)) from None

    def _read_status(self) -> None:
        if stray := [key for key in ("min", "max", "target", "tolerance") if key in self._given]:
            raise self._bad(stray[0], "goes with a metric, not with a status; make it a gate of its own")
        if self._gate.table != "trials":
            raise self._bad("table", "only trials have a status; remove it")
        self._gate.statuses = self._value("status", _KEYS["status"])
        if not self._gate.statuses:
            raise self._bad("status", "is empty; give one, such as ok")

    def _read_metric(self) -> None:
        gate, given = self._gate, self._given
        gate.metric = self._value("metric", _KEYS["metric"])
        if gate.table in ("stages", "series") and gate.metric not in (known := _COLUMNS[gate.table][1:]):
            fix = "; a sample's name goes under where, as name" if gate.table == "series" else ""
            raise self._bad("metric", f"{gate.table} has no figure '{gate.metric}'; {suggest(gate.metric, known)}{fix}")
        if gate.metric in RESERVED and RESERVED[gate.metric] not in (int, float):
            raise self._bad("metric", f"'{gate.metric}' is text, not a figure; write {{status: ok}}, or use where")
        self._doubt(gate.metric)
        bounds = [key for key in ("min", "max") if key in given]
        if bool(bounds) == ("target" in given):
            raise self._bad(None, f"give {gate.metric} either min and/or max, or a target with a tolerance")
        if "tolerance" in given and "target" not in given:
            raise self._bad("tolerance", "goes with a target; remove it, or widen min and max")
        if bounds:
            gate.low, gate.high = (self._value(key) if key in given else None for key in ("min", "max"))
            if gate.low is not None and gate.high is not None and gate.low > gate.high:
                raise self._bad("min", f"{given['min']} is above max {given['max']}, so nothing can pass; swap them")
            return
        gate.target = target = self._value("target")
        margin = 0.0
        if "tolerance" in given:
            gate.tolerance = text = str(given["tolerance"]).strip()
            share = text.endswith("%") and self._value("tolerance", Type("float"), text[:-1])
            margin = abs(target) * share / 100 if text.endswith("%") else self._value("tolerance")
            if text.startswith("-"):
                raise self._bad("tolerance", f"'{text}' is negative; write it as 5%")
        gate.low, gate.high = target - margin, target + margin

    def _allowed(self, dotted: str, values: Sequence[Any]) -> list[Any]:
        """The values as the column holds them."""
        if not values:
            raise Mismatch("has no values, so no row can match; give at least one")
        name = dotted.partition(".")[0]
        owners = [task for task in self._tasks if name in task.params]
        if name == "task":
            kind = Type("choice", choices=tuple(task.ref.name for task in self._tasks))
        elif owners and name not in _COLUMNS[self._gate.table]:
            values = spread(values, owners[0].params[name].type)
            return [read for value in values for read in _as_parameter(dotted, value, owners)]
        elif name in _CHOICES:
            kind = Type("choice", choices=_CHOICES[name])
        else:
            self._doubt(name)
            if unit_of(name):
                return [None if is_null(value) else read_amount(value, name) for value in values]
            kind = Type("bool" if OWN.get(name) is bool else "any", nullable=True)
        return [coerce(value, kind) for value in values]

    def _doubt(self, name: str) -> None:
        known = [*OWN, *_COLUMNS[self._gate.table], *(param for task in self._tasks for param in task.params)]
        if name not in known and (near := get_close_matches(name.lower(), known, n=1, cutoff=0.8)):
            self._gate.doubts.append(
                f"{self._source}: {self._path}: the gate fails unless a task returns '{name}'; "
                f"did you mean '{near[0]}'?"
            )


def _as_parameter(dotted: str, value: Any, owners: Iterable[Task]) -> list[Any]:
    """What the value is to each task that has the parameter. It must suit one of them."""
    name, dot, _ = dotted.partition(".")
    found, problems = [], []
    for task in owners:
        param = task.params[name]
        kind = (param.type.items or (param.type,))[0] if dot else param.type
        try:
            read = None if is_null(value) and "none" not in kind.choices else coerce(value, kind)
        except Mismatch as problem:
            problems.append(problem)
            continue
        is_model, is_source = param.marker(Model), param.marker(Source)
        if isinstance(read, str) and is_model and read.lower() in locate.presets():
            read = read.lower()
        elif isinstance(read, str) and (kind.kind == "path" or is_model or is_source):
            read = os.path.normpath(read)
        if read not in found:
            found.append(read)
    if not found:
        raise problems[0]
    return found
