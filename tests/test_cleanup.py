"""However the driver or a worker ends, nothing is left running and nothing finished is lost."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import polars as pl
import psutil
import pytest
from support import COMMAND, invoke, living, rows, start, trial_of, wait_for, write

TASK = """
    import os, signal, subprocess, time
    from pathlib import Path

    def task(trial, n: int):
        with open("runs", "a") as runs:
            print(n, file=runs)
        if n == 2 and not Path("stuck").exists():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            Path("pid").write_text(str(os.getpid()))
            Path("pid").rename("stuck")
            time.sleep(600)
"""
WAITS = """
    import time
    from pathlib import Path

    def task(trial):
        Path("started").touch()
        while not Path("go").exists():
            time.sleep(0.01)
"""
WORDS = ("run", "t.py:task", "n=0,1,2,3")


@pytest.fixture
def stuck(here):
    """A sweep whose third trial hangs: the driver, and every process below it."""
    write("t.py", TASK)
    with start(*WORDS, start_new_session=True) as driver:
        family = []
        try:
            wait_for(lambda: Path("stuck").exists() and len(list(here.glob("results/task/parts/*.arrow"))) == 2)
            family = psutil.Process(driver.pid).children(recursive=True)
            assert {"raylet", "gcs_server", "sleep"} <= {process.name() for process in family}
            yield driver, family
        finally:
            driver.kill()
            for process in living(family):
                process.kill()


def all_end(processes):
    wait_for(lambda: not living(processes), 10, lambda: [process.cmdline()[:1] for process in living(processes)])


def ray_folder(family):
    return Path(next(p.cmdline()[-1] for p in family if "orchestrator.clusters.janitor" in p.cmdline()))


def test_rays_daemons_outlive_a_hang_up_until_the_driver_ends_them(stuck):
    driver, family = stuck
    for process in family:
        if process.name() in ("raylet", "gcs_server"):
            process.send_signal(signal.SIGHUP)
    os.kill(int(Path("stuck").read_text()), signal.SIGKILL)
    driver.communicate(timeout=120)
    assert pl.read_parquet("results/task/trials.parquet")["status"].to_list() == ["ok", "ok", "crashed", "ok"]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=["ctrl-c", "sigterm", "hang-up"])
def test_an_interrupt_ends_everything_and_leaves_the_tables(stuck, how):
    driver, family = stuck
    (os.kill if how == signal.SIGTERM else os.killpg)(driver.pid, how)  # a terminal signals the whole group
    _, said = driver.communicate(timeout=60)
    assert driver.returncode == 130
    assert "Traceback" not in said
    all_end(family)
    assert pl.read_parquet("results/task/trials.parquet").select("n", "status").rows() == [(0, "ok"), (1, "ok")]


def test_a_sweep_under_nohup_that_is_suspended_beyond_its_timeout_goes_on(here):
    write("t.py", WAITS)
    words = ["nohup", *COMMAND, "run", "t.py:task", "--timeout", "5", "--format", "json"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as driver:
        wait_for(Path("started").exists)
        driver.send_signal(signal.SIGHUP)
        family = psutil.Process(driver.pid).children(recursive=True)
        for process in family:
            process.suspend()
        time.sleep(6)
        for process in family:
            process.resume()
        time.sleep(0.5)  # so that the watchdog finds the trial still running
        Path("go").touch()
        (row,) = json.loads(driver.communicate(timeout=120)[0])
    assert row["status"] == "ok" and "suspended" in row["warnings"]


def test_a_killed_driver_leaves_nothing_and_the_same_command_goes_on(stuck):
    driver, family = stuck
    folder = ray_folder(family)
    assert invoke("query", "results/task", "select n from trials", "--format", "csv").stdout.split() == ["n", "0", "1"]
    second = invoke(*WORDS)
    assert (second.exit_code, "another vramsweep is writing here" in second.stderr) == (2, True)

    driver.kill()
    all_end(family)
    assert not folder.exists()
    Path(f"results/task/parts/.vramsweep-{'0' * 32}.tmp").write_bytes(b"ARROW1")
    assert [row["n"] for row in rows("show", "results/task")] == [0, 1]
    assert [(row["n"], row["status"]) for row in rows(*WORDS)] == [(n, "ok") for n in range(4)]
    assert Path("runs").read_text().split() == ["0", "1", "2", "2", "3"]


@pytest.mark.parametrize("generation", [0, 1], ids=["server", "keeper"])
def test_killing_either_process_of_the_warm_server_leaves_nothing(here, generation):
    source = f"""
        import psutil, subprocess, time
        def task(trial):
            print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
            psutil.Process().parents()[{generation}].kill()
            time.sleep(600)
    """
    outcome = trial_of(f"{write('killer.py', source)}:task")
    assert outcome.status == "crashed"
    wait_for(lambda: not psutil.pid_exists(int(outcome.log)), 10)


def test_a_keeper_killed_as_it_cleans_up_leaves_nothing(here):
    """A Ray worker that exits kills the keeper, which may be at any point of its own cleaning."""
    source = """
        import os, psutil, signal, subprocess, time
        from orchestrator.machine import processes

        ready, tell = os.pipe()
        processes.adopt_orphans()
        keeper = os.getpid()
        if not os.fork():
            signal.signal(signal.SIGTERM, processes.leave)
            processes.adopt_orphans()
            processes.die_with_parent(keeper, signal.SIGTERM)
            print(subprocess.Popen(["sleep", "600"], start_new_session=True, stdout=subprocess.DEVNULL).pid, flush=True)
            os.write(tell, b".")
            time.sleep(600)
        os.read(ready, 1)
        psutil.Process.kill = lambda process: [os.kill(pid, signal.SIGKILL) for pid in (process.pid, keeper)]
        processes.end_children()
    """
    done = subprocess.run([sys.executable, "-P", write("keeper.py", source)], stdout=subprocess.PIPE, timeout=60)
    assert done.returncode == -signal.SIGKILL
    left = [process for process in psutil.process_iter() if process.pid == int(done.stdout)]
    try:
        all_end(left)
    finally:
        for process in living(left):
            process.kill()


def test_a_killed_worker_takes_its_trial_along_and_the_trial_runs_again(stuck):
    driver, family = stuck
    (worker,) = (process for process in living(family) if process.name().startswith("ray::"))
    keeper = psutil.Process(int(Path("stuck").read_text())).parents()[1]
    below = [keeper, *keeper.children(recursive=True)]
    assert "sleep" in [process.name() for process in below]
    worker.kill()
    all_end(below)
    _, said = driver.communicate(timeout=120)
    assert driver.returncode == 0, said
    assert "its Ray worker died" in said
    assert sorted((row["n"], row["status"]) for row in rows("show", "results/task")) == [(n, "ok") for n in range(4)]
