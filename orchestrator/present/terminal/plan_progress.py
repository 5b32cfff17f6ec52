"""Shows a plan as it runs. How many trials it will take is not known."""

from ...protocol.results import TrialResult
from ...search.plan_space import Space
from ...sweep.load import Sweep
from ...sweep.points import Point
from .progress import Progress


class PlanProgress(Progress):
    def __init__(self, sweep: Sweep, spaces: list[Space], heading: str) -> None:
        super().__init__(sweep)
        self._heading, self._firsts, self._searching = heading, sweep.points, True
        varied = (name for space in spaces for name in (*space.rungs[0], *space.free))
        self._names = list(dict.fromkeys([*self._names, *varied]))

    def begin(self, to_run: int, reused: int, searches: int) -> None:
        self._console.print(self._heading)
        self._bar.update(self._task, total=None)
        if self._animated:
            self._bar.start()

    def finished(self, point: Point, result: TrialResult) -> None:
        """A remedy changes what the search did not, and its line must show that."""
        usual = self._names
        changed = [name for name in point.given if all(point.value(name) != p.value(name) for p in self._firsts)]
        self._names = list(dict.fromkeys([*usual, *changed]))
        super().finished(point, result)
        self._names = usual
