"""One run's view of its results folder: the rows that it may reuse, and the rows that it adds."""

import os
import secrets
import subprocess
from collections.abc import Callable, Iterable, Sequence, Set
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from ..executors.executor import Executor
from ..protocol.columns import Columns
from ..protocol.reads import Reads
from ..protocol.results import TrialResult
from ..protocol.status import Status
from ..results.store import Store
from ..search.goal_search import GoalSearch
from ..secret_detection import select_secret_variables
from ..sweep.hidden_values import collect_secrets
from ..sweep.load import Sweep
from ..sweep.points import Point
from . import recording, rows
from .files_now import FilesNow
from .provenance import places_of, program_of
from .rerun import Rerun
from .reuse import Reuse, StoredRow
from .review import Review


class Archive:
    """Making one marks the folder's outdated rows, and tells the searches what their tasks are called there."""

    def __init__(
        self,
        store: Store,
        sweep: Sweep,
        executor: Executor,
        searches: Sequence[GoalSearch],
        warn: Callable[[str], None],
        listed: Iterable[Point] | None = None,
    ) -> None:
        """A row is a probe until a run has its point among the `listed`, which by default are the sweep's."""
        self._listed = {point.trial_id for point in (sweep.points if listed is None else listed)}
        options, outdated_list = sweep.options, store.outdated_list
        self._store, self._secrets = store, sweep.secrets | select_secret_variables(os.environ)
        self._of_the_run = Columns(sweep=sweep.spec.name, source=executor.source, git_commit=_git_commit(sweep.folder))
        self._now = FilesNow()
        self._review = review = Review(store, sweep, self._now)
        self._names = review.names
        self.typed_names = {name: program.task for program, name in self._names.items()}
        """Each task's name in the sweep, by its name in the folder."""
        self._provenance_of_ooms: dict[str | None, str] = {}  # by row id
        self._sequence_at_start = store.sequence
        outdated_list.to_rerun &= set(store.index["row_id"])
        for search in searches:
            search.task_name = self.task_name(search.goal.point)
        search_ids = [search.search_id for search in searches]
        self._rerun = Rerun(store, sweep, executor, set(self._names.values()), search_ids, warn)
        store.save_outdated_list()
        usable = store.index.filter(
            pl.col("row_id").is_in(list(review.unchanged - outdated_list.to_rerun)),
            pl.col("@sequence") > self._rerun.after,
            pl.lit(not options.snapshot),
        )
        self._reuse = Reuse(usable, executor.source, accept_shared=options.per_gpu > 1)

    def task_name(self, point: Point) -> str:
        """As it stands in the folder, which may hold the rows of a namesake."""
        return self._names[program_of(point)]

    def find(self, point: Point, fingerprints: Set[str]) -> StoredRow | None:
        """A row from one of these machines that still stands for the point."""
        row = self._reuse.find(point, self.task_name(point), fingerprints)
        if row and point.trial_id in self._listed:
            self._store.note_probe(row.row_id, False)
        if row and row.status == Status.OOM:
            self._provenance_of_ooms[row.row_id] = row.provenance
        return row

    def stored_for(self, point: Point) -> frozenset[str]:
        """The fingerprints of all machines from which a row would. Call it before the point's trial runs."""
        recording.known_ahead(point, places_of(point, self._store.folder), self._now)
        return frozenset(self._reuse.standing(point, self.task_name(point)))

    def result(self, row_id: str) -> TrialResult:
        """That of a row that `find` gave."""
        return rows.result_of(self._store.earlier(row_id))

    def add(self, point: Point, result: TrialResult) -> None:
        """Give the result the columns that identify it, `row_id` among them, and store it."""
        columns = result.columns
        columns.update(self._of_the_run)
        columns.row_id = f"{point.trial_id}-{secrets.token_hex(4)}"
        columns.trial_id, columns.task = point.trial_id, self.task_name(point)
        columns.emulated = point.value("card") is not None and columns.source == "measured"
        columns.peers_emulated = point.real_ranks < (point.world_size or 1) and columns.source == "measured"
        columns.started_at = columns.started_at or datetime.now(UTC)
        row = rows.to_row(point, result, self._reuse.inputs(point), self._provenance(point, result))
        self._store.note_probe(columns.row_id, point.trial_id not in self._listed)
        self._store.add(row, result.log, result.files)

    def finish(self) -> None:
        """Call it once the trials have ended, unless they were interrupted."""
        self._rerun.finish()
        if self._store.sequence > self._sequence_at_start:
            self._review.again()
        self._store.save_outdated_list()

    def changed_file(self, row_ids: Iterable[str]) -> str | None:
        """One that has outdated any of these rows."""
        return next(filter(None, map(self._review.changed_files.get, row_ids)), None)

    def _provenance(self, point: Point, result: TrialResult) -> str:
        """A pruned point rests on what the trial read that ran out of memory."""
        if (key := self._provenance_of_ooms.get(result.because_of)) is None:
            record = recording.record(point, places_of(point, self._store.folder), result.reads or Reads(), self._now)
            key = self._store.add_provenance(record.to_json(collect_secrets(point.params) | self._secrets))
        if result.status == Status.OOM:
            self._provenance_of_ooms[result.columns.row_id] = key
        return key


def _git_commit(folder: Path) -> str | None:
    try:
        done = subprocess.run(["git", "rev-parse", "HEAD"], cwd=folder, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() if done.returncode == 0 else None
