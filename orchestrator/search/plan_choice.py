"""One setting as a plan judges it: whether it will do, and how fast it is."""

import math
import re
from dataclasses import dataclass

from ..protocol.cards import NEIGHBOUR_BYTES, OUTSIDE_BYTES, nccl_bytes
from ..protocol.results import TrialResult
from ..protocol.status import Status
from ..protocol.task import WORLD_SIZE
from ..sweep.points import Point
from ..sweep.wishes import Wishes
from .plan_space import batch_of

MEMORY = "memory"
TOKENS_PER_S, SAMPLES_PER_S, STEPS_PER_S = "tokens_per_s", "samples_per_s", "steps_per_s"
_BATCH = re.compile(r"(per_(device|gpu)_)?((micro|mini|train|global)_?)*(batch(_?size)?|bsz?)")
_ACCUMULATION = re.compile(r"(grad(ient)?_acc|(grad(ient)?_)?accum(ulation)?)(_steps)?")
# A smaller batch always raises these, so they cannot rank batches.
_COUNTS_STEPS = re.compile(r"(steps?|it|iters?|iterations?|batch(es)?|updates?)_per_s")


@dataclass
class Choice:
    point: Point
    result: TrialResult  # its own, or its stand-in's
    is_estimate: bool  # the result is of the same setting with fewer batches in a step
    rate_name: str
    rate: float | None
    shares: dict[str, float]  # how much it takes of the memory that it may use, and of each limit on time

    @property
    def ran(self) -> bool:
        return self.result.columns.fits

    @property
    def too_large(self) -> bool:
        """False for a setting that failed in a way that says nothing of its size."""
        return (self._ran_out_of_memory and not self._had_memory_contention) or self.load > 1

    @property
    def _ran_out_of_memory(self) -> bool:
        return self.result.status == Status.OOM or (self.result.status == Status.OK and not self.ran)

    @property
    def _had_memory_contention(self) -> bool:
        """Whether another process may have caused the OOM. `neighbour_oom` does not cover one that the task caught."""
        columns = self.result.columns
        if self.result.status == Status.OOM:
            return bool(columns.neighbour_oom)
        return (columns.neighbour_bytes or 0) > NEIGHBOUR_BYTES

    @property
    def is_inconclusive(self) -> bool:
        """Whether the result does not show if the setting is acceptable. A skipped setting does not exist."""
        return self.problem is not None and self.result.status != Status.SKIPPED

    @property
    def load(self) -> float:
        """The highest of the shares."""
        return max(self.shares.values(), default=0)

    @property
    def problem(self) -> str | None:
        """Why it cannot be judged, if it cannot."""
        columns = self.result.columns
        if self.too_large:
            return None
        if self._ran_out_of_memory:
            return "it ran out of memory while other processes held memory on the GPU; free the GPU and run it again"
        if not self.ran:
            return f"{columns.status}: {columns.error}"
        if MEMORY not in self.shares:
            return f"its memory was not seen: {columns.warnings}"
        if columns.times_discarded:
            return "it fits in memory, but its time is not modelled; `fit --predict` finds the largest size that fits"
        if missing := [name for name, share in self.shares.items() if not share and name != MEMORY]:
            return f"it has no {missing[0]} to hold to the limit"
        return None if self.rate else "it has no speed; a task times its step with trial.measure"

    @property
    def will_do(self) -> bool:
        return not self.too_large and not self.problem


def stand_in(point: Point) -> Point:
    """Two batches in a step need the memory that any more do, and are quicker to trace."""
    name = batch_of(point.task)[1].accumulation
    return point.changed(**{name: 2}) if name and point.value(name) > 2 else point


def budget_of(point: Point, headroom: float) -> float:
    assert point.cap
    return point.cap * (1 - headroom)


def peak_of(result: TrialResult) -> int | None:
    """A CPU reserves nothing."""
    return result.columns.peak_reserved_bytes or result.columns.peak_allocated_bytes


def examples_in(point: Point) -> list[str]:
    """The parameters whose product is the examples in a step. Where no batch is marked, names decide."""
    batch, marker = batch_of(point.task)
    ranks = [WORLD_SIZE] if point.world_size else []
    if batch:
        return [batch, *filter(None, [marker.accumulation]), *ranks]
    counts = [name for name, value in point.params.items() if type(value) is int and value > 0]
    batches = [name for name in counts if _BATCH.fullmatch(name.lower())]
    if len(batches) > 1 or any("global" in name.lower() for name in batches):  # the whole step's, and a part of it
        return [max(batches, key=lambda name: (point.value(name), -len(name)))]
    names = [*batches, *(name for name in counts if _ACCUMULATION.fullmatch(name.lower()))]
    return names and [*names, *ranks]


def own_rate(result: TrialResult) -> str | None:
    """The task's metric that says how much work it does in a second, if it has one."""
    rates = [name for name in _figures(result) if name.endswith("_per_s") and not _COUNTS_STEPS.fullmatch(name)]
    return TOKENS_PER_S if TOKENS_PER_S in rates else next(iter(rates), None)


def _figures(result: TrialResult) -> dict[str, float]:
    return {name: value for name, value in result.metrics.items() if type(value) in (int, float) and value > 0}


def judge(point: Point, result: TrialResult, wishes: Wishes, is_estimate: bool = False) -> Choice:
    columns = result.columns
    figures, step_s, rate_name = _figures(result), columns.step_s, own_rate(result)
    rate = figures.get(rate_name or "")
    if is_estimate and step_s:
        marker = batch_of(point.task)[1]
        more = point.value(marker.accumulation or "") / 2
        update = next((stage.seconds or 0 for stage in result.stages if stage.stage == marker.update), 0)
        whole = update + (step_s - update) * more
        step_s, rate = whole, rate and rate * more * step_s / whole
    if rate_name is None:
        names = examples_in(point)
        rate_name = SAMPLES_PER_S if names else STEPS_PER_S
        rate = math.prod(map(point.value, names)) / step_s if step_s else None
    choice = Choice(point, result, is_estimate, rate_name, rate, {})
    if choice.ran:
        times = figures | {"step_s": step_s or 0}
        choice.shares = {name: times.get(name, 0) / limit for name, limit in wishes.time_limits.items()}
        budget = budget_of(point, wishes.headroom)
        if columns.source == "measured" and columns.gpu_total_bytes:  # memory_limit may be more than the card has
            room = columns.gpu_total_bytes - OUTSIDE_BYTES - nccl_bytes(point.world_size)
            budget = min(budget, room * (1 - wishes.headroom))
        if (peak := peak_of(result)) is not None:
            choice.shares[MEMORY] = peak / budget
    return choice
