"""What a running trial tells its watchdog. It sends each thing as it happens, so a crash loses nothing finished."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .allocations import Allocations
from .card_times import CardTimes
from .cards import GpuSpec
from .columns import Columns


class CurrentStage(NamedTuple):
    name: str | None


class StageFigures(NamedTuple):
    """A row of the table `stages`. A later one for the same stage replaces it."""

    stage: str
    seconds: float | None
    allocated_bytes: int | None
    peak_allocated_bytes: int | None


class RankFigures(NamedTuple):
    """A row of the table `ranks`."""

    rank: int
    status: str | None  # None for one that was ended because another had failed
    gpu_uuid: str | None
    weights_bytes: int | None
    load_peak_bytes: int | None
    peak_allocated_bytes: int | None
    peak_reserved_bytes: int | None
    peak_device_bytes: int | None
    peak_rss_bytes: int | None
    step_s: float | None


class Sample(NamedTuple):
    """A row of the table `series`."""

    name: str
    step: int
    value: float


class Metrics(NamedTuple):
    """What the task returned, as plain values."""

    values: dict[str, Any]


class SavedFile(NamedTuple):
    name: str
    data: bytes


class RowWarning(NamedTuple):
    text: str


class TimedSteps(NamedTuple):
    running: bool


class TimedAgain(NamedTuple):
    """The task has begun to time other steps. The samples named `step_s` so far are now called `earlier_name`."""

    earlier_name: str


class OomRaised(NamedTuple):
    """From a rank, as its task is given an OOM. Its handlers may then wait for ever for the other ranks."""

    number: int
    text: str


class OomHandled(NamedTuple):
    """The task has let go of that error, and gone on."""

    number: int


class ReservedAtEnd(NamedTuple):
    """What the allocator held when the task returned."""

    size: int | None


class MemoryUnseen(NamedTuple):
    """The trial's own process used no device memory, but another may have. So the zeros that it sent mean nothing."""


class AtMost(NamedTuple):
    """From `Trial.skip`: the highest value that each of these parameters could have."""

    values: dict[str, int]


class HoldsFor(NamedTuple):
    """From a prediction: the GPUs and the caps for which its figures would be the same, and not close to an OOM."""

    gpus: frozenset[GpuSpec]
    lowest_cap: int
    times: dict[GpuSpec, CardTimes]  # empty if no step was timed


class Finished(NamedTuple):
    """The last message. The process then waits to be killed."""

    new_modules: list[str]  # those that it imported and the warm server did not have


Update = (
    Columns
    | CurrentStage
    | StageFigures
    | Sample
    | Allocations
    | Metrics
    | SavedFile
    | RowWarning
    | TimedSteps
    | TimedAgain
    | OomRaised
    | OomHandled
    | ReservedAtEnd
    | MemoryUnseen
    | AtMost
    | HoldsFor
    | Finished
)
Send = Callable[[Update], None]
"""How a trial's process sends an update, under its own rank. In a fork of that process it does nothing."""


def discard_times(send: Send, reason: str) -> None:
    """Make the row's times null, with `reason` as a warning."""
    send(RowWarning(storable(reason)))
    send(Columns(times_discarded=True))


class Message(NamedTuple):
    rank: int
    update: Update


def storable(value: object) -> str:
    """A plain string: not the task's own subclass, and with no lone surrogate."""
    return str(value).encode(errors="backslashreplace").decode()
