"""Whatever a trial does, it gets one row, and the sweep goes on. One real sweep holds them all."""

import json
import math
from pathlib import Path

import polars as pl
import psutil
import pytest
from support import invoke, vramsweep, write

SECRET = "swordfish-1234"
TASK = r"""
    import ctypes, os, signal, subprocess, sys, time
    import torch

    COUNTER = []

    def fail(text, kind=RuntimeError):
        raise kind(text)

    def wrapped():
        try:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has")
        except Exception as error:
            raise ValueError("loading failed") from error

    def hang():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600)

    def say_and(text, then):
        print(text, file=sys.stderr)
        then()

    def eat():
        held = []
        while len(held) < 40:
            held.append(b"x" * 2**26)
            time.sleep(0.02)

    def daemon():
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        return {"child": child.pid}

    def leak(trial):
        print("using", os.environ["MY_KEY"], os.environ["SOME_TOKEN"])
        trial.save("notes/key.txt", os.environ["MY_KEY"])
        trial.warn(os.environ["MY_KEY"])
        fail("bad key " + os.environ["MY_KEY"])

    def odd():
        return {"nan": float("nan"), "scalar": torch.tensor(2.5), "vector": torch.arange(3), "thing": object(),
                "big": torch.zeros(10**5), "nested": {"a": 1}, "huge": 2**70, "formula": "=1+1", "signal": 7}

    def act(trial, how: str):
        with trial.stage("load"):
            weights = torch.zeros(256)
        with trial.stage("work"):
            COUNTER.append(1)
            return {
                "raise": lambda: fail("no good", KeyError),
                "abort": os.abort,
                "segfault": lambda: ctypes.string_at(0),
                "sigkill": lambda: say_and("CUDA out of memory, but handled", lambda: os.kill(os.getpid(), 9)),
                "exit": lambda: sys.exit(0),
                "exit-true": lambda: sys.exit(True),
                "_exit": lambda: os._exit(0),
                "hang": hang,
                "kill-server": lambda: (os.kill(os.getppid(), 9), time.sleep(600)),
                "limit": lambda: torch.ones(2**40),
                "wrapped": wrapped,
                "bitsandbytes": lambda: say_and("Error out of memory at line 380 in file ops.cu", lambda: os._exit(1)),
                "bad_alloc": lambda: say_and("  what():  std::bad_alloc", os.abort),
                "memory-error": lambda: bytearray(2**60),
                "eat": eat,
                "print": lambda: print("first\n" + "0123456789abcdef\n" * 3_000_000 + "last"),
                "stdin": lambda: {"read": sys.stdin.read()},
                "odd": odd,
                "not-a-dict": lambda: torch.ones(2),
                "reserved": lambda: {"wall_s": 1},
                "daemon": daemon,
                "fork": lambda: {"pid": os.fork() and os.wait()[0]},
                "leak": lambda: leak(trial),
                "skip": lambda: trial.skip("cannot exist"),
                "count": lambda: {"count": len(COUNTER), "modules": [m for m in ("ray", "polars") if m in sys.modules]},
            }[how]()
"""
# status, exit code, signal
FAILURES = {
    "raise": ("error", None, None),
    "abort": ("crashed", None, "SIGABRT"),
    "segfault": ("crashed", None, "SIGSEGV"),
    "sigkill": ("crashed", None, "SIGKILL"),
    "exit": ("crashed", 0, None),
    "exit-true": ("crashed", 1, None),
    "_exit": ("crashed", 0, None),
    "hang": ("timeout", None, "SIGKILL"),
    "kill-server": ("crashed", None, None),
    "limit": ("oom", None, None),
    "wrapped": ("oom", None, None),
    "bitsandbytes": ("oom", 1, None),
    "bad_alloc": ("host_oom", None, "SIGABRT"),
    "memory-error": ("host_oom", None, None),
    "eat": ("host_oom", None, "SIGKILL"),
    "leak": ("error", None, None),
}
OTHERS = ("print", "stdin", "odd", "not-a-dict", "reserved", "daemon", "fork", "skip", "count")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    home = tmp_path_factory.mktemp("misbehaving")
    write(home / "acts.py", TASK)
    sweep = {"task": "acts.py:act", "grid": {"how": [*FAILURES, *OTHERS]}, "params": {"memory_limit": "1GiB"}}
    write(
        home / "s.json", json.dumps(sweep | {"pass_env": ["MY_KEY", "BACKEND"], "timeout": 8, "host_memory": "900MiB"})
    )
    # The value of BACKEND is hidden too, and is also part of a column's name.
    env = {"MY_KEY": SECRET, "BACKEND": "transformers", "SOME_TOKEN": SECRET[::-1], "CUDA_VISIBLE_DEVICES": ""}
    done = vramsweep("run", "s.json", "--out", "out", cwd=home, env=env, code=1, input="typed")
    (home / "out" / "printed.txt").write_text(done.stdout + done.stderr)
    return home / "out"


@pytest.fixture(scope="module")
def by_act(folder):
    trials = pl.read_parquet(folder / "trials.parquet")
    assert sorted(trials["how"]) == sorted([*FAILURES, *OTHERS])
    return {row["how"]: row for row in trials.iter_rows(named=True)}


