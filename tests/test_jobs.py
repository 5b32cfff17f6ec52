"""`vramsweep cluster`, against a real head on loopback."""

import contextlib
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl
import pytest
import yaml
from support import invoke, rows, vramsweep, wait_for, write


def allocate_ports(names):
    """All sockets stay open until the last is bound, or the kernel could return one port twice."""
    with contextlib.ExitStack() as stack:
        return {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}


@pytest.fixture(scope="module")
def head():
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        # Without this file in its HOME, the API server asks cloud metadata services where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = os.environ | token | {"HOME": home, "RAY_TMPDIR": home, "PATH": path, "CUDA_VISIBLE_DEVICES": ""}
        assert env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == env["RAY_USAGE_STATS_ENABLED"] == "0"
        assert env["RAY_USAGE_STATS_REPORT_URL"] == "disabled"
        names = ("port", "dashboard-port", "dashboard-agent-listen-port", "ray-client-server-port")
        ports = allocate_ports(names)
        command = ["ray", "start", "--head", "--block", "--num-cpus=1", "--object-store-memory=100000000"]
        command += ["--min-worker-port=0", "--max-worker-port=0", *(f"--{name}={port}" for name, port in ports.items())]
        with subprocess.Popen(
            command, env=env, cwd=home, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as ray:
            try:
                said = []
                assert any(said.append(line) or "--block" in line for line in ray.stdout), "".join(said)
                yield token | {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{ports['dashboard-port']}"}
            finally:
                ray.terminate()
                ray.communicate(timeout=60)


def test_a_sweep_is_submitted_stopped_resumed_and_fetched(here, head):
    write("work/helper.py", "VALUE = 7")
    write(
        "work/t.py",
        f"""
        import os, time, helper

        def task(trial, n: int):
            print("trial", n)
            while n == 2 and not os.path.exists({str(here / "go")!r}):
                open({str(here / "waiting")!r}, "w")
                time.sleep(0.1)
            return {{"value": n * helper.VALUE, "file": __file__}}
        """,
    )
    write("work/s.yaml", "task: t.py:task\ngrid: {n: [5]}")
    submit = ("cluster", "submit", here / "work/s.yaml", "n=1,2", "--timeout", 120)
    job = vramsweep(*submit, env=head).stdout.strip()
    wait_for(Path("waiting").exists)
    vramsweep("cluster", "stop", job, env=head)

    Path("go").touch()
    vramsweep(*submit, env=head)
    assert "2 ok (1 reused)" in vramsweep("cluster", "logs", "--follow", env=head).stdout
    assert [entry["state"] for entry in rows("cluster", "status", env=head)] == ["stopped", "succeeded"]
    vramsweep("cluster", "fetch", env=head)
    trials = pl.read_parquet("results/s/trials.parquet")
    assert trials.select("n", "status", "value").rows() == [(1, "ok", 7), (2, "ok", 14)]
    assert not trials["file"][0].startswith(str(here))
    assert Path("results/s", trials["log"][1]).read_text() == "trial 2\n"


def test_a_wrong_token_and_a_closed_port_are_explained(head):
    assert (
        "the cluster's token" in vramsweep("cluster", "status", env=head | {"RAY_AUTH_TOKEN": "0" * 64}, code=2).stderr
    )
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert (
            "no Ray dashboard answers" in vramsweep("cluster", "status", "--address", address, env=head, code=2).stderr
        )


def test_what_the_dashboard_would_refuse_is_refused_here(here, head):
    from ray._private.ray_constants import DASHBOARD_CLIENT_MAX_SIZE

    write("t.py", "import pathlib\ndef task(trial, table: pathlib.Path): ...")
    for name in "ab":  # with the package that travels too, they are over the limit
        os.truncate(write(name, ""), DASHBOARD_CLIENT_MAX_SIZE // 2 - 1000)
    assert "takes 100" in vramsweep("cluster", "submit", "t.py:task", "table=a,b", env=head, code=2).stderr


def test_a_rayjobs_entrypoint_runs_the_sweep_when_kuberay_submits_it(here, head):
    label = "it's $$ $(HOME) `id`; a && b"
    write("work/t.py", "def task(trial, label: str): return {'at': __file__}")
    write("work/My Sweep.yaml", "task: t.py:task\ndevice: cpu")
    text = invoke("cluster", "template", "kuberay", "work/My Sweep.yaml", f"label={label}", "--image", "mine").stdout
    # The pod's volumes lie under this test's folder.
    files, job = yaml.safe_load_all(re.sub(r"""(?<=[ "])(?=/sent|/results)""", f"{here}/pod", text))
    for mount in job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"][0]["volumeMounts"]:
        if "subPath" in mount:
            write(mount["mountPath"], files["data"][mount["subPath"]])

    # KubeRay joins these words with spaces, as the argument of `bash -ce` (BuildJobSubmitCommand in common/job.go).
    # Kubernetes then turns $$ into $, and $(NAME) into that variable's value.
    to = f"--address {head['RAY_API_SERVER_ADDRESS']}"
    submit = f"ray job submit {to} --no-wait --submission-id rayjob -- {job['spec']['entrypoint']}"
    script = f"if ! ray job status {to} rayjob >/dev/null 2>&1 ; then {submit} ; fi ; ray job logs {to} --follow rayjob"
    script = script.replace("$$", "$").replace("$(HOME)", "/root")
    env = os.environ | head | {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    done = subprocess.run(["bash", "-ce", "--", script], env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "1 ok" in done.stdout, done.stdout + done.stderr
    [row] = pl.read_parquet("pod/results/vramsweep-my-sweep/trials.parquet").to_dicts()
    assert (row["status"], row["label"]) == ("ok", label) and row["at"].endswith(f"/pod/sent{here}/work/t.py")
