"""Asks for each of a list of points."""

from collections import defaultdict, deque
from collections.abc import Sequence

from ..sweep.points import Point
from .strategy import Request, Strategy


class Grid(Strategy):
    def __init__(self, points: Sequence[Point]) -> None:
        # A warm server serves one module and one environment, so their trials go together.
        groups: dict[object, list[Point]] = defaultdict(list)
        for point in points:
            groups[point.task.ref.root, point.task.ref.module, str(point.value("env"))].append(point)
        self._queue = deque(point for group in groups.values() for point in group)

    @property
    def done(self) -> bool:
        return not self._queue

    def ask(self) -> Request | None:
        return Request(self._queue.popleft()) if self._queue else None
