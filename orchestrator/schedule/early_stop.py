"""Stops a sweep in which one error hits trial after trial, with no success at all."""

import re

from ..protocol.orders import Slot
from ..protocol.results import TrialResult
from ..protocol.status import FAILED, Status

_FAILURES_TO_STOP = 5


def pattern_of(error: str) -> str:
    """Equal for errors that differ only in their numbers."""
    return re.sub(r"0x[0-9a-f]+|\d+", "0", error)


class EarlyStop:
    def __init__(self) -> None:
        self.reason: str | None = None
        """Why the sweep should stop, once it should."""
        self.any_succeeded = False
        self._pattern = ""
        self._slots: list[Slot | None] = []  # where each trial with that pattern of error ran

    def see(self, result: TrialResult, devices: int) -> None:
        self.any_succeeded |= result.status == Status.OK
        if self.reason or self.any_succeeded or result.status not in FAILED:
            return
        error = str(result.columns.error)
        if (pattern := pattern_of(error)) != self._pattern:
            self._pattern, self._slots = pattern, []
        self._slots.append(result.slot)
        # One bad card fails faster than the good ones succeed, so it takes two to blame the sweep.
        if len(self._slots) >= _FAILURES_TO_STOP and (devices <= 1 or len(set(self._slots)) > 1):
            first_line = error.splitlines()[0]
            self.reason = f"{len(self._slots)} trials in a row failed the same way, and none succeeded: {first_line}"
