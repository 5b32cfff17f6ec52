"""What is known of each block of memory: where the task was when it was made, and what it was later seen to hold."""

from collections.abc import Callable, Hashable
from enum import Enum
from typing import NamedTuple

from ..protocol.allocations import Kind

Line = tuple[str, int]  # a file's path, and a line's number


class Phase(Enum):
    """Each value is the kind of a block that was made in that phase, and was not seen to be anything else."""

    FORWARD = Kind.ACTIVATIONS
    BACKWARD = Kind.BACKWARD_TEMPORARIES
    UPDATE = Kind.OPTIMIZER_TEMPORARIES
    OUTSIDE = Kind.OTHER


class Place(NamedTuple):
    """Where the task is."""

    phase: Phase
    module: str | None = None  # its path in the model, which is "" for the model itself
    line: Line | None = None  # the line that began this phase, if it stands for all that the phase allocates


class Sighting(NamedTuple):
    """A tensor, as it was seen."""

    size: int
    shape: tuple[int, ...]
    dtype: object
    kind: Kind | None
    owner: str | None  # for a parameter, its gradient or its optimizer's state: the parameter's module


class Origin:
    """One for each block. It is filled in as more is learnt, even after the peak that the block was part of."""

    __slots__ = ("dtype", "is_seen", "kind", "line", "owner", "place", "shape", "size")

    def __init__(self, size: int, place: Place | None, line: Line | None = None, kind: Kind | None = None) -> None:
        """`size` is what was asked for. `place` is None if nothing was watching."""
        self.size, self.place, self.line, self.kind = size, place, line, kind
        self.owner: str | None = None
        self.shape: tuple[int, ...] | None = None
        self.dtype: object = None
        self.is_seen = False
        """Whether the shape is a tensor's that Python held. Otherwise it is what the operator made, if anything."""

    def learn(self, seen: Sighting) -> None:
        """A weight is a weight even if backward has saved it, and its own shape counts before that of any view."""
        is_renamed = seen.kind is not None and self.kind in (None, Kind.SAVED)
        if is_renamed:
            self.kind = seen.kind
        if self.owner is None:
            self.owner = seen.owner
        if seen.size == self.size and (not self.is_seen or (is_renamed and seen.kind is not Kind.SAVED)):
            self.shape, self.dtype, self.is_seen = seen.shape, seen.dtype, True


class Journal(NamedTuple):
    """A stretch of the allocator's work. A key stands for one block."""

    events: list[tuple[Hashable, int]]  # (key, bytes asked for), oldest first; negative bytes are a free
    live: dict[Hashable, int]  # what the allocator counts for each block that was alive at its end, if that was asked
    origin: Callable[[Hashable], Origin]


def its_own_key(origin: Hashable) -> Origin:
    """A journal's `origin`, where the keys are the origins."""
    assert isinstance(origin, Origin)
    return origin


class Blocks(NamedTuple):
    """The blocks that were alive at one moment."""

    sizes: list[tuple[Origin, int]]
    cached: int = 0  # what the allocator had reserved besides
