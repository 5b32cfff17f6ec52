"""The library: the commands as functions."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import polars as pl

from .commands.library_process import LibraryCall, run_in_process
from .errors import InputError, suggest
from .results.folder import table_named_by
from .results.layout import TABLES

SweepLike = str | os.PathLike[str] | Mapping[str, Any] | Callable[..., Any]
Folder = str | os.PathLike[str]
Values = Mapping[str, Any] | None


def run(sweep: SweepLike, overrides: Values = None, *, only: Values = None, **options: Any) -> pl.DataFrame:
    """Run a sweep, and return its trials.

    `sweep` is what `vramsweep run` takes, a task's function, or a dict shaped like a sweep file. `overrides` gives
    names a value, or a list of values to try. `options` are the command's, such as `out`, `device` and `per_gpu`.
    A failed trial is a row; bad input raises InputError.
    """
    return run_in_process(LibraryCall(sweep, overrides, only, options))["trials"]


def predict(sweep: SweepLike, overrides: Values = None, *, only: Values = None, **options: Any) -> pl.DataFrame:
    """As `run`, but each trial's GPU memory and times are worked out with no GPU and no weights."""
    return run_in_process(LibraryCall(sweep, overrides, only, options, predict=True))["trials"]


def fit(
    sweep: SweepLike,
    overrides: Values = None,
    *,
    largest: str | None = None,
    smallest: str | None = None,
    min: int | None = None,
    max: int | None = None,
    step: int | None = None,
    headroom: float | str | None = None,
    predict: bool = False,
    only: Values = None,
    **options: Any,
) -> pl.DataFrame:
    """For each point, find the largest or the smallest value of the named parameter that fits. Returns the answers."""
    search = {"largest": largest, "smallest": smallest, "min": min, "max": max, "step": step, "headroom": headroom}
    return run_in_process(LibraryCall(sweep, overrides, only, options, search, predict))["fits"]


def plan(
    sweep: SweepLike,
    overrides: Values = None,
    *,
    by: Literal["speed", "cost"] = "speed",
    tokens: float | str | None = None,
    price: Mapping[str, float] | None = None,
    headroom: float | str = "5%",
    top: int | None = None,
    measure: int | None = None,
    global_batch: int | None = None,
    max_latency: float | str | None = None,
    max_first_token: float | str | None = None,
    **options: Any,
) -> pl.DataFrame:
    """The fastest or the cheapest settings that fit, best first. `price` is each card's, for one GPU and one hour.

    If nothing fits the frame is empty, and stderr says what is nearest and which single change would do.
    """
    wishes = {"by": by, "tokens": tokens, "price": price, "headroom": headroom, "top": top, "measure": measure}
    wishes |= {"global_batch": global_batch, "max_latency": max_latency, "max_first_token": max_first_token}
    return run_in_process(LibraryCall(sweep, overrides, None, options, predict=True, plan=wishes))["plan"]


def load(folder: Folder | Iterable[Folder], table: str = "trials") -> pl.DataFrame:
    """One table of a results folder, or of a list of them together.

    The tables are trials, stages, series, ranks, allocations, fits and history.
    """
    from .commands.reading import read_folders

    given = list(folder) if isinstance(folder, Iterable) and not isinstance(folder, str) else [folder]
    if not given or not all(isinstance(each, str | os.PathLike) for each in given):
        raise InputError("give a results folder, or a list of them")
    if table not in TABLES:
        is_folder = isinstance(table, str | os.PathLike) and os.path.exists(table)
        fix = "give several folders as a list, load([a, b])" if is_folder else suggest(str(table), TABLES)
        raise InputError(f"there is no table '{table}'; {fix}")
    paths = list(map(Path, given))
    if table == "trials":  # the default gives way to a table's own file
        table = table_named_by(paths[0]) or table
    return read_folders(paths).tables[table]


def report(*folders: Folder, output: Folder | None = None, charts: Literal["png", "svg"] | None = None) -> Path:
    """Write the report of one or more results folders, and return its path.

    `output` is an .html or .md file; by default, report.html in the first folder. `charts` also saves each chart.
    """
    from .commands.report import write_report

    if not folders or not all(isinstance(folder, str | os.PathLike) for folder in folders):
        raise InputError("give one or more results folders, each as an argument of its own")
    if charts not in (None, "png", "svg"):
        raise InputError(f"charts: unknown value '{charts}'; choose png or svg")
    return write_report(list(map(Path, folders)), Path(output) if output else None, charts)[-1]


def compare(
    base: Folder, new: Folder, *, memory_tolerance: float | str = "2%", time_tolerance: float | str | None = None
) -> pl.DataFrame:
    """Compare two results folders, and return a row for each figure of each point.

    The command would fail where a `verdict` is `regression`. Folders with no point in common raise InputError.
    Without a `time_tolerance`, measured times may be 10% slower, and predicted ones are not judged.
    """
    from .commands.compare import compare_folders, read_share
    from .present.findings import frame_of
    from .present.terminal.output import say

    try:
        tolerances = read_share(memory_tolerance), None if time_tolerance is None else read_share(time_tolerance)
    except ValueError as problem:
        raise InputError(f"tolerance: {problem}") from None
    comparison = compare_folders(Path(base), Path(new), *tolerances)
    if not comparison.paired:
        raise InputError(" ".join([f"no point of {base} has the same parameters as one of {new}.", *comparison.notes]))
    for note in comparison.notes:
        say(note)
    return frame_of(comparison.findings)
