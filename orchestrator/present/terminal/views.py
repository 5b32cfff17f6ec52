"""The tables that people read: which columns, and what is said beneath."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import starmap
from pathlib import Path
from typing import Any

import polars as pl

from ...analysis import display
from ...analysis.answers import checked_families, with_measurements
from ...analysis.caveats import Footnotes
from ...analysis.display import HEADERS, MARKS, OUTDATED, SHORT_ID, SPEEDS, show_value
from ...analysis.gates import Judgement
from ...analysis.searches import doubts_on_searches, headroom_note
from ...analysis.verification_notes import PredictedStack, get_verification_notes
from ...errors import in_short
from ...protocol.cards import is_really
from ...protocol.status import Status
from ...protocol.task import FOR_TORCH
from ...results import query
from ...results.tables import Results
from ...sweep.load import Sweep
from ...units import is_timed
from . import folding, output
from .answers import print_footnotes

_MOST_NOTES = 10
_NOTE_CHARACTERS = 500
_SEE = "_see"  # a column of footnotes; no stored column can have this name


def print_trials(
    results: Results, style: str, folder: Path, picked: Sequence[str] = (), asked: Sequence[str] = ()
) -> None:
    """`picked` replaces the usual columns. `asked` adds to them: what the rows were sorted or filtered by."""
    trials = results.trials
    if style != "table":
        output.print_frame(trials, style)
        return print_stopped(results, trials, style)
    keys = display.varying(trials, ["task", *results.params, "gpu_name", "device", "source"])
    if picked:
        marks = _print_fitted(results, trials, list(picked), [], always=picked, headers={})
    else:
        _print_constants(trials, ["task", *results.params], keys)
        speeds = [name for name in SPEEDS if name in results.metrics]
        asked = [name for name in asked if name in trials.columns and name not in ("task", *results.params)]
        names = list(dict.fromkeys(["trial_id", *keys, "status", "peak_allocated_bytes", "step_s", *asked]))
        extras = [*speeds, "peak_reserved_bytes", results.own("needed_bytes"), *results.metrics, "weights_bytes"]
        marks = _print_fitted(results, trials, names, extras, always=(*keys, "status"))
    _print_marks(marks)
    _print_notes(results)
    print_stopped(results, trials, style)
    if not set(trials["status"]) <= {Status.OK, Status.SKIPPED} or len(trials) == 1:
        output.say(f"More on one trial: vramsweep show {folder} TRIAL", "dim")
    return None


def print_fits(results: Results, style: str, folder: Results | None = None) -> None:
    """`folder` has earlier runs' rows, whose measurements a predicted answer is held against."""
    fits = results.tables["fits"]
    at_largest = results.trials.filter(pl.col("row_id").is_in(fits["row_id"].drop_nulls().to_list()))
    if style != "table":
        output.print_frame(fits, style)
        return print_stopped(results, at_largest, style)
    keys = display.varying(
        fits, ["task", *results.params, "searched", "headroom", results.of_fits("bounds"), "gpu_name", "source"]
    )
    _print_constants(fits, ["task", *results.params], keys)
    if "searched" not in keys and len(fits):
        output.console().print(f"The {display.sought(results)} {fits['searched'][0]} that fits:")
    answer = [*results.answer_columns, "first_oom", "limited_by"]
    extras = [
        "peak_allocated_bytes",
        *(n for n in SPEEDS if n in fits.columns),
        "probes",
        "peak_reserved_bytes",
        "step_s",
    ]
    flags = [name for name in map(results.own, MARKS) if name in results.trials.columns]
    flagged = results.trials.select("row_id", *(n for n in flags if n not in fits.columns))
    fits = fits.join(flagged, on="row_id", how="left", maintain_order="left")
    checked = checked_families(with_measurements(results, folder) if folder else results)
    doubts, notes = {k: v for family in checked for k, v in doubts_on_searches(family).items()}, Footnotes()
    numbers = [notes.marks(doubts.get(row_id, [])) or None for row_id in fits["row_id"]]
    fits = fits.with_columns(pl.Series(_SEE, numbers, pl.String))
    names = [*keys, *answer, _SEE]
    _print_marks(_print_fitted(results, fits, names, extras, (*keys, *answer), HEADERS | {_SEE: "see"}))
    if note := headroom_note(fits):
        output.console().print(note)
    if "predicted" in fits["source"] and "source" not in keys:
        output.console().print("Predicted, not measured.")
    for row in fits.filter(pl.col("error").is_not_null()).head(_MOST_NOTES).iter_rows(named=True):
        where = display.settings({name: row[name] for name in keys})
        output.console().print(output.printable(f"{where} {row['error'].splitlines()[0]}".strip()))
    if results.trials.filter(pl.col("status") == Status.OK.value)[results.own("caught_ooms")].sum():
        note = "Where the task ran out of memory, caught the error and went on, the value was taken not to fit."
        output.console().print(note, soft_wrap=False)
    print_footnotes(notes)
    return None


