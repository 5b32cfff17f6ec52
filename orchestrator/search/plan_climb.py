"""Finds the fastest setting in one space.

It starts at the leanest variant and raises the batch for as long as that can pay. Then it changes one free parameter at
a time, and moves to the best such neighbour until none is faster.
"""

import math
from typing import Any

from ..protocol.status import Status
from ..sweep.wishes import Wishes
from .plan_choice import MEMORY, Choice, budget_of, judge, stand_in
from .plan_space import Space, Variant, batch_of
from .procedure import Steps, together

_WORTHWHILE = 1.01  # a larger batch is tried only if it may be this many times as fast as the best so far
_MOST_GROWTH = 8  # of the batch, from one probe to the next
_NEAR_MISS = 1.02  # a batch is tried although it is expected to take this share of what there is


class Climb:
    def __init__(self, space: Space, wishes: Wishes) -> None:
        self.space, self._wishes = space, wishes
        self._has_batch = batch_of(space.base.task)[0] is not None
        self._seen: dict[Variant, dict[int, Choice]] = {}  # by variant, and then by rung
        self._useless: set[tuple[int, Any]] = set()  # a free parameter's position, and a value of it

    @property
    def choices(self) -> list[Choice]:
        return [choice for rungs in self._seen.values() for choice in rungs.values()]

    def run(self) -> Steps[None]:
        here = yield from self._start()
        while here is not None:
            origin = here
            neighbours = self._neighbours(origin)
            yield from together(self._visit(origin, position, variant) for position, variant in neighbours)
            best = max((variant for _, variant in neighbours), key=self._rate, default=None)
            here = best if best is not None and self._rate(best) > self._rate(origin) else None

    def _start(self) -> Steps[Variant | None]:
        """The leanest variant that the task will run. None if its neighbours need no trying."""
        for variant in self.space.variants:
            if not (rungs := self.space.rungs_of(variant)):
                continue
            first = yield from self._try(variant, rungs[0])
            if first.result.status == Status.SKIPPED and not self._has_batch:  # it may take another of the sizes
                yield from self._raise_batch(variant, 0)
                first = next((each for each in self._seen[variant].values() if not each.problem), first)
            if first.problem and first.result.status in (Status.SKIPPED, Status.ERROR):
                continue
            if first.problem or (first.result.columns.stage == "load" and not first.point.world_size):
                return None
            yield from self._raise_batch(variant, 0)
            return variant
        return None

    def _neighbours(self, origin: Variant) -> list[tuple[int, Variant]]:
        found = [
            (position, (*origin[:position], value, *origin[position + 1 :]))
            for position, values in enumerate(self.space.free.values())
            for value in values
            if (position, value) not in self._useless
        ]
        return [(position, each) for position, each in found if each not in self._seen and self.space.rungs_of(each)]

    def _visit(self, origin: Variant, position: int, variant: Variant) -> Steps[None]:
        """Compare it with the origin at one batch, and search its own batch unless it loses on every count."""
        rungs, known = self.space.rungs_of(variant), self._seen[origin]
        rung = self._best_rung(origin)
        rung = rung if rung in rungs else rungs[0]
        choice, rival = (yield from self._try(variant, rung)), known.get(rung)
        if choice.problem:
            return
        if rival and choice.ran and rival.will_do and _is_beaten(choice, rival):
            self._useless.add((position, variant[position]))
        else:
            yield from self._raise_batch(variant, self._rate(origin))

    def _raise_batch(self, variant: Variant, to_beat: float) -> Steps[None]:
        while (rung := self._next_rung(variant, to_beat)) is not None:
            yield from self._try(variant, rung)

    def _next_rung(self, variant: Variant, to_beat: float) -> int | None:
        seen = self._seen[variant]
        if not self._has_batch:  # of another size, nothing is assumed but that more of it never takes less
            end = min((rung for rung in seen if seen[rung].too_large), default=math.inf)
            return next((rung for rung in self.space.rungs_of(variant) if rung < end and rung not in seen), None)
        fitted = sorted(rung for rung in seen if seen[rung].will_do)
        low = max(fitted, default=-1)
        high = min((rung for rung in seen if rung > low and not seen[rung].will_do), default=math.inf)
        rungs = [rung for rung in self.space.rungs_of(variant) if low < rung < high]
        if not rungs or not fitted:
            return rungs[0] if rungs else None
        ran = sorted((rung for rung in seen if seen[rung].ran and rung <= high), reverse=True)
        edge = self._edge([(self._size(rung), seen[rung]) for rung in ran[:2]])
        likely = [rung for rung in rungs if self._size(rung) <= edge]
        if len(ran) == 1:  # one probe cannot tell what grows with the batch from what does not, and overrates it
            likely = likely or rungs[:1]
        furthest = rungs[-1] if len(ran) == 1 else max(likely, default=None)
        speeds = [(self._size(rung), seen[rung].rate or 0) for rung in fitted[-2:]]
        needed = max(to_beat, self._rate(variant)) * _WORTHWHILE
        if furthest is None or _most_rate(speeds, self._size(furthest)) < needed:
            return None
        if high in seen and not seen[int(high)].ran and likely[-1] == rungs[-1]:  # the estimate has already failed
            return rungs[len(rungs) // 2]
        return max((rung for rung in likely if self._size(rung) <= _MOST_GROWTH * self._size(low)), default=rungs[0])

    def _edge(self, probes: list[tuple[int, Choice]]) -> float:
        """The batch at which a line through these probes, the higher first, would use up the memory or the time."""
        size, choice = probes[0]
        if len(probes) > 1:
            lower, shares = probes[1][0], probes[1][1].shares
        else:
            weights = choice.result.columns.weights_bytes or 0
            lower, shares = 0, {MEMORY: weights / budget_of(choice.point, self._wishes.headroom)}
        slopes = {name: (share - shares.get(name, 0)) / (size - lower) for name, share in choice.shares.items()}
        edges = (size + (_NEAR_MISS - choice.shares[name]) / slope for name, slope in slopes.items() if slope > 0)
        return min(edges, default=math.inf)

    def _try(self, variant: Variant, rung: int) -> Steps[Choice]:
        point = self.space.point(variant, rung)
        probe = stand_in(point)
        choice = judge(point, (yield probe), self._wishes, is_estimate=probe is not point)
        self._seen.setdefault(variant, {})[rung] = choice
        return choice

    def _size(self, rung: int) -> int:
        return self.space.rungs[rung][self.space.size or ""]

    def _best_rung(self, variant: Variant) -> int | None:
        seen = self._seen[variant]
        return max((rung for rung in seen if seen[rung].will_do), key=lambda rung: seen[rung].rate or 0, default=None)

    def _rate(self, variant: Variant) -> float:
        rung = self._best_rung(variant)
        return 0 if rung is None else self._seen[variant][rung].rate or 0


def _is_beaten(choice: Choice, rival: Choice) -> bool:
    return (choice.rate or 0) < (rival.rate or 0) and choice.shares.get(MEMORY, 0) >= rival.shares[MEMORY]


def _most_rate(speeds: list[tuple[int, float]], size: int) -> float:
    """A bound on the rate at a larger batch: each further example takes at least as long as the last ones did."""
    top, rate = speeds[-1]
    each = 0.0
    if len(speeds) > 1:
        lower, lower_rate = speeds[0]
        each = max((top / rate - lower / lower_rate) / (top - lower), 0)
    return size / (top / rate + each * (size - top))
