"""Whether a change in time is beyond the noise between processes.

Times are compared as logarithms, so noise is a share. A few repeats say little about a point's own noise, so it is
taken to be at least the sweep's typical noise, which the other points measure.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from scipy import special

FALSE_ALARMS = 0.05  # for the whole comparison, shared out between its points
ASSUMED_NOISE = 0.10  # where no point has a repeat
_MOST_BORROWED = 8  # degrees of freedom: other points are only roughly like this one
_QUARTILES_APART = 1.349  # standard deviations


@dataclass
class Times:
    """One point's step time in each process of either run, and the widest `step_spread` inside any of them."""

    base: Sequence[float]
    new: Sequence[float]
    spread: float = 0.0

    @property
    def freedom(self) -> int:
        return len(self.base) + len(self.new) - 2

    @cached_property
    def variance(self) -> float:
        sides = [(times, centre(times)) for times in (self.base, self.new)]
        return sum(math.log(time / middle) ** 2 for times, middle in sides for time in times) / self.freedom


def centre(times: Sequence[float]) -> float:
    return times[0] if len(times) == 1 else statistics.geometric_mean(times)


def margins(points: Sequence[Times]) -> list[float]:
    """For each point, the largest slowdown (0.1 is 10%) that noise explains: a one-sided t test, Bonferroni's way."""
    repeated = [point for point in points if point.freedom]
    freedom = sum(point.freedom for point in repeated)
    # A median, so that one wild point does not hide the others' slowdowns. The factor makes it estimate the variance.
    scaled = [point.variance * point.freedom / special.chdtri(point.freedom, 0.5) for point in repeated]
    typical = statistics.median(scaled) if len(scaled) > 1 else 0.0
    level, found = 1 - FALSE_ALARMS / max(len(points), 1), []
    for point in points:
        if point.freedom:
            variance = max(point.variance, typical)
            factor = special.stdtrit(point.freedom + min(freedom - point.freedom, _MOST_BORROWED), level)
        else:
            known = typical if freedom >= _MOST_BORROWED and len(scaled) > 1 else ASSUMED_NOISE**2
            variance, factor = max(known, (point.spread / _QUARTILES_APART) ** 2), special.ndtri(level)
        found.append(math.expm1(min(factor * math.sqrt(variance * (1 / len(point.base) + 1 / len(point.new))), 20)))
    return found
