"""The search for the largest value of one parameter that fits."""

from typing import Any

from ..protocol.answers import LimitedBy
from ..protocol.results import TrialResult
from .extrapolation import Usage
from .goal_search import GoalSearch
from .probing import Prober


class LargestSearch(GoalSearch):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._prober = Prober(self.values, self.budget)
        self._task_limit: str | None = None  # why the task takes no higher value

    def start_at(self, value: int) -> None:
        """Try this value first, and then its neighbour."""
        self._prober = Prober(self.values, self.budget, hint=value)

    def _is_settled(self) -> bool:
        return self._prober.bracket.closed

    def _choose(self) -> int | None:
        self._prober.budget = self.budget
        return self._prober.choose()

    def _narrow(self, value: int, fitted: TrialResult | None) -> None:
        self._prober.tell(value, _usage(fitted) if fitted else None)

    def _step_over(self, value: int, most: int, reason: str) -> bool:
        largest = self._prober.bracket.largest
        if goes_on := most < value and (largest is None or largest <= most):
            self._prober.bracket.end_at(most)
            self._task_limit = reason
        return goes_on

    def _edge(self) -> tuple[int | None, int | None]:
        return self._prober.bracket.largest, self._prober.bracket.first_oom

    def _limit(self) -> tuple[LimitedBy, str | None]:
        bracket = self._prober.bracket
        if bracket.first_oom is not None:
            return "nothing_fits" if bracket.largest is None else "memory", None
        if self._task_limit:
            return "skipped", self._task_limit
        return "model" if self.goal.ends_at_model_limit else "max", None


def _usage(result: TrialResult) -> Usage:
    columns = result.columns
    peaks = {stage.stage: stage.peak_allocated_bytes for stage in result.stages if stage.peak_allocated_bytes}
    peaks.pop("load", None)
    if (peak := columns.peak_allocated_bytes or 0) > max(peaks.values(), default=0):
        peaks[""] = peak  # outside every stage
    return Usage(peaks, columns.peak_reserved_bytes, columns.weights_bytes or 0)
