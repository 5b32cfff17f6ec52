"""Keeps the journal that holds the trial's peak, and those of the step around it, and makes `allocations` of them."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from ..protocol.allocations import Allocations, Kind
from ..protocol.columns import Columns
from . import grouping, lines, oom, step_memory
from .breakdown import TOLERANCE
from .meter import MemoryMeter
from .observer import Observer
from .origins import Journal

MOST_CHARTED_ALLOCATIONS = 300_000


@dataclass
class _Step:
    first_allocation: int
    journals: list[tuple[str | None, Callable[[], Journal]]] = field(default_factory=list)  # each with its stage
    is_whole: bool = True


@dataclass
class _Peak:
    size: int
    journal: Callable[[], Journal]
    step: _Step | None


class Attribution:
    def __init__(self, meter: MemoryMeter, checkpoint: Callable[[], object], warn: Callable[[str], None]) -> None:
        self._meter, self._log = meter, meter.origins
        self.observer = Observer(self._log, checkpoint, warn)
        self._step: _Step | None = None
        self._peak: _Peak | None = None

    def begin_step(self) -> None:
        self._step = _Step(self._meter.allocations())
        self.observer.begin_step()

    def end_step(self) -> None:
        self._step = None

    def close_journal(self, peak: int | None, stage: str | None) -> None:
        """End the current journal, whose peak is given (None if it does not count), and begin the next."""
        higher = peak is not None and peak > (self._peak.size if self._peak else 0)
        if higher and not self._meter.tensors_at_rest:
            self.observer.look_around(lines.task_frames())
        if self._log.place is None:
            if self._step:
                self._step.is_whole = False
            return
        journal = self._log.take(with_live=higher)
        if journal and peak is not None and higher:
            self._peak = _Peak(peak, journal, self._step)
        if step := self._step:
            step.is_whole &= self._meter.allocations() - step.first_allocation <= MOST_CHARTED_ALLOCATIONS
            if journal and step.is_whole:
                step.journals.append((stage, journal))
            else:
                step.is_whole, step.journals = False, []

    def kinds(self) -> grouping.Kinds:
        return grouping.Kinds(self.observer.inventory.heads)

    def at_peak(self, figures: Columns) -> Allocations:
        """The groups add up to the peak. If it came while nothing watched, they say no more than the columns do."""
        size, peak = figures.peak_allocated_bytes or 0, self._peak
        if not peak or size > peak.size * (1 + TOLERANCE):
            return Allocations(grouping.of_columns(figures))
        journal, granularity = peak.journal(), self._meter.granularity
        blocks, most_padding = grouping.alive_at_peak(journal, granularity)
        if (padding := peak.size - sum(each for _, each in blocks)) < 0:  # the journal is not the whole story
            return Allocations(grouping.of_columns(figures))
        self._log.find_workspaces(origin for origin, _ in blocks)
        padding = padding if padding <= most_padding else 0
        rest = {Kind.FRAGMENTATION: padding, Kind.UNKNOWN: size - sum(each for _, each in blocks) - padding}
        kinds = self.kinds()
        groups = grouping.group(blocks, kinds, rest)
        if not (peak.step and peak.step.is_whole):
            return Allocations(groups)
        journals = [(stage, journal if get is peak.journal else get()) for stage, get in peak.step.journals]
        return Allocations(groups, step_memory.sample(journals, journal, kinds.of, granularity))

    def at_oom(self, error: BaseException) -> Allocations:
        """Empty if the allocator did not raise this error, or did so while nothing watched."""
        if not any(isinstance(link, torch.OutOfMemoryError) for link in oom.chain(error)):
            return Allocations([])
        frames = [frame for link in oom.chain(error) for frame, _ in traceback.walk_tb(link.__traceback__)]
        if self._log.place is not None:
            self.observer.look_at_the_end(frames)
            self._log.take(with_live=False)
        if not self._log.at_oom:
            return Allocations([])
        blocks = self._log.at_oom()
        self._log.find_workspaces(origin for origin, _ in blocks.sizes)
        return Allocations(grouping.group(blocks.sizes, self.kinds(), {Kind.FRAGMENTATION: blocks.cached}))
