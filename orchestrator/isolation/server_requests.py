"""What a worker asks of its warm server, and what the server replies."""

from typing import NamedTuple

from ..protocol.orders import Launch
from ..protocol.task import TaskRef


class ImportLibraries(NamedTuple):
    """Answered by Imported."""

    names: list[str]
    capability: tuple[int, int] | None = None  # of the GPU, for the libraries that ask as they are imported


class ImportTask(NamedTuple):
    """Answered by Imported."""

    task: TaskRef
    with_module: bool  # False leaves the import to each trial


class StartTrial(NamedTuple):
    """Sent with the journal, and then with each rank's log and messages. Answered by Started."""

    launches: list[Launch]


class StopTrial(NamedTuple):
    """Kill all ranks of the running trial. It is ignored if the trial has just ended by itself."""


class Imported(NamedTuple):
    unsafe: str | None = None  # why the server can no longer be forked; it then exits


class Started(NamedTuple):
    pids: list[int]


class Exited(NamedTuple):
    """Follows Started, once for each rank. The last comes when all that the ranks started is gone too."""

    rank: int
    code: int  # negative for a signal
