"""Judges a run's rows against the sweep's gates. A gate passes only on evidence: no row, or a null, fails it."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import polars as pl
from filelock import FileLock, Timeout

from ..errors import suggest
from ..protocol.cards import NEIGHBOUR_BYTES
from ..protocol.status import Status
from ..results import layout
from ..results.tables import Results
from ..sweep.expect import Gate
from . import matching
from .display import SHORT_ID, as_word, is_timed, settings, show_value, varying

_ROUNDING = 1e-12  # 0.3 is within 0.1 of 0.4, although not in floats


@dataclass
class Judgement:
    """One gate's outcome, in words."""

    passed: bool
    gate: str
    where: str
    rows: int
    seen: str
    note: str | None = None  # why it failed, or what to bear in mind


def judge(gates: Sequence[Gate], results: Results) -> list[Judgement]:
    return [_judge(gate, results) for gate in gates if not gate.optional or _applies(gate, results)]


def _applies(gate: Gate, results: Results) -> bool:
    rows = _rows_for(gate, results)
    for name, values in gate.where.items():
        if rows.is_empty() or not matching.has_column(rows, name):
            return False
        rows = rows.filter(matching.is_one_of(rows, name, values))
    return not rows.is_empty()


def record(folder: Path, manifest: dict[str, Any], judgements: list[Judgement]) -> None:
    """Add the outcomes to the manifest, since the folder may hold more rows than the run that was judged."""
    if judgements:
        with contextlib.suppress(Timeout, OSError), FileLock(folder / layout.LOCK, timeout=0):  # the next run has begun
            layout.write_json(folder / layout.MANIFEST, manifest | {"gates": list(map(asdict, judgements))})


def recorded(manifest: dict[str, Any]) -> list[Judgement]:
    """The gates' outcomes as the last run judged them. There are none if that run did not finish."""
    fields = Judgement.__dataclass_fields__
    return [Judgement(**{name: entry[name] for name in fields}) for entry in manifest.get("gates", ())]


def _judge(gate: Gate, results: Results) -> Judgement:
    where = " ".join(
        f"{name}=" + ",".join(as_word(name, value) for value in values) for name, values in gate.where.items()
    )

    def outcome(passed: bool, rows: int, seen: str, note: str | None) -> Judgement:
        return Judgement(passed, _wording(gate), where, rows, seen, note)

    rows = _rows_for(gate, results)
    for name in (*gate.where, gate.metric):
        if rows.is_empty():
            break
        if not matching.has_column(rows, name):
            hint = suggest(name, rows.columns) if Status.OK in set(rows["status"]) else "none of these trials ended ok"
            return outcome(False, 0, "-", f"there is no column '{name}'; {hint}")
        if name in gate.where:
            rows = rows.filter(matching.is_one_of(rows, name, gate.where[name]))
    if rows.is_empty():
        return outcome(False, 0, "-", f"no row of this run's {gate.table} matches")

    values = matching.values_of(rows, gate.metric)
    if gate.statuses:
        values = [
            "oom beside another process" if unsure else status
            for status, unsure in zip(values, rows[results.own("neighbour_oom")], strict=True)
        ]
        misses = [0.0 if value in gate.statuses else 1.0 for value in values]
        seen = ", ".join(dict.fromkeys(values))
    else:
        misses = [_miss(value, gate) for value in values]
        seen = _span(gate, [value for value in values if _is_figure(value)])
    if not any(misses):
        return outcome(True, len(rows), seen, _caveat(gate, rows, results))
    worst = misses.index(max(misses))
    row, value = rows.row(worst, named=True), values[worst]
    what = f"has {_show(gate, value)}" if value is not None else f"has no {gate.metric}"
    why = f" (it is {row['status']})" if value is None and row.get("status") not in (None, Status.OK) else ""
    if (
        not why
        and row["source"] == "predicted"
        and _is_predictable(gate.metric, results)
        and not _asks_for_predictions(gate)
    ):
        why = " (a gate sees a predicted time only with `where: {source: predicted}`)"
    count = f"{sum(map(bool, misses)):,} of {len(rows):,} rows fail: " if len(rows) > 1 else ""
    notes = [f"{count}{_name(row, rows, results)} {what}{why}", _caveat(gate, rows, results)]
    return outcome(False, len(rows), seen, "; ".join(filter(None, notes)))


