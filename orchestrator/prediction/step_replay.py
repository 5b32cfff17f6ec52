"""For a task whose steps are all alike: traces one or two steps, and replays the last one's allocations for the rest.

Those steps cannot simply be left out, because reserved memory can go on growing for a few of them. The batches that
accumulate gradients inside one step are replayed in the same way.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

from ..measure.attribution import MOST_CHARTED_ALLOCATIONS
from ..measure.recorder import STEP, Recorder
from ..measure.trial import Timing
from .allocator.ledger import Entry, LogSpan
from .allocator.passes import Pass
from .meter import PredictedMeter
from .timing import timeline
from .trial import PredictedTrial


class _Batches(NamedTuple):
    """Replays of one batch, inside a step."""

    batch: "_Replay"
    times: int


class _Mark(NamedTuple):
    position: int  # in the ledger's log
    # The named stage begins, a stage ends (None), a hook is called, or batches are replayed.
    event: str | Callable[[], None] | _Batches | None
    issued: int = 0  # the position in the timeline's log, which a hook does not need
    resumes: tuple[int, int] | None = None  # both positions after the event, if it adds to the logs itself


class _Start(NamedTuple):
    """How things stood when a step or a batch began."""

    position: int
    issued: int
    marks: int
    hooks: int
    draws: object


class _Replay(NamedTuple):
    """What a replay of a step or a batch does."""

    parts: list[Sequence[Entry]]  # the entries before each mark, and those after the last
    work: list[list[timeline.Entry]]  # the same, of the timeline
    marks: list[_Mark]
    successors: dict[int, int]  # for an older allocation that the step frees, the one that it leaves in its place
    named: dict[int, int]  # the sizes, by id, of its temporaries that have a column in the breakdown


class ReplayingTrial(PredictedTrial):
    def __init__(self, recorder: Recorder, scratch: str | None, world_size: int, meter: PredictedMeter) -> None:
        super().__init__(recorder, scratch, world_size=world_size)
        self._meter, self._tracer, self._ledger = meter, meter.tracer, meter.ledger
        self._marks: list[_Mark] = []
        self._of_recorder: set[int] = set()  # positions of its waits in the timeline, which a timed step does not have

    def _log_position(self) -> int:
        self._tracer.flush()
        return len(self._ledger.log)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        work = self._tracer.timeline.log
        self._marks.append(_Mark(self._log_position(), name, len(work)))
        with super().stage(name):
            self._of_recorder.update(range(self._marks[-1].issued, len(work)))
            yield
            issued = len(work)
        self._of_recorder.update(range(issued, len(work)))
        self._marks.append(_Mark(self._log_position(), None, issued))

    def measure(self, step: Callable[[], object], *, stage: str = STEP, compiled: bool = False) -> Timing:
        steps = self._steps(step)
        try:
            return super().measure(lambda: next(steps), stage=stage, compiled=compiled)
        finally:
            self._meter.tensors_at_rest = False

    def _repeat(self, batch: Callable[[], object], times: int) -> None:
        """They are traced until one after the first leaves the live blocks as it found them."""
        for done in range(1, times + 1):
            start = self._start()
            batch()
            if not 1 < done < times or self._has_drawn(start):
                continue
            span = self._span_from(start)
            if not (span.survivors or span.freed_older):
                batches, before = _Batches(self._cut_up(start, span, {}, {}), times - done), self._start()
                self._replay_batches(batches, allocates=True)
                after = self._start()
                self._marks.append(_Mark(before.position, batches, before.issued, (after.position, after.issued)))
                return

    def _steps(self, step: Callable[[], object]) -> Iterator[None]:
        """Runs one step for each `next`. They are traced until one shows what all later ones do."""
        repeated = self._trace(step, is_first=True)
        yield
        self._meter.tensors_at_rest = repeated is not None
        while repeated is None:
            repeated = self._trace(step, is_first=False)
            yield
        yield from self._replays(repeated, logged_until=0)

    def _replays(self, replay: _Replay, logged_until: int) -> Iterator[None]:
        """One for each `next`. The allocator gets them all until the ledger's count is `logged_until`."""
        ledger, converged = self._ledger, False
        while True:
            before = ledger.allocator.layout()
            # Once one leaves the free blocks as it found them, later ones need only pass through the stages.
            self._replay(replay, allocates=not converged)
            is_logged = ledger.count >= max(logged_until, ledger.logs_every_step_until)
            converged = is_logged and before == ledger.allocator.layout()
            yield

    def _replay_batches(self, batches: _Batches, allocates: bool) -> None:
        meter, ledger = self._meter, self._ledger
        was_at_rest, named = meter.tensors_at_rest, ledger.replayed
        meter.tensors_at_rest = True
        # In a step that is itself replayed, no tensor holds the gradients of its first batch.
        batch = batches.batch._replace(named=named | batches.batch.named)
        # A step that is short enough for the report's chart must have every batch in it.
        replays = self._replays(batch, logged_until=ledger.count + MOST_CHARTED_ALLOCATIONS)
        try:
            for _ in range(batches.times):
                if allocates:
                    next(replays)
                else:
                    self._replay(batch, allocates=False)
        finally:
            meter.tensors_at_rest, ledger.replayed = was_at_rest, named

    def _start(self) -> _Start:
        position, draws = self._log_position(), (self._tracer.draws, random.getstate())
        return _Start(position, len(self._tracer.timeline.log), len(self._marks), len(self._ledger.hooks), draws)

    def _has_drawn(self, start: _Start) -> bool:
        """Random numbers may decide what runs, as they do where layers are dropped."""
        return start.draws != self._start().draws

    def _span_from(self, start: _Start) -> LogSpan:
        end = self._log_position()
        return LogSpan(self._ledger.log[start.position : end])

    def _trace(self, step: Callable[[], object], is_first: bool) -> _Replay | None:
        """Run a step. Returns what later steps do, if this one shows it."""
        start = self._start()
        step()
        span = self._span_from(start)
        if not is_first:
            successors = _successors(span)
            return None if successors is None else self._cut_up(start, span, successors, {})
        # DDP arranges its buckets anew in the second step.
        if self._has_drawn(start) or torch.distributed.is_initialized():
            return None
        if span.freed_older or not self._are_made_once(span.survivors):
            return None
        return self._cut_up(start, span, {}, made_once=span.survivors)

    def _cut_up(self, start: _Start, span: LogSpan, successors: dict[int, int], made_once: dict[int, int]) -> _Replay:
        """Both logs since `start`, cut at the marks."""
        ledger, log, fills = self._ledger, self._tracer.timeline.log, self._tracer.fills
        hooks = (_Mark(*hook) for hook in ledger.hooks[start.hooks :])
        marks = sorted([*hooks, *self._marks[start.marks :]], key=lambda mark: mark.position)
        left_out = self._of_recorder | {fills[each] for each in made_once if each in fills}
        parts: list[Sequence[Entry]] = []
        work = []
        position, issued = start.position, start.issued
        for mark in (*marks, _Mark(start.position + len(span.entries), None, len(log))):
            entries = ledger.log[position : mark.position]
            parts.append([entry for entry in entries if isinstance(entry, Pass) or entry[0] not in made_once])
            work.append([log[index] for index in range(issued, mark.issued) if index not in left_out])
            position, issued = mark.resumes or (mark.position, max(issued, mark.issued))
        singles = (entry for part in parts for entry in part if not isinstance(entry, Pass))
        named = {each: size for each, size in singles if size > 0 and each in ledger.columns}
        return _Replay(
            parts, work, marks, successors, {each: named[each] for each in named.keys() - span.survivors.keys()}
        )

    def _are_made_once(self, allocation_ids: Iterable[int]) -> bool:
        """Whether each is a library's workspace or an optimizer's state, which later steps find ready."""
        workspaces, columns = self._tracer.workspaces.values(), self._ledger.columns
        return all(each in workspaces or columns.get(each) == "optimizer_bytes" for each in allocation_ids)

    def _replay(self, step: _Replay, allocates: bool) -> None:
        """Apply a step's entries again, inside the same stages. Only what outlives the step gets new ids."""
        ledger = self._ledger
        ledger.replayed = step.named
        new_ids = {each: ledger.new_id() for each in step.successors.values()}
        ledger.origins.update(
            {new_id: ledger.origins[each] for each, new_id in new_ids.items() if each in ledger.origins}
        )
        # Where the traced step freed an older block, this one frees the block that took its place.
        renamed = new_ids | step.successors

        def apply(part: Sequence[Entry], work: Sequence[timeline.Entry]) -> None:
            self._tracer.timeline.log.append(timeline.Repeat(work, 1))
            if not allocates:
                return
            if renamed:
                part = [each if isinstance(each, Pass) else (renamed.get(each[0], each[0]), each[1]) for each in part]
            ledger.apply_all(part)

        with ExitStack() as on_error:
            open_stages: list[ExitStack] = []
            for part, work, mark in zip(step.parts, step.work, step.marks, strict=False):
                apply(part, work)
                if (event := mark.event) is None:
                    open_stages.pop().close()
                elif isinstance(event, str):
                    open_stages.append(on_error.enter_context(ExitStack()))
                    open_stages[-1].enter_context(self._recorder.stage(event))
                elif isinstance(event, _Batches):
                    self._replay_batches(event, allocates)
                else:
                    event()
            apply(step.parts[-1], step.work[-1])
        # The task's tensors still hold the traced step's ids.
        ledger.aliases.update({each: new_id for each, new_id in new_ids.items() if new_id in ledger.blocks})


def _successors(step: LogSpan) -> dict[int, int] | None:
    """For each older allocation that a step frees, one of the same size that the step leaves in its place.

    Last step's gradients, say, are succeeded by this step's. None if the two sets differ in their sizes.
    """
    if sorted(step.freed_older.values()) != sorted(step.survivors.values()):
        return None
    return dict(zip(_ids_by_size(step.freed_older), _ids_by_size(step.survivors), strict=True))


def _ids_by_size(sizes: dict[int, int]) -> list[int]:
    return sorted(sizes, key=lambda allocation_id: (sizes[allocation_id], allocation_id))
