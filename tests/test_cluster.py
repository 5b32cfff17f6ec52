"""A real Ray cluster of several nodes, with logical GPUs."""

import itertools
import json
import os
from pathlib import Path

import polars as pl
import psutil
import pytest
from clustering import loopback_cluster
from support import living, rows, start, vramsweep, wait_for, write

from orchestrator.machine import hardware

pytestmark = pytest.mark.skipif(bool(hardware.look().gpus), reason="its GPUs are logical, and would meet real ones")

TASK = """
    import os, time
    from pathlib import Path
    import orchestrator, vramsweep
    from beside import helper

    def task(trial, n: int, meet: str, table: Path | None = None, broken: str = "", hold: str = ""):
        slot = os.environ["NODE_NAME"] + "/" + os.environ["CUDA_VISIBLE_DEVICES"]
        began = time.time()
        print("on", slot, os.environ.get("PASSED"))
        if broken and slot.startswith(broken):
            raise RuntimeError("uncorrectable ECC error")
        Path(meet, slot.replace("/", "-")).write_text(str(os.getpid()))
        while hold and not Path(meet, hold).exists():
            time.sleep(0.05)
        time.sleep(0.1)
        places = [__file__, helper.__file__, orchestrator.__file__, vramsweep.__file__, str(table or __file__)]
        read = table and table.read_text()
        return {"slot": slot, "began": began, "ended": time.time(), "places": places, "read": read}
"""


@pytest.fixture(scope="module")
def cluster():
    with loopback_cluster() as running:
        running.tell("add", "a", "A100")
        running.tell("add", "b", "H100", "3,GPU-5c1d")
        yield running


@pytest.fixture
def words(here, cluster):
    write("t.py", TASK)
    write("beside/helper.py", "")
    (here / "meet").mkdir()
    return ["run", "t.py:task", f"meet={here / 'meet'}", "--address", cluster.address, "--format", "json"]


def count(n):
    return f"n={','.join(map(str, range(n)))}"


def test_each_gpu_has_one_trial_at_a_time_of_the_type_asked_for_with_code_that_travelled(here, cluster, words):
    write("table.txt", "small data")
    write("s.yaml", "task: t.py:task\npass_env: [PASSED]\nparams: {table: table.txt}\ngrid: {gpu_type: [a100, H100]}")
    words = [word.replace("t.py:task", "s.yaml") for word in words]
    trials = json.loads(vramsweep(*words, count(8), env=cluster.env | {"PASSED": "p"}).stdout)
    assert [(row["status"], row["slot"][0]) for row in trials] == [("ok", "a")] * 8 + [("ok", "b")] * 8
    for one, other in itertools.combinations(trials, 2):
        assert one["slot"] != other["slot"] or one["ended"] < other["began"] or other["ended"] < one["began"]
    assert {row["slot"] for row in trials} <= {"a/0", "a/1", "b/3", "b/GPU-5c1d"}
    first = trials[0]
    assert all("runtime_resources" in place for place in first["places"]) and first["read"] == "small data"
    assert (here / "results/s" / first["log"]).read_text() == f"on {first['slot']} p\n"
    again = json.loads(
        vramsweep(*words, count(8), "--address", "auto", env=cluster.env | {"RAY_ADDRESS": cluster.address}).stdout
    )
    assert [row["row_id"] for row in again] == [row["row_id"] for row in trials]


@pytest.mark.parametrize(
    ("extra", "env", "said"),
    [
        (["gpu_type=B200"], {}, "'B200' was asked for, and the cluster has A100, H100"),
        (["world_size=3"], {}, "the cluster's largest has 2 usable. Add peers=emulated"),
        (["--device", "cuda"], {}, "the cluster has no working GPU"),
        ([], {"RAY_AUTH_TOKEN": "0" * 64}, "the token is wrong"),
    ],
    ids=["type", "ranks", "cuda", "token"],
)
def test_what_the_cluster_cannot_do_is_refused(cluster, words, extra, env, said):
    assert said in vramsweep(*words, "n=1", *extra, env=cluster.env | env, code=2).stderr


def test_wide_and_narrow_trials_share_a_node_in_turn_and_no_gpu_is_held_twice(cluster, words):
    cases = [{"n": n, "world_size": 2 if n in (3, 9) else 1} for n in range(14)]
    write("s.yaml", json.dumps({"task": "t.py:task", "params": {"gpu_type": "A100"}, "cases": cases}))
    trials = json.loads(vramsweep("run", "s.yaml", *words[2:], env=cluster.env).stdout)
    assert [row["status"] for row in trials] == ["ok"] * 14
    held = {row["n"]: set(row["slot"][2:].split(",")) for row in trials}
    assert [len(held[row["n"]]) for row in trials] == [case["world_size"] for case in cases]
    for one, later in itertools.combinations(trials, 2):
        if one["world_size"] != later["world_size"]:  # neither kind overtakes the other
            assert one["ended"] < later["began"]
        elif held[one["n"]] & held[later["n"]]:
            assert one["ended"] < later["began"] or later["ended"] < one["began"]


