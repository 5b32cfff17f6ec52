"""What the scheduler needs from a place that runs trials."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ..machine.hardware import Gpu
from ..protocol.columns import ResultSource
from ..protocol.orders import Slot
from ..protocol.results import Outcome
from ..sweep.points import Point


@dataclass(eq=False)
class Job:
    """One point on its way to a result, through as many attempts as that takes."""

    point: Point
    awaited: bool = False  # a search cannot go on without its result
    alone: bool = False  # needs the device to itself, although the sweep shares
    losses: int = 0
    lost_on: set[str] = field(default_factory=set)  # nodes to avoid
    stored_for: frozenset[str] = frozenset()  # as in an Order: a machine with a stored row may join in mid-sweep


class Offer(NamedTuple):
    """The hardware that a point might get."""

    fingerprints: frozenset[str]  # of the machines
    gpu: Gpu | None = None  # the smallest real one
    capacity: int | None = None  # the bytes that the allocator can have on the smallest device
    most_ranks: int | None = None  # that a node can run for real; None if there is no such limit


class Executor(Protocol):
    source: ResultSource
    quarantined: set[Slot]
    """Slots that must get no more trials. The scheduler adds and removes them."""

    def slots(self) -> int:
        """How many trials of one rank can run at once, now."""

    def width(self, job: Job) -> int:
        """How many of the slots the job takes."""

    def backlog(self) -> int:
        """How many more to submit beyond the slots, so that no slot waits for the driver."""

    def devices(self, point: Point) -> int:
        """How many GPUs outside quarantine, or groups of them, could take the point; with none, how many nodes."""

    def offer(self, point: Point) -> Offer: ...

    def submit(self, job: Job) -> None: ...

    def collect(self, timeout: float) -> list[tuple[Job, Outcome]]:
        """The jobs that have ended, waiting up to `timeout` for the first."""
