"""A plan reports a setting as too large only if a trial showed that, and ranks only by modelled times."""

from pathlib import Path

import polars as pl
import pytest
from test_plan_search import Hardware, search

from orchestrator.analysis.plans import Plan, Ranking
from orchestrator.present.terminal.plans import notes_of
from orchestrator.protocol.columns import Columns
from orchestrator.protocol.messages import discard_times
from orchestrator.protocol.results import RankResult, TrialResult, fold
from orchestrator.protocol.status import Status
from orchestrator.sweep.wishes import read_wishes
from orchestrator.units import GIB


def make_unranked_plan(get_result):
    found, _ = search({"card": "rtx-4090"}, get_result)
    assert not found.best
    ranking = Ranking([], pl.DataFrame(), {})
    plan = Plan(read_wishes({}), Path(), "train", found.by_space, ranking, found.shortfall, [])
    return plan, "\n".join(notes_of(plan))


@pytest.mark.parametrize(
    "columns",
    [
        Columns(status=Status.ERROR, error="ValueError"),
        Columns(status=Status.ERROR, error="ValueError", caught_ooms=1),
        Columns(status=Status.OOM, neighbour_oom=True, neighbour_bytes=20 * GIB),
        Columns(status=Status.OK, caught_ooms=1, neighbour_bytes=20 * GIB),
    ],
)
def test_a_failure_beside_oversized_settings_is_inconclusive(columns):
    def get_result(point):
        return TrialResult(columns if point.value("loss") == "chunked" else Columns(status=Status.OOM))

    plan, notes = make_unranked_plan(get_result)
    assert not plan.succeeded and "Inconclusive" in notes and "Nothing fits" not in notes


def test_a_remedy_whose_trial_failed_is_not_reported_as_insufficient():
    def get_result(point):
        failed = point.value("quantization") == "nf4"
        return TrialResult(Columns(status=Status.ERROR, error="ValueError") if failed else Columns(status=Status.OOM))

    plan, notes = make_unranked_plan(get_result)
    assert plan.succeeded and "quantization=nf4 could not be evaluated" in notes and "No single change" not in notes


def test_discarded_times_are_null_and_not_ranked():
    def get_result(point):
        timed = Hardware()(point)
        rank = RankResult(timed.columns, timed.metrics, {stage.stage: stage for stage in timed.stages})
        discard_times(rank.apply, "not modelled")
        result = fold([rank])
        assert (result.columns.step_s, result.metrics["tokens_per_s"], result.stages[0].seconds) == (None,) * 3
        return result

    plan, notes = make_unranked_plan(get_result)
    assert not plan.succeeded and "its time is not modelled" in notes
