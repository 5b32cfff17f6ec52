"""How a trial ended."""

from enum import StrEnum


class Status(StrEnum):
    OK = "ok"
    OOM = "oom"
    HOST_OOM = "host_oom"
    TIMEOUT = "timeout"
    CRASHED = "crashed"
    ERROR = "error"
    SKIPPED = "skipped"


SETTLED = (Status.OK, Status.OOM, Status.SKIPPED)
"""These answer the question that the trial asked, and running it again would give the same."""

FAILED = (Status.ERROR, Status.CRASHED, Status.TIMEOUT)
"""These may be the fault of the task or of the card."""