def print_left_out(results: Results, folder: Path) -> None:
    if count := results.outdated_count():
        listing = f"vramsweep show {folder} --where {results.own('outdated')}=true"
        text = f"Left out as outdated: {count}. {OUTDATED} To list the trials: {listing}"
        output.console().print(output.printable(text), soft_wrap=False)


def warn_of_outdated(results: Results, tables: Sequence[str] = ("trials", "fits")) -> None:
    """For output that keeps them."""
    if count := results.outdated_count(tables):
        output.warn(f"outdated, and marked so in the column {results.own('outdated')}: {count}. {OUTDATED}")


def print_summary(results: Results) -> None:
    if sql := results.manifest.get("summary"):
        frame, note = query.summary(results.tables, sql)
        output.console().print()
        output.print_frame(_without_constants(frame, results), "table")
        if note:
            output.console().print(output.printable(note), soft_wrap=False)
        print_predicted(results, frame, stderr=False)


def print_predicted(results: Results, answer: pl.DataFrame, stderr: bool) -> None:
    """For an answer to SQL, in which nothing tells which rows a figure came from."""
    timed = results.trials.filter(pl.col("step_s").is_not_null())["source"]
    if "predicted" in timed and any(map(is_timed, answer.columns)):
        mixed = "Some rows' times are predicted, and others measured; the column `source` tells them apart."
        output.console(stderr).print(mixed if "measured" in timed else "The times are predicted.", soft_wrap=False)


def print_gates(judgements: list[Judgement], stderr: bool = False) -> None:
    if not judgements:
        return
    out = output.console(stderr)
    out.print()
    cells = [
        [str(number), "pass" if j.passed else "FAIL", j.gate, j.where or "-", f"{j.rows:,}", j.seen]
        for number, j in enumerate(judgements, 1)
    ]
    headers = ["#", "verdict", "gate", "where", "rows", "seen"]
    output.print_table(headers, cells, [True, False, False, False, True, False], len(cells), stderr=stderr)
    for number, judgement in enumerate(judgements, 1):
        if judgement.note:
            out.print(output.printable(f"Gate {number}: {judgement.note}"), soft_wrap=False)
    failed = sum(not judgement.passed for judgement in judgements)
    out.print(f"{failed} of {len(cells)} gates failed." if failed else "Every gate holds.")


def print_input_notes(sweep: Sweep) -> None:
    for note in sweep.notes:
        output.say(f"note: {note}")


def print_points(sweep: Sweep, style: str) -> None:
    """A search is listed with its searched parameter empty."""
    print_input_notes(sweep)
    listed = [*((point, {}) for point in sweep.points), *((goal.point, {goal.name: None}) for goal in sweep.goals)]
    rows = (
        {"trial_id": None if blank else p.trial_id, "task": p.task.ref.name} | p.params | blank for p, blank in listed
    )
    tasks = dict.fromkeys(point.task for point, _ in listed)
    given = dict.fromkeys(name for point, _ in listed for name in (*point.given, *point.derived))
    names = list(dict.fromkeys(["trial_id", "task", *(name for task in tasks for name in task.params), *given]))
    if style != "table":
        output.print_data(names, rows, style)
    else:
        first = [row for row, _ in zip(rows, range(output.MOST_ROWS), strict=False)]
        frame = pl.DataFrame(
            {name: [None if row.get(name) is None else show_value(name, row[name]) for row in first] for name in names},
            dict.fromkeys(names, pl.String),
        )
        keys = display.varying(frame, names[1:])
        shared = {n: row[n] for n in names[1:] if n not in keys for row in first if row.get(n) is not None}
        output.console().print(output.printable(display.settings(shared)), soft_wrap=False)
        cells = [
            [(row[0] or "search")[:SHORT_ID], *(cell or "-" for cell in row[1:])]
            for row in frame.select("trial_id", *keys).iter_rows()
        ]
        output.print_table(["trial", *keys], cells, [False] * (len(keys) + 1), len(listed))
    searches = f" and {len(sweep.goals):,} searches" if sweep.goals else ""
    output.say(f"{len(sweep.points):,} points{searches}; nothing was run")


def tally(statuses: list[str]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in Counter(statuses).most_common()) or "no trials"


def _print_constants(frame: pl.DataFrame, names: list[str], keys: list[str]) -> None:
    """One line of what every row shares, without the settings that are off."""
    if shown := display.constants(frame, names, keys):
        output.console().print(output.printable(display.settings(shown)), style="dim", soft_wrap=False)


