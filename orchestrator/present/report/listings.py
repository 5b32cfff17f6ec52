"""The report's tables."""

import polars as pl

from ...analysis import display, gates
from ...analysis.answers import Answered
from ...analysis.caveats import Footnotes
from ...analysis.display import HEADERS, MARKS, SHORT_ID, SPEEDS, is_flagged, show_value
from ...analysis.searches import doubts_on_searches, headroom_note
from ...analysis.settings import FOLDER, PEAK, PROBE, Family, Setting, in_order, keys_of, settings_of
from ...analysis.stored_plan import StoredPlan
from ...errors import InputError
from ...protocol.columns import VERSIONS
from ...protocol.task import WORLD_SIZE
from ...results import query
from ...results.tables import Results
from ...units import readable
from .content import Table, TrialTable

_MOST_ROWS = 300
_MARKS_COLUMN = "_marks"  # no stored column can have this name
_LIMITS = {
    "memory": "memory",
    "min": "the search's min",
    "max": "the search's max",
    "model": "the model",
    "nothing_fits": "nothing fits",
}


def _of_frame(title: str, frame: pl.DataFrame) -> Table:
    shown = frame.head(_MOST_ROWS)
    cells = [[show_value(name, value) for name, value in row.items()] for row in shown.iter_rows(named=True)]
    more = f"The first {len(shown):,} of {len(frame):,} rows." if len(frame) > len(shown) else ""
    return Table(title, frame.columns, cells, [kind.is_numeric() for kind in frame.dtypes], more)


def summary(results: Results, title: str) -> Table | None:
    if not (sql := results.manifest.get("summary")):
        return None
    try:
        frame, note = query.summary(results.tables, sql)
    except InputError as error:
        return Table(title, [], [], [], f"It could not be made: {error}")
    filled = [name for name in frame.columns if frame[name].is_not_null().any()]
    table = _of_frame(title, frame.select(filled) if filled else frame)
    doubts = {
        f" {note}": note,
        " It may hold times without communication, unmarked.": results.trials[results.own("peers_emulated")].any(),
        " It may hold times from a shared device, unmarked.": results.trials[results.own("shared")].any(),
        " It may hold predicted figures, unmarked.": "predicted" in results.trials["source"],
    }
    table.caption = "".join([table.caption, *(words for words, applies in doubts.items() if applies)]).strip()
    return table


def judged_gates(results: Results, title: str) -> Table | None:
    if not (judged := gates.recorded(results.manifest)):
        unjudged = "The last run did not get as far as judging them."
        return Table(title, [], [], [], unjudged) if results.manifest.get("expect") else None
    cells = [
        ["pass" if j.passed else "FAIL", j.gate, j.where or "-", f"{j.rows:,}", j.seen, j.note or ""] for j in judged
    ]
    headers = ["verdict", "gate", "where", "rows", "seen", "note"]
    return Table(title, headers, cells, [name == "rows" for name in headers], "As the last run judged its own points.")


def answers(answered: list[Answered]) -> Table:
    """A row for each model, card and source, where there are too many to give each a box."""
    shown, notes = answered[:_MOST_ROWS], Footnotes()
    questions = list(dict.fromkeys(answer.question for each in shown for answer in each.answers))
    cells = []
    for each in shown:
        marks = ", ".join(dict.fromkeys(mark for answer in each.answers for mark in answer.marks))
        texts = {a.question: f"{a.headline}\n{a.detail} {notes.marks(a.caveats)}".strip() for a in each.answers}
        cells.append([f"{each.scope.name}\n{marks}".strip(), *(texts.get(question, "-") for question in questions)])
    more = f"The first {len(shown):,} of {len(answered):,} models and cards." if len(answered) > len(shown) else ""
    return Table("", ["For", *questions], cells, [False] * len(cells[0]), more, notes.texts(), stacks=True)


def plan(stored: StoredPlan, folder: str) -> list[Table]:
    prefix = f"{folder}: " if folder else ""
    tables = [
        Table(prefix + each.title, each.headers, each.cells, each.numeric, stacks=True) for each in stored.listings
    ]
    if tables:
        tables[-1].notes = stored.notes
    return tables


