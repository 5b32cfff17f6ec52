"""The one call that evaluates points, with real forks and no results folder."""

import pytest
from support import point_of, result_of, write

from orchestrator.executors.executor import Offer
from orchestrator.schedule.scheduler import evaluate
from orchestrator.search.prune import PrunedGrid
from orchestrator.search.strategy import Request, Strategy


@pytest.fixture(scope="module")
def sized(tmp_path_factory):
    """Makes points that fit up to a size of 1,000."""
    code = "import torch\ndef task(trial, size: int): torch.empty(size, dtype=torch.uint8)"
    task = write(tmp_path_factory.mktemp("evaluate") / "sized.py", code)
    return lambda size: point_of(f"{task}:task", size=size, memory_limit=1024)


class OneCpu:
    source = "measured"

    def __init__(self, backlog=0):
        self.quarantined, self.ran, self._jobs, self._backlog = set(), [], [], backlog

    def slots(self):
        return 1

    def width(self, job):
        return 1

    def backlog(self):
        return self._backlog

    def devices(self, point):
        return 1

    def offer(self, point):
        return Offer(frozenset())

    def submit(self, job):
        self._jobs.append(job)

    def collect(self, timeout):
        job = self._jobs.pop(0)
        self.ran.append(job.point.value("size"))
        return [(job, result_of(job.point))]


class InTurn(Strategy):
    """A strategy that the scheduler has never heard of."""

    sequential = True

    def __init__(self, points):
        self._points, self._asked, self.told = points, 0, []

    @property
    def done(self):
        return len(self.told) == len(self._points)

    def ask(self):
        if self.done or self._asked > len(self.told):
            return None
        self._asked += 1
        return Request(self._points[self._asked - 1])

    def tell(self, point, result):
        self.told.append((point.value("size"), result.status))


def test_a_list_of_points_gives_results_and_writes_nothing(here, sized):
    points = [sized(100), sized(5000)]
    fits, too_large = map(evaluate(points, OneCpu()).result, points)
    assert (fits.columns.peak_allocated_bytes, too_large.status) == (100, "oom")
    assert list(here.iterdir()) == []


@pytest.mark.parametrize("backlog", [0, 3])
def test_a_point_runs_once_however_many_ask_and_searches_go_first(sized, backlog):
    executor, searches = OneCpu(backlog), [InTurn([sized(3), sized(1), sized(4)]), InTurn([sized(3), sized(4)])]
    evaluate([sized(1), sized(2), sized(3)], executor, searches=searches)
    assert executor.ran[0] == 3 and sorted(executor.ran) == [1, 2, 3, 4]
    assert [[size for size, _ in search.told] for search in searches] == [[3, 1, 4], [3, 4]]


def test_a_grid_is_pruned_by_a_searchs_oom_and_a_search_is_never_told_a_pruned_row(sized):
    executor, search = OneCpu(), InTurn([sized(2000), sized(4000)])
    evaluation = evaluate([sized(3000), sized(10)], executor, searches=[search], grid=PrunedGrid)
    assert (executor.ran, evaluation.result(sized(3000)).status) == ([2000, 4000, 10], "skipped")

    class TwoCpus(OneCpu):
        def slots(self):
            return 2

    executor, search = TwoCpus(), InTurn([sized(2000), sized(5), sized(3000)])
    evaluation = evaluate([sized(10), sized(3000)], executor, searches=[search], grid=PrunedGrid)
    assert search.told[-1] == (3000, "oom") and evaluation.result(sized(3000)).status == "oom"
