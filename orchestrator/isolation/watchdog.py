"""Runs one trial in forks of a warm server, one for each rank, and watches it until nothing of it is left."""

import contextlib
import dataclasses
import os
import select
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from ..machine import host_memory, processes
from ..machine.hardware import Gpu
from ..protocol.cards import GpuSpec
from ..protocol.columns import Columns
from ..protocol.orders import Launch, Limits
from ..protocol.results import TrialResult, culprit, fold
from ..protocol.status import Status
from ..reads.journal import reads_in
from ..redaction import Redactor
from .scratch import reserve_scratch_directory
from .server_handle import WarmServer
from .watched_rank import WatchedRank

_TICK_SECONDS = 0.05
_STACK_DUMP_SECONDS = 0.2
_UNKILLABLE_SECONDS = 60
_LONGEST_TICK_SECONDS = 0.5
_PAUSE_WORTH_A_WARNING_SECONDS = 3
# Once a rank has failed, the others get this long to say how they fare: the first to speak need not be the cause.
_LAST_WORDS_SECONDS = 1.0


def run_trial(
    server: WarmServer,
    placed: Sequence[tuple[Launch, Gpu | None]],
    limits: Limits,
    shared: bool,
    trials_at_once: int,
    redactor: Redactor,
) -> TrialResult:
    """The server must be prepared for the task. `trials_at_once` counts those of the whole node."""
    started_at, began, began_ns = datetime.now(UTC), time.monotonic(), time.time_ns()
    rank_count, is_prediction = placed[0][0].call.real_ranks, isinstance(placed[0][0].device, GpuSpec)
    with reserve_scratch_directory(is_prediction) as scratch, _create_rendezvous_directory(rank_count) as rendezvous:
        ranks = [
            WatchedRank(dataclasses.replace(launch, scratch=scratch, rendezvous=rendezvous), gpu, shared, redactor)
            for launch, gpu in placed
        ]
        watch = _Watch(server, ranks, limits, trials_at_once)
        try:
            with tempfile.TemporaryFile("a+b") as journal:
                watch.run(journal.fileno())
                wall_s = time.monotonic() - began
                journal.seek(0)
                reads = reads_in(journal, began_ns)
        except BaseException:
            server.close()
            raise

    first = ranks[0]
    # A library that has just failed a prediction would, once preloaded, fail the tasks that never import it too.
    failed_prediction = is_prediction and first.result.columns.status == Status.ERROR
    if first.result.finished and not failed_prediction:
        server.learn(first.result.finished.new_modules)
    if (pause := watch.clock.longest_pause) > _PAUSE_WORTH_A_WARNING_SECONDS:
        first.result.warnings.append(f"the job was suspended or stalled for {pause:.0f} s, which its times may include")
    for rank in ranks:
        rank.complete()
    result = fold([rank.result for rank in ranks])
    result.columns.update(Columns(started_at=started_at, wall_s=wall_s, cap_bytes=first.launch.call.cap))
    result.log, result.reads = _joined_logs(ranks), reads
    return result


def _create_rendezvous_directory(rank_count: int) -> contextlib.AbstractContextManager[str | None]:
    """Return a context with the directory in which real ranks meet, or with None for a single rank."""
    if rank_count == 1:
        return contextlib.nullcontext()
    return tempfile.TemporaryDirectory(prefix="vramsweep-", ignore_cleanup_errors=True)


def _joined_logs(ranks: list[WatchedRank]) -> bytes:
    """The culprit's comes last, where people look for the cause."""
    if len(ranks) == 1:
        return ranks[0].log.text()
    blamed = culprit([rank.result for rank in ranks])
    logs = [(rank.launch.rank, rank.log.text()) for rank in sorted(ranks, key=lambda rank: rank.launch.rank == blamed)]
    return b"".join(b"[rank %d]\n%s\n" % (number, text.rstrip(b"\n")) for number, text in logs if text)