@pytest.mark.parametrize("how", FAILURES)
def test_a_failure_has_its_status_stage_and_cause(folder, by_act, how):
    row = by_act[how]
    assert (row["status"], row["exit_code"], row["_signal"]) == FAILURES[how]
    assert (row["stage"], row["weights_bytes"], row["peak_allocated_bytes"]) == ("work", 1024, None)
    stages = pl.read_parquet(folder / "stages.parquet").filter(row_id=row["row_id"])
    assert stages.select("stage", "allocated_bytes").rows() == [("load", 1024)]
    assert f"{row['status']} how={how}" in (folder / "printed.txt").read_text()


def test_an_oom_says_how_much_was_asked_for(by_act):
    assert (by_act["limit"]["oom_requested_bytes"], by_act["wrapped"]["oom_requested_bytes"]) == (2**42, 2**31)


@pytest.mark.parametrize(("how", "frame"), [("raise", "in fail"), ("segfault", "in string_at"), ("hang", "in hang")])
def test_the_story_of_a_failure_shows_where_it_was(folder, by_act, how, frame):
    told = invoke("show", folder, by_act[how]["trial_id"][:8]).stdout
    assert frame in told.partition("The log ends:")[2]
    assert "in the stage work" in told


def test_endless_output_keeps_its_beginning_and_end(folder, by_act):
    log = (folder / by_act["print"]["log"]).read_text()
    assert by_act["print"]["status"] == "ok"
    assert log.startswith("first\n") and log.endswith("last\n") and "left out" in log and len(log) < 10**6


def test_stdin_is_empty(by_act):
    assert by_act["stdin"]["read"] == ""


def test_odd_metrics_are_kept_where_they_can_be(by_act):
    row = by_act["odd"]
    assert math.isnan(row["nan"])
    assert (row["scalar"], row["vector"], row["nested_a"], row["huge"], row["signal"]) == (
        2.5,
        [0, 1, 2],
        1,
        str(2**70),
        7,
    )
    assert "'thing' is not kept" in row["warnings"] and "'big' is not kept" in row["warnings"]
    assert (by_act["not-a-dict"]["status"], "return a dict" in by_act["not-a-dict"]["warnings"]) == ("ok", True)


def test_json_has_no_nan_and_csv_no_formula(folder):
    sql = "select nan, formula, -1 as n from trials where how = 'odd'"
    assert json.loads(invoke("query", folder, sql, "--format", "json").stdout) == [
        {"nan": None, "formula": "=1+1", "n": -1}
    ]
    assert invoke("query", folder, sql, "--format", "csv").stdout == "nan,formula,n\nnan,'=1+1,-1\n"


def test_a_reserved_metric_is_refused_by_name(by_act):
    assert by_act["reserved"]["status"] == "error"
    assert "'wall_s' is a reserved column" in by_act["reserved"]["error"]


def test_a_trials_children_end_with_it_and_do_not_speak_for_it(by_act):
    assert not psutil.pid_exists(by_act["daemon"]["child"])
    assert by_act["fork"]["pid"] > 0


def test_a_trial_sees_nothing_of_the_ones_before(by_act):
    assert (by_act["count"]["count"], by_act["count"]["modules"]) == (1, [])


def test_a_skip_has_its_reason(by_act):
    assert (by_act["skip"]["status"], by_act["skip"]["error"]) == ("skipped", "cannot exist")


def test_secrets_reach_the_trial_and_nothing_else(folder, by_act):
    assert by_act["leak"]["error"] == "RuntimeError: bad key [hidden]"
    assert by_act["leak"]["transformers_version"]
    assert (folder / "files" / by_act["leak"]["row_id"] / "notes/key.txt").read_text() == "[hidden]"
    for path in filter(Path.is_file, folder.rglob("*")):
        assert SECRET.encode() not in path.read_bytes() and SECRET[::-1].encode() not in path.read_bytes()


def test_debug_runs_a_stored_trial_under_a_debugger(folder, by_act):
    done = vramsweep("debug", folder, by_act["raise"]["trial_id"][:8], "--pdb", input="p text.upper()\nc\n", code=1)
    assert "'NO GOOD'" in done.stdout
    assert "error: in work KeyError" in done.stdout


def test_one_error_in_trial_after_trial_stops_the_sweep_but_ooms_do_not(here):
    write(
        "same.py",
        """
        def task(trial, n: int):
            raise RuntimeError("CUDA out of memory" if n < 8 else f"no kernel for size {n}")
        """,
    )
    sizes = f"n={','.join(map(str, range(20)))}"
    done = vramsweep("run", "same.py:task", sizes, "--format", "json", code=1)
    assert [row["status"] for row in json.loads(done.stdout)][:13] == ["oom"] * 8 + ["error"] * 5
    assert "stopped early" in done.stderr and "no kernel for size" in done.stderr and "--keep-going" in done.stderr
    assert len(json.loads(done.stdout)) < 20
    assert (
        len(json.loads(vramsweep("run", "same.py:task", sizes, "--keep-going", "--format", "json", code=1).stdout))
        == 20
    )
