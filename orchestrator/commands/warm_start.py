"""Tells each measured search where to start. A wrong or missing start costs probes, and never changes an answer."""

import contextlib
from collections.abc import Callable

from ..errors import InputError, RunError
from ..executors.executor import Executor
from ..executors.local import LocalExecutor
from ..protocol.answers import SearchAnswer
from ..protocol.cards import GpuSpec
from ..results.store import read_search
from ..schedule.scheduler import evaluate
from ..search.largest import LargestSearch
from ..sweep.load import Sweep
from ..sweep.points import Point

# Predicting for longer is no quicker than measuring: a long context of a linear-attention model can take minutes.
_SECONDS, _SECONDS_A_SEARCH = 40.0, 5.0


def warm_start(sweep: Sweep, executor: Executor, searches: list[LargestSearch], warn: Callable[[str], None]) -> None:
    """Start the searches that will run on a GPU at their earlier answer, or else at the predicted one."""
    unknown: dict[int, LargestSearch] = {}
    for search in searches:
        point = search.goal.point
        # A script may do anything, and is run only as often as the user asked for.
        if executor.offer(point).gpu is None or point.task.ref.runs_script:
            continue
        earlier = read_search(sweep.options.out, search.search_id)
        if earlier and earlier.found_the_edge and not sweep.options.rerun:
            _start_at(search, earlier)
        else:
            unknown[search.position] = search

    try:
        answers = _predict(sweep, executor, list(unknown.values())) if unknown else []
    except (InputError, RunError, OSError) as error:
        warn(f"the searches start with no prediction: {error}")
        return
    if late := len(unknown) - len(answers):
        warn(f"predicting took too long, so {late} of the searches start with no prediction")
    for answer in answers:
        if answer.found_the_edge:
            _start_at(unknown[answer.position], answer)
        else:
            reason = str(answer.error).splitlines()[0].partition("; measure it")[0]
            warn(f"a search starts with no prediction: {reason}")


def _start_at(search: LargestSearch, answer: SearchAnswer) -> None:
    search.start_at(answer.largest or search.goal.values[0])


def _predict(sweep: Sweep, measuring: Executor, searches: list[LargestSearch]) -> list[SearchAnswer]:
    """The same searches by prediction, for the GPUs that they will be measured on. Slow ones get no answer."""

    def real_gpu(point: Point) -> GpuSpec:
        gpu = measuring.offer(point).gpu
        assert gpu
        return GpuSpec.like(gpu.name, gpu.total_bytes, gpu.capability)

    answers: list[SearchAnswer] = []
    with contextlib.closing(LocalExecutor(sweep, real_gpu)) as executor:
        predicted = [LargestSearch(search.goal, search.position, executor, answers.append) for search in searches]
        seconds = _SECONDS + _SECONDS_A_SEARCH * len(searches) / executor.slots()
        evaluate([], executor, searches=predicted, seconds=seconds)
    return answers
