"""One run of a sweep, from its points to its results. `run`, `predict` and `fit` are all this."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import polars as pl

from ..analysis import gates, roles
from ..executors import local
from ..executors.executor import Executor
from ..executors.ray import connect
from ..present.terminal.progress import Progress
from ..present.terminal.views import print_input_notes
from ..protocol.answers import SearchAnswer
from ..protocol.orders import ZygoteAddress
from ..protocol.status import SETTLED
from ..results.store import open_store
from ..results.tables import Results
from ..schedule.archive import Archive
from ..schedule.evaluation import Evaluation
from ..schedule.scheduler import evaluate
from ..search.goal_search import GoalSearch
from ..search.grid import Grid
from ..search.largest import LargestSearch
from ..search.prune import PrunedGrid, can_prune
from ..search.smallest import SmallestSearch
from ..sweep.document import natural
from ..sweep.load import Sweep
from .warm_start import warm_start

_SEARCHES: dict[str, type[GoalSearch]] = {"largest": LargestSearch, "smallest": SmallestSearch}

OpenExecutor = Callable[[Sweep, Callable[[str], None]], AbstractContextManager[Executor]]


@dataclass
class Run:
    results: Results  # this run's rows only, in the order of the points
    reused: int
    unfinished: int  # points and searches that have no row
    stopped: str | None
    gates: list[gates.Judgement]
    folder: Results  # with other runs' rows too

    @property
    def succeeded(self) -> bool:
        settled = set(self.results.trials["status"]) <= set(SETTLED) and all(gate.passed for gate in self.gates)
        return settled and not self.unfinished and "error" not in self.results.tables["fits"]["limited_by"]


def executor_for(predict: bool, zygote: ZygoteAddress | None = None) -> OpenExecutor:
    return functools.partial(local.open_executor if predict else connect.open_executor, zygote=zygote)


def manifest_of(sweep: Sweep) -> dict[str, Any]:
    spec = sweep.spec
    texts = sweep.redact({"description": spec.description, "summary": spec.summary, "expect": natural(spec.expect)})
    return {"name": spec.name, **texts, "pass_env": spec.pass_env}


def run_sweep(sweep: Sweep, open_executor: OpenExecutor) -> Run:
    """Progress and warnings go to stderr."""
    spec, options = sweep.spec, sweep.options
    answered: list[str] = []

    def keep(answer: SearchAnswer) -> None:
        store.add_search(dataclasses.replace(answer, sweep=spec.name), searches[answer.position].id_with(None))
        answered.append(answer.search_id)
        progress.answered()

    print_input_notes(sweep)
    with Progress(sweep) as progress:
        warn_of_input(sweep, progress.warn)
        with open_executor(sweep, progress.warn) as executor:
            searches = [_SEARCHES[g.seeks](g, position, executor, keep) for position, g in enumerate(sweep.goals)]
            if any(search.budget is None for search in searches) and not options.wait:
                progress.warn("nothing limits a search on a CPU but the host's memory; set memory_limit or card")
            with open_store(options.out, manifest_of(sweep), progress.warn) as store:
                archive = Archive(store, sweep, executor, searches, progress.warn)
                store.note_declared(roles.declared_by(sweep.all_points, archive.task_name))
                warm_start(sweep, executor, [s for s in searches if isinstance(s, LargestSearch)], progress.warn)
                evaluation = evaluate(
                    sweep.points,
                    executor,
                    searches=searches,
                    grid=PrunedGrid if options.prune else Grid,
                    archive=archive,
                    listener=progress,
                    stop_early=not options.keep_going,
                )
                archive.finish()

    manifest = store.results.manifest
    results = Results(
        _own_rows(store.results, sweep, evaluation, answered), store.results.params, store.results.metrics, manifest
    )
    _restore_task_names(results, archive.typed_names)
    _warn_of_outdated(store.results, results, archive, progress.warn)
    judged = [gates.Judgement(**sweep.redact(vars(each))) for each in gates.judge(sweep.gates, results)]
    gates.record(options.out, manifest, judged)
    entries = evaluation.entries
    unfinished = sum(point.trial_id not in entries for point in sweep.points) + len(searches) - len(answered)
    reused = sum(entry.reused for entry in entries.values())
    return Run(results, reused, unfinished, evaluation.stopped, judged, store.results)


def warn_of_input(sweep: Sweep, warn: Callable[[str], None]) -> None:
    for name in sweep.spec.pass_env:
        if name not in sweep.secrets:
            warn(f"pass_env: {name} is not set here, so the trials do not get it")
    if sweep.options.prune and len(sweep.points) > 1 and not can_prune(sweep.points):
        warn("--prune can skip nothing: no size varies. Mark one with Size(), or give it a name such as batch_size")
    for gate in sweep.gates:
        for doubt in gate.doubts:
            warn(doubt)


def _warn_of_outdated(folder: Results, own: Results, archive: Archive, warn: Callable[[str], None]) -> None:
    for results, lead in ((own, "files changed while the sweep ran, so run it again"), (folder, "in the same folder")):
        if count := results.outdated_count():
            path = archive.changed_file(results.trials.filter(results.own("outdated"))["row_id"])
            warn(f"{lead}: {count} marked outdated" + (f"; {path} is not as it was" if path else ""))
            return


def _restore_task_names(results: Results, typed: dict[str, str]) -> None:
    """Among one run's rows there is no namesake, so a task is called what its gates and its summary call it."""
    for table in ("trials", "fits"):
        results.tables[table] = results.tables[table].with_columns(pl.col("task").replace(typed))


def _own_rows(folder: Results, sweep: Sweep, evaluation: Evaluation, answered: list[str]) -> dict[str, pl.DataFrame]:
    """The folder's tables without other runs' rows: first the points in their order, and then the searches' probes."""
    entries = evaluation.entries
    trial_ids = dict.fromkeys([*(point.trial_id for point in sweep.points if point.trial_id in entries), *entries])
    rows = pl.DataFrame({"row_id": [entries[trial_id].row_id for trial_id in trial_ids]}, {"row_id": pl.String})
    tables = {name: rows.join(table, on="row_id", maintain_order="left_right") for name, table in folder.tables.items()}
    return tables | {"fits": folder.tables["fits"].filter(pl.col("search_id").is_in(answered))}
