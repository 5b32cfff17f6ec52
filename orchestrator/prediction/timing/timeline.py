"""The host's clock and each stream's, for several cards at once.

The host issues operators one after another. A kernel starts once it has been issued and the one before it on its
stream has ended. Tracing only appends to a log, which is worked through when someone asks for the time.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...protocol.calibration import Calibration
from ...protocol.cards import GpuSpec
from .rates import Rates
from .work import COLLECTIVE, NOTHING, ON_HOST, UNRULED, Work

Seconds = NDArray[np.float64]  # its last axis has a figure for each card

# What time is spent on. The first kinds are a stream's, and UNRULED_SHARE is also counted under MEMORY or HOST.
COMPUTE, MEMORY, COMMUNICATION, GAPS, HOST, UNRULED_SHARE = _KINDS = range(6)
_GAP_S = 1.3e-6  # between the end of one kernel and the start of the next
# `launch_s` is the cost of the cheapest operator. An ordinary one comes with views, and with a model's own Python.
_LAUNCHES_OF_AN_OPERATOR = 1.9
_SAMPLED_PASSES = 8
_LINK = -1  # the stream of collectives that run beside the kernels


class Switch(NamedTuple):
    stream: int


class Record(NamedTuple):
    event: int
    stream: int


class Wait(NamedTuple):
    event: int
    stream: int | None  # None for the host


class Repeat(NamedTuple):
    entries: Sequence["Entry"]
    times: int


Entry = int | Switch | Record | Wait | Repeat | None  # a number stands for its work; at None the host waits for all


class Timeline:
    def __init__(self, gpus: Sequence[GpuSpec], own: Mapping[str, Calibration], launch_s: float | None) -> None:
        self.gpus, self.rates = tuple(gpus), [Rates(gpu.timed_as, own.get(gpu.timed_as)) for gpu in gpus]
        self.log: list[Entry] = []
        self._launch_s = np.array([launch_s or rates.launch_s for rates in self.rates])
        self._numbers: dict[object, int] = {}
        self._work: list[Work | tuple[int, int, float]] = []  # or a blend: two numbers, and the share of the second
        self._costs: Seconds = np.zeros((0, len(_KINDS), len(gpus)))  # for each work, as far as it has been needed
        self._done = self._stream = 0
        self._host: Seconds = np.zeros(len(gpus))
        self._streams: defaultdict[int, Seconds] = defaultdict(lambda: np.zeros(len(gpus)))
        self._events: dict[int, Seconds] = {}
        self._spent: Seconds = np.zeros((len(_KINDS), len(gpus)))
        self.nothing = self.number(NOTHING)

    def number(self, work: Work | tuple[int, int, float]) -> int:
        if work not in self._numbers:
            self._numbers[work] = len(self._work)
            self._work.append(work)
        return self._numbers[work]

    def add(self, work: Work) -> None:
        self.log.append(self.number(work))

    def add_beside(self, work: Work, stream: int) -> None:
        """It starts after what `stream` holds now, and runs beside what follows there, until `join`."""
        self.log += (Record(_LINK, stream), Wait(_LINK, _LINK), Switch(_LINK), self.number(work), Switch(stream))

    def join(self, stream: int) -> None:
        self.log += (Record(_LINK, _LINK), Wait(_LINK, stream))

    @contextmanager
    def left_out(self) -> Iterator[None]:
        """For operators that only stand in for something else."""
        start = len(self.log)
        try:
            yield
        finally:
            self.forget_from(start)

    def forget_from(self, position: int) -> None:
        del self.log[max(position, self._done) :]

    def add_passes(self, before: Sequence[Entry], last: Sequence[Entry], count: int) -> None:
        """The passes of a loop whose work grows evenly, from the one after `before` to `last`."""
        samples = min(count, _SAMPLED_PASSES)
        for sample in range(samples):
            start, end = count * sample // samples, count * (sample + 1) // samples
            share = (start + 1 + end) / 2 / count
            self.log.append(Repeat(self._blend(before, last, share), end - start))

    def _blend(self, first: Sequence[Entry], second: Sequence[Entry], share: float) -> Sequence[Entry]:
        if [type(each) for each in first] != [type(each) for each in second]:
            return second if share > 0.5 else first
        return [
            self.number((a, b, share)) if a != b and isinstance(a, int) and isinstance(b, int) else a
            for a, b in zip(first, second, strict=True)
        ]

    def now(self) -> tuple[Seconds, Seconds]:
        """When the current stream will have done what it holds, and the time that has been spent on each thing."""
        self._run(self.log[self._done :])
        self._done = len(self.log)
        return np.maximum(self._host, self._streams[self._stream]), self._spent.copy()

    def _run(self, entries: Sequence[Entry]) -> None:
        for kind, group in groupby(entries, type):
            if kind is int:
                self._issue(np.fromiter(group, np.intp))
                continue
            for entry in group:
                match entry:
                    case Switch(stream):
                        self._stream = stream
                    case Record(event, stream):
                        self._events[event] = self._streams[stream]
                    case Wait(event, None):
                        self._host = np.maximum(self._host, self._events.get(event, 0.0))
                    case Wait(event, int(stream)):
                        self._streams[stream] = np.maximum(self._streams[stream], self._events.get(event, 0.0))
                    case Repeat(repeated, times):
                        self._repeat(repeated, times)
                    case None:
                        self._host = np.max([self._host, *self._streams.values()], axis=0)

    def _issue(self, numbers: NDArray[np.intp]) -> None:
        costs = self._costs_of(numbers)
        issued = self._host + costs[:, HOST].cumsum(0)
        busy = costs[:, :HOST].sum(1)
        remaining = busy[::-1].cumsum(0)[::-1]
        self._streams[self._stream] = np.maximum(
            self._streams[self._stream] + remaining[0], (issued + remaining).max(0)
        )
        self._host = issued[-1]
        self._spent += costs.sum(0)

    def _repeat(self, entries: Sequence[Entry], times: int) -> None:
        """Once the first pass has settled the clocks, each later one moves them as the second does."""
        self._run(entries)
        if times > 1:
            host, streams, spent = self._host, dict(self._streams), self._spent.copy()
            self._run(entries)
            self._host = self._host + (times - 2) * (self._host - host)
            for stream, before in streams.items():
                self._streams[stream] = self._streams[stream] + (times - 2) * (self._streams[stream] - before)
            self._spent += (times - 2) * (self._spent - spent)

    def _costs_of(self, numbers: NDArray[np.intp]) -> Seconds:
        if (known := len(self._costs)) < len(self._work):
            self._costs = np.concatenate([self._costs, np.zeros((len(self._work) - known, *self._spent.shape))])
            for number, work in enumerate(self._work[known:], known):
                if isinstance(work, Work):
                    self._cost(work, self._costs[number])
                else:
                    first, second, share = work
                    self._costs[number] = (1 - share) * self._costs[first] + share * self._costs[second]
        return self._costs[numbers]

    def _cost(self, work: Work, costs: Seconds) -> None:
        costs[HOST] = work.launches * _LAUNCHES_OF_AN_OPERATOR * self._launch_s
        for kernel in work.kernels:
            costs[GAPS] += _GAP_S * (kernel.table != ON_HOST)
            for card, rates in enumerate(self.rates):
                seconds, is_arithmetic = rates.seconds(kernel)
                spent_on = {COLLECTIVE: COMMUNICATION, ON_HOST: HOST}.get(kernel.table)
                costs[(COMPUTE if is_arithmetic else MEMORY) if spent_on is None else spent_on, card] += seconds
                costs[UNRULED_SHARE, card] += seconds * (kernel.table in (UNRULED, ON_HOST))
