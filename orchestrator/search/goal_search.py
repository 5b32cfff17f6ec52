"""What the searches for the largest and the smallest value that fits have in common."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from .. import digests
from ..errors import InputError
from ..executors.executor import Executor
from ..protocol.answers import LimitedBy, SearchAnswer
from ..protocol.cards import OUTSIDE_BYTES, nccl_bytes
from ..protocol.results import TrialResult
from ..protocol.status import Status
from ..protocol.task import WORLD_SIZE
from ..sweep.expand import Goal
from ..sweep.files import plain
from ..sweep.points import Point
from .strategy import Request, Strategy

OnAnswer = Callable[[SearchAnswer], None]


class GoalSearch(Strategy):
    sequential = True

    def __init__(self, goal: Goal, position: int, executor: Executor, on_answer: OnAnswer) -> None:
        """`position` is the goal's among those of its sweep."""
        self.goal, self.position, self.values = goal, position, goal.values
        self.task_name = goal.point.task.ref.name
        """As it stands in the results folder."""
        self._source, self._on_answer = executor.source, on_answer
        offer = executor.offer(widest := goal.point)
        self._gpu_name = offer.gpu.name if offer.gpu else None
        if goal.counts_ranks:
            if offer.most_ranks and goal.point.peers == "real":
                self.values = range(goal.values.start, min(goal.values.stop, offer.most_ranks + 1), goal.values.step)
            widest = goal.point.changed(**{WORLD_SIZE: self.values[-1]})
        self._params = {name: value for name, value in widest.params.items() if name != goal.name}
        self._nccl_bytes = nccl_bytes(widest.world_size)
        capacity = offer.capacity and offer.capacity - self._nccl_bytes
        self.budget = min((size for size in (widest.cap, capacity) if size is not None), default=None)
        self._changes: dict[str, Any] = {}
        if goal.headroom:  # as a lower cap, so that the answer still has a real OOM one step beyond it
            if self.budget is None:
                raise InputError("headroom: there is no GPU to take a share of; set memory_limit or card")
            self.budget = self._changes["memory_limit"] = int(self.budget * (1 - goal.headroom))
        self._probe_rows: list[str | None] = []
        self._waiting = False
        self._best_row: str | None = None
        self._failure: tuple[LimitedBy, str] | None = None  # what ended the search early, and the reason
        self._task_limit: str | None = None  # why the task takes no higher value

    @property
    def search_id(self) -> str:
        """The same question on the same kind of device replaces its earlier answer."""
        return self.id_with(self.goal.bounds)

    def id_with(self, bounds: str | None) -> str:
        goal = self.goal
        given = {name: value for name, value in goal.point.identity.items() if name != goal.name}
        question = [self.task_name, given, goal.name, goal.headroom, self._source, self._gpu_name]
        question += [goal.seeks] if goal.seeks == "smallest" else []
        return digests.of_value([*question, bounds] if bounds else question)

    @property
    def done(self) -> bool:
        return self._failure is not None or self._is_settled()

    def ask(self) -> Request | None:
        if self._waiting or self.done:
            return None
        self._waiting = True
        return Request(self.goal.point.changed(**{self.goal.name: self._choose()}, **self._changes))

    def tell(self, point: Point, result: TrialResult) -> None:
        value, columns = point.value(self.goal.name), result.columns
        self._waiting = False
        self._probe_rows.append(columns.row_id)
        if self._source == "measured" and columns.gpu_name:  # under --wait, the first probe tells what joined
            self._gpu_name = self._gpu_name or columns.gpu_name
            if not self.budget and columns.gpu_total_bytes:
                self.budget = columns.gpu_total_bytes - OUTSIDE_BYTES - self._nccl_bytes
        if result.status == Status.OK and columns.caught_ooms:  # what it went on with was another, smaller job
            self._narrow(value, None)
        elif result.status == Status.OK and columns.peak_allocated_bytes is None:
            self._failure = ("error", f"at {value}: its memory was not seen: {columns.warnings}")
        elif result.status == Status.OK:
            self._narrow(value, result)
            self._best_row = columns.row_id
        elif columns.neighbour_oom:
            reason = "ran out while other processes held memory on the card; free it, or set memory_limit"
            self._failure = ("error", f"at {value}: {reason}")
        elif result.status == Status.OOM:
            self._narrow(value, None)
        else:
            reason, skipped = f"at {value}: {result.status}: {columns.error}", result.status == Status.SKIPPED
            most = result.at_most.get(self.goal.name)
            if not (skipped and most is not None and self._step_over(value, most, reason)):
                self._failure = ("skipped" if skipped and self._edge()[0] is None else "error", reason)
        if self.done:
            self._on_answer(self._answer())

    @abstractmethod
    def _is_settled(self) -> bool: ...

    @abstractmethod
    def _choose(self) -> int | None: ...

    @abstractmethod
    def _narrow(self, value: int, fitted: TrialResult | None) -> None:
        """`fitted` is None if the probe ran out of memory."""

    @abstractmethod
    def _step_over(self, value: int, most: int, reason: str) -> bool:
        """The task has skipped this value, and takes none above `most`. Returns whether the search can go on."""

    @abstractmethod
    def _edge(self) -> tuple[int | None, int | None]:
        """The best value that fitted, and the nearest that did not."""

    @abstractmethod
    def _limit(self) -> tuple[LimitedBy, str | None]:
        """What kept the answer from being better, with a reason where that is not memory or a bound."""

    def _answer(self) -> SearchAnswer:
        goal, (best, first_oom) = self.goal, self._edge()
        limited_by, error = self._failure or self._limit()
        return SearchAnswer(
            search_id=self.search_id,
            position=self.position,
            task=self.task_name,
            params=plain(self._params),
            searched=goal.name,
            seeks=goal.seeks,
            largest=best if goal.seeks == "largest" else None,
            smallest=best if goal.seeks == "smallest" else None,
            first_oom=first_oom,
            limited_by=limited_by,
            probes=len(self._probe_rows),
            headroom=goal.headroom,
            error=error,
            source=self._source,
            row_id=self._best_row,
            bounds=goal.bounds,
            probe_rows=list(filter(None, self._probe_rows)),
        )
