"""Rows that rest on other code or files than today's are run again, or else marked and left out of answers."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from one_process import run, search
from support import invoke, rows, start, vramsweep, wait_for, write

import orchestrator
from orchestrator import digests
from orchestrator.results import parts
from orchestrator.schedule.files_now import INSTALLED, FilesNow

GROWS = """
    import torch
    FACTOR = {}

    def task(trial, n: int):
        torch.zeros(n * FACTOR * 2**20, dtype=torch.uint8, device=trial.device)
"""
IMPORTS = "import helper\ndef task(trial, n: int = 1): return {'value': helper.VALUE * n}"
LIMIT = f"memory_limit={20 * 2**20}"


def stored(*columns, table="trials", folder="out"):
    return sorted(orchestrator.load(folder, table).select(columns).rows(), key=str)


def values(done):
    return done.results.trials["value"].to_list(), done.reused


def test_an_old_search_and_its_probes_are_kept_and_left_out_of_every_answer(here):
    write("t.py", GROWS.format(1))
    write(
        "s.yaml",
        f"task: t.py:task\nout: out\nparams: {{{LIMIT.replace('=', ': ')}}}\nsummary: select max(n) as top from trials",
    )
    assert rows("fit", "s.yaml", "--largest", "n")[0]["largest"] == 20
    shutil.copytree("out", "before")
    probes = {n for (n,) in stored("n")}
    write("t.py", GROWS.format(4))
    assert "marked outdated" in vramsweep("run", "s.yaml", "n=2,20").stderr

    assert dict(stored("n", "outdated")) == dict.fromkeys(probes, True) | {2: False, 20: False}
    assert stored("largest", "outdated", table="fits") == [(20, True)]
    count = f"{len(probes - {2, 20})} trials and 1 search"
    shown = " ".join(invoke("show", "out").stdout.split())
    assert "The largest n that fits" not in shown and "The largest that fits: n=2." in shown
    assert f"Left out as outdated: {count}" in shown and shown.endswith(" 20")
    assert " 21 " in invoke("show", "out", "--where", "outdated=true").stdout
    old_id = dict(stored("n", "trial_id"))[21]
    assert "Outdated" in invoke("show", "out", old_id).stdout
    assert count in invoke("query", "out", "select largest from fits").stderr
    report = orchestrator.report("out", output="r.md").read_text()
    assert "The largest n that fits" not in report and f"Left out: {count}" in report
    compared = orchestrator.compare("before", "out").drop_nulls("new_trials").filter(new_trials=1)
    assert {json.loads(params)["n"] for params in compared["params"]} == {2, 20}


def test_a_package_may_hold_its_folder_as_a_path(monkeypatch):
    """transformers does, once its processors have been imported."""
    monkeypatch.setattr(np.__spec__, "submodule_search_locations", [Path(np.__file__).parent])
    assert FilesNow().find_module("numpy", ()) == INSTALLED


def test_undoing_an_edit_makes_the_rows_current_again(here):
    write("t.py", IMPORTS)
    for value, n, outdated in (("1", 1, [False]), ("22", 2, [True, False]), ("1", 3, [False, True, False])):
        write("helper.py", f"VALUE = {value}")
        run("t.py:task", f"n={n}")
        assert [flag for _, flag in stored("n", "outdated")] == outdated
    assert values(run("t.py:task", "n=1,2")) == ([1, 2], 1)


def test_another_source_or_task_outdates_nothing_but_notices_an_edit(here):
    write("t.py", IMPORTS)
    write("helper.py", "VALUE = 1")
    write("other.py", "def task(trial): pass")
    run("t.py:task"), run("t.py:task", predict=True), run("other.py:task")
    assert stored("outdated") == [(False,)] * 3
    write("helper.py", "VALUE = 22")
    assert run("other.py:task").reused == 1
    assert stored("task", "outdated") == [("other.py:task", False), ("t.py:task", True), ("t.py:task", True)]


def test_a_module_is_judged_where_the_pythonpath_now_leads(here, monkeypatch):
    write("t.py", IMPORTS)
    for folder, value in (("a", 1), ("same", 1), ("b", 2)):
        write(f"{folder}/helper/__init__.py", f"VALUE = {value}")
    task = {"task": "t.py:task"}
    for folder, ns, expected in (("a", "1,2", ([1, 2], 0)), ("same", "1", ([1], 1)), ("b", "1", ([2], 0))):
        monkeypatch.setenv("PYTHONPATH", str(here / folder))
        assert values(run(task, f"n={ns}")) == expected
    run(f"{write('other.py', 'def task(trial): pass')}:task")  # which cannot tell where that import would lead
    assert stored("n", "outdated") == [(1, False), (2, True), (None, False)]


def test_an_optional_module_or_file_that_appears_is_noticed(here):
    source = """
        import glob, os
        try:
            from local import VALUE
        except ImportError:
            VALUE = 0

        def task(trial):
            return {"value": VALUE + os.path.exists("extra.yaml") + len(glob.glob("data/*"))}
    """
    write("t.py", source)
    write("data/a", "")
    assert values(run("t.py:task")) == ([1], 0)
    for value, name in enumerate(("data/b", "extra.yaml", "local.py"), 2):
        write(name, "VALUE = 1")
        assert values(run("t.py:task")) == ([value], 0)
    write("notes.txt", "")
    assert values(run("t.py:task")) == ([4], 1)


@pytest.mark.parametrize("edited", ["lib/helper.py", "bench/beside.txt", "in_cwd.txt"])
def test_a_copied_checkout_is_judged_by_its_own_files(here, monkeypatch, edited):
    source = """
        import sys
        from pathlib import Path
        sys.path.insert(0, str(Path(__file__).parent.parent / "lib"))
        import helper

        def task(trial, n: int):
            texts = [Path(helper.__file__), Path(__file__).with_name("beside.txt"), Path("in_cwd.txt")]
            return {"value": sum(len(path.read_text()) for path in texts)}
    """
    write("a/bench/t.py", source)
    for name in ("lib/helper.py", "bench/beside.txt", "in_cwd.txt"):
        write(f"a/{name}", "")
    monkeypatch.chdir(here / "a")
    run("bench/t.py:task", "n=1,2")
    shutil.copytree(here / "a", here / "b")
    monkeypatch.chdir(here / "b")
    assert values(run("bench/t.py:task", "n=1")) == ([0], 1)
    write(edited, "###")
    assert values(run("bench/t.py:task", "n=1")) == ([3], 0)
    assert stored("task", "n", "outdated") == [("t.py:task", 1, False), ("t.py:task", 2, True)]


def test_files_that_a_parameter_names_are_judged_where_it_now_points(here, monkeypatch):
    source = """
        import numpy
        from pathlib import Path

        def task(trial, adapter: Path, more: list[Path]):
            return {"value": sum(int(numpy.load(path)["w"].sum()) for path in (adapter / "sub/w.npz", *more))}
    """
    write("t.py", source)
    for folder in ("a", "b"):
        os.makedirs(f"{folder}/adapter/sub")
        for name in ("adapter/sub/w.npz", "x.npz"):
            np.savez(f"{folder}/{name}", w=np.zeros(2**18))

    def again(folder):
        monkeypatch.chdir(here / folder)
        return values(run({"task": "../t.py:task", "params": {"adapter": "adapter", "more": ["x.npz"]}}, out="../out"))

    assert [again("a"), again("a")] == [([0], 0), ([0], 1)]
    for value, name in enumerate(("adapter/sub/w.npz", "x.npz"), 1):
        np.savez(name, w=np.eye(1, 2**18, 40_000)[0])  # where no sample is taken
        assert again("a") == ([value], 0)
    assert again("b") == ([0], 0)


@pytest.mark.parametrize("predict", [False, True])
def test_a_script_rests_on_its_own_settings_and_not_on_its_output(here, predict):
    source = """
        import os, sys, torch, yaml
        size = yaml.safe_load(open("settings.yaml"))["size"]
        os.makedirs("runs", exist_ok=True)
        torch.save({}, f"runs/{len(os.listdir('runs'))}.pt")
        torch.zeros(size * 2**20, dtype=torch.uint8, device=sys.argv[1])
    """
    write("p/train.py", source)
    for size, reused in ((1, 0), (1, 2), (20, 0)):
        write("p/settings.yaml", f"size: {size}")
        done = run("script", "script=p/train.py", "args={device} {n}", "n=1,2", predict=predict)
        assert (done.results.trials["peak_allocated_bytes"].to_list(), done.reused) == ([size * 2**20] * 2, reused)


def test_failed_and_pruned_rows_are_outdated_too(here):
    source = """
        import os, helper
        from typing import Annotated
        from orchestrator.params import Size

        def task(trial, n: Annotated[int, Size()]):
            if n == 1: os.abort()
            raise RuntimeError("CUDA out of memory")
    """
    write("t.py", source)
    write("helper.py", "")
    run("t.py:task", "n=1,2,3", prune=True)
    write("helper.py", "# mended")
    run("t.py:task", "n=4")
    assert stored("n", "status", "outdated")[:3] == [(1, "crashed", True), (2, "oom", True), (3, "skipped", True)]


@pytest.mark.parametrize("same_machine", [True, False])
def test_missing_data_outdates_rows_only_on_the_machine_that_had_it(here, monkeypatch, same_machine):
    write("t.py", "def task(trial, n: int): return {'value': len(open('data').read()) if n == 1 else 0}")
    write("data", "abc")
    run("t.py:task", "n=1")
    os.remove("data")
    if not same_machine:
        monkeypatch.setattr("socket.gethostname", lambda: "laptop")
    run("t.py:task", "n=2")
    assert stored("n", "outdated") == [(1, same_machine), (2, False)]


def relink():
    os.remove("current")
    os.symlink("v2", "current")


@pytest.mark.parametrize(
    ("value", "change"),
    [
        ("len(Path('current/x').resolve().read_text())", relink),
        ("len(open(os.path.dirname(__file__) + '/v1/../current/x').read())", relink),
        ("len(numpy.memmap('v1/x', 'uint8'))", lambda: write("v1/x", "22")),
        ("1 + bool(importlib.util.find_spec('package.local'))", lambda: write("package/local.py", "")),
        ("len(list(pkgutil.iter_modules(['package'])))", lambda: write("package/plugin.py", "")),
        ("importlib.import_module('package.part').N", lambda: write("package/part/__init__.py", "N = 2")),
        ("sys.path.extend(['v2', 'package']) or __import__('part').N", lambda: write("v2/part.py", "N = 2")),
        ("2 - Path(__file__).with_name('flag').exists()", lambda: os.remove("flag")),
    ],
    ids=["resolved", "dots", "memmap", "submodule", "plugin", "now a package", "shadowed", "deleted"],
)
def test_less_usual_ways_of_depending_on_a_file(here, value, change):
    imports = "import importlib.util, os, pkgutil, sys, numpy\nfrom pathlib import Path"
    write("t.py", f"{imports}\ndef task(trial, n: int): return {{'value': {value}}}")
    for name, text in {
        "v1/x": "1",
        "v2/x": "22",
        "package/__init__.py": "",
        "package/part.py": "N = 1",
        "flag": "",
    }.items():
        write(name, text)
    os.symlink("v1", "current")
    assert [values(run("t.py:task", "n=1,2")) for _ in range(2)] == [([1, 1], 0), ([1, 1], 2)]
    change()
    assert values(run("t.py:task", "n=1")) == ([2], 0)
    assert stored("n", "outdated") == [(1, False), (2, True)]


def test_bytecode_hides_no_edit_and_a_cache_variable_no_code(here, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    for name, folder in {"PYTHONPYCACHEPREFIX": "bytecode", "HF_HOME": "work", "PYTHONPATH": "work/lib"}.items():
        monkeypatch.setenv(name, str(here / folder))
    write("t.py", IMPORTS)
    helper = write("work/lib/helper.py", "VALUE = 1")
    second = int(helper.stat().st_mtime) * 10**9
    run("t.py:task", "n=1"), run("t.py:task", "n=2")
    os.utime(next(Path("bytecode").rglob(f"*{here.name}/work/lib/helper.*.pyc")), ns=(second, second))
    os.utime(write(helper, "VALUE = 3"), ns=(second + 10**8,) * 2)  # of the same size, in the same second
    assert values(run("t.py:task", "n=2")) == ([6], 0)


def test_an_edit_in_mid_sweep_is_marked_as_the_run_ends(here, capsys):
    source = """
        import subprocess

        def task(trial, n: int):
            if n == 2:
                subprocess.run("printf 22 > settings.$END", shell=True, env={"END": "yaml"})  # as an editor would
            return {"value": int(open("settings.yaml").read())}
    """
    write("t.py", source)
    write("settings.yaml", "1")
    run("t.py:task", "n=1,2")
    assert stored("value", "outdated") == [(1, True), (22, False)]
    assert "settings.yaml is not as it was" in " ".join(capsys.readouterr().err.split())
    os.remove("out/outdated.json")
    assert stored("value", "outdated") == [(1, True), (22, False)]


def test_a_pruned_row_rests_on_the_files_of_the_oom_that_pruned_it(here):
    source = (
        "def task(trial, name: str, batch_size: int):\n    open(name)\n    raise RuntimeError('CUDA out of memory')"
    )
    write("t.py", source), write("a", ""), write("b", "")
    run("t.py:task", "name=a,b", "batch_size=1,2", prune=True)
    write("a", "edited")
    run("t.py:task", "name=b", "batch_size=1")
    assert [row for row in stored("name", "status", "outdated") if row[2]] == [
        ("a", "oom", True),
        ("a", "skipped", True),
    ]


def test_a_log_that_other_trials_append_to_and_the_results_themselves_spoil_nothing(here):
    source = """
        import os
        from pathlib import Path

        def task(trial, n: int):
            is_new, found = not os.path.exists("log.csv"), list(Path().rglob("*.yaml"))
            if n % 2:
                raise RuntimeError("CUDA out of memory")
            print(n, file=open("log.csv", "a"), flush=True)
    """
    write("t.py", source)
    assert [run("t.py:task", "n=1,2,3,4").reused for _ in range(2)] == [0, 4]


def test_an_output_folder_that_a_later_trial_makes_outdates_nothing(here):
    write("t.py", "import os\ndef task(trial, n: int):\n    if not os.path.exists('logs') and n == 2: os.mkdir('logs')")
    run("t.py:task", "n=1,2"), run("t.py:task", "n=3")
    assert stored("outdated") == [(False,)] * 3


def test_a_secret_in_a_path_is_not_stored_and_is_followed(here, monkeypatch):
    write("t.py", "import os\ndef task(trial): return {'value': len(open(os.environ['WHERE'] + '/x').read())}")
    sweep = {"task": "t.py:task", "pass_env": ["WHERE"]}
    for folder, text, reused in (("first-secret", "a", 0), ("first-secret", "a", 1), ("other-secret", "bb", 0)):
        monkeypatch.setenv("WHERE", str(write(here / folder / "x", text).parent))
        assert values(run(sweep)) == ([len(text)], reused)
    assert not any(b"-secret" in path.read_bytes() for path in Path("out").rglob("*.json"))


@pytest.mark.parametrize("flag", [True, False])
def test_an_interrupted_rerun_goes_on_and_never_mixes_old_and_new(here, monkeypatch, flag):
    write("t.py", "import os\ndef task(trial, n: int): return {'value': int(os.environ['UNWATCHED'])}")
    monkeypatch.setenv("UNWATCHED", "1")
    run("t.py:task", "n=1,2,3,4")
    monkeypatch.setenv("UNWATCHED", "2")
    assert run("t.py:task", "n=1,2,3", rerun=True, interrupt_after=1) is None
    assert stored("n", "value", "outdated") == [(1, 2, False), (2, 1, True), (3, 1, True), (4, 1, False)]
    assert values(run("t.py:task", "n=1,2,3", rerun=flag)) == ([2, 2, 2], 1)
    assert run("t.py:task", "n=1,2,3", rerun=True).reused == 0


def test_a_rerun_that_other_commands_have_finished_starts_anew(here):
    write("t.py", "def task(trial, n: int): pass")
    run("t.py:task", "n=1,2", rerun=True, interrupt_after=1)
    run("t.py:task", "n=2")
    assert run("t.py:task", "n=1,2", rerun=True).reused == 0


def test_an_interrupted_rerun_of_a_search_outdates_its_answer_until_it_is_done(here):
    write("t.py", GROWS.format(1))
    run("t.py:task", LIMIT, largest=search())
    run("t.py:task", LIMIT, largest=search(), rerun=True, interrupt_after=2)
    assert stored("outdated", table="fits") == [(True,)]
    assert run("t.py:task", LIMIT, largest=search(), rerun=True).reused == 2
    assert stored("largest", "outdated", table="fits") == [(20, False)]


def test_a_search_that_a_newer_row_contradicts_is_outdated(here, monkeypatch):
    write("t.py", GROWS.format("int(__import__('os').environ.get('UNWATCHED', 1))"))
    run("t.py:task", LIMIT, largest=search())
    run("t.py:task", LIMIT, "n=20", rerun=True)
    assert stored("outdated", table="fits") == [(False,)]
    monkeypatch.setenv("UNWATCHED", "4")
    run("t.py:task", LIMIT, "n=20", rerun=True)
    assert stored("outdated", table="fits") == [(True,)]


def test_two_files_of_one_name_keep_their_own_rows(here):
    for folder, value in (("a", 1), ("b", 2)):
        write(f"{folder}/bench.py", IMPORTS)
        write(f"{folder}/helper.py", f"VALUE = {value}")
    for reused in (0, 1):
        for folder, value in (("a", 1), ("b", 2)):
            done = run(f"{folder}/bench.py:task")
            assert (values(done), done.results.trials["task"].item()) == (([value], reused), "bench.py:task")
    assert stored("task", "value", "outdated") == [("bench.py:task (b)", 2, False), ("bench.py:task", 1, False)]
    assert len(set(stored("trial_id"))) == 1
    os.rename("a", "moved")
    assert values(run("moved/bench.py:task")) == ([1], 1)


def test_searches_that_differ_in_their_bounds_keep_their_own_answers(here):
    write("t.py", GROWS.format(1))
    for bounds in ({}, {"max": 8}, {"step": 8}, {"max": 8}):
        run("t.py:task", LIMIT, largest=search(**bounds))
    assert stored("bounds", "largest", table="fits") == [("max=8", 8), ("step=8", 16), (None, 20)]
    assert "step=8" in invoke("show", "out").stdout
    shutil.copytree("out", "copy")
    compared = orchestrator.compare("out", "copy").filter(metric="largest")
    assert sorted(compared.select("base", "new").rows()) == [(8, 8), (16, 16), (20, 20)]


def test_a_changed_default_leaves_one_row_for_each_value(here):
    write("t.py", "def task(trial, n: int = 1): return {'value': n}")
    run("t.py:task", "n=1,2")
    write("t.py", "def task(trial, n: int = 2): return {'value': n * 10}")
    run("t.py:task")
    assert stored("n", "value", "outdated") == [(1, 1, True), (2, 20, False)]
    run("t.py:task", "n=1,2")
    assert stored("n", "value", "outdated") == [(1, 10, False), (2, 20, False)]
    write("t.py", "def task(trial, n: int = 2, added: int = 0): return {'value': n * 100}")
    run("t.py:task", "n=1,2")
    assert stored("n", "value") == [(1, 100), (2, 200)]


def test_a_task_keeps_its_own_columns_named_outdated_and_bounds(here):
    write("t.py", "def task(trial, n: int, bounds: str = 'mine'): return {'outdated': 'mine'}")
    run("t.py:task", LIMIT, largest=search(max=2))
    assert stored("outdated", "_outdated", "bounds", "_bounds", table="fits") == [("mine", False, "mine", "max=2")]
    assert "mine" in invoke("show", "out").stdout


def test_rows_and_searches_of_the_first_release_are_judged_and_replaced(here):
    """That release stored the digests of modules in `@code`, and left a search's bounds out of its id."""
    write("t.py", IMPORTS), write("helper.py", "VALUE = 1")
    run("t.py:task", LIMIT, largest=search(max=2)), run("t.py:task", "n=9")
    (bounded,) = Path("out/searches").iterdir()
    run("t.py:task", LIMIT, largest=search(), out="unbounded")
    (early,) = Path("unbounded/searches").iterdir()
    answer = {
        name: value for name, value in json.loads(bounded.read_text()).items() if name not in ("bounds", "probe_rows")
    }
    write(bounded.with_name(early.name), json.dumps(answer | {"search_id": early.stem}))
    code = json.dumps({name: digests.of_file(name) for name in ("t.py", "helper.py")})
    early_rows = [
        row | {"@provenance": None, "@reusable": None, "@code": code}
        for row in parts.read_all(Path("out/parts"))[0].to_dicts()
    ]
    for path in (bounded, *Path("out").glob("*.parquet"), *Path("out/parts").iterdir()):
        path.unlink()
    parts.write(Path("out/parts"), "pack-1", parts.to_table(early_rows))

    run("t.py:task", LIMIT, largest=search(max=2))
    assert stored("bounds", "outdated", table="fits") == [("max=2", False)] and (9, False) in stored("n", "outdated")
    write("helper.py", "VALUE = 22")
    run("t.py:task", "n=1")
    assert (9, True) in stored("n", "outdated")


def test_the_real_command_goes_on_with_a_rerun_after_ctrl_c(here):
    source = """
        import os, time

        def task(trial, n: int):
            if n == 2 and "STALL" in os.environ:
                open("stalled", "w").close()
                time.sleep(600)
            return {"value": int(os.environ["UNWATCHED"])}
    """
    write("t.py", source)
    command = ("run", "t.py:task", "n=1,2,3", "--out", "out", "--rerun")
    vramsweep(*command, env={"UNWATCHED": "1"})
    driver = start(*command, env=os.environ | {"UNWATCHED": "2", "STALL": ""})
    wait_for(lambda: Path("stalled").exists() and (1, 2) in stored("n", "value"))
    driver.send_signal(signal.SIGINT)
    assert "run the same command to go on" in driver.communicate()[1]
    assert {value for value, outdated in stored("value", "outdated") if not outdated} == {2}
    resumed = rows(*command, env={"UNWATCHED": "3"})
    assert [row["value"] for row in resumed][:2] == [2, 3] and not any(row["outdated"] for row in resumed)
