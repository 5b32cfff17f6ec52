"""How many cards: the search for the smallest value that fits, and what the answers make of ranks."""

import json
import shutil
from types import SimpleNamespace

import folders
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import invoke, point_of, rows, write

import orchestrator
from orchestrator.analysis.answers import answers
from orchestrator.analysis.compare import compare
from orchestrator.analysis.settings import families
from orchestrator.executors.executor import Offer
from orchestrator.protocol.columns import Columns
from orchestrator.protocol.results import TrialResult
from orchestrator.protocol.status import Status
from orchestrator.search.smallest import SmallestSearch
from orchestrator.sweep.expand import Goal

TASK = """
    import torch

    def task(trial, mib: int):
        torch.empty(mib * 2**20 // trial.world_size, dtype=torch.uint8, device=trial.device)
"""


@given(needed=st.integers(1, 80), heads=st.none() | st.integers(1, 64), highest=st.integers(1, 70))
def test_it_finds_the_smallest_value_that_exists_and_fits(needed, heads, highest):
    point = point_of("prefill", model="toy-llama", world_size=1)
    goal = Goal(point, "world_size", range(1, highest + 1), False, 0, seeks="smallest")
    executor = SimpleNamespace(source="predicted", offer=lambda point: Offer(frozenset()))
    found = []
    search = SmallestSearch(goal, 0, executor, found.append)
    while request := search.ask():
        size = request.point.world_size
        status = Status.SKIPPED if heads and heads % size else Status.OK if size >= needed else Status.OOM
        columns = Columns(status=status, peak_allocated_bytes=1)
        search.tell(request.point, TrialResult(columns, at_most={"world_size": heads}))
    possible = [size for size in goal.values if not heads or heads % size == 0]
    assert found[0].smallest == next((size for size in possible if size >= needed), None)
    assert found[0].first_oom == max((size for size in possible if size < needed), default=None)
    assert heads or found[0].probes <= 14


def test_the_command_answers_and_compare_sees_one_more_card(here):
    write("t.py", TASK)
    words = ["fit", "t.py:task", "memory_limit=10MiB", "--smallest", "world_size"]
    found = rows(*words, "mib=5,25,100000", "--out", "real", "--max", "4")
    summary = [(row["smallest"], row["first_oom"], row["limited_by"], row["largest"]) for row in found]
    assert summary == [(1, None, "min", None), (3, 2, "memory", None), (None, 4, "nothing_fits", None)]
    assert "The smallest world_size that fits" in invoke("show", "real").stdout
    assert "The smallest world_size that fits" in orchestrator.report("real", output="r.md").read_text()

    for folder, extra in (("base", ""), ("new", " + 2**18")):
        write("t.py", TASK.replace("trial.world_size", f"trial.world_size{extra}"))
        answer = orchestrator.fit(
            "t.py:task", {"mib": 2000, "memory_limit": "10MiB", "peers": "emulated"}, smallest="world_size", out=folder
        )
        assert answer["smallest"].to_list() == [206 if extra else 200]
    findings = json.loads(invoke("compare", "base", "new", "--format", "json").stdout)
    assert [(f["base"], f["new"], f["verdict"]) for f in findings if f["metric"] == "smallest"] == [
        (200, 206, "regression")
    ]


def trial(size, peers, step_s, **figures):
    emulated = peers == "emulated" and figures.get("source") != "predicted"
    return folders.trial({"world_size": size, "peers": peers}, step_s=step_s, peers_emulated=emulated, **figures)


def test_times_without_communication_are_marked_and_never_ranked_with_real_ones(here):
    trials = [trial(2, "real", 0.5, cap_bytes=2**30), trial(64, "emulated", 0.1, cap_bytes=2**30)]
    results = folders.results_of(trials)
    (family,) = families(results)
    found = {answer.question: answer.headline for answer in answers(family)}
    assert (found["The fastest that fits"], found["The fewest GPUs that fit"]) == ("500 ms a step", "world_size=2")
    shown = invoke("show", folders.folder_of(here / "o", trials)).stdout
    assert "<100 ms" in shown and "<500" not in shown and "leaves out communication" in shown


@pytest.mark.parametrize(("source", "paired"), [("measured", 0), ("predicted", 1)])
def test_emulated_peers_are_compared_with_a_prediction_and_never_with_real_ones(source, paired):
    sides = trial(8, "real", 0.5, source=source), trial(8, "emulated", 0.1)
    assert compare(*(folders.results_of([side]) for side in sides), 0.02, 0.1).paired == paired


def test_the_searches_of_tables_from_before_smallest_still_pair_up(here):
    row = trial(1, "real", 0.5)
    whole = folders.folder_of(here / "whole", [row], [folders.search({}, row, 4)])
    (old := here / "old").mkdir()
    shutil.copy(whole / "trials.parquet", old)
    pl.read_parquet(whole / "fits.parquet").drop("seeks", "smallest").write_parquet(old / "fits.parquet")
    assert orchestrator.compare(old, whole).filter(metric="largest")["verdict"].to_list() == ["same"]
