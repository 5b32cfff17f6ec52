"""The search for the smallest value that fits, of a parameter that saves memory as it grows, such as `world_size`."""

from typing import Any

from ..protocol.answers import LimitedBy
from ..protocol.results import TrialResult
from .goal_search import GoalSearch


class SmallestSearch(GoalSearch):
    """It doubles the value until one fits, and then bisects. Low values are the likely answers, and cheap to run."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._open = list(self.values)  # those whose verdict is not known, in order
        self._smallest: int | None = None
        self._last_oom: int | None = None
        self._task_limit: str | None = None  # why the task takes no higher value

    def _is_settled(self) -> bool:
        return not self._open

    def _choose(self) -> int:
        if self._smallest is not None:
            return self._open[len(self._open) // 2]
        doubled = 2 * self._last_oom if self._last_oom is not None else self._open[0]
        return next((value for value in self._open if value >= doubled), self._open[-1])

    def _narrow(self, value: int, fitted: TrialResult | None) -> None:
        if fitted:
            self._smallest = value
        else:
            self._last_oom = value
        self._open = [other for other in self._open if (other < value if fitted else other > value)]

    def _step_over(self, value: int, most: int, reason: str) -> bool:
        """A value up to `most` may be skipped too, as 3 ranks are for 8 heads."""
        self._open = [other for other in self._open if other != value and other <= most]
        self._task_limit = f"{reason}; it takes at most {most}"
        return True

    def _edge(self) -> tuple[int | None, int | None]:
        return self._smallest, self._last_oom

    def _limit(self) -> tuple[LimitedBy, str | None]:
        if self._smallest is not None:
            return "min" if self._last_oom is None else "memory", None
        if self._last_oom is None:
            return "skipped", self._task_limit
        if self.values != self.goal.values:
            return "nothing_fits", f"no node has room for more than {self.values[-1]} ranks; add peers=emulated"
        return "nothing_fits", self._task_limit
