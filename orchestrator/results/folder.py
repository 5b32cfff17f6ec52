"""Reads a results folder, or a table of trials that was saved under a name of its own."""

import os
from pathlib import Path

import polars as pl

from ..errors import InputError
from ..protocol.task import WORLD_SIZE
from . import layout, parts, stored_tables
from .tables import Results, build, read_searches

_KEYS = {"trials": "row_id", "history": "row_id", "fits": "search_id"}


def table_named_by(path: str | Path) -> str | None:
    """The table whose file this is, if it is one of a folder's own."""
    path = Path(os.path.expanduser(path))
    return path.stem if path.suffix == ".parquet" and path.stem in layout.TABLES and path.is_file() else None


def read_folder(folder: str | Path) -> Results:
    """The tables as they stand now, also while the sweep runs or after it was killed. Nothing is written."""
    folder = Path(os.path.expanduser(folder))
    if table_named_by(folder):
        folder = folder.parent
    elif folder.suffix == ".parquet" and folder.is_file():
        results = stored_tables.read_tables({"trials": folder})
        results.damaged[folder] = "holds only trials, so the other tables are empty"
        return results
    manifest, files = layout.read_json(folder / layout.MANIFEST), stored_tables.files_in(folder)
    # Before the parts, or a sweep that ends meanwhile would seem to have lost some.
    keys = {name: stored_tables.read_table(path, [_KEYS.get(name, "row_id")]) for name, path in files.items()}
    rows, damaged = parts.read_all(folder / layout.PARTS)
    if rows.is_empty() and files:
        results = _from_tables(folder, files)
    elif manifest is not None or damaged or not rows.is_empty():
        results = _from_parts(folder, rows, files, keys)
    else:
        inside = sorted(path.parent for path in folder.glob(f"*/{layout.MANIFEST}"))
        fix = f"did you mean {inside[0]}?" if inside else "give the folder that `run` printed"
        raise InputError(f"{folder}: holds no results; {fix}")
    results.manifest = manifest or {}
    for path, why in damaged.items():
        results.damaged[path] = f"is damaged ({why}); running the sweep again replaces what it held"
    if manifest is None and (folder / layout.MANIFEST).exists():
        results.damaged[folder / layout.MANIFEST] = "is damaged, so the sweep's gates and summary are left out"
    return results


def _from_tables(folder: Path, files: dict[str, Path]) -> Results:
    if "trials" not in files:
        raise InputError(f"{folder}: has neither parts nor trials.parquet; copy the whole folder")
    results = stored_tables.read_tables(files)
    # Old folders have neither of these.
    optional = ("allocations",) if WORLD_SIZE in results.params else ("allocations", "ranks")
    needed = [name for name in layout.TABLES if name not in optional]
    if lacking := [name for name in needed if name not in files]:
        results.damaged[folder] = f"has no parts, and no file for these tables, which are empty: {', '.join(lacking)}"
    return results


def _from_parts(
    folder: Path, rows: pl.DataFrame, files: dict[str, Path], keys: dict[str, pl.DataFrame | None]
) -> Results:
    """`keys` has the ids in each table's file, or None if that is damaged."""
    searches = read_searches(folder)
    damaged = dict.fromkeys(
        (files[name] for name, ids in keys.items() if ids is None),
        f"is damaged ({stored_tables.NOT_WHOLE}), so the parts were read; running the sweep again rebuilds it",
    )
    if len(searches) < len(list((folder / layout.SEARCHES).glob("*.json"))):
        damaged[folder / layout.SEARCHES] = "has a damaged file; running the sweep again replaces its answer"
    known = {*rows["row_id"], *(search["search_id"] for search in searches)}
    lost = sum(key not in known for name in _KEYS if (ids := keys.get(name)) is not None for key in ids.to_series())
    if lost and keys.get("trials") is not None:
        stored = stored_tables.read_tables({name: path for name, path in files.items() if keys[name] is not None})
        rows, searches = stored_tables.with_lost_rows(rows, stored), stored_tables.with_lost_searches(searches, stored)
        damaged[folder] = f"has lost the parts or searches of {lost:,} rows, which were read from its parquet files"
    elif lost:
        damaged[folder] = f"has lost the parts or searches of {lost:,} rows or more, which are left out"
    results = build(rows, searches, stored_tables.read_outdated_list(folder))
    results.damaged = damaged
    return results
