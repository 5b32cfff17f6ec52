"""Which stored rows are reused."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest
from support import rows, vramsweep, write

from orchestrator.machine import hardware
from orchestrator.results.store import open_store
from orchestrator.schedule.archive import Archive
from orchestrator.sweep.load import load_sweep
from orchestrator.sweep.overrides import read_overrides

TASK = """
    import helper

    def task(trial, n: int, model: str = "model"):
        import late
        with open("runs", "a") as runs:
            print(n, file=runs)
        if n == 2:
            raise RuntimeError("CUDA out of memory")
        return {"value": helper.VALUE * n}
"""
SWEEP = "task: t.py:task\nout: out\ngrid: {n: [1, 2]}"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    home = tmp_path_factory.mktemp("resume")
    files = {"t.py": TASK, "helper.py": "VALUE = 10", "late.py": "", "unused.py": "", "s.yaml": SWEEP}
    for name, text in (files | {"model/config.json": "{}", "model/model.safetensors": "1"}).items():
        write(home / name, text)
    vramsweep("run", "s.yaml", cwd=home, env={"CUDA_VISIBLE_DEVICES": ""})
    return home


@pytest.fixture(autouse=True)
def copy(finished, here):
    """Each test has the finished sweep in another folder, as after moving a checkout."""
    shutil.copytree(finished, here, dirs_exist_ok=True)


def reusable(*words, machine=None):
    sweep = load_sweep("s.yaml", read_overrides(words))
    machines = {(machine or hardware.look()).fingerprint(None)}
    with open_store(Path("out"), {}, print) as store:
        archive = Archive(store, sweep, SimpleNamespace(source="measured"), [], print)
        return [point.params["n"] for point in sweep.points if archive.find(point, machines)]


def test_a_finished_sweep_returns_without_ray_however_it_is_reordered():
    write("s.yaml", "grid: {n: [2.0, 1]}\nparams: {seed: 0}\nout: out\ntask: t.py:task")
    write("unused.py", "changed = True")
    code = "import sys, atexit; atexit.register(lambda: print('ray' in sys.modules)); import orchestrator.__main__"
    done = subprocess.run(
        [sys.executable, "-c", code, "run", "s.yaml", "--format", "json"], capture_output=True, text=True
    )
    assert done.stdout.endswith("False\n"), done.stderr
    assert [(row["n"], row["status"]) for row in json.loads(done.stdout[:-6])] == [(2, "oom"), (1, "ok")]
    assert Path("runs").read_text().split() == ["1", "2"]


def test_only_a_new_value_and_a_damaged_part_run():
    damaged = next(Path("out/parts").glob(f"{rows('show', 'out')[0]['row_id']}*"))
    damaged.write_bytes(damaged.read_bytes()[:100])
    done = vramsweep("run", "s.yaml", "n=1,2,3")
    assert "is damaged" in done.stderr
    assert Path("runs").read_text().split() == ["1", "2", "1", "3"]
    assert sorted(pl.read_parquet("out/trials.parquet")["n"]) == [1, 2, 3]
    assert Path("out/damaged", f"{damaged.name}.damaged").exists()


def test_changed_code_runs_again_and_the_old_rows_become_history():
    write("helper.py", "VALUE = 20")
    assert [row["value"] for row in rows("run", "s.yaml")] == [20, None]
    assert pl.read_parquet("out/history.parquet").select("n", "value").rows() == [(1, 10), (2, None)]
    assert len(pl.read_parquet("out/trials.parquet")) == 2


@pytest.mark.parametrize("name", ["t.py", "helper.py", "late.py", "model/config.json", "model/model.safetensors"])
def test_a_changed_file_spoils_the_rows(name):
    assert reusable() == [1, 2]
    Path(name).write_text(Path(name).read_text() + "\n")
    assert reusable() == []


def test_other_hardware_libraries_or_allocator_settings_spoil_the_rows(monkeypatch):
    machine = hardware.look()
    assert reusable(machine=dataclasses.replace(machine, node="another-of-the-same")) == [1, 2]
    assert reusable(machine=dataclasses.replace(machine, cpu="another")) == []
    assert reusable(machine=dataclasses.replace(machine, versions=machine.versions | {"torch": "0"})) == []
    monkeypatch.setitem(os.environ, "PYTORCH_ALLOC_CONF", "expandable_segments:True")
    assert reusable() == []


@pytest.mark.parametrize("name", ["USE_HUB_KERNELS", "TORCH_CUBLAS_WORKSPACE_CACHE"])
def test_a_variable_that_selects_kernels_or_workspaces_prevents_reuse(monkeypatch, name):
    assert reusable() == [1, 2]
    monkeypatch.setenv(name, "1")
    assert reusable() == []


def test_shared_times_are_marked_ooms_are_confirmed_alone_and_neither_is_mixed_up():
    shared = rows("run", "s.yaml", "--rerun", "--per-gpu", 2)
    assert [(row["status"], row["shared"]) for row in shared] == [("ok", True), ("oom", False)]
    assert sorted(Path("runs").read_text().split()[2:]) == ["1", "2", "2"]
    assert reusable() == [2]
