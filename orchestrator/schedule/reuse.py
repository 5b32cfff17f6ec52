"""When a stored row may stand for a point, so that the trial need not run again."""

import os
from collections import defaultdict
from collections.abc import Set
from functools import cache
from pathlib import Path
from typing import NamedTuple

import polars as pl

from .. import code_version, digests
from ..params import Source
from ..protocol.columns import ResultSource
from ..protocol.status import Status
from ..sweep import files
from ..sweep.hidden_values import collect_secrets, digest_secret
from ..sweep.points import Point


class StoredRow(NamedTuple):
    row_id: str
    status: Status
    provenance: str


class Reuse:
    def __init__(self, index: pl.DataFrame, source: ResultSource, accept_shared: bool) -> None:
        """`index` holds only rows whose files are unchanged."""
        usable = index.filter(
            pl.col("source") == source,
            pl.col("@reusable"),
            pl.col("shared").not_().fill_null(True) | accept_shared,
        )
        self._rows: dict[str, list[tuple[str, ...]]] = defaultdict(list)
        wanted = ("trial_id", "row_id", "status", "@provenance", "task", "@inputs", "@machine")
        for trial_id, *row in usable.select(wanted).iter_rows():
            self._rows[trial_id].append(tuple(row))
        # Each file is read once a run. If it changes in mid-sweep, all rows keep its old digest, and all run again.
        self._file_mark = cache(_file_mark)

    def inputs(self, point: Point) -> str:
        """A digest of all that the driver knows to bear on the trial's figures."""
        params = point.params
        marks = [
            value.checkpoint.fingerprint
            if isinstance(value, files.ModelValue)
            else self._file_mark(str(getattr(value, "path", value)), point.task.param(name).has(Source))
            for name, value in params.items()
            if isinstance(value, str)
        ]
        marks += map(digest_secret, collect_secrets(params).values())
        if point.task.ref.runs_script:  # a digest equates 1.0 with 1, but a script receives their text
            marks += (str(value) for _, value in sorted(params.items()) if isinstance(value, float))
            marks += (f"{name}={each.text}" for name, each in sorted((point.script_arguments or {}).items()))
        return digests.of_value([params, [mark for mark in marks if mark], code_version.digest(predicted=False)])

    def standing(self, point: Point, task_name: str) -> dict[str, StoredRow]:
        """Each row that would stand, by the fingerprint of the machine that it is from."""
        current = self.inputs(point)  # even with no rows: files are looked at before a trial reads them, never after
        return {
            machine: StoredRow(row_id, Status(status), provenance)
            for row_id, status, provenance, task, inputs, machine in self._rows.get(point.trial_id, ())
            if (task, inputs) == (task_name, current)
        }

    def find(self, point: Point, task_name: str, fingerprints: Set[str]) -> StoredRow | None:
        if point.trial_id not in self._rows:  # spares a new sweep a digest of every point before its first trial
            return None
        return next((row for machine, row in self.standing(point, task_name).items() if machine in fingerprints), None)


def _file_mark(text: str, is_source: bool) -> str | None:
    """The fingerprint of a script, a model or a weights file. Other paths get none: the task may write to them."""
    is_model = bool(text) and os.path.isfile(os.path.join(text, "config.json"))
    is_weights = text.endswith(files.WEIGHT_SUFFIXES) and os.path.isfile(text)
    return files.fingerprint(Path(text)) if is_source or is_model or is_weights else None
