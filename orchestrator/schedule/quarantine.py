"""Tells a bad card from a bad sweep. A card on which trials fail in a row is put in quarantine, and they run again on
another: if they succeed there, it stays out of use, and if they fail there too, it is let back."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from ..executors.executor import Job
from ..protocol.orders import Slot
from ..protocol.results import TrialResult
from ..protocol.status import FAILED, Status
from .early_stop import pattern_of

_FAILURES_TO_QUARANTINE = 3


@dataclass
class _CardRecord:
    """Since the last trial that succeeded on it."""

    worked: bool = False  # there was such a trial
    failed: list[Job] = field(default_factory=list)  # to run again if the card is put in quarantine
    failures: int = 0
    patterns: set[str] = field(default_factory=set)  # of their errors
    faulty: bool = False
    error: str = ""


class Quarantine:
    def __init__(self, slots: set[Slot], warn: Callable[[str], None]) -> None:
        """`slots` is the executor's set of those in quarantine."""
        self._slots, self._warn = slots, warn
        self._records: dict[Slot, _CardRecord] = defaultdict(_CardRecord)
        self._suspects: dict[Job, Slot] = {}  # for each job that is running again, where it had failed
        self._second_tries: set[Job] = set()  # awaited jobs that were run again at once
        self._anywhere: set[str] = set()  # the patterns of errors that followed their trials to other cards

    def see(self, job: Job, result: TrialResult, devices: int) -> list[Job]:
        """The jobs to run again. This one is among them if its result must not be kept."""
        slot, failed = result.slot, result.status in FAILED
        if slot is None or slot.is_wide:  # nothing tells which of a wide trial's cards is at fault
            return []
        if failed and slot in self._slots:  # it was on its way when the card was put in quarantine
            self._suspects[job] = slot
            return [job]
        if (suspect := self._suspects.pop(job, None)) is not None:
            self._judge(suspect, failed_elsewhere=failed)
        if result.status == Status.OK and slot not in self._slots:
            self._records[slot] = _CardRecord(worked=True)
        record, pattern = self._records[slot], pattern_of(str(result.columns.error))
        if not failed or suspect is not None or pattern in self._anywhere:
            return []
        if job in self._second_tries and record.worked and not record.failures:  # also on a card that has just worked
            return []
        record.patterns.add(pattern)
        record.failed.append(job)
        record.failures += 1
        record.error = str(result.columns.error).splitlines()[0]
        if devices <= 1:
            return []
        if record.failures >= _FAILURES_TO_QUARANTINE:
            self._slots.add(slot)
            jobs, record.failed = record.failed, []
            self._suspects |= dict.fromkeys(jobs, slot)
            return jobs
        if job.awaited:  # the card may yet turn out to be at fault, and an error would end a search for good
            self._second_tries.add(job)
            return [record.failed.pop()]
        return []

    def _judge(self, slot: Slot, failed_elsewhere: bool) -> None:
        record = self._records[slot]
        if record.faulty:
            return
        if not failed_elsewhere:
            record.faulty = True
            self._warn(f"{slot} is out of use: trials kept failing on it, and they run elsewhere ({record.error})")
        elif slot not in self._suspects.values():
            self._anywhere |= self._records.pop(slot).patterns
            self._slots.discard(slot)
