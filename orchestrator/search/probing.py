"""Chooses the values that a search tries. Knows nothing of trials.

Everything here is a guess, and costs only probes if it is poor: the bracket alone decides the answer, and falls back
on bisection in time. A search goes through up to three phases: around a hint, if it has one; approaching the edge from
below; and closing in on it.
"""

import math

from .bracket import Bracket
from .extrapolation import Edge, Usage, estimate_edge

# With nothing known to fail, a probe is at most this many times the last: far beyond the edge, an OOM teaches little.
_FIRST_GROWTH, _GROWTH = 100, 32
_CLOSE = 0.02  # a bracket this narrow is what users want soonest
_BAND_WIDTH = 0.16  # within a bracket this narrow, an estimate that is a band knows no more than bisection


class Prober:
    def __init__(self, values: range, budget: int | None, hint: int | None = None) -> None:
        """`budget` is the bytes that there are. `hint` is a value that is expected to be the answer."""
        self.bracket, self.budget = Bracket(values), budget
        self._hint = None if hint is None else self.bracket.position(hint)
        self._fitted: dict[int, Usage] = {}
        self._misses = 0

    def choose(self) -> int | None:
        """The value to try, or None when the answer is known. Call it once for each probe."""
        bracket = self.bracket
        if bracket.closed:
            return None
        return bracket.values[bracket.middle if bracket.must_bisect else bracket.inside(self._guess())]

    def tell(self, value: int, usage: Usage | None) -> None:
        """`usage` is None if the probe ran out of memory."""
        self.bracket.narrow(value, fits=usage is not None)
        if usage is not None:
            self._fitted[value] = usage

    def _guess(self) -> int:
        """A position. One that is outside the bracket stands for the nearest inside it."""
        if (position := self._around_hint()) is not None:
            return position
        if (largest := self.bracket.largest) is None:
            return 0
        if (edge := estimate_edge(self._fitted, self.budget)) is None:
            return self._without_estimate(largest)
        if (position := self._approach(edge, largest)) is not None:
            return position
        return self._close_in(edge, largest)

    def _around_hint(self) -> int | None:
        """The hint, and then its neighbour. If neither fits, 1% lower and then 10% lower."""
        bracket = self.bracket
        if self._hint is None:
            return None
        if bracket.probes < 2:
            return self._hint
        if bracket.largest is None and bracket.probes < 4:
            percent = 1 if bracket.probes == 2 else 10
            return bracket.high - 1 - bracket.high * percent // 100
        return None

    def _without_estimate(self, largest: int) -> int:
        """Grow until something fails, then bisect: by ratio while the bracket is wide."""
        bracket = self.bracket
        if (first_oom := bracket.first_oom) is None:
            # With no budget the host's own memory is at stake, so the steps are small.
            return self._furthest(largest) if self.budget else bracket.position(max(largest, 1) * 2)
        if first_oom > 4 * largest > 0:
            return bracket.position(math.sqrt(largest * first_oom))
        return bracket.middle

    def _approach(self, edge: Edge, largest: int) -> int | None:
        """A step towards an edge that is too far away for its estimate to be trusted. None once it is near."""
        bracket, furthest = self.bracket, self._furthest(largest)
        nothing_failed = bracket.first_oom is None
        if nothing_failed and edge.earliest >= bracket.values[-1]:  # everything may fit
            return furthest
        if len(self._fitted) == 2 and largest > 0 and edge.earliest > 1.1 * largest + 1:
            # Two probes cannot show whether the curve bends, so the third goes halfway, by ratio.
            target = min(edge.earliest, bracket.values[bracket.high - 1])
            return min(bracket.position(math.sqrt(largest * target)), furthest)
        if nothing_failed and bracket.position(edge.earliest) > furthest:
            return furthest
        return None

    def _close_in(self, edge: Edge, largest: int) -> int:
        bracket = self.bracket
        should_fit, should_fail = bracket.position(edge.earliest), bracket.position(edge.latest) + 1
        if edge.is_band and bracket.first_oom is not None and bracket.first_oom <= largest * (1 + _BAND_WIDTH):
            return bracket.middle
        if should_fit >= bracket.high:  # memory ran out sooner than estimated
            return max(bracket.high - self._stride_after_miss(bracket.high, edge), bracket.middle)
        if should_fail <= bracket.low:  # more fitted than estimated
            return min(bracket.low + self._stride_after_miss(bracket.low, edge), bracket.middle)
        return self._within_band(edge, largest, should_fit, should_fail) if edge.is_band else should_fit

    def _within_band(self, edge: Edge, largest: int, should_fit: int, should_fail: int) -> int:
        """Get an ok and an OOM that are both near the band, and then bisect it."""
        bracket = self.bracket
        if bracket.high <= should_fail and largest < edge.earliest * (1 - 2 * _CLOSE):  # only the ok is missing
            return should_fit - int(edge.earliest * _CLOSE / bracket.values.step / 2) * 2  # about 2% short of the band
        if should_fail < bracket.high and bracket.values[should_fail] <= largest * (1 + 3 * _CLOSE):  # only the OOM is
            return should_fail
        low, high = max(bracket.low, should_fit), min(bracket.high, should_fail)
        return (low + high) // 2 if high - low > 1 else low

    def _furthest(self, largest: int) -> int:
        return self.bracket.position(max(largest, 1) * (_GROWTH if len(self._fitted) > 1 else _FIRST_GROWTH))

    def _stride_after_miss(self, position: int, edge: Edge) -> int:
        """How many positions to move on from where the edge was expected and was not.

        An exact estimate is first taken to be off by one. After that, and for a band at once, the stride is 8% of the
        value, and four times as much with each further miss.
        """
        power = self._misses + edge.is_band
        self._misses += 1
        if not power:
            return 1
        values = self.bracket.values
        return max(int(values[position] / values.step * _CLOSE * 4**power), self._misses)
