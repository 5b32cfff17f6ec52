"""Keeps an executor busy, and runs a job again for as long as its outcome may not be the trial's own doing."""

from collections import deque
from collections.abc import Callable, Iterator

from ..executors.executor import Executor, Job
from ..protocol.results import Lost, Outcome, TrialResult
from ..protocol.status import Status
from .quarantine import Quarantine

_RETRIES = 3


class Dispatcher:
    def __init__(self, executor: Executor, warn: Callable[[str], None], just_in_time: bool) -> None:
        """With `just_in_time`, a new job is taken on only once a slot is free and every OOM so far is confirmed."""
        self._executor, self._warn, self._just_in_time = executor, warn, just_in_time
        self._quarantine = Quarantine(executor.quarantined, warn)
        self._retries: deque[Job] = deque()
        self._unconfirmed: list[Job] = []  # ran out of memory while sharing a device, and must try it alone
        self._widths: dict[Job, int] = {}
        self.running = 0
        """How many slots the submitted jobs take."""

    @property
    def idle(self) -> bool:
        return not (self.running or self._retries or self._unconfirmed)

    def top_up(self, next_job: Callable[[], Job | None]) -> None:
        """Submit as many jobs as there is room for: retries first, and then those that `next_job` gives."""
        room = self._executor.slots() + (0 if self._just_in_time else self._executor.backlog())
        if self._just_in_time:
            self._confirm_ooms()
            if self._unconfirmed:
                return
        while self.running < room and (job := self._retries.popleft() if self._retries else next_job()):
            self._submit(job)
        self._confirm_ooms()

    def collect(self, timeout: float) -> Iterator[tuple[Job, Outcome]]:
        """The jobs whose outcomes are to be kept. One may come again, if its card is put in quarantine later."""
        for job, outcome in self._executor.collect(timeout):
            self.running -= self._widths.pop(job)
            if isinstance(outcome, Lost) and self._retry_lost(job, outcome):
                continue
            if isinstance(outcome, TrialResult) and self._retry_doubtful(job, outcome):
                continue
            yield job, outcome

    def _submit(self, job: Job) -> None:
        self._executor.submit(job)
        self._widths[job] = self._executor.width(job)
        self.running += self._widths[job]

    def _confirm_ooms(self) -> None:
        """All at once, and only with nothing else running: a device is never free while shares of it are handed out."""
        if not self.running:
            jobs, self._unconfirmed = self._unconfirmed, []
            for job in jobs:
                self._submit(job)

    def _retry_lost(self, job: Job, lost: Lost) -> bool:
        job.losses += 1
        if job.losses > _RETRIES:
            return False
        self._warn(f"trial {job.point.trial_id[:8]} runs again ({job.losses} of {_RETRIES}): {lost.reason}")
        self._retries.append(job)
        return True

    def _retry_doubtful(self, job: Job, result: TrialResult) -> bool:
        for note in result.notes:
            self._warn(note)
        if result.status == Status.OOM and result.columns.shared and not job.alone:
            job.alone = True
            self._unconfirmed.append(job)
            return True
        again = self._quarantine.see(job, result, self._executor.devices(job.point))
        self._retries.extend(again)
        return job in again
