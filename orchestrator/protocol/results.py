"""What comes back from a trial: each rank's messages add up to a RankResult, and those fold into a TrialResult."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, assert_never

from ..units import is_timed
from . import messages
from .allocations import Allocations
from .columns import BREAKDOWN, DEVICE_MEMORY, Columns
from .messages import RankFigures, Sample, StageFigures, Update
from .orders import Slot
from .reads import Reads
from .status import Status

_HIGHEST_OF_RANKS = (
    *("weights_bytes", "load_peak_bytes", "peak_allocated_bytes", "peak_reserved_bytes", "peak_device_bytes"),
    *("context_bytes", "peak_rss_bytes", "load_rss_bytes", "neighbour_bytes", "caught_ooms", "throttled"),
)


@dataclass
class RankResult:
    """What one process of a trial has sent so far."""

    columns: Columns = field(default_factory=Columns)
    metrics: dict[str, Any] = field(default_factory=dict)
    stages: dict[str, StageFigures] = field(default_factory=dict)
    series: list[Sample] = field(default_factory=list)
    allocations: Allocations | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    at_most: dict[str, int] = field(default_factory=dict)
    current_stage: str | None = None
    in_timed_steps: bool = False
    reserved_at_end: int | None = None
    holds_for: messages.HoldsFor | None = None
    finished: messages.Finished | None = None
    ooms: dict[int, Columns | None] = field(default_factory=dict)  # those that it was given; None once handled
    failed_at: float | None = None  # when its watchdog learnt so

    def apply(self, update: Update) -> None:
        match update:
            case Columns():
                self.columns.update(update)
            case messages.CurrentStage(name):
                self.current_stage = name
            case StageFigures():
                self.stages[update.stage] = update
            case Sample():
                self.series.append(update)
            case Allocations():
                self.allocations = update
            case messages.Metrics(values):
                self.metrics.update(values)
            case messages.SavedFile(name, data):
                self.files[name] = data
            case messages.RowWarning(text):
                if text not in self.warnings:
                    self.warnings.append(text)
            case messages.TimedSteps(running):
                self.in_timed_steps = running
            case messages.TimedAgain(name):
                self.series = [s._replace(name=name) if s.name == "step_s" else s for s in self.series]
            case messages.OomRaised(number, text):
                self.ooms[number] = Columns(status=Status.OOM, error=text, stage=self.current_stage)
            case messages.OomHandled(number):
                self.ooms[number] = None
            case messages.ReservedAtEnd(size):
                self.reserved_at_end = size
            case messages.MemoryUnseen():
                for column in DEVICE_MEMORY:
                    setattr(self.columns, column, None)
                self.allocations = None
                self.stages = {name: StageFigures(name, old.seconds, None, None) for name, old in self.stages.items()}
            case messages.AtMost(values):
                self.at_most = values
            case messages.HoldsFor():
                self.holds_for = update
            case messages.Finished():
                self.finished = update
            case _:
                assert_never(update)


@dataclass
class TrialResult:
    """Everything that a trial left, however it ended."""

    columns: Columns
    metrics: dict[str, Any] = field(default_factory=dict)
    stages: list[StageFigures] = field(default_factory=list)
    series: list[Sample] = field(default_factory=list)
    ranks: list[RankFigures] = field(default_factory=list)
    allocations: Allocations | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    at_most: dict[str, int] = field(default_factory=dict)
    reads: Reads | None = None  # None if no process of the trial started
    because_of: str | None = None  # for a pruned point, the id of the row that made it needless
    reusable: bool = False  # whether its row may be, while nothing that it rests on has changed
    holds_for: messages.HoldsFor | None = None
    log: bytes = b""
    fingerprint: str | None = None  # of the machine that it ran on
    slot: Slot | None = None
    notes: list[str] = field(default_factory=list)  # for the user, not for the row

    @property
    def status(self) -> Status:
        assert self.columns.status is not None
        return self.columns.status


@dataclass(frozen=True)
class AlreadyStored:
    """Nothing ran: the worker's machine is one of the order's `stored_for`."""

    fingerprint: str


@dataclass(frozen=True)
class Lost:
    """The trial's worker or node went away, which says nothing about the trial."""

    reason: str
    host_memory: bool = False


Outcome = TrialResult | AlreadyStored | Lost
"""What became of an order."""


