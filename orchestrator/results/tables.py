"""Merges parts into the tables that users query."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from ..protocol.answers import RENAMABLE_FIELDS
from ..protocol.cards import NEIGHBOUR_BYTES
from ..protocol.columns import RENAMABLE
from ..units import show_bytes
from . import column_types, layout, outdated, standing

NAMES_KEY = "vramsweep.names"
_LEADING = ("row_id", "trial_id", "sweep", "task")
_FIT_TYPES = {
    **dict.fromkeys(("searched", "limited_by"), "str"),
    **dict.fromkeys(("largest", "first_oom", "probes"), "int"),
    "headroom": "float",
    **dict.fromkeys(("error", "source", "row_id"), "str"),
}
_NOUNS = {"trials": ("trial", "trials"), "fits": ("search", "searches")}
_OF_EVERY_SEARCH = {"search_id", "position", "sweep", "task", "params"}
_MARKS_AT_ANSWER = ("shared", "emulated", "peers_emulated", "stopped_early")
_AT_ANSWER = ("device", "gpu_name", "peak_allocated_bytes", "peak_reserved_bytes", "peak_device_bytes", "step_s")


@dataclass
class Results:
    """The tables of one folder."""

    tables: dict[str, pl.DataFrame]
    params: list[str]  # which columns of `trials` are parameters, and which the tasks' metrics
    metrics: list[str]
    manifest: dict[str, Any] = field(default_factory=dict)
    damaged: dict[Path, str] = field(default_factory=dict)  # what to say after the name of each such file
    step_memory: dict[str, str] = field(default_factory=dict)  # by row_id, a StepMemory as JSON; only parts have it

    @property
    def trials(self) -> pl.DataFrame:
        return self.tables["trials"]

    def params_in(self, row: dict[str, Any]) -> dict[str, Any]:
        """Those that this row of `trials` has a value for."""
        return {name: row[name] for name in self.params if row[name] is not None}

    def own(self, name: str) -> str:
        """What one of vramsweep's columns is called here, where a task may have taken its name."""
        return f"_{name}" if f"_{name}" in self._trial_columns else name

    @cached_property
    def _trial_columns(self) -> frozenset[str]:
        return frozenset(self.trials.columns)  # polars builds its list anew each time, and there may be thousands

    def of_fits(self, name: str) -> str:
        """What one of the renamable columns of `fits` is called here."""
        return f"_{name}" if f"_{name}" in self.tables["fits"].columns else name

    @property
    def answer_columns(self) -> list[str]:
        """Those of `largest` and `smallest` that any search asked for."""
        seeks = set(self.tables["fits"][self.of_fits("seeks")]) or {"largest"}
        return [self.of_fits(name) for name in ("largest", "smallest") if name in seeks]

    def without_outdated(self) -> "Results":
        """What answers, summaries and comparisons go by."""
        outdated = pl.col(self.own("outdated"))
        gone = self.trials.filter(outdated)["row_id"].implode()
        tables = {name: self.tables[name].filter(~pl.col("row_id").is_in(gone)) for name in ("trials", *layout.NESTED)}
        tables["fits"] = self.tables["fits"].filter(outdated.ne_missing(True))
        return replace(self, tables=self.tables | tables)

    def outdated_count(self, tables: Sequence[str] = ("trials", "fits")) -> str | None:
        """Such as "3 trials and 1 search", if any is outdated."""
        counts = {name: self.tables[name][self.own("outdated")].sum() for name in tables}
        return " and ".join(f"{n:,} {_NOUNS[name][n > 1]}" for name, n in counts.items() if n) or None

    def neighbours_note(self) -> str | None:
        """A note if other programs held memory on the card. Nothing shows whether they ran, so no time is marked."""
        held, shared = (pl.col(self.own(name)) for name in ("neighbour_bytes", "shared"))
        beside = self.trials.filter(pl.col("step_s").is_not_null(), held > NEIGHBOUR_BYTES, shared.ne_missing(True))
        if beside.is_empty():
            return None
        return (
            f"Other programs held up to {show_bytes(beside.select(held.max()).item())} of the card during "
            f"{len(beside):,} of the timed trials. If they were computing, those times are too long."
        )