def _without_constants(frame: pl.DataFrame, results: Results) -> pl.DataFrame:
    """If the frame is too wide for the screen, prints the parameters that all its rows share and leaves them out."""
    cells = [list(map(show_value, frame.columns, row)) for row in frame.head(output.MOST_ROWS).iter_rows()]
    if output.table_width(frame.columns, cells, folded=False) <= output.console().width:
        return frame
    names = [name for name in frame.columns if name in results.params]
    keys = display.varying(frame, names)
    _print_constants(frame, names, keys)
    return frame.drop(name for name in names if name not in keys) if keys or len(names) < frame.width else frame


def _print_fitted(
    results: Results,
    frame: pl.DataFrame,
    names: list[str],
    extras: list[str],
    always: Sequence[str],
    headers: dict[str, str] = HEADERS,
) -> set[str]:
    """Print `names`, and as many of `extras` as the screen has room for. Returns the marks that were used."""
    rows, params = frame.head(output.MOST_ROWS).to_dicts(), set(results.params)

    def marks(row: dict[str, Any], name: str) -> str:
        if row[name] is None or name in params:
            return ""
        return display.marks_on(name, lambda flag: row.get(results.own(flag)))

    def cell(row: dict[str, Any], name: str) -> str:
        text = row[name][:SHORT_ID] if name == "trial_id" else show_value(name, row[name])
        return text + marks(row, name) if name == "status" else marks(row, name) + text

    schema, metrics, room = frame.schema, set(results.metrics), output.console().width
    filled = {column.name for column in frame if column.null_count() < len(column)}

    def title(name: str) -> str:
        return name if headers.get(name) in schema else headers.get(name, name)

    @cache
    def width(name: str, folded: bool) -> int:
        return output.table_width([title(name)], [[cell(row, name)] for row in rows], folded)

    names = [name for name in names if name in always or name in filled]
    for name in (name for name in extras if name not in names and name in filled):
        if folding.span([width(shown, name in metrics) for shown in (*names, name)]) <= room:
            beside = name == "peak_reserved_bytes" and "peak_allocated_bytes" in names
            names.insert(names.index("peak_allocated_bytes") + 1 if beside else len(names), name)
    cells = [[cell(row, name) for name in names] for row in rows]
    numeric = [schema[name].is_numeric() for name in names]
    output.print_table(list(map(title, names)), cells, numeric, len(frame), keyed=names[0] == "trial_id")
    return {mark for row in rows for name in names for mark in marks(row, name)}


def _print_marks(used: set[str]) -> None:
    for mark, meaning in MARKS.values():
        if mark in used:
            output.console().print(f"{mark} {meaning}")


def print_stopped(results: Results, trials: pl.DataFrame, style: str) -> None:
    """Beside JSON and CSV it goes to stderr."""
    if note := display.stopped_note(trials, results.own("stopped_early")):
        output.console(stderr=style != "table").print(note, soft_wrap=False)


def _print_notes(results: Results) -> None:
    """Each distinct error and warning once, with a trial that has it."""
    trials, notes = results.trials, []
    explained = trials.filter(pl.col("status") != Status.OOM.value).select("trial_id", "status", text="error")
    warned = trials.select("trial_id", status=pl.lit("warning"), text=results.own("warnings"))
    for (status, text), group in (
        pl.concat([explained, warned]).drop_nulls().group_by("status", "text", maintain_order=True)
    ):
        more = f" and {len(group) - 1:,} more" if len(group) > 1 else ""
        notes.append(f"{status} ({group['trial_id'][0][:SHORT_ID]}{more}): {in_short(str(text), _NOTE_CHARACTERS)}")
    if note := results.neighbours_note():
        notes.append(note)
    capped = trials.filter(results.own("emulated"))
    if len(capped) and not all(starmap(is_really, capped.select("card", "gpu_name", "gpu_total_bytes").iter_rows())):
        notes.append("The card was emulated: its capacity applies, but speed and kernels are this device's.")
    if trials[results.own("peers_emulated")].any():
        notes.append("The other ranks were emulated: the memory is rank 0's, and times leave out communication.")
    for note in (*notes[:_MOST_NOTES], *_get_prediction_notes(results)):
        output.console().print(output.printable(note), soft_wrap=False)


def _get_prediction_notes(results: Results) -> list[str]:
    predicted = results.trials.filter(pl.col("source") == "predicted")
    if predicted.is_empty():
        return []
    names = ("card", FOR_TORCH, "torch_version", results.own("verification"))
    stacks = predicted.select(name if name in predicted.columns else pl.lit(None).alias(name) for name in names)
    return ["Predicted, not measured.", *get_verification_notes(starmap(PredictedStack, stacks.iter_rows()))]
