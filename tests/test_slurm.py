"""The Slurm script: on a real Slurm of one node, and for several nodes against stand-ins."""

import os
import shutil
import subprocess
from pathlib import Path

import polars as pl
import pytest
from one_node_slurm import one_node_slurm, why_unavailable
from plain_install import plain_install
from support import invoke, wait_for, write

TASK = """
    import os, time

    def task(trial, n: int):
        while os.path.exists(f"hold-{n}"):
            open(f"waiting-{n}", "w")
            time.sleep(0.1)
        return {"job": os.environ["SLURM_JOB_ID"], "visible": os.environ["CUDA_VISIBLE_DEVICES"]}
"""


def write_script(*words):
    result = invoke("cluster", "template", "slurm", *words, "-o", "job.sh")
    assert result.exit_code == 0, result.stderr


@pytest.fixture
def slurm(here):
    if why := why_unavailable():
        pytest.skip(why)
    with one_node_slurm() as running:
        yield running


def test_a_plain_install_sweeps_and_resumes_after_scancel_and_the_time_limit(here, tmp_path_factory, slurm):
    commands = plain_install(tmp_path_factory.mktemp("plain"))
    assert subprocess.run([commands / "python", "-c", "import grpc"], capture_output=True).returncode
    # As pipx leaves it: only vramsweep is on the PATH.
    (here / "bin").mkdir()
    (here / "bin/vramsweep").symlink_to(commands / "vramsweep")
    env = os.environ | {"PATH": f"{here / 'bin'}:{os.defpath}", "HOME": str(here)}
    write("ray_bootstrap_config.yaml", "{}")  # if Ray's API server did start, this would keep it from probing
    write("t.py", TASK)
    write_script("t.py:task", "n=1,2,3", "--nodes", 1, "--partition", "gpu")
    jobs = []

    def submit(held):
        for file in here.glob("hold-*"):
            file.unlink()
        write(f"hold-{held}", "")
        jobs.append(slurm.run("bash", "job.sh", env=env).split()[-1])

    def said():
        return Path(f"slurm-{jobs[-1]}.out").read_text()

    def wait_for_trial(n):
        wait_for(lambda: Path(f"waiting-{n}").exists() or not slurm.run("squeue", "--noheader"), explain=said)
        assert Path(f"waiting-{n}").exists(), said()

    def trials():
        return pl.read_parquet("results/task/trials.parquet").sort("n").select("n", "status", "job").rows()

    submit(held=2)
    wait_for_trial(2)
    slurm.run("scancel", jobs[0])
    assert slurm.ended_as(jobs[0]) == "CANCELLED"
    assert trials() == [(1, "ok", jobs[0])], said()

    submit(held=3)
    wait_for_trial(3)
    slurm.run("scontrol", "update", f"JobId={jobs[1]}", "EndTime=now+1")
    assert slurm.ended_as(jobs[1]) == "TIMEOUT"
    assert trials() == [(1, "ok", jobs[0]), (2, "ok", jobs[1])], said()

    submit(held=None)
    assert slurm.ended_as(jobs[2]) == "COMPLETED", said()
    assert trials() == [(n, "ok", job) for n, job in enumerate(jobs, 1)]
    assert "3 ok (2 reused)" in said()
    assert not list(here.glob(".ray-token.*"))
    for job in jobs:
        assert not list(Path(f"/tmp/ray{job}").glob("ray/session_2*/logs/dashboard.*"))
        shutil.rmtree(f"/tmp/ray{job}")


STAND_INS = {
    "scontrol": """
        [[ $2 != node ]] || exec echo "NodeName=$3 NodeAddr=$3-fast NodeHostName=$3"
        printf '%s\\n' node1 node2 node3
    """,
    "srun": 'while [[ $1 == --* ]]; do [[ $1 != --nodelist=* ]] || export NODE=${1#*=}; shift; done; exec "$@"',
    # As on Debian, a node's own name is a loopback address to itself.
    "getent": '[[ $2 == $NODE-fast ]] && echo "127.0.1.1 STREAM" || echo "10.0.0.${2//[^0-9]/} STREAM"',
    "sbatch": 'echo "sbatch $*" >>calls',
    "vramsweep": 'echo "vramsweep offline=$HF_HUB_OFFLINE $(printf "<%s>" "$@")" >>calls; [[ $1 != run ]] || exit 7',
    "ray": """
        [[ $1 != status ]] || exec sed 's/^/ 1 node_/' started
        echo "ray on $NODE $* token=$(stat -c %a.%s "$RAY_AUTH_TOKEN_PATH")$RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" >>calls
        echo $$ >>started
        exec sleep 60
    """,
}


def test_the_script_fetches_first_then_starts_each_node_then_sweeps(here):
    write("t.py", "def task(trial, label: str): ...")
    write("My Sweep.yaml", "task: t.py:task")
    write_script("My Sweep.yaml", "label=a b", "--nodes", 3, "--partition", "gpu", "--account", "lab", "--time", "1-0")
    assert all(
        f"#SBATCH --{line}\n" in Path("job.sh").read_text() for line in ("partition=gpu", "account=lab", "time=1-0")
    )
    for name, body in STAND_INS.items():
        write(f"bin/{name}", f"#!/usr/bin/env bash\n{body}\n").chmod(0o755)
    env = {"PATH": f"{here / 'bin'}:{os.defpath}"}
    subprocess.run(["bash", "job.sh"], env=env, check=True)
    prefetch = "<cluster><prefetch><My Sweep.yaml><label=a b>"
    assert Path("calls").read_text().splitlines() == [f"vramsweep offline= {prefetch}", "sbatch job.sh"]

    job = {"SLURM_JOB_ID": "12345", "SLURM_JOB_NODELIST": "node[1-3]"}
    assert subprocess.run(["bash", "job.sh"], env=env | job, capture_output=True, timeout=50).returncode == 7
    check, head, *workers, run = Path("calls").read_text().splitlines()[2:]
    assert check == f"vramsweep offline=1 {prefetch}"
    assert head.startswith("ray on node1 start --block --node-ip-address=10.0.0.1 ") and "--head --port=22345" in head
    assert sorted(line.split()[2:6:3] for line in workers) == [
        [f"node{n}", f"--node-ip-address=10.0.0.{n}"] for n in (2, 3)
    ]
    assert all(line.endswith("--address=10.0.0.1:22345 token=600.64") for line in workers)
    assert run == "vramsweep offline=1 <run><My Sweep.yaml><label=a b><--address><10.0.0.1:22345>"
    assert not list(here.glob(".ray-token.*"))