def culprit(ranks: Sequence[RankResult]) -> int | None:
    """The rank that made the trial fail, if one did. Its peers then fail too, each in its own way."""

    def blame(rank: int) -> tuple[bool, bool, bool, float]:
        columns = ranks[rank].columns
        died = columns.status == Status.CRASHED and not ranks[rank].finished  # its peers may notice before we do
        return columns.status == Status.OOM, columns.status == Status.HOST_OOM, died, -(ranks[rank].failed_at or 0)

    failed = [rank for rank, result in enumerate(ranks) if result.columns.status not in (Status.OK, None)]
    return max(failed, key=blame, default=None)


def fold(ranks: Sequence[RankResult]) -> TrialResult:
    """One trial's result from those of its ranks, which have all ended.

    A failed trial's is its culprit's. Otherwise the times and metrics are rank 0's, as in any training script, and the
    memory is the highest of any rank.
    """
    blamed = culprit(ranks)
    first = fullest = ranks[blamed or 0]
    columns = dataclasses.replace(first.columns)
    if blamed is None:
        fullest = max(ranks, key=lambda rank: rank.columns.peak_allocated_bytes or 0)
        _take_highest(columns, fullest.columns, [rank.columns for rank in ranks])
    elif len(ranks) > 1 and columns.status not in (Status.SKIPPED, Status.TIMEOUT, Status.HOST_OOM):
        columns.error = f"rank {blamed}: {columns.error}"
    columns.warnings = "; ".join(dict.fromkeys(text for rank in ranks for text in rank.warnings)) or None
    result = TrialResult(
        columns=columns,
        metrics=_first_of_each_name([rank.metrics for rank in ranks]),
        stages=list(fullest.stages.values()),
        series=_series(ranks),
        ranks=[_figures(number, rank.columns) for number, rank in enumerate(ranks)],
        allocations=fullest.allocations,
        files=_first_of_each_name([rank.files for rank in ranks]),
        at_most=first.at_most,
        holds_for=first.holds_for,
        reusable=all(rank.finished for rank in ranks) if blamed is None else bool(first.finished),
    )
    if columns.times_discarded:
        _discard_times(result)
    return result


def _discard_times(result: TrialResult) -> None:
    """Set the step's times, and all that is derived from them, to null."""
    columns = result.columns
    columns.step_s = columns.device_s = columns.step_spread = columns.step_energy_j = None
    columns.bound = columns.unstable = None
    result.metrics = {name: None if is_timed(name) else value for name, value in result.metrics.items()}
    result.stages = [stage._replace(seconds=None) for stage in result.stages]
    result.series = [sample for sample in result.series if not is_timed(sample.name)]
    result.ranks = [rank._replace(step_s=None) for rank in result.ranks]
    result.holds_for = result.holds_for and result.holds_for._replace(times={})


def _take_highest(columns: Columns, fullest: Columns, ranks: list[Columns]) -> None:
    for name in (*BREAKDOWN, "peak_stage"):
        setattr(columns, name, getattr(fullest, name))
    for name in _HIGHEST_OF_RANKS:
        setattr(columns, name, max((v for rank in ranks if (v := getattr(rank, name)) is not None), default=None))
    if columns.peak_reserved_bytes is not None and columns.peak_allocated_bytes is not None:
        columns.slack_bytes = columns.peak_reserved_bytes - columns.peak_allocated_bytes
    energies = [rank.step_energy_j for rank in ranks if rank.step_energy_j is not None]
    columns.step_energy_j = sum(energies) if len(energies) == len(ranks) else None


def _first_of_each_name[T](of_ranks: list[dict[str, T]]) -> dict[str, T]:
    found: dict[str, T] = {}
    for values in of_ranks:
        found |= {name: value for name, value in values.items() if found.get(name) is None}
    return found


def _series(ranks: Sequence[RankResult]) -> list[Sample]:
    """Each series from the first rank that logged it."""
    series = list(ranks[0].series)
    for rank in ranks[1:]:
        taken = {sample.name for sample in series}
        series += [sample for sample in rank.series if sample.name not in taken]
    return series


def _figures(rank: int, columns: Columns) -> RankFigures:
    return RankFigures(rank, *(getattr(columns, name) for name in RankFigures._fields[1:]))
