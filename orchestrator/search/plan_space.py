"""The settings that a plan may choose from."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

from .. import digests
from ..errors import InputError
from ..params import Batch, Free, WithRanks
from ..protocol.task import Task
from ..sweep.filters import Rules
from ..sweep.load import Sweep
from ..sweep.points import Point
from ..sweep.script_arguments import ScriptArgument
from ..sweep.sizes import is_size

# Every number up to 16, and then eight to each doubling.
_BATCHES = sorted({*range(1, 16), *(m << power for m in range(8, 16) for power in range(1, 11)), 2**14})

Variant = tuple[Any, ...]
"""A value for each free parameter."""


@dataclass
class Space:
    """One combination of the listed values, such as a card and a scheme, with all that may vary inside it."""

    base: Point
    named: frozenset[str]  # by the user
    free: dict[str, tuple[Any, ...]]  # the leanest value first
    size: str | None  # the batch, or for a task that marks none, a size that was listed
    rungs: list[dict[str, int]]  # that size's values from the lowest up, each with the accumulation that goes with it
    excluded: Rules
    size_arguments: dict[int, ScriptArgument] = field(default_factory=dict)  # by the value of a listed size

    @property
    def variants(self) -> list[Variant]:
        """The leanest first, and then by how far they are from it."""
        orders = itertools.product(*(range(len(values)) for values in self.free.values()))
        return [
            tuple(values[index] for values, index in zip(self.free.values(), order, strict=True))
            for order in sorted(orders, key=sum)
        ]

    def point(self, variant: Variant, rung: int) -> Point:
        sizes = {name: self.size_arguments.get(value, value) for name, value in self.rungs[rung].items()}
        return self.base.changed(**dict(zip(self.free, variant, strict=True)), **sizes)

    def rungs_of(self, variant: Variant) -> list[int]:
        """Those that `exclude` leaves."""
        params = self.base.params | dict(zip(self.free, variant, strict=True))
        return [number for number, rung in enumerate(self.rungs) if not self.excluded.any_matches(params | rung)]


def batch_of(task: Task) -> tuple[str | None, Batch]:
    """The parameter that is marked as the batch, if one is, and its marker."""
    marked = ((name, param.marker(Batch)) for name, param in task.params.items())
    return next(((name, marker) for name, marker in marked if marker), (None, Batch()))


def free_in(point: Point, named: frozenset[str]) -> dict[str, tuple[Any, ...]]:
    found = {}
    for name, param in point.task.params.items():
        applies = (point.world_size or 1) > 1 if param.has(WithRanks) else point.derived.get(name, True) is not None
        if (marker := param.marker(Free)) and applies and name not in named:
            found[name] = marker.values
    return found


def spaces_of(sweep: Sweep, global_batch: int | None) -> tuple[list[Space], list[Space]]:
    """Those that hold a setting, and those in which none makes up the global batch."""
    task = sweep.points[0].task
    batch, marker = batch_of(task)
    if global_batch and not (batch and marker.accumulation):
        raise InputError(f"--global-batch: {task.ref.name} marks no batch with an accumulation; list the batch sizes")
    size = batch or _listed_size(sweep.points)
    groups: dict[str, list[Point]] = {}
    for point in sweep.points:
        others = {name: value for name, value in point.identity.items() if name != size}
        groups.setdefault(digests.of_value([others, sorted(sweep.named[point.trial_id])]), []).append(point)
    spaces: list[Space] = []
    empty: list[Space] = []
    for points in groups.values():
        base, named = points[0], sweep.named[points[0].trial_id]
        if size is None:
            rungs: list[dict[str, int]] = [{}]
        elif size in named or not batch:
            rungs = [{size: value} for value in sorted(point.value(size) for point in points)]
        else:
            values = _divisors(global_batch) if global_batch else _BATCHES
            rungs = [{size: value} for value in values if _within_bounds(task, size, value)]
        if global_batch and batch and marker.accumulation:
            rungs = _making_up(global_batch, rungs, base, batch, marker.accumulation, named)
        space = Space(base, named, free_in(base, named), size, rungs, sweep.excluded[task.ref])
        arguments = ((point.script_arguments or {}).get(size or "") for point in points)
        space.size_arguments = {argument.value: argument for argument in arguments if argument}
        if any(map(space.rungs_of, space.variants)):
            spaces.append(space)
        elif not rungs:
            empty.append(space)
    if not spaces:
        product = f"{batch} * {marker.accumulation} * world_size"
        raise InputError(f"--global-batch: no setting makes {product} equal {global_batch}")
    return spaces, empty


def _listed_size(points: list[Point]) -> str | None:
    """The size with the most values."""
    counts = {}
    for name in points[0].params:
        values = [point.value(name) for point in points]
        if all(type(value) is int and is_size(points[0].task, name, value) for value in values):
            counts[name] = len(set(values))
    return max((name for name in counts if counts[name] > 1), key=counts.__getitem__, default=None)


def _divisors(number: int) -> list[int]:
    low = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*low, *(number // each for each in low)})


def _within_bounds(task: Task, name: str, value: int) -> bool:
    return all(
        {"ge": value >= bound, "gt": value > bound, "le": value <= bound, "lt": value < bound}[kind]
        for kind, bound in task.param(name).type.bounds
    )


def _making_up(
    total: int, rungs: list[dict[str, int]], base: Point, batch: str, accumulation: str, named: frozenset[str]
) -> list[dict[str, int]]:
    found = []
    for rung in rungs:
        count, rest = divmod(total, rung[batch] * (base.world_size or 1))
        if not rest and (accumulation not in named or count == base.value(accumulation)):
            found.append(rung | {accumulation: count})
    return found
