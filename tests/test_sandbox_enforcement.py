"""The kernel keeps native code and other programs of a prediction from writing, and caches only gain files."""

import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from support import DATA, printed, rows, vramsweep, write
from test_sandbox import predicted, state_of

pytestmark = pytest.mark.usefixtures("here")

PROBE = "from orchestrator.prediction.sandbox import landlock; print(landlock.restrict_writes([]))"
needs_landlock = pytest.mark.skipif(
    subprocess.check_output([sys.executable, "-P", "-c", PROBE], text=True) == "False\n", reason="needs Landlock"
)


@needs_landlock
def test_no_way_of_writing_changes_a_file():
    write("data/file.bin", "original content")
    write("data/directory/file", "original content")
    database = sqlite3.connect("data/runs.db")
    database.executescript("create table results(a); insert into results values(1)")
    database.close()
    assert printed(predicted((DATA / "write_attempts.py").read_text())) == 43


@needs_landlock
def test_another_program_writes_only_to_the_scratch_space():
    write("kept", "precious")
    source = """
        import json, os, platform, subprocess, sys

        platform.processor()
        failures = [bool(os.system(f"cp kept {target}")) for target in ("copy", sys.argv[1], "$TMPDIR", "/dev/null")]
        print(json.dumps([failures, os.listdir(sys.argv[1])]))
    """
    outcome = predicted(source, args="{trial_dir}")
    assert printed(outcome) == [[True, False, False, False], ["kept"]]
    assert (
        outcome.columns["warnings"].count("cannot write outside") == 1 and "started cp" in outcome.columns["warnings"]
    )


@needs_landlock
def test_a_denied_native_write_is_explained():
    row = predicted("import pyarrow.fs; pyarrow.fs.LocalFileSystem().open_output_stream('new')").columns
    assert row["status"] == "error" and "a prediction denies writes by native code" in row["warnings"]


def test_without_landlock_starting_a_program_is_an_error(tmp_path_factory):
    site_directory = tmp_path_factory.mktemp("site")
    shutil.copy(DATA / "as_on_macos.py", site_directory / "sitecustomize.py")
    write("kept", "precious")
    write("script.py", "import os; os.system('rm kept')")
    [row] = rows("predict", "script", "script=script.py", env={"PYTHONPATH": str(site_directory)}, code=1)
    assert row["status"] == "error" and "the task starts rm" in row["error"]
    assert Path("kept").read_text() == "precious"


def test_a_cache_gains_files_and_loses_none(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    for name in ("datasets/old/model.pt", "datasets/deleted/file", "datasets/renamed", "models--a--b/refs/main"):
        write(cache / name, "original")
    source = f"""
        import os, pathlib, shutil, torch

        os.environ["HF_HOME"] = "{cache}"
        os.environ["TORCH_HOME"] = "{cache}/absent/torch"
        os.chdir("{cache}")
        torch.save(torch.ones(3), "datasets/old/model.pt")
        shutil.rmtree("datasets/deleted")
        for name in ("datasets/old/new", "datasets/a/b", "absent/torch/hub/x", "absent/mine", "models--a--b/blobs/1"):
            pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
            pathlib.Path(name).write_text("new")
        os.rename("datasets/renamed", "datasets/a/moved")
        pathlib.Path("models--a--b/refs/main").write_text("new")
        os.symlink("blobs/1", "models--a--b/link")
    """
    assert predicted(source).status == "ok"
    contents = {str(path.relative_to(cache)): path.read_text() for path in cache.rglob("*") if path.is_file()}
    assert contents == {
        **dict.fromkeys(("datasets/old/model.pt", "datasets/deleted/file", "datasets/renamed"), "original"),
        "models--a--b/refs/main": "original",
        **dict.fromkeys(("datasets/old/new", "datasets/a/b", "absent/torch/hub/x"), "new"),
        **dict.fromkeys(("models--a--b/blobs/1", "models--a--b/link"), "new"),
    }


def test_a_data_set_is_prepared_once_and_then_read_from_the_cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    write("rows.jsonl", '{"n": 1}\n{"n": 2}\n')
    source = """
        import datasets, json

        def double(row):
            print("mapping")
            return {"n": 2 * row["n"]}

        print(json.dumps(list(datasets.load_dataset("json", data_files="rows.jsonl")["train"].map(double)["n"])))
    """
    first, second = (predicted(source, env={"HF_HOME": str(cache)}) for _ in range(2))
    assert printed(first) == printed(second) == [2, 4]
    assert b"mapping" in first.log and b"mapping" not in second.log


def test_a_module_that_the_task_has_written_is_imported():
    source = """
        import os, pathlib

        os.makedirs("generated")
        pathlib.Path("generated/__init__.py").write_text("from .values import VALUE")
        pathlib.Path("generated/values.py").write_text("VALUE = 7")
        import generated

        print(generated.VALUE)
    """
    assert printed(predicted(source)) == 7


def test_temporary_files_are_real_and_deleted():
    source = """
        import json, pathlib, posix, sys, tempfile

        paths = [sys.argv[1] + "/x", tempfile.mkdtemp() + "/x"]
        for path in paths:
            pathlib.Path(path).touch()
        print(json.dumps([path for path in paths if posix.access(path, 0)]))
    """
    paths = printed(predicted(source, args="{trial_dir}"))
    assert len(paths) == 2 and not any(map(os.path.exists, paths))


def test_debug_repeats_a_predicted_row_as_a_prediction(here):
    write("job/checkpoint.txt", "original")
    source = """
        import torch

        open("checkpoint.txt", "w").write("overwritten")
        raise ValueError(torch.cuda.get_device_name())
    """
    write("job/script.py", source)
    [row] = rows("predict", "script", "script=job/script.py", "card=l4", code=1)
    before = state_of(here / "job")
    result = vramsweep(
        "debug", "results/script", row["trial_id"], "--device", "cpu", "--pdb", input="p 6 * 7\nc\n", code=1
    )
    assert "42" in result.stdout and row["error"] in result.stdout and "predicted again" in result.stderr
    assert state_of(here / "job") == before
