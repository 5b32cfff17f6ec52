"""Reads the parquet tables back, for a folder that lacks some or all of its parts."""

import json
from pathlib import Path
from typing import Any

import polars as pl

from ..errors import InputError
from ..protocol.answers import RENAMABLE_FIELDS, SearchAnswer
from ..protocol.columns import OWN, with_own_names
from . import layout, parts
from .outdated import OutdatedList
from .tables import NAMES_KEY, Results, build, parquet_notes, renamed_columns

NOT_WHOLE = "it is not a whole parquet file"
_OF_EVERY_TRIAL = ("row_id", "trial_id", "task", "status", "source", "stage")


def read_table(path: Path, columns: list[str] | None = None) -> pl.DataFrame | None:
    """None if the file is missing or damaged."""
    if parquet_notes(path) is None:
        return None
    try:
        return pl.read_parquet(path, columns=columns, glob=False)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        return None


def read_tables(files: dict[str, Path]) -> Results:
    """The tables as they are, with nulls for the columns that were added since they were written.

    `files` gives the file of `trials`, and of any other tables. The rest are empty.
    """
    found = {}
    for name, path in files.items():
        if (table := read_table(path)) is None:
            raise InputError(f"{path} is damaged ({NOT_WHOLE}), and no parts can stand in for it; copy it again")
        found[name] = table
    params, metrics = _names(files["trials"], found["trials"])
    renamed, tables = renamed_columns(params, metrics), build(_frame([]), []).tables
    for name, table in found.items():
        taken = {field: f"_{field}" for field in RENAMABLE_FIELDS if name == "fits" and field in (*params, *metrics)}
        ours = {(renamed | taken).get(column, column): kind for column, kind in tables[name].schema.items()}
        tables[name] = table.with_columns(pl.lit(None, t).alias(c) for c, t in ours.items() if c not in table)
    return Results(tables, params, metrics)


def _names(path: Path, trials: pl.DataFrame) -> tuple[list[str], list[str]]:
    """Which columns are parameters, and which metrics. In a table that another program saved, their places tell."""
    columns = trials.columns
    if lacking := [name for name in _OF_EVERY_TRIAL if name not in columns]:
        raise InputError(f"{path} is not a table of trials: it has no column {lacking[0]}; give a results folder")
    if noted := (parquet_notes(path) or {}).get(NAMES_KEY):
        names = json.loads(noted)
        return names["params"], names["metrics"]
    task, status, stage = map(columns.index, ("task", "status", "stage"))
    return columns[task + 1 : status], columns[status + 1 : stage]


def with_lost_rows(rows: pl.DataFrame, stored: Results) -> pl.DataFrame:
    """The parts' rows, oldest first, together with those that only the tables still have."""
    order = pl.concat([stored.tables[name]["row_id"] for name in ("history", "trials")])
    lost = [
        _as_part_row(row, stored)
        for name in ("history", "trials")
        for row in stored.tables[name].join(rows, on="row_id", how="anti").iter_rows(named=True)
    ]
    # A replaced row is older than the one that replaced it, and a part that the tables lack is newer than both.
    age = pl.col("row_id").replace_strict(order, range(len(order)), default=len(order))
    return pl.concat([rows, _frame(lost)], how="diagonal").sort(age, maintain_order=True)


def _as_part_row(row: dict[str, Any], stored: Results) -> dict[str, Any]:
    def nested(table: str) -> list[dict[str, Any]]:
        return stored.tables[table].filter(row_id=row["row_id"]).drop("row_id").to_dicts()

    ours = with_own_names(row)
    return {name: ours[name] for name in OWN} | {
        "@params": json.dumps({name: row[name] for name in stored.params}),
        "@types": "{}",
        "@metrics": json.dumps({name: row[name] for name in stored.metrics}),
        **{f"@{table}": nested(table) for table in layout.NESTED},
    }


def with_lost_searches(searches: list[dict[str, Any]], stored: Results) -> list[dict[str, Any]]:
    """The searches' answers, and after them those that only the table `fits` still has."""
    known = {search["search_id"] for search in searches}
    lost = [
        {name: row.get(name) for name in SearchAnswer.__dataclass_fields__}
        | {"outdated": row[stored.own("outdated")]}
        | {name: row.get(stored.of_fits(name)) for name in RENAMABLE_FIELDS}
        | {"params": {name: row[name] for name in stored.params if name in row}}
        for row in stored.tables["fits"].iter_rows(named=True)
        if row["search_id"] not in known
    ]
    return [*searches, *lost]


def read_outdated_list(folder: Path) -> OutdatedList:
    """Where its file is lost or damaged, the tables still say which rows are outdated."""
    if layout.read_json(folder / layout.OUTDATED) is not None:
        return OutdatedList.read(folder)
    changed: set[str] = set()
    for path in (folder / "trials.parquet", folder / "history.parquet"):
        for column in ("_outdated", "outdated"):  # the first, if a task has taken the name
            if (table := read_table(path, ["row_id", column])) is not None:
                changed.update(table.filter(column)["row_id"] if table.schema[column] == pl.Boolean else ())
                break
    return OutdatedList(changed)


def files_in(folder: Path) -> dict[str, Path]:
    """The file of each table that the folder has."""
    return {name: path for name in layout.TABLES if (path := folder / f"{name}.parquet").is_file()}


def _frame(rows: list[dict[str, Any]]) -> pl.DataFrame:
    return pl.DataFrame(parts.to_table(rows))
