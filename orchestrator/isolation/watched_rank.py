"""What a watchdog knows of one process of a trial, and the status that follows from it."""

import time

from ..machine import host_memory
from ..machine.hardware import Gpu
from ..machine.nvml import NvmlDevice
from ..measure import oom
from ..protocol.cards import NCCL_BYTES, OUTSIDE_BYTES
from ..protocol.columns import Columns
from ..protocol.orders import Launch
from ..protocol.results import RankResult
from ..protocol.status import Status
from ..redaction import Redactor
from . import exit_status
from .gauges import Gauges
from .streams import Log, MessageReader


class WatchedRank:
    def __init__(self, launch: Launch, gpu: Gpu | None, shared: bool, redactor: Redactor) -> None:
        self.launch, self.gpu = launch, gpu
        self.result, self.log = RankResult(), Log(redactor)
        self.gauges = Gauges(NvmlDevice(gpu.uuid if gpu else None), shared or launch.shares_gpu)
        self.exit_code: int | None = None
        self.was_ended = False
        """The watchdog has decided to kill it."""
        self._verdict = Columns()  # the watchdog's reason, where that is the trial's status
        self._reader = MessageReader()
        self._kills = host_memory.kernel_kills()

    @property
    def has_failed(self) -> bool:
        """A process that is still winding up has not: it may yet send its snapshot."""
        return self.result.failed_at is not None and bool(self.result.finished or self.exit_code is not None)

    def take_messages(self, data: bytes) -> None:
        for message in self._reader.feed(data):
            assert message.rank == self.launch.rank
            self.result.apply(message.update)
        if self.result.columns.status not in (Status.OK, None):
            self.result.failed_at = self.result.failed_at or time.monotonic()

    def exited(self, code: int) -> None:
        self.exit_code = code
        if self.result.columns.status is None:
            self.result.failed_at = time.monotonic()

    def end(self, pid: int) -> None:
        """It has finished, or a peer has failed."""
        self.was_ended = True
        self.gauges.read_process(pid)

    def stop_as(self, status: Status, error: str) -> None:
        self.was_ended = True
        self.result.failed_at = self.result.failed_at or time.monotonic()
        self._verdict = Columns(status=status, error=error, signal="SIGKILL", stage=self.result.current_stage)

    def complete(self) -> None:
        """Add what only the watchdog knows. Call it when the trial is gone."""
        columns, gpu, cap = self.result.columns, self.gpu, self.launch.call.cap
        columns.update(self._ending())
        if self.result.ooms and columns.status in (Status.TIMEOUT, None):
            self.result.warnings.append(f"rank {self.launch.rank} had caught an OOM, which may have put it out of step")
        if gpu:
            columns.gpu_uuid = gpu.uuid
            columns.update(self.gauges.columns(self.result))
            columns.update(exit_status.of_card(columns, self.gauges.used_at_end, gpu.total_bytes, cap))
        if gpu and self.launch.shares_gpu:
            columns.shared = True
            each = (cap or gpu.total_bytes) + OUTSIDE_BYTES + NCCL_BYTES
            if columns.status == Status.OOM and each * self.launch.call.real_ranks > gpu.total_bytes:
                columns.neighbour_oom = True  # its peers may have taken the room

    def _ending(self) -> Columns:
        """The columns that say how it ended, where the status that the process sent is missing or not enough."""
        sent, log = self.result.columns, self.log.text()
        raised = next(reversed(self.result.ooms.values()), None)
        if sent.status is not None:
            return exit_status.of_log(log.partition(b"Traceback")[0], sent.error) if sent.exit_code else Columns()
        if self.was_ended and raised and self._verdict.status != Status.HOST_OOM:
            raised.oom_requested_bytes = oom.requested_bytes(raised.error or "")
            return raised
        if self.was_ended:
            return self._verdict
        columns = exit_status.of_death(self.exit_code, log, host_memory.kernel_kills() > self._kills)
        columns.stage = self.result.current_stage
        return columns