def _rows_for(gate: Gate, results: Results) -> pl.DataFrame:
    """Predicted times are null, unless the gate asks for predicted rows."""
    rows = _with_trials(results, gate.table)
    if _asks_for_predictions(gate):
        return rows
    times = [name for name in rows.columns if _is_predictable(name, results)]
    return rows.with_columns(pl.when(pl.col("source") != "predicted").then(name).alias(name) for name in times)


def _asks_for_predictions(gate: Gate) -> bool:
    return "predicted" in gate.where.get("source", ())


def _is_predictable(name: str, results: Results) -> bool:
    """A time that a predicted row works out. A parameter is none, nor is how long predicting took."""
    return is_timed(name) and name not in (*results.params, "wall_s")


def _with_trials(results: Results, table: str) -> pl.DataFrame:
    """The table, with the columns of each row's trial that it does not have itself."""
    rows, trials = results.tables[table], results.trials
    more = [name for name in trials.columns if name not in rows.columns]
    return rows.join(trials.select("row_id", *more), on="row_id", how="left", maintain_order="left") if more else rows


def _is_figure(value: Any) -> bool:
    return isinstance(value, int | float) and not math.isnan(value)


def _miss(value: Any, gate: Gate) -> float:
    """How far outside the bounds the value lies."""
    if not _is_figure(value):
        return math.inf
    slack = abs(gate.target or 0) * _ROUNDING if gate.tolerance else 0
    if gate.low is not None and value < gate.low - slack:
        return float(gate.low - value)
    return float(value - gate.high) if gate.high is not None and value > gate.high + slack else 0.0


def _show(gate: Gate, value: Any) -> str:
    """The value, rounded as usual; but in full if rounding would make it look equal to a bound."""
    text = show_value(gate.metric, value)
    bounds = [bound for bound in (gate.low, gate.high) if bound is not None and bound != value]
    return f"{value:,}" if _is_figure(value) and text in [show_value(gate.metric, b) for b in bounds] else text


def _span(gate: Gate, figures: list[float]) -> str:
    if not figures:
        return "-"
    return " to ".join(dict.fromkeys(_show(gate, figure) for figure in (min(figures), max(figures))))


def _wording(gate: Gate) -> str:
    if gate.statuses:
        return f"status is {' or '.join(gate.statuses)}"
    name = gate.metric if gate.table == "trials" else f"{gate.table}.{gate.metric}"
    low, high, target = (show_value(gate.metric, value) for value in (gate.low, gate.high, gate.target))
    if gate.target is not None:
        return f"{name} = {target}" + (f" +/- {gate.tolerance}" if gate.tolerance else "")
    if gate.low is None or gate.high is None:
        return f"{name} <= {high}" if gate.low is None else f"{name} >= {low}"
    return f"{name} from {low} to {high}"


def _name(row: dict[str, Any], rows: pl.DataFrame, results: Results) -> str:
    point = settings({name: row[name] for name in varying(rows, ["task", *results.params]) if row[name] is not None})
    trial = f"trial {row['trial_id'][:SHORT_ID]}" if row["trial_id"] else "the search"
    return f"{trial} ({point})" if point else trial


def _caveat(gate: Gate, rows: pl.DataFrame, results: Results) -> str | None:
    predicted, timed = (rows["source"] == "predicted").any(), is_timed(gate.metric)
    stopped = rows[results.own("stopped_early")].any()
    shared, held = rows[results.own("shared")].any(), rows[results.own("neighbour_bytes")]
    caveats = {
        "judged on predicted figures": predicted,
        "the times were taken on a shared device": not predicted and timed and shared,
        "the times leave out communication": timed and rows[results.own("peers_emulated")].any(),
        "the times were taken beside another program": timed and (held > NEIGHBOUR_BYTES).any() and not shared,
        "the script was stopped early, so its later work was not seen": not timed and stopped,
        "the task caught an out-of-memory error and went on": rows[results.own("caught_ooms")].sum(),
    }
    return "; ".join(words for words, applies in caveats.items() if applies) or None