def build(
    rows: pl.DataFrame, searches: list[dict[str, Any]], outdated_list: outdated.OutdatedList | None = None
) -> Results:
    stands = standing.current(rows)
    rows = rows.with_columns(outdated.of_rows(rows, stands, outdated_list or outdated.OutdatedList()))
    values: dict[str, list[Any]] = {}
    params = column_types.spread(map(json.loads, rows["@params"]), len(rows), values)
    metrics = [n for n in column_types.spread(map(json.loads, rows["@metrics"]), len(rows), values) if n not in params]
    declared: dict[str, str] = {}
    for text in rows["@types"].unique(maintain_order=True):
        declared |= json.loads(text)
    theirs = [column_types.column(name, values.pop(name), declared.get(name)) for name in (*params, *metrics)]
    renamed = renamed_columns(params, metrics)
    ours = [renamed.get(name, name) for name in rows.columns if not name.startswith("@")]
    later = [name for name in ours if name not in _LEADING and name != "status"]
    wide = rows.rename(renamed).with_columns(theirs).select(*_LEADING, *params, "status", *metrics, *later)

    kept, trials = rows.filter(stands), wide.filter(stands)
    tables = {
        "trials": trials,
        **{name: _unnest(kept, f"@{name}") for name in layout.NESTED},
        "fits": _fits(searches, wide, metrics, declared).with_columns(
            pl.Series(renamed.get("outdated", "outdated"), outdated.of_searches(searches, rows), pl.Boolean)
        ),
        "history": wide.filter(~stands),
    }
    step_memory = dict(kept.select("row_id", "@step_memory").drop_nulls().iter_rows())
    return Results(tables, params, metrics, step_memory=step_memory)


def renamed_columns(params: list[str], metrics: list[str]) -> dict[str, str]:
    """What each of our columns is called whose name a task has taken."""
    return {name: f"_{name}" for name in RENAMABLE if name in params or name in metrics}


def _unnest(rows: pl.DataFrame, name: str) -> pl.DataFrame:
    return rows.select("row_id", name).filter(pl.col(name).list.len() > 0).explode(name).unnest(name)


def _fits(
    searches: list[dict[str, Any]], rows: pl.DataFrame, metrics: list[str], declared: dict[str, str]
) -> pl.DataFrame:
    values: dict[str, list[Any]] = {}
    column_types.spread((search["params"] for search in searches), len(searches), values)
    columns = [
        column_types.column(name, [search[name] for search in searches], "str")
        for name in ("search_id", "sweep", "task")
    ]
    columns += [column_types.column(name, column, declared.get(name)) for name, column in values.items()]
    columns += [
        column_types.column(name, [search.get(name) for search in searches], kind) for name, kind in _FIT_TYPES.items()
    ]
    for name, kind in RENAMABLE_FIELDS.items():
        title = f"_{name}" if name in values or name in metrics else name
        usual = "largest" if name == "seeks" else None
        columns.append(column_types.column(title, [search.get(name, usual) for search in searches], kind))
    fits = pl.DataFrame(columns)
    taken = set(fits.columns)
    marks = [f"_{name}" if f"_{name}" in rows.columns else name for name in _MARKS_AT_ANSWER]
    figures = [name for name in dict.fromkeys((*_AT_ANSWER, *marks, *metrics)) if name not in taken]
    return fits.join(rows.select("row_id", *figures), on="row_id", how="left", maintain_order="left")


def write(folder: Path, results: Results) -> None:
    names = json.dumps({"params": results.params, "metrics": results.metrics})
    for name, table in results.tables.items():
        buffer = io.BytesIO()
        table.write_parquet(buffer, metadata={layout.FORMAT_KEY: str(layout.FORMAT), NAMES_KEY: names})
        layout.write_atomically(folder / f"{name}.parquet", buffer.getvalue())


def parquet_notes(path: Path) -> dict[str, str] | None:
    """A table's metadata, with its format checked; None if the file is missing or damaged."""
    try:
        notes = {key.decode(): value.decode() for key, value in (pq.read_metadata(path).metadata or {}).items()}
    except (OSError, pa.ArrowException, UnicodeError):
        return None
    layout.check_format(notes.get(layout.FORMAT_KEY), path)
    return notes


def read_searches(folder: Path) -> list[dict[str, Any]]:
    found = (layout.read_json(path) for path in (folder / layout.SEARCHES).glob("*.json"))
    whole = (search for search in found if search and search.keys() >= _OF_EVERY_SEARCH)
    return sorted(whole, key=lambda search: search["position"])
