"""The stack of open stages, the figures of finished ones, and the trial's peaks."""

import gc
import statistics
from dataclasses import dataclass, field
from typing import Any

from ..protocol.columns import Columns
from ..protocol.messages import CurrentStage, RowWarning, Send, StageFigures
from . import host
from .attribution import Attribution
from .breakdown import Breakdown
from .instruments import Instruments
from .meter import Reading

LOAD = "load"


@dataclass
class _Open:
    name: str
    start: Any
    peak: int | None = None


@dataclass
class _Totals:
    timed: list[float] = field(default_factory=list)
    untimed: list[float] = field(default_factory=list)
    superseded: bool = False  # `timed` is from earlier steps, and gives way as soon as this stage is timed again
    allocated: int | None = None
    peak: int | None = None


def _higher(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else max(a, b)


class Stages:
    def __init__(self, instruments: Instruments, send: Send) -> None:
        self._meter, self._clock, self._reads_host_memory = instruments
        self._send = send
        self._open: list[_Open] = []
        self._totals: dict[str, _Totals] = {}
        self._pending: list[tuple[str, Any, Any]] = []
        self._load_rss = 0
        self.breakdown = Breakdown(self._meter, self.checkpoint)
        self.attribution = Attribution(self._meter, self.checkpoint, lambda text: send(RowWarning(text)))
        self.timing = False
        """Inside a timed step nothing waits for the device: stages are timed by marks, read after the step."""
        self.entered = 0
        self.peak_allocated = 0
        self.peak_reserved: int | None = None
        self.peak_stage: str | None = None
        self._peak_rss = 0

    @property
    def current(self) -> str | None:
        return self._open[-1].name if self._open else None

    @property
    def loading(self) -> bool:
        return any(stage.name == LOAD for stage in self._open)

    def peak_rss(self) -> int | None:
        return max(self._peak_rss, host.peak_rss()) if self._reads_host_memory else None

    def seconds(self, name: str) -> float | None:
        """The median time of a stage, over its timed runs if it has any."""
        totals = self._totals.get(name, _Totals())
        samples = totals.timed or totals.untimed
        return statistics.median(samples) if samples else None

    def checkpoint(self) -> Reading | None:
        """Credit the peaks since the last checkpoint to the open stages and the trial."""
        if self.timing and not self._meter.sees_timed_steps:
            return None
        reading = self._meter.read_and_reset()
        for stage in self._open:
            stage.peak = _higher(stage.peak, reading.peak_allocated)
        loading = self.loading
        if not loading:
            if reading.peak_allocated > self.peak_allocated:
                self.peak_allocated, self.peak_stage = reading.peak_allocated, self.current
            self.peak_reserved = _higher(self.peak_reserved, reading.peak_reserved)
        peak = None if loading else reading.peak_allocated
        self.attribution.close_journal(peak, self.current)
        self.breakdown.close_history(peak)
        return reading

    def enter(self, name: str) -> None:
        if not self.timing:
            self._clock.synchronize()
        self.checkpoint()
        if name == LOAD and not self.loading:
            self._peak_rss = max(self._peak_rss, host.peak_rss())
            host.reset_peak_rss()
        self._send(CurrentStage(name))
        self.entered += 1
        self._open.append(_Open(name, self._clock.mark()))

    def leave(self, keep: bool = True) -> None:
        """End the innermost stage; without `keep` it gets no row."""
        end = self._clock.mark()
        if not self.timing:
            self._clock.synchronize()
        if self.current == LOAD:
            gc.collect()  # otherwise loading's garbage is freed at a moment that differs from run to run
        reading = self.checkpoint()
        stage = self._open.pop()
        if keep:
            totals = self._totals.setdefault(stage.name, _Totals())
            totals.peak = _higher(totals.peak, stage.peak)
            totals.allocated = _higher(totals.allocated, reading.allocated if reading else None)
            self._pending.append((stage.name, stage.start, end))
        if not self.timing:
            self.flush()
        if stage.name == LOAD and not self.loading and reading:
            self._after_load(reading)
        self._send(CurrentStage(self.current))

    def abandon(self) -> None:
        """Drop the innermost stage, which an exception is leaving. The device may be broken, so it is not asked."""
        self._open.pop()
        self._send(CurrentStage(self.current))

    def flush(self, afresh: bool = False) -> None:
        """Send the stages that have ended. The device must have caught up. `afresh` begins a new measurement."""
        if afresh:
            for totals in self._totals.values():
                totals.superseded = True
        for name, start, end in self._pending:
            totals = self._totals[name]
            if not (name == LOAD and self._clock.is_predicted):
                seconds = self._clock.between(start, end)
                if self.timing and totals.superseded:
                    totals.timed, totals.superseded = [], False
                (totals.timed if self.timing else totals.untimed).append(seconds)
        for name in dict.fromkeys(name for name, _, _ in self._pending):
            totals = self._totals[name]
            self._send(StageFigures(name, self.seconds(name), totals.allocated, totals.peak))
        self._pending.clear()

    def _after_load(self, reading: Reading) -> None:
        totals = self._totals[LOAD]
        columns = Columns(weights_bytes=reading.allocated, load_peak_bytes=totals.peak)
        if times := totals.untimed + totals.timed:
            columns.load_s = sum(times)
        if self._reads_host_memory:
            columns.load_rss_bytes = self._load_rss = max(self._load_rss, host.peak_rss())
        self._send(columns)
        self._meter.release_cache()
        self._meter.read_and_reset()
        host.reset_peak_rss()
