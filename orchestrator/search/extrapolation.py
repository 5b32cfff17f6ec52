"""Estimates, from the probes that fitted, the edge: the value at which memory runs out."""

import math
from dataclasses import dataclass
from typing import NamedTuple

# Reserved above allocated, as a share of what is not weights. A small probe may show none, and a large one has some.
_LEAST_SLACK, _MOST_SLACK = 0.15, 0.25


@dataclass(frozen=True)
class Usage:
    """What a probe that fitted used."""

    peaks: dict[str, int]  # allocated, by stage: each grows smoothly, while their maximum has corners
    reserved: int | None = None
    weights: int = 0

    @property
    def peak(self) -> int:
        return max(self.peaks.values(), default=0)


class Edge(NamedTuple):
    """A GPU's allocator can give its cache back when memory runs short, so the edge lies somewhere in a band."""

    earliest: float  # where reserved memory reaches the budget
    latest: float  # where allocated memory does

    @property
    def is_band(self) -> bool:
        """False on a CPU, which reserves nothing."""
        return self.earliest < self.latest


def estimate_edge(fitted: dict[int, Usage], budget: int | None) -> Edge | None:
    """None with no budget, with fewer than two probes, or if memory does not grow with the value."""
    samples = sorted(fitted.items())[-3:]
    top = samples[-1][1]
    if budget is None or len(samples) < 2 or not top.peak:
        return None
    used = max(top.peak - top.weights, 1)
    ratio = min(max((top.reserved - top.peak) / used, _LEAST_SLACK), _MOST_SLACK) if top.reserved else 0
    slack = (budget - top.weights) * ratio / (1 + ratio)
    curves = [[(value, usage.peaks[name]) for value, usage in samples if name in usage.peaks] for name in top.peaks]
    earliest = min(_crossing(curve, budget - slack) for curve in curves)
    latest = min(_crossing(curve, budget) for curve in curves)
    return None if math.isinf(latest) else Edge(earliest, latest)


def _crossing(curve: list[tuple[int, int]], level: float) -> float:
    """Where the line through the last two points reaches `level`; or the parabola through three, if it bends up."""
    if len(curve) < 2:
        return math.inf
    (x1, y1), (x2, y2) = curve[-2:]
    slope, bend = (y2 - y1) / (x2 - x1), 0.0
    if slope <= 0:
        return math.inf
    if len(curve) > 2:
        x0, y0 = curve[-3]
        bend = max((slope - (y1 - y0) / (x1 - x0)) / (x2 - x0), 0.0)
        slope += bend * (x2 - x1)
    gap = level - y2
    return x2 + 2 * gap / (slope + math.sqrt(max(slope**2 + 4 * bend * gap, 0.0)))
