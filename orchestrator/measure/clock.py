"""How a trial's steps and stages are timed."""

import time
from typing import Any


class Clock:
    """The host's clock, which is all that a CPU needs.

    A step is timed with `start` and `since`, which wait for the device. A stage inside a timed step must not wait, or
    it would slow the step, so it is timed with `mark` and `between`.
    """

    is_predicted = False
    """Such a clock has no noise and needs no warm-up. It knows nothing of disks or compilers."""

    def synchronize(self) -> None:
        """Wait for the work that is queued on the device."""

    def start(self) -> Any:
        self.synchronize()
        return time.perf_counter()

    def since(self, start: Any) -> float:
        self.synchronize()
        return float(time.perf_counter() - start)

    def mark(self) -> Any:
        """A point in the device's time."""
        return time.perf_counter()

    def between(self, start: Any, end: Any) -> float:
        """Seconds from one mark to another, once the device has passed both."""
        return float(end - start)
