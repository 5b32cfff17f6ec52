"""What needs no GPU must work on macOS, and Windows must be told what to do. Neither system is really here."""

import os
import shutil
import subprocess
import sys

import psutil
import pytest
from support import DATA, living, rows, start, vramsweep, wait_for, write


@pytest.fixture
def macos(here):
    (here / "site").mkdir()
    shutil.copy(DATA / "as_on_macos.py", here / "site/sitecustomize.py")
    return {"PYTHONPATH": str(here / "site")}


def test_what_only_linux_has_is_really_hidden(macos):
    code = """
import os, pathlib, sys
__package__ = "orchestrator.machine"
print(sys.platform == "darwin", hasattr(os, "sched_getaffinity"))
pathlib.Path("/proc/cpuinfo").read_text()
"""
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | macos, capture_output=True, text=True)
    assert done.stdout == "True False\n" and "FileNotFoundError" in done.stderr


def test_predicting_and_reading_results_need_nothing_of_linux(here, macos):
    write(
        "train.py",
        """
        import sys, torch
        weights = torch.zeros(int(sys.argv[1]), 2**28, device="cuda")
        open("checkpoint", "w").write("x")
        """,
    )
    write(
        "s.yaml",
        """
        params: {card: t4}
        cases:
          - {task: prefill, model: toy-llama, seq_len: 16, dtype: float16}
          - {task: script, script: train.py, args: "{gib}", until: end, grid: {gib: [2, 20]}}
        """,
    )
    trials = rows("predict", "s.yaml", env=macos)
    assert [row["status"] for row in trials] == ["ok", "ok", "oom"]
    assert trials[1]["peak_allocated_bytes"] == 2 * 2**30 and not (here / "checkpoint").exists()
    assert rows("plan", "prefill", "model=toy-llama", "batch_size=2", "card=l4", env=macos)[0]["tokens_per_s"] > 0
    assert "oom" in vramsweep("show", "results/s", env=macos).stdout
    assert rows("query", "results/s", "select count(*) as n from trials", env=macos) == [{"n": 3}]
    vramsweep("report", "results/s", "-o", "report.html", env=macos)
    assert "toy-llama" in (here / "report.html").read_text()


def test_a_killed_prediction_leaves_no_process_without_linuxs_help(here, macos):
    # Without Landlock, a native call is the one way to create a real file.
    write("t.py", "import ctypes, time\ndef task(trial): ctypes.CDLL(None).mkdir(b'began', 0o700); time.sleep(600)")
    with start("predict", "t.py:task", env=os.environ | macos) as driver:
        wait_for((here / "began").exists)
        started = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    try:
        wait_for(lambda: not living(started), explain=lambda: [each.cmdline() for each in living(started)])
    finally:
        for process in living(started):
            process.kill()


@pytest.mark.parametrize(
    ("use", "code"), [("from orchestrator.cli import main; main(['predict', 'train'])", 2), ("orchestrator.predict", 1)]
)
def test_windows_is_pointed_to_wsl2(use, code):
    windows = (
        "import click, os, signal, sys; sys.platform = 'win32'; sys.modules.update(fcntl=None, resource=None); "
        "del os.fork, signal.SIGKILL, signal.SIGHUP, signal.SIGPIPE"
    )
    command = [sys.executable, "-P", "-c", f"{windows}; import orchestrator; {use}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == code and "WSL2" in done.stderr.splitlines()[-1]
