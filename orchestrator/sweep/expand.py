"""Crosses the grid with the cases, and applies overrides and filters."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import InputError, suggest
from ..params import Context, WithRanks
from ..protocol.answers import Seeks
from ..protocol.task import OPTIONAL, WORLD_SIZE, Task, TaskRef
from .files import Models
from .filters import Rule, Rules
from .options import TYPES as OPTIONS
from .parameter_secrets import ParameterSecrets
from .points import Point, PointMaker
from .spec import Axis, Case, Search, Spec

MOST_POINTS = 1_000_000
_DEFAULT_MAX, _DEFAULT_MAX_RANKS = 1_000_000, 1024
FIT_COLUMNS = ("searched", "largest", "first_oom", "limited_by", "probes", "headroom")

Leaf = tuple[dict[str, Axis], Search | None]


@dataclass(frozen=True)
class Goal:
    """A search for the largest or the smallest value of one parameter that fits."""

    point: Point  # at the lowest value
    name: str
    values: range
    ends_at_model_limit: bool
    headroom: float
    bounds: str | None = None  # the min, max and step that were given, as words
    seeks: Seeks = "largest"

    @property
    def counts_ranks(self) -> bool:
        return self.name == WORLD_SIZE and self.point.world_size is not None


def leaves(spec: Spec, overrides: dict[str, Axis], asked: Search | None) -> list[Leaf]:
    """Each innermost case with all that it inherits. Refuses a sweep that is too large, without building it."""
    found, count = [], 0
    if asked and asked.name in overrides:
        raise InputError(f"{overrides[asked.name].place}: is the name being searched; bound it with --min and --max")
    for axes, search in _walk(spec.root, {}, None):
        if "env" in overrides:
            axes = {name: axis for name, axis in axes.items() if not name.startswith("env.")}
        axes |= overrides
        search = asked or (search if search and search.name not in overrides else None)
        if search:
            axes.pop(search.name, None)
        if "task" not in axes:
            raise InputError(f"{spec.source}: names no task; add a line such as 'task: prefill'")
        count += math.prod(len(axis.values) for axis in axes.values())
        _check_count(count, spec.source)
        found.append((axes, search))
    return found


def _check_count(count: int, source: str) -> None:
    if count > MOST_POINTS:
        shown = f"{count:,}" if count < 10**18 else "far more"
        raise InputError(f"{source}: at least {shown} points, and the limit is {MOST_POINTS:,}; split the sweep")


def _walk(case: Case, axes: dict[str, Axis], search: Search | None) -> Iterator[Leaf]:
    if search and search.name in case.axes:  # a case that fixes the searched name is no search
        search = None
    axes, search = axes | case.axes, case.search or search
    if not case.cases:
        yield axes, search
    for inner in case.cases:
        yield from _walk(inner, axes, search)


class Expander:
    def __init__(
        self,
        refs: dict[Axis, list[TaskRef]],
        tasks: dict[TaskRef, Task],
        models: Models,
        secrets: ParameterSecrets | None = None,
    ) -> None:
        self._refs = refs
        self._makers = {ref: PointMaker(task, models, secrets) for ref, task in tasks.items()}
        self._claimed: set[Axis] = set()  # by a user's task that has its own parameter of that name
        self._values: dict[tuple[TaskRef, Axis], list[Any]] = {}
        self.named: dict[str, frozenset[str]] = {}
        """By `trial_id`, the names that were given a value, even if that was the default."""
        self.excluded: dict[TaskRef, Rules] = {}

    def expand(self, found: list[Leaf], exclude: list[list[Axis]], only: list[Axis]) -> tuple[list[Point], list[Goal]]:
        self._check_names(found, [*itertools.chain(*exclude), *only])
        # The other tasks' values are not even read: their models may be out of reach.
        tasks = [ref for ref in self._makers if all(ref.name in axis.values for axis in only if axis.name == "task")]
        self._check_point_count(found, tasks)
        self.excluded = excluded = {ref: self._rules(ref, exclude) for ref in self._makers}
        wanted = {ref: self._rules(ref, [only]) for ref in self._makers}
        points: dict[str, Point] = {}
        goals: dict[tuple[Any, ...], Goal] = {}
        for axes, search in found:
            for ref in (ref for ref in self._refs[axes["task"]] if ref in tasks):
                maker = self._makers[ref]
                own = self._select_axes(maker.task, axes)
                names = [axis.name for axis in own]
                named = frozenset(names)
                start = {search.name: _lowest(maker, search)} if search else {}
                for values in itertools.product(*(self._read(ref, axis) for axis in own)):
                    point = maker.make(dict(zip(names, values, strict=True)) | start)
                    if exclude or only:
                        params = point.params | dict.fromkeys(start)
                        if excluded[ref].any_matches(params) or not wanted[ref].any_matches(params):
                            continue
                    if search:
                        goal = _goal(point, search)
                        goals.setdefault((point.trial_id, goal.seeks, goal.name, goal.values, goal.headroom), goal)
                    else:
                        points.setdefault(point.trial_id, point)
                        self.named.setdefault(point.trial_id, named)
        if not points and not goals:
            raise InputError(f"no point is left after {'--only' if only else 'exclude'}; loosen it")
        return list(points.values()), list(goals.values())

    @property
    def notes(self) -> list[str]:
        """For the user, on how the values were read."""
        return list(dict.fromkeys(note for maker in self._makers.values() for note in maker.notes))

    def _check_point_count(self, found: list[Leaf], tasks: list[TaskRef]) -> None:
        """Count again before any point is built: a range such as 1..8 has a length only once its type is known."""
        count_values = functools.cache(lambda maker, axis: maker.count_values(axis))
        point_count = 0
        for axes, _ in found:
            for maker in (self._makers[ref] for ref in self._refs[axes["task"]] if ref in tasks):
                point_count += math.prod(count_values(maker, axis) for axis in self._select_axes(maker.task, axes))
                _check_count(point_count, maker.task.ref.name)

    def _select_axes(self, task: Task, axes: dict[str, Axis]) -> list[Axis]:
        return [axis for axis in axes.values() if axis.name != "task" and self._goes_to(task, axis)]

    def _read(self, ref: TaskRef, axis: Axis) -> list[Any]:
        if (ref, axis) not in self._values:
            self._values[ref, axis] = self._makers[ref].read(axis)
        return self._values[ref, axis]

    def _goes_to(self, task: Task, axis: Axis) -> bool:
        """Where one of the tasks has its own use for a name of ours, the others are not spread over GPUs by it."""
        param = task.params.get(axis.name)
        is_ours = param.has(WithRanks) if param else axis.name in OPTIONAL and not task.takes_any
        return task.takes(axis.name) and not (is_ours and axis in self._claimed)

    def _check_names(self, found: list[Leaf], filters: list[Axis]) -> None:
        """A name need not suit every task of a sweep, but it must suit one of those that it reaches."""
        reached: dict[Axis, dict[TaskRef, None]] = {}
        for axes, _ in found:
            for axis in axes.values():
                reached.setdefault(axis, {}).update(dict.fromkeys(self._refs[axes["task"]]))
        for axis, refs in reached.items():
            own = (self._makers[ref].task for ref in refs if not ref.built_in)
            if any(task.takes_any or axis.name in task.params for task in own):
                self._claimed.add(axis)
        used = {axis.name.partition(".")[0] for axis in reached}
        for axis in (*reached, *filters):
            tasks = [self._makers[ref].task for ref in reached.get(axis, self._makers)]
            known = [*dict.fromkeys(name for task in tasks for name in task.params), "task", *OPTIONAL]
            if any(task.takes_any for task in tasks):
                known += used
            if (name := axis.name.partition(".")[0]) not in known:
                fix = f"it is an option, --{name.replace('_', '-')}" if name in OPTIONS else suggest(name, known)
                owners = " or ".join(task.ref.name for task in tasks)
                raise InputError(f"{axis.place}: {owners} has no parameter '{name}'; {fix}")

    def _rules(self, ref: TaskRef, rules: list[list[Axis]]) -> Rules:
        return Rules([read for rule in rules if (read := self._read_rule(ref, rule)) is not None])

    def _read_rule(self, ref: TaskRef, rule: list[Axis]) -> Rule | None:
        """With its values as this task takes them. None if it can match no point of the task."""
        maker = self._makers[ref]
        tests = []
        for axis in rule:
            if axis.name == "task":
                names = [other.name for other in self._makers]
                if unknown := [str(value) for value in axis.values if value not in names]:
                    raise InputError(
                        f"{axis.place}: the sweep has no task '{unknown[0]}'; {suggest(unknown[0], names)}"
                    )
                if ref.name not in axis.values:
                    return None
            elif not maker.task.takes(axis.name):
                return None
            else:
                allowed = maker.read(axis, locate=False)
                if maker.task.param(axis.name).type.kind == "list" and all(len(v or ()) == 1 for v in allowed):
                    allowed.append([value[0] for value in allowed])  # [q, v] may be one list
                tests.append((axis.name, allowed))
        return tests


def _lowest(maker: PointMaker, search: Search) -> int:
    task = maker.task
    whole = [name for name, param in task.params.items() if param.type.takes_integers or param.type.kind == "any"]
    whole += [] if WORLD_SIZE in task.params else [WORLD_SIZE]
    if search.name not in (*whole, *task.yielding) and (search.name in task.params or not task.takes_any):
        raise InputError(
            f"{search.place}: '{search.name}' is not an integer parameter of {task.ref.name}; "
            f"{suggest(search.name, whole)}"
        )
    floor = max((int(v) + (n == "gt") for n, v in task.param(search.name).type.bounds if n in ("ge", "gt")), default=1)
    lowest = search.min if search.min is not None else -(-max(floor, 1) // search.step) * search.step
    ends = [lowest] if search.max is None else [lowest, search.max]
    maker.read(Axis(search.name, ends, search.place, None))  # type: ignore[arg-type]
    if ends[-1] < lowest:
        raise InputError(f"{search.place}: max {ends[-1]} is below min {lowest}")
    return lowest


def _goal(point: Point, search: Search) -> Goal:
    params, param = point.params, point.task.param(search.name)
    if taken := [name for name in FIT_COLUMNS if name in params]:
        raise InputError(f"{search.place}: the parameter '{taken[0]}' clashes with a column of fits; rename it")
    lowest = params[search.name]
    if lowest is None:
        raise InputError(f"{search.place}: {search.name} does not apply to every point, so it cannot be searched")
    ceiling = min((int(v) - (n == "lt") for n, v in param.type.bounds if n in ("le", "lt")), default=_DEFAULT_MAX)
    if search.name == WORLD_SIZE and point.world_size is not None:
        ceiling = _DEFAULT_MAX_RANKS
    highest = search.max if search.max is not None else max(ceiling, lowest)
    limit = None
    if (context := param.marker(Context)) and (model := params.get(context.model)):
        limit = model.checkpoint.context_limit(params.get("config") or {})
        limit = limit and limit - (params.get(context.less or "") or 0)
    if limit is not None and limit < lowest:
        raise InputError(f"{search.place}: min {lowest} is beyond the model's limit of {limit} tokens")
    by_model = limit is not None and limit <= highest
    values = range(lowest, (limit if by_model and limit is not None else highest) + 1, search.step)
    given = {"min": search.min, "max": search.max, "step": None if search.step == 1 else search.step}
    bounds = " ".join(f"{name}={value}" for name, value in given.items() if value is not None)
    return Goal(point, search.name, values, by_model, search.headroom, bounds or None, search.seeks)
