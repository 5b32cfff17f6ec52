"""Folders that a release wrote open whole in every command. None of them is ever regenerated."""

import shutil

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from released_surface import RELEASED, TABLES, install_own_tasks, printed, printed_rows
from support import DATA, invoke, vramsweep

import orchestrator

FOLDERS = {"format-1": DATA / "format-1"} | {path.parent.name: path for path in sorted(RELEASED.glob("*/results"))}
FIRST = RELEASED / "0.1.0/results"
folders = pytest.mark.parametrize("folder", FOLDERS.values(), ids=FOLDERS)


def stored(folder, table="trials"):
    return pl.read_parquet(folder / f"{table}.parquet")


def renamable_columns(folder):
    """They follow the reserved ones. A column that a later release adds is one more of these."""
    names = stored(folder).columns
    found = names[names.index("driver_version") + 1 :]
    assert {"activation_bytes", "shared", "log"} <= {name.removeprefix("_") for name in found}
    return found


def tables_only(folder, target, without=()):
    target.mkdir()
    for table in TABLES:
        notes = pl.read_parquet_metadata(folder / f"{table}.parquet")
        notes = {key: value for key, value in notes.items() if key.startswith("vramsweep")}
        stored(folder, table).drop(without, strict=False).write_parquet(target / f"{table}.parquet", metadata=notes)
    return target


def check_tables(folder, copy, missing=()):
    """Every stored value is there, and a column that the copy lacks is null."""
    for table in TABLES:
        expected = stored(folder, table)
        expected = expected.with_columns(
            pl.lit(None, kind).alias(n) for n, kind in expected.schema.items() if n in missing
        )
        assert_frame_equal(orchestrator.load(copy, table).select(expected.columns), expected)


def check_views(folder, copy, report):
    trials = stored(folder)
    shown, (one, task) = printed("show", copy), trials.filter(status="ok").select("trial_id", "task").row(-1)
    assert [key for key in trials["trial_id"] if key[:8] not in shown] == []
    assert f"Trial {one}: {task}" in printed("show", copy, one)
    printed("report", copy, "-o", report)
    assert [name for name in trials["task"] if name not in report.read_text().replace("\\", "")] == []
    assert printed("compare", copy, folder)  # exit 0: no regression


@folders
@pytest.mark.parametrize("kept", ["everything", "tables", "tables with no renamable column"])
def test_a_folder_opens_in_every_command(folder, kept, tmp_path):
    missing = renamable_columns(folder) if "renamable" in kept else ()
    copy = tmp_path / "copy"
    shutil.copytree(folder, copy) if kept == "everything" else tables_only(folder, copy, missing)
    trials = stored(folder)

    check_tables(folder, copy, missing)
    check_views(folder, copy, tmp_path / "text.md")
    printed("report", copy, "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert [key for key in trials["trial_id"] if key[:8] not in page] == []
    peaks = [row for row in printed_rows("compare", folder, copy) if row["metric"] == "peak_allocated_bytes"]
    expected = trials.filter(status="ok", source="measured").select("trial_id", "peak_allocated_bytes").rows()
    assert {(row["trial_id"], row["base"], row["new"]) for row in peaks} >= {(key, n, n) for key, n in expected}
    listed = printed_rows("show", copy)
    assert [(row["row_id"], row["step_s"]) for row in listed] == trials.select("row_id", "step_s").rows()
    assert set(listed[0]) >= set(trials.columns)
    for key in trials["trial_id"]:
        assert f"Trial {key}" in printed("show", copy, key)
    for table in TABLES:
        assert printed_rows("query", copy, f"select count(*) as n from {table}") == [{"n": len(stored(folder, table))}]
    assert printed_rows("query", copy, folder, "select count(*) as n from trials") == [{"n": 2 * len(trials)}]


@pytest.mark.parametrize("name", renamable_columns(FIRST))
def test_tables_open_without_any_one_renamable_column(name, tmp_path):
    copy = tables_only(FIRST, tmp_path / "copy", [name])
    check_tables(FIRST, copy, [name])
    check_views(FIRST, copy, tmp_path / "text.md")


def test_a_tasks_metric_keeps_the_name_of_a_missing_column(tmp_path):
    trials = orchestrator.load(tables_only(FIRST, tmp_path / "copy", ["_close"]))
    assert trials.filter(task="own_tasks:grow").select("close", "_close").unique().rows() == [("mine", None)]


def test_the_summary_the_gates_and_a_log_are_still_shown():
    shown = printed("show", FIRST)
    assert "summed_rows" in shown and "validation_loss <= 6" in shown
    key, log = stored(FIRST).filter(size=2).select("trial_id", "log").row(0)
    assert log in printed("show", FIRST, key) and "grown to 2" in (FIRST / log).read_text()


@pytest.mark.parametrize(
    ("which", "said"),
    [
        ({"task": "ternary-train"}, "validation_loss="),  # its module has moved since
        ({"task": "prefill", "source": "predicted"}, "kv_stored_bytes=8192"),
        ({"task": "own_tasks:grow", "size": 2}, "doubled=4"),
    ],
    ids=lambda value: value["task"] if isinstance(value, dict) else "",
)
def test_debug_runs_a_stored_row(which, said, tmp_path):
    key = stored(FIRST).filter(**which)["row_id"].item()
    last = vramsweep("debug", FIRST, key, "--device", "cpu", env=install_own_tasks(tmp_path)).stdout.splitlines()[-1]
    assert last.startswith("ok:") and said in last


def test_debug_names_the_file_of_a_task_that_is_gone():
    folder = FOLDERS["format-1"]
    done = vramsweep("debug", folder, stored(folder)["row_id"][0], code=2)
    assert "/tmp/sweep/t.py is no longer there" in done.stderr


@folders
def test_debug_says_that_the_tables_alone_are_not_enough(folder, tmp_path):
    result = invoke("debug", tables_only(folder, tmp_path / "copy"), stored(folder)["row_id"][0])
    assert result.exit_code == 2
    assert "parts" in result.stderr and "has no trial" not in result.stderr, result.stderr