def test_a_card_that_fails_every_trial_is_taken_out_of_use(here, cluster, words):
    with start(*words, count(12), "gpu_type=A100", "broken=a/1", "hold=go", env=os.environ | cluster.env) as driver:
        wait_for(lambda: len(list(here.glob("results/task/parts/*.arrow"))) >= 2)
        Path("meet/go").touch()
        printed, said = driver.communicate(timeout=200)
    assert driver.returncode == 0, said
    assert [(row["status"], row["slot"]) for row in json.loads(printed)] == [("ok", "a/0")] * 12
    assert "GPU 1 is out of use" in said and "uncorrectable ECC error" in said


def test_a_card_that_goes_bad_after_a_success_is_taken_out_of_use(here, cluster):
    write(
        "t.py",
        f"""
        import os, pathlib, time

        def task(trial, n: int):
            card, tries = os.environ["CUDA_VISIBLE_DEVICES"], pathlib.Path({str(here / "tries")!r})
            if card == "1":
                tries.write_text(tries.read_text() + "x")
                assert tries.read_text() == "x", "fallen off the bus"
            while card == "0" and len(tries.read_text()) < 4:
                time.sleep(0.05)
            return {{"gpu": card}}
        """,
    )
    write("tries", "")
    done = vramsweep(
        "run", "t.py:task", count(8), "gpu_type=A100", "--address", cluster.address, "--format", "json", env=cluster.env
    )
    assert sorted((row["status"], row["gpu"]) for row in json.loads(done.stdout)) == [("ok", "0")] * 7 + [("ok", "1")]
    assert "GPU 1 is out of use" in done.stderr and "fallen off the bus" in done.stderr


def test_the_last_card_of_a_type_is_never_quarantined(cluster, words):
    done = vramsweep(*words, count(8), "gpu_type=A100", "broken=a", "--keep-going", env=cluster.env, code=1)
    assert [row["status"] for row in json.loads(done.stdout)] == ["error"] * 8


def test_doctor_examines_each_node(cluster):
    findings = rows("doctor", "--address", cluster.address, env=cluster.env, code=1)
    offers = sorted(finding["detail"].partition(",")[0] for finding in findings if finding["check"] == "ray")
    assert offers == ["offers 2 GPUs of type A100 and 2 CPUs", "offers 2 GPUs of type H100 and 2 CPUs"]
    assert [finding["status"] for finding in findings if finding["check"] == "bitsandbytes"] == ["ok", "ok"]


def test_demand_shows_nodes_that_join_get_work_and_losing_one_costs_no_row(here, cluster, words):
    with start(*words, count(9), "hold=go", "gpu_type=l4", "--wait", env=os.environ | cluster.env) as driver:
        wait_for(lambda: cluster.tell("demand") >= 9)
        cluster.tell("add", "c", "L4")
        wait_for(Path("meet/c-0").exists)
        cluster.tell("add", "d", "L4")
        wait_for(Path("meet/d-0").exists)
        doomed = psutil.Process(int(Path("meet/c-0").read_text()))
        cluster.tell("remove", "c")
        wait_for(lambda: not living([doomed]))
        Path("meet/go").touch()
        printed, said = driver.communicate(timeout=200)
    assert driver.returncode == 0, said
    assert "runs again" in said and len(json.loads(printed)) == 9
    assert sorted(pl.read_parquet("results/task/trials.parquet").select("n", "status").rows()) == [
        (n, "ok") for n in range(9)
    ]
    assert pl.read_parquet("results/task/history.parquet").is_empty()
    cluster.tell("remove", "d")

    # Resumed while its nodes are away, it must not run again what the node that then joins has already done.
    with start(*words, count(9), "hold=go", "gpu_type=l4", "--wait", env=os.environ | cluster.env) as driver:
        assert "to run: 9" in next(line for line in driver.stderr if "to run" in line or "reused" in line)
        cluster.tell("add", "e", "L4")
        _, said = driver.communicate(timeout=200)
    cluster.tell("remove", "e")
    assert "9 ok (9 reused)" in said and not list(here.glob("meet/e-*"))