def of_several_ranks(results: Results) -> list[str]:
    """The ids of the rows. A task's own `world_size` starts no ranks, and has nothing in their table."""
    if WORLD_SIZE not in results.params or not results.trials.schema[WORLD_SIZE].is_integer():
        return []
    has_ranks = pl.col("row_id").is_in(results.tables["ranks"]["row_id"].implode())
    return results.trials.filter(has_ranks, pl.col(WORLD_SIZE) > 1)["row_id"].to_list()


def ranks(results: Results, family: Family, title: str) -> Table | None:
    """Only of trials in which several ranks really ran. The others' rows say all that is known."""
    rows = results.tables["ranks"].filter(pl.len().over(FOLDER, "row_id") > 1)
    row_ids = set(rows["row_id"])
    if not (settings := [setting for setting in family.settings if setting.own.row_id in row_ids]):
        return None
    names = ["rank", "status", PEAK, "peak_reserved_bytes", "weights_bytes", "step_s"]
    names = [name for name in names if rows[name].is_not_null().any()]
    cells: list[list[str]] = []
    for setting in settings:
        own = rows.filter(pl.col("row_id") == setting.own.row_id, pl.col(FOLDER) == setting.values[FOLDER])
        for rank in own.iter_rows(named=True):
            as_trial = Setting(rank, setting.own)
            figures = [show_value(name, rank[name]) if name == "status" else as_trial.show(name) for name in names]
            cells.append([setting.show("trial_id")[:SHORT_ID], *figures, setting.label(family.keys)])
        if len(cells) >= _MOST_ROWS:
            break
    more = "" if setting is settings[-1] else "These are the first; `vramsweep query` has the whole table `ranks`. "
    ended = "A rank with no status was ended because another failed." * (rows["status"].null_count() > 0)
    headers = ["trial", *(HEADERS.get(name, name) for name in names), "setting"]
    numeric = [False, *(name != "status" for name in names), False]
    return _without_blanks(Table(title, headers, cells, numeric, (more + ended).strip()))


def searches(results: Results, family: Family) -> Table | None:
    fits = results.tables["fits"].filter(pl.col("task") == family.task)
    if fits.is_empty():
        return None
    probes = results.trials.filter(pl.col("row_id").is_in(fits["row_id"].drop_nulls().to_list()))
    at_largest = {setting.own.row_id: setting for setting in settings_of(probes)}
    keys = display.varying(
        fits, [FOLDER, "source", *results.params, "searched", "headroom", results.of_fits("bounds"), "gpu_name"]
    )
    keys += [name for name in family.keys if name not in keys and name in fits and fits[name].is_not_null().any()]
    figures = [
        name for name in (PEAK, "peak_reserved_bytes", family.speed) if name and probes[name].is_not_null().any()
    ]
    answers, cells, footnotes = results.answer_columns, [], Footnotes()
    doubts = doubts_on_searches(family)
    for row in in_order(fits, keys).head(_MOST_ROWS).iter_rows(named=True):
        setting = at_largest.get(row["row_id"])
        marks = setting.marks if setting else ["predicted"] * (row["source"] == "predicted")
        cells.append(
            [show_value(name, row[name]) for name in (*keys, *answers)]
            + [footnotes.marks(doubts.get(row["row_id"], [])), show_value("first_oom", row["first_oom"])]
            + [_LIMITS.get(row["limited_by"]) or f"{row['limited_by']} {(row['error'] or '').partition(chr(10))[0]}"]
            + [setting.show(name) if setting else "-" for name in figures]
            + [", ".join(marks)]
        )
    headers = [*(name.lstrip("_") for name in (*keys, *answers)), "see", "first OOM", "limited by"]
    numeric = [fits.schema[name].is_numeric() for name in (*keys, *answers)]
    numeric += [False, True, False, *[True] * len(figures), False]
    searched = "value" if "searched" in keys else fits["searched"][0]
    notes = [f"The first {_MOST_ROWS} of {len(fits):,} searches."] if len(fits) > _MOST_ROWS else []
    notes += filter(None, [headroom_note(fits)])
    headers += [*(HEADERS.get(name, name) for name in figures), "marks"]
    title = f"The {display.sought(results)} {searched} that fits"
    return _without_blanks(Table(title, headers, cells, numeric, " ".join(notes), footnotes.texts(), stacks=True))


