"""A strategy that is written as a generator: it yields a point, and is sent the result."""

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable
from typing import Any

from ..protocol.results import TrialResult
from ..sweep.points import Point
from .strategy import Request, Strategy

type Steps[T] = Generator[Any, Any, T]
_Resume = Callable[[Any], None]


def together[T](branches: Iterable[Steps[T]]) -> Steps[list[T]]:
    """Run them side by side, and return what each returned."""
    listed = list(branches)
    return (yield listed) if listed else []


class Procedure(Strategy):
    sequential = True

    def __init__(self, steps: Steps[Any]) -> None:
        self._done = False
        self._unasked: deque[Point] = deque()
        self._waiting: dict[str, list[_Resume]] = defaultdict(list)  # by trial_id
        self._advance(steps, None, self._finish)

    @property
    def done(self) -> bool:
        return self._done

    def ask(self) -> Request | None:
        return Request(self._unasked.popleft()) if self._unasked else None

    def tell(self, point: Point, result: TrialResult) -> None:
        for resume in self._waiting.pop(point.trial_id, ()):
            resume(result)

    def _finish(self, _: Any) -> None:
        self._done = True

    def _advance(self, steps: Steps[Any], sent: Any, on_return: _Resume) -> None:
        try:
            wanted = steps.send(sent)
        except StopIteration as end:
            on_return(end.value)
            return

        def resume(value: Any) -> None:
            self._advance(steps, value, on_return)

        if isinstance(wanted, Point):
            if wanted.trial_id not in self._waiting:
                self._unasked.append(wanted)
            self._waiting[wanted.trial_id].append(resume)
        else:
            self._fork(wanted, resume)

    def _fork(self, branches: list[Steps[Any]], resume: _Resume) -> None:
        returned: dict[int, Any] = {}

        def joiner(number: int) -> _Resume:
            def join(value: Any) -> None:
                returned[number] = value
                if len(returned) == len(branches):
                    resume([returned[each] for each in range(len(branches))])

            return join

        for number, branch in enumerate(branches):
            self._advance(branch, None, joiner(number))