class _WatchedTime:
    """A clock that stands still while the job is suspended, as by Ctrl-Z or by Slurm.

    It is read at every tick, so a long gap between two readings means that this process was not running.
    """

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._seconds = self.longest_pause = 0.0

    def read(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self.longest_pause = max(self.longest_pause, self._read_at - before)
        self._seconds += min(self._read_at - before, _LONGEST_TICK_SECONDS)
        return self._seconds


class _Watch:
    """Watches the processes of a trial, and ends them all together."""

    def __init__(self, server: WarmServer, ranks: list[WatchedRank], limits: Limits, trials_at_once: int) -> None:
        self._server, self._ranks, self._limits, self._trials_at_once = server, ranks, limits, trials_at_once
        self._pipes: dict[int, Callable[[bytes], None]] = {}
        self._failed_at: float | None = None

    def run(self, journal: int) -> None:
        with contextlib.ExitStack() as opened:
            with contextlib.ExitStack() as handed_over:
                ends = []
                for take in (take for rank in self._ranks for take in (rank.log.feed, rank.take_messages)):
                    pipe, end = os.pipe()
                    opened.callback(os.close, pipe)
                    handed_over.callback(os.close, end)
                    os.set_blocking(pipe, False)
                    self._pipes[pipe] = take
                    ends.append(end)
                pids = self._server.fork([rank.launch for rank in self._ranks], journal, ends)
            self._follow(pids)
            for pipe in list(self._pipes):
                while self._read(pipe):
                    pass

    def _follow(self, pids: list[int]) -> None:
        connection, living = self._server.connection, dict(zip(self._ranks, pids, strict=True))
        guard = host_memory.HostGuard(pids, self._limits.host_memory, self._trials_at_once)
        self.clock = _WatchedTime()
        checked, killed_at = 0.0, None
        while True:
            ready = select.select([connection.fileno(), *self._pipes], [], [], _TICK_SECONDS)[0]
            now = self.clock.read()
            for pipe in self._pipes.keys() & ready:
                self._read(pipe)
            if connection.fileno() in ready:
                try:
                    exited = self._server.next_exit()
                except (EOFError, OSError):
                    break
                self._ranks[exited.rank].exited(exited.code)
                del living[self._ranks[exited.rank]]
                if not living:
                    return
            if killed_at is not None:
                if now - killed_at > _UNKILLABLE_SECONDS:  # stuck in the driver: leave it and its server behind
                    break
                continue
            for rank in living:
                rank.gauges.follow(rank.result.in_timed_steps)
            if self._is_over(now):
                for rank, pid in living.items():
                    rank.end(pid)
            elif now > self._limits.timeout:
                self._stop_as(
                    living, Status.TIMEOUT, f"still running after {self._limits.timeout:g} s; raise --timeout"
                )
                for pid in living.values():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGUSR1)
                time.sleep(_STACK_DUMP_SECONDS)
            elif now - checked >= _TICK_SECONDS:
                checked = now
                if any(rank.gpu and rank.gpu.unified for rank in living) and host_memory.is_exhausted():
                    self._stop_as(living, Status.OOM, "stopped: the memory that the GPU shares with the host ran out")
                elif reason := guard.check():
                    self._stop_as(living, Status.HOST_OOM, f"stopped: {reason}")
            if any(rank.was_ended for rank in living):
                self._server.stop_trial()
                killed_at = now
        for pid in living.values():
            processes.kill_group(pid)
        self._server.close()

    def _is_over(self, now: float) -> bool:
        """Whether all ranks have finished, or one has failed. Those that finish first stay, for their peers' sake."""
        if all(rank.result.finished or rank.exit_code is not None for rank in self._ranks):
            return True
        if self._failed_at is None and any(rank.has_failed for rank in self._ranks):
            self._failed_at = now
        return self._failed_at is not None and now - self._failed_at > _LAST_WORDS_SECONDS

    def _stop_as(self, living: dict[WatchedRank, int], status: Status, error: str) -> None:
        for rank in living:
            rank.stop_as(status, error)

    def _read(self, pipe: int) -> bool:
        try:
            data = os.read(pipe, 1 << 20)
        except BlockingIOError:
            return False
        if data:
            self._pipes[pipe](data)
        else:
            del self._pipes[pipe]
        return bool(data)