def _without_blanks(table: Table) -> Table:
    kept = [index for index in range(len(table.headers)) if any(row[index] for row in table.cells)]
    table.headers, table.numeric = [table.headers[i] for i in kept], [table.numeric[i] for i in kept]
    table.cells = [[row[i] for i in kept] for row in table.cells]
    return table


def lone_metrics(family: Family) -> Table | None:
    """The task's metrics as a table, where there is only one setting and so no chart of them."""
    names = [name for name in family.metrics if name != family.speed]
    if len(family.settings) > 1 or not names:
        return None
    cells = [[name, family.settings[0].show(name)] for name in names]
    return Table("What the task returned", ["metric", "value"], cells, [False, True])


def trials(results: Results) -> TrialTable:
    frame = results.trials
    keys = keys_of(results, frame, ["task", *results.params])
    if FOLDER not in keys and frame[FOLDER].n_unique() > 1:
        keys.insert(0, FOLDER)
    speeds = [name for name in SPEEDS if name in results.metrics]
    figures = [PEAK, "peak_reserved_bytes", results.own("needed_bytes"), "step_s", *speeds, "weights_bytes"]
    figures += ["load_peak_bytes", *results.metrics]
    figures += ["peak_device_bytes", "peak_rss_bytes", "stage", "error", results.own("warnings")]
    figures = [name for name in dict.fromkeys(figures) if frame[name].is_not_null().any()]
    frame = in_order(frame, keys)
    flags = [flag for flag in MARKS if results.own(flag) in frame.columns]
    of_marks = [*map(results.own, (*flags, "emulated", "stopped_early", "gpu_name", "gpu_total_bytes")), PROBE]
    of_marks += ["card"] if "card" in frame.columns else []
    settings = settings_of(frame.select(*dict.fromkeys(["trial_id", *keys, "status", *figures, *of_marks])))
    marked = any(setting.marks or setting.probe for setting in settings)
    names = ["trial_id", *keys, "status", *[_MARKS_COLUMN] * marked, *figures]
    schema = frame.schema
    numeric = [name in schema and schema[name].is_numeric() for name in names]
    cells = [[_cell(setting, name) for name in names] for setting in settings]
    headers = [name.lstrip("_") if HEADERS.get(name, name) in schema else HEADERS.get(name, name) for name in names]
    headers = ["marks" if name == _MARKS_COLUMN else header for name, header in zip(names, headers, strict=True)]
    flags = [flag for flag in flags if any(is_flagged(flag, value) for value in frame[results.own(flag)].unique())]
    legend = "; ".join(" ".join(MARKS[flag]) for flag in flags)
    return TrialTable("", headers, cells, numeric, legend, names=names, stored=frame.drop(PROBE))


def _cell(setting: Setting, name: str) -> str:
    if name == _MARKS_COLUMN:
        return ", ".join([*setting.marks, *["probe"] * setting.probe])
    text = setting.show(name)
    return text[:SHORT_ID] if name == "trial_id" else readable(text) if name == "error" else text


def environment(results: Results) -> Table:
    frame = results.trials
    if "measured" in frame["source"]:  # a predicted card is not hardware that anything ran on
        frame = frame.filter(pl.col("source") == "measured")
    names = [
        "source",
        "gpu_name",
        "gpu_total_bytes",
        "device",
        "node",
        *map(results.own, ("cpu_threads", "allocator_config")),
    ]
    cells = []
    for name in (*names, *VERSIONS, "git_commit"):
        if values := [show_value(name, value) for value in frame[name].drop_nulls().unique(maintain_order=True)]:
            more = f" and {len(values) - 8:,} more" if len(values) > 8 else ""
            cells.append(
                [name.lstrip("_").removesuffix("_version").removesuffix("_bytes"), ", ".join(values[:8]) + more]
            )
    if len(starts := frame["started_at"].drop_nulls()):
        ends = dict.fromkeys(show_value("", moment) for moment in (starts.min(), starts.max()))
        cells.append(["started (UTC)", " to ".join(ends)])
    return Table("", ["what", "value"], cells, [False, False])
