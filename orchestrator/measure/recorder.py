"""The engine behind a Trial: runs its stages and steps under the instruments, and works out its figures."""

import contextlib
import statistics
from collections.abc import Callable, Generator, Iterator
from typing import NoReturn

import torch

from ..protocol.allocations import Allocations
from ..protocol.columns import Columns
from ..protocol.messages import RowWarning, Sample, Send, TimedAgain, TimedSteps
from . import census, oom
from .grouping import Kinds
from .instruments import Instruments
from .stages import Stages

STEP = "step"
_FAILED_IN = "_vramsweep_stage"  # set on an exception as it leaves a stage
_UNSTABLE_SPREAD = 0.10
# An optimizer's state appears at the end of the first step, so the second is the first with everything in it.
STEPS_TO_SEE_ALL = 2


class Recorder:
    stop: Callable[[], NoReturn]
    """Ends the trial as it stands. Whoever runs the trial sets it."""

    def __init__(self, instruments: Instruments, send: Send, warmup: int, steps: int) -> None:
        self.meter, self.send = instruments.meter, send
        self._clock = instruments.clock
        self._warmup, self._steps = warmup, steps
        self._stages = Stages(instruments, send)
        self.step_times: list[float] = []
        self._rounds = 0  # calls of `steps` that have timed a step
        self._round_finished = False
        self._stage_names: set[str] = set()
        self._interrupted_step: str | None = None
        self._compiled = False
        self._timed_steps_slowed = False
        self._attribution = self._stages.attribution
        self._observe(in_warmup=False)

    @property
    def step_s(self) -> float | None:
        return statistics.median(self.step_times) if self.step_times else None

    @property
    def stage_seconds(self) -> dict[str, float]:
        return {name: seconds for name in self._stage_names if (seconds := self._stages.seconds(name)) is not None}

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self._stage_names.add(name)
        self._interrupted_step = None
        self._stages.enter(name)
        try:
            yield
        except BaseException as error:
            vars(error).setdefault(_FAILED_IN, name)
            self._stages.abandon()
            raise
        self._stages.leave()

    def steps(self, stage: str, alike: bool = True) -> Generator[int, None, None]:
        """Yields once inside each warm-up step, and then once inside each timed step."""
        if not (alike or self._compiled or self.meter.sees_timed_steps):
            # Any of them may hold the peak, which matters more than their times.
            self.meter.sees_timed_steps = self._timed_steps_slowed = True
        warmup = self._warmup if self.meter.sees_timed_steps else max(self._warmup, STEPS_TO_SEE_ALL)
        for index in range(warmup):
            yield from self._one_step(index, stage)
        self._set_timing(True)
        try:
            for index in range(warmup, warmup + self._steps):
                yield from self._one_step(index, stage, starts_round=index == warmup)
            self._round_finished = True
        finally:
            self._set_timing(False)

    def compile(self, step: Callable[[], object]) -> float | None:
        """Run a compiled step for the first time, and return how long that took."""
        # Hooks and storage tracking would break the graph, so the memory of compiled code is not looked into.
        self._stages.checkpoint()
        self._compiled = True
        self._set_timing(False)
        if not self.meter.sees_timed_steps:
            self.send(RowWarning("memory is not tracked through torch.compile on a CPU"))
        start = self._clock.start()
        with self.stage("compile"):
            step()
        return None if self._clock.is_predicted else self._clock.since(start)

    def track(self, model: torch.nn.Module | None, optimizer: torch.optim.Optimizer | None) -> None:
        breakdown = self._stages.breakdown
        self._attribution.observer.track(model, optimizer)
        breakdown.track(model, optimizer)
        self._stages.checkpoint()
        breakdown.follow(not self._stages.timing)
        if breakdown.models:
            with self.meter.looking():
                self.send(census.parameter_counts(breakdown.models))
                self.send(census.what_was_built(breakdown.models[0]))

    def stage_of(self, error: BaseException) -> str | None:
        """The stage that an exception, or one that it wraps, came out of."""
        marked = (vars(link)[_FAILED_IN] for link in oom.chain(error) if _FAILED_IN in vars(link))
        return next(marked, self._interrupted_step or self._stages.current)

    def figures(self) -> Columns:
        """The columns of a trial that is ending well."""
        self._clock.synchronize()
        self._stages.checkpoint()
        columns = Columns(peak_rss_bytes=self._stages.peak_rss(), step_s=self.step_s)
        if not self._compiled or self.meter.sees_timed_steps:
            columns.update(self._memory())
        if self._compiled and self._clock.is_predicted:
            self.send(RowWarning("the times are those of the code without torch.compile"))
        if self._timed_steps_slowed and self.step_times:
            self.send(RowWarning("step_s includes the time that following every step's memory takes on a CPU"))
        if len(self.step_times) > 1 and columns.step_s and not self._clock.is_predicted:
            low, _, high = statistics.quantiles(self.step_times, n=4, method="inclusive")
            columns.step_spread = (high - low) / columns.step_s
            columns.unstable = columns.step_spread > _UNSTABLE_SPREAD
        return columns

    def allocations_at_peak(self, figures: Columns) -> Allocations:
        return self._attribution.at_peak(figures)

    def allocations_at_oom(self, error: BaseException) -> Allocations:
        return self._attribution.at_oom(error)

    def kinds(self) -> Kinds:
        return self._attribution.kinds()

    def _memory(self) -> Columns:
        stages = self._stages
        peak, reserved = stages.peak_allocated, stages.peak_reserved
        columns = Columns(peak_allocated_bytes=peak, peak_reserved_bytes=reserved, peak_stage=stages.peak_stage)
        columns.slack_bytes = None if reserved is None else reserved - peak
        if not self._compiled:
            columns.update(stages.breakdown.columns(peak))
            if stages.breakdown.missed(peak):
                self.send(RowWarning("the peak came in a timed step, so it has no breakdown; raise warmup"))
        return columns

    def _one_step(self, index: int, name: str, starts_round: bool = False) -> Iterator[int]:
        stages = self._stages
        self._stage_names.add(name)
        stages.enter(name)
        entered = stages.entered
        self._observe(in_warmup=not stages.timing)
        self._attribution.begin_step()
        start = self._clock.start()
        try:
            yield index
        except GeneratorExit:  # the loop was left, by `break` or by an exception that is still on its way up
            self._interrupted_step = name
            self._attribution.end_step()
            stages.abandon()
            raise
        seconds = self._clock.since(start)
        # An unnamed step that has stages of its own gets no row beside theirs.
        stages.leave(keep=name != STEP or stages.entered == entered)
        self._attribution.end_step()
        if stages.timing:
            self._clock.synchronize()
            if starts_round:
                self._start_round()
            stages.flush(afresh=starts_round)
            if not self._clock.is_predicted:
                self.send(Sample("step_s", len(self.step_times), seconds))
            self.step_times.append(seconds)
        elif self._clock.is_predicted and not self._steps:
            self.step_times = [seconds]

    def _start_round(self) -> None:
        """Each call of `steps` may time other work, so its samples are never pooled with an earlier call's."""
        if self._rounds:
            self.send(TimedAgain(f"step_{self._rounds}_s"))
        if self._round_finished:
            self.send(RowWarning("the task timed its steps more than once, and step_s is the last measurement"))
        self._rounds += 1
        self.step_times = []

    def _set_timing(self, on: bool) -> None:
        """Whatever slows the work down is off during the timed steps."""
        self._stages.timing = on
        looking = not on and not self._compiled
        self.meter.watch(looking or self.meter.sees_timed_steps)
        self._observe(in_warmup=False)
        self._stages.breakdown.follow(looking)
        self.send(TimedSteps(on))

    def _observe(self, in_warmup: bool) -> None:
        """Watch where memory is allocated whenever that can spoil no time."""
        if self._clock.is_predicted:
            on = True
        elif self.meter.origins.slows_the_task:
            on = in_warmup
        else:
            on = not self._stages.timing or self._timed_steps_slowed
        self._attribution.observer.watch(on and self.meter.has_history and not self._compiled)
