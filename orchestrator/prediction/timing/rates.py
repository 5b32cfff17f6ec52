"""How long a card takes for a kernel: looked up in its calibration, or scaled from the H100's by published rates."""

import json
import math
from bisect import bisect_right
from functools import cache
from pathlib import Path

from ...protocol.calibration import Calibration
from ...protocol.cards import CARDS
from .published import PUBLISHED
from .work import COLLECTIVE, ON_HOST, TENSOR_CORES, TRANSFER, UNRULED, Kernel, streamed

_SHIPPED, _REFERENCE = ("h100", "h200"), "h100"
_LAUNCH_S = 7.5e-6  # the host's cost of the cheapest operator, on a server with an H100
_SHORTEST_S = 1.1e-6  # of any kernel
_COLD_S = 0.3e-6  # a table repeats one kernel, whose code stays in the caches; in a step, each differs from the last
_REACHED_BANDWIDTH = 0.9
_BOUND_BY_MEMORY = 1.3  # a kernel is, if it takes less than this many times what its bytes alone would
# None of these is measured here.
_PCIE_BYTES_PER_S = {3: 12e9, 4: 24e9, 5: 48e9}
_REACHED_LINK = 0.8
_HOP_S = 2e-6
_HOST_BYTES_PER_S = 40e9


@cache
def _shipped(card: str) -> Calibration:
    return Calibration(**json.loads(Path(__file__).with_name(f"{card}.json").read_bytes()))


def look_up(axes: list[list[int]], values: list[float | None], coordinates: tuple[float, ...]) -> float | None:
    """Between the points of a grid, logarithms are interpolated. Below it, time is level; above, it goes on growing."""
    if not axes:
        return values[0] or None
    axis, x = axes[0], max(coordinates[0], axes[0][0])
    index, block = min(bisect_right(axis, x), len(axis) - 1), len(values) // len(axis)
    low, high = (look_up(axes[1:], values[i * block : (i + 1) * block], coordinates[1:]) for i in (index - 1, index))
    if low is None or high is None:
        return high if low is None else low * x / axis[index - 1]
    share = math.log(x / axis[index - 1]) / math.log(axis[index] / axis[index - 1])
    if share > 1:
        return float(high * max(high / low, 1.0) ** (share - 1))
    return float(low * (high / low) ** share)


def _from_table(calibration: Calibration, kernel: Kernel) -> float | None:
    table = calibration.tables.get(kernel.table)
    if not table or not (microseconds := look_up(table["axes"], table["microseconds"], kernel.coordinates)):
        return None
    return _SHORTEST_S + max(microseconds / 1e6 - _SHORTEST_S, 0.0) * kernel.scale


def _as_timed(calibration: Calibration, kernel: Kernel) -> float | None:
    """None where the card could not run such a kernel."""
    if not (seconds := _from_table(calibration, kernel)):
        return None
    seconds = max(seconds, _from_table(calibration, streamed(kernel.bytes)) or 0.0)
    if kernel.cores != TENSOR_CORES:
        return seconds
    # A table's short runs never reach the power limit, and an endless run of products is held to it. A step lies
    # between the two, since its other kernels draw less.
    return (seconds + max(seconds, kernel.flops / calibration.sustained_flops)) / 2


class Rates:
    def __init__(self, card: str, own: Calibration | None) -> None:
        self.card, self._published = card, PUBLISHED[card]
        self.launch_s = own.launch_s if own else _LAUNCH_S
        self._calibration = own or (_shipped(card) if card in _SHIPPED else None)
        self.caveat = f"the times are from your own calibration of {card}" if own else None
        """What a row must say of its times."""
        if not self._calibration:
            off = self._published.may_be_off
            self.caveat = f"times on {card} are unverified: they come from published rates, and may be off by {off}"

    def seconds(self, kernel: Kernel) -> tuple[float, bool]:
        """Also whether arithmetic takes that time, and not memory."""
        if kernel.table == COLLECTIVE:
            return kernel.coordinates[0] * _HOP_S + kernel.bytes / self._link_bytes_per_s(), False
        if kernel.table == TRANSFER:
            return _HOP_S + kernel.bytes / _PCIE_BYTES_PER_S[self._published.pcie], False
        if kernel.table == ON_HOST:
            return kernel.bytes / _HOST_BYTES_PER_S, False
        if kernel.table == UNRULED:
            kernel = streamed(kernel.bytes)
        seconds = _as_timed(self._calibration, kernel) if self._calibration else None
        seconds = seconds or self._scaled(kernel, _as_timed(_shipped(_REFERENCE), kernel) or _SHORTEST_S)
        peak = getattr(self._published, kernel.cores) * 1e12 if kernel.cores else math.inf
        return seconds + _COLD_S, kernel.flops / peak > _moving(kernel, self.card)

    def _scaled(self, kernel: Kernel, seconds: float) -> float:
        """From its time on the reference card, by whichever of memory and arithmetic held it back there."""
        body, moving = seconds - _SHORTEST_S, _moving(kernel, _REFERENCE)
        slower_memory = CARDS[_REFERENCE].bandwidth_gb_per_s / CARDS[self.card].bandwidth_gb_per_s
        slower_cores = _arithmetic_rate(_REFERENCE, kernel.cores) / _arithmetic_rate(self.card, kernel.cores)
        arithmetic = kernel.flops / _arithmetic_rate(self.card, kernel.cores)
        if body < _BOUND_BY_MEMORY * moving:
            return _SHORTEST_S + max(body * slower_memory, arithmetic)
        if kernel.flops / _arithmetic_rate(_REFERENCE, kernel.cores) < body / 2:  # it waits, more than it computes
            slower_cores = _arithmetic_rate(_REFERENCE, None) / _arithmetic_rate(self.card, None)
        return _SHORTEST_S + max(body * slower_cores, moving * slower_memory, arithmetic)

    def _link_bytes_per_s(self) -> float:
        published = self._published
        return _REACHED_LINK * (published.nvlink_gb_per_s / 2 * 1e9 or _PCIE_BYTES_PER_S[published.pcie])


def _moving(kernel: Kernel, card: str) -> float:
    return kernel.bytes / (_REACHED_BANDWIDTH * CARDS[card].bandwidth_gb_per_s * 1e9)


def _arithmetic_rate(card: str, cores: str | None) -> float:
    """Without `cores`, a figure that goes with multiprocessors times clock, which is what index arithmetic needs."""
    published = PUBLISHED[card]
    if cores:
        return float(getattr(published, cores) * published.reached * 1e12)
    return published.float32 * 1e12 * (2 if CARDS[card].capability <= (8, 0) else 1)  # those have half the lanes
