"""The structure of a sweep file, checked. Its values are still as they were typed."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InputError, suggest
from ..protocol.answers import Seeks
from ..units import parse_share
from . import keys, options
from .coerce import Mismatch, coerce
from .document import Text, is_null
from .value_lists import how_read

_TOP_KINDS, _LARGEST = keys.kinds(keys.TOP), keys.kinds(keys.LARGEST)


@dataclass(eq=False)
class Axis:
    """One name and the values that it takes."""

    name: str
    values: list[Any]
    place: str
    base: Path  # what its relative paths are relative to
    several: bool = True  # False where a file has room for one value only
    typed: str | None = None  # all that followed the = on a command line
    texts: list[str] | None = None  # on a command line, the source text of each value


@dataclass(frozen=True)
class Search:
    seeks: Seeks
    name: str
    min: int | None
    max: int | None
    step: int
    headroom: float
    place: str
    notes: tuple[str, ...] = ()  # on how its bounds were read


@dataclass
class Case:
    """One case; the top of the file is the outermost. The task is an axis like any other."""

    axes: dict[str, Axis] = field(default_factory=dict)
    cases: list["Case"] = field(default_factory=list)
    search: Search | None = None


@dataclass
class Spec:
    name: str
    root: Case
    source: str = "sweep"
    description: str | None = None
    exclude: list[list[Axis]] = field(default_factory=list)
    expect: list[dict[str, Any]] = field(default_factory=list)
    summary: str | None = None
    pass_env: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)


def place_of(source: str, key: Any, path: str) -> str:
    line = getattr(key, "line", 0)
    return f"{source}:{line}: {path}" if line else f"{source}: {path}"


def read_search(seeks: Seeks, given: Any, place: str) -> Search:
    given = given if isinstance(given, dict) else {"name": given}
    for key in given:
        if key not in _LARGEST:
            raise InputError(f"{place}: unknown key '{key}'; {suggest(key, _LARGEST)}")
    values = {}
    for key, kind in _LARGEST.items():
        try:
            values[key] = coerce(given.get(key), kind)
        except Mismatch as problem:
            raise InputError(f"{place}: {key}: {problem}") from None
    headroom = parse_share(values["headroom"] or "0")
    if headroom is None or headroom >= 1:
        raise InputError(f"{place}: headroom: '{values['headroom']}' is not a share of the memory; write it as 5%")
    notes = tuple(f"{key}: {note}" for key in given for note in how_read([given[key]], _LARGEST[key]))
    return Search(seeks, values["name"], values["min"], values["max"], values["step"] or 1, headroom, place, notes)


class SpecReader:
    def __init__(self, source: str, base: Path) -> None:
        self._source, self._base = source, base

    def read(self, document: Any, name: str) -> Spec:
        if not isinstance(document, dict):
            raise InputError(f"{self._source}: a sweep file is a mapping with at least a task, such as 'task: prefill'")
        top = {(_respell(key) if isinstance(key, str) else key): value for key, value in document.items()}
        places = {key: self._place(key, key) for key in top}
        for key in top:
            if key not in keys.TOP:
                near = suggest(str(key), keys.TOP)
                fix = near if near.endswith("?") else "parameters go under params or grid"
                raise InputError(f"{places[key]}: unknown key; {fix}")

        def value(key: str) -> Any:
            try:
                return None if is_null(top.get(key)) else coerce(top[key], _TOP_KINDS[key])
            except Mismatch as problem:
                raise InputError(f"{places[key]}: {problem}") from None

        name = value("name") or name
        if re.search(r"[/\\]|^\.*$", name):
            raise InputError(f"{places.get('name', self._source)}: '{name}' cannot name a folder; use out for a path")
        return Spec(
            name=name,
            root=self._case({key: top[key] for key in top if key in keys.CASE}, ""),
            source=self._source,
            description=value("description"),
            exclude=[self._rule(rule, path) for path, rule in self._mappings(top, "exclude", "")],
            expect=[gate for _, gate in self._mappings(top, "expect", "")],
            summary=value("summary"),
            pass_env=value("pass_env") or [],
            options=options.read_options(
                {k: top[k] for k in top if k in options.TYPES}, self._base, places.__getitem__
            ),
        )

    def _place(self, key: Any, path: str) -> str:
        return place_of(self._source, key, path)

    def _mappings(self, parent: dict[str, Any], name: str, path: str) -> list[tuple[str, dict[str, Any]]]:
        given = parent.get(name)
        items: Any = [] if is_null(given) else given if isinstance(given, list | tuple) else [given]
        for index, item in enumerate(items):
            if not isinstance(item, dict):
                place = self._place(item, f"{path}{name}[{index}]")
                raise InputError(f"{place}: '{item}' is not a mapping; write each as - {{name: value}}")
        return [(f"{path}{name}[{index}].", item) for index, item in enumerate(items)]

    def _rule(self, rule: dict[str, Any], path: str) -> list[Axis]:
        if not rule:
            raise InputError(f"{self._source}: {path[:-1]}: is empty, and would exclude every point; remove it")
        return [axis for key, value in rule.items() for axis in self._axes(key, value, path, several=True)]

    def _case(self, given: dict[str, Any], path: str) -> Case:
        case = Case()
        axes: list[Axis] = []
        for key, value in given.items():
            place = self._place(key, f"{path}{key}")
            if key in ("largest", "smallest"):
                if case.search:
                    raise InputError(f"{place}: there is a search at {case.search.place} too; give each its own case")
                case.search = read_search("largest" if key == "largest" else "smallest", value, place)
            elif key == "cases":
                case.cases = [self._case(each, inner) for inner, each in self._mappings(given, key, path)]
                if not case.cases:
                    raise InputError(f"{place}: is empty; add a case, or remove it")
            elif key in ("params", "grid"):
                if key == "grid" and (is_null(value) or value == {}):
                    raise InputError(f"{place}: is empty; add 'name: [a, b]' under it, or remove it")
                if not is_null(value) and not isinstance(value, dict):
                    raise InputError(f"{place}: is not a mapping; write 'name: value' lines under it, with no dashes")
                for name, values in ({} if is_null(value) else value).items():
                    axes += self._axes(name, values, f"{path}{key}.", several=key == "grid")
            else:
                axes += self._axes(key, value, path, several=key == "task")
        for axis in axes:
            if axis.name in case.axes:
                raise InputError(f"{axis.place}: is also set at {case.axes[axis.name].place}; keep one")
            case.axes[axis.name] = axis
        return case

    def _axes(self, key: Any, value: Any, path: str, several: bool) -> list[Axis]:
        if key == "env" and isinstance(value, dict):  # a name each, so that a case adds to the variables above it
            names = [Text(f"env.{name}", getattr(name, "line", 0)) for name in value]
            return [a for n, v in zip(names, value.values(), strict=True) for a in self._axes(n, v, path, several)]
        place = self._place(key, f"{path}{key}")
        if value == "" and is_null(value) and not re.match(r"[^\W\d][\w.-]*$", str(key)):
            raise InputError(f"{place}: has no value; if it is the rest of a value with a comma, put that in quotes")
        value = value.tolist() if hasattr(value, "tolist") else value
        values = value if several and isinstance(value, list | tuple | range) else [value]
        if not values:
            raise InputError(f"{place}: has no values, so the grid is empty; give at least one")
        return [Axis(str(key), values, place, self._base, several)]  # type: ignore[arg-type]


def _respell(key: str) -> str:
    """`per-gpu`, as on the command line, is `per_gpu`."""
    return Text(key.replace("-", "_"), getattr(key, "line", 0))


def search_asked(largest: str | None, smallest: str | None, bounds: dict[str, Any], dashes: str = "") -> Search | None:
    """The search that a command's options ask for, if any. `dashes` go before their names in a message."""
    if largest and smallest:
        raise InputError(f"give {dashes}largest or {dashes}smallest, not both")
    seeks: Seeks = "smallest" if smallest else "largest"
    return read_search(seeks, {"name": name} | bounds, dashes + seeks) if (name := largest or smallest) else None
