"""What lies beyond a predicted OOM: whether a little more memory would do, and how much is needed.

At the first OOM a fork runs the rest of the task under a slightly higher cap. If that is too low as well, the fork
waits, since the task may catch the error and need no answer. Asked, it goes on with ample memory.
"""

import contextlib
import os
import signal
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

from ..units import MIB
from .allocator.ledger import Ledger, fits

MARGIN = 0.02
"""A verdict is close if a cap this much higher or lower would turn it."""
_AMPLE_BYTES = 2**44
_PATIENCE_S = 60  # a task that takes memory until there is none would never end
_SEGMENT_UNIT = 2 * MIB  # what is reserved is always a multiple of this
_MOST_REPLAYED = 4_000_000  # allocations, over a whole bisection


class Need(NamedTuple):
    """The lowest cap that would do lies between these two. They are equal unless the task makes very many requests."""

    at_least: int
    enough: int


class Retry:
    def __init__(self) -> None:
        self.is_fork = False
        self.fits_with_margin: bool | None = None
        """None until memory has run out."""
        self._pipe: Connection
        self._child = 0

    def on_out_of_memory(self, ledger: Ledger) -> bool:
        """Returns True, in the fork alone, if it has raised the cap."""
        allocator = ledger.allocator
        if self.fits_with_margin is not None:
            return False
        if self.is_fork:
            self._report_and_wait(False)
            allocator.cap, ledger.logs_every_step_until = _AMPLE_BYTES, _MOST_REPLAYED // 12
            return True
        ours, theirs = Pipe()
        self._child = os.fork()
        self.is_fork = not self._child
        self._pipe, other = (theirs, ours) if self.is_fork else (ours, theirs)
        other.close()
        if self.is_fork:
            allocator.cap = int((allocator.cap or 0) * (1 + MARGIN))
        else:
            self.fits_with_margin = bool(self._receive())
        return self.is_fork

    def end_fork(self, ledger: Ledger | None, refused_cap: int) -> NoReturn:
        """`ledger` is that of a task that ended well."""
        try:
            if self.fits_with_margin is None:
                self._report_and_wait(ledger is not None)
            if ledger:
                self._pipe.send(_lowest_cap(ledger, refused_cap))
        finally:
            os._exit(0)

    def need(self) -> Need | None:
        """None if the task fails or goes on for too long, although it has the memory."""
        with contextlib.suppress(OSError):
            self._pipe.send(True)
        return self._receive() if self._pipe.poll(_PATIENCE_S) else None

    def close(self) -> None:
        if self._child:
            with contextlib.suppress(OSError):  # the task may have collected it
                os.kill(self._child, signal.SIGKILL)
                os.waitpid(self._child, 0)

    def _report_and_wait(self, fits_with_margin: bool) -> None:
        self.fits_with_margin = fits_with_margin
        self._pipe.send(fits_with_margin)
        if not self._receive():
            os._exit(0)

    def _receive(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, OSError):
            return None


def _lowest_cap(ledger: Ledger, refused_cap: int) -> Need:
    """By bisection. It may be well below what would be reserved: under a cap, the allocator gives back its cache."""
    kind = type(ledger.allocator)
    fits(ledger.log, unlimited := kind(None))
    low = max(refused_cap, unlimited.peak_allocated - 1) // _SEGMENT_UNIT
    high = -(-max(unlimited.highest_demand, unlimited.peak_reserved) // _SEGMENT_UNIT)
    for _ in range(_MOST_REPLAYED // max(ledger.count, 1)):
        if high - low <= 1:
            break
        middle = (low + high) // 2
        low, high = (low, middle) if fits(ledger.log, kind(middle * _SEGMENT_UNIT)) else (middle, high)
    return Need(min(low + 1, high) * _SEGMENT_UNIT, high * _SEGMENT_UNIT)
