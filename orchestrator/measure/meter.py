"""How a trial's device memory is counted."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from .origin_log import OriginLog

SNAPSHOT_PROTOCOL = 4
"""The newest of pickle's that PyTorch's memory viewer reads."""


class Reading(NamedTuple):
    allocated: int
    peak_allocated: int
    peak_reserved: int | None


class History(NamedTuple):
    """The allocator's recent past."""

    events: list[tuple[int, int]]  # (address, bytes), oldest first; negative bytes are a free
    blocks: dict[int, int]  # address -> what the allocator counts for it, for the blocks that are still live
    named: Sequence[tuple[str, int, int]] = ()  # (column, address, bytes) of allocations that no tensor ever held


class MemoryMeter(ABC):
    """Counts one device's memory."""

    device: torch.device
    origins: OriginLog
    sees_timed_steps = True
    """False where counting slows the work down, so that it is paused for the timed steps."""
    has_history = True
    """False for an allocator that gives its totals alone, so that nothing can be said of what they are made of."""
    tensors_at_rest = False
    """True while the task's tensors and their addresses cannot change, because steps are replayed and not run."""
    granularity = 1
    """The allocator rounds each request up to a multiple of this."""

    @abstractmethod
    def read_and_reset(self) -> Reading:
        """The bytes allocated now, and the peaks since the last call."""

    @abstractmethod
    def allocations(self) -> int:
        """How many allocations there have been."""

    @abstractmethod
    def ooms(self) -> int:
        """How many out-of-memory errors the task has been given."""

    @abstractmethod
    def record(self, on: bool) -> None:
        """Forget the history so far, and keep one from here on, or not."""

    @abstractmethod
    def history(self) -> History:
        """At least the allocations since `record(True)`, unless there were too many to keep."""

    @abstractmethod
    def address(self, tensor: torch.Tensor) -> int | None:
        """The address under which the history knows the tensor's storage; None if it is not on this device."""

    def configure(self, settings: str) -> bool:
        """Take up a value of PYTORCH_ALLOC_CONF, before the first allocation. Returns False if that cannot be done."""
        return True

    def from_history[Result](self, work: Callable[[History], Result]) -> Callable[[], Result]:
        """A way to get `work(self.history())`. A meter that keeps its whole past puts the work off until then."""
        result = work(self.history())
        return lambda: result

    def remember(self, columns: Iterable[tuple[int, str]]) -> None:  # noqa: B027
        """The column that each of these addresses counts in, for a meter that replays allocations."""

    def call_in_replays(self, hook: Callable[[], None]) -> None:  # noqa: B027
        """Have a meter that replays allocations call `hook` whenever it comes by this moment again."""

    def looking(self) -> AbstractContextManager[object]:
        """A context in which to go through the task's tensors."""
        return nullcontext()

    def reserved(self) -> int | None:
        """What the allocator holds now, live or cached."""
        return None

    def real_cause(self, error: BaseException) -> BaseException:
        """What really ended a trial that raised `error`."""
        return error

    def adopt(self, tensors: Iterable[torch.Tensor]) -> None:  # noqa: B027
        """Count these tensors, if they were made where the meter could not see."""

    def watch(self, on: bool) -> None:  # noqa: B027
        """Resume or pause counting, on a meter that does not see timed steps."""

    def release_cache(self) -> None:  # noqa: B027
        """Give back the memory that is held but unused."""

    def snapshot(self) -> bytes | None:
        """A pickle for PyTorch's memory viewer, where one was asked for and the device has them."""
        return None
