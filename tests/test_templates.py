"""Deployment templates, as far as they can be checked without a cloud."""

import base64
import hashlib
import importlib.metadata
import json
import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support import invoke, write

GCP = ["gcp", "--project", "p"]


def template(*words):
    result = invoke("cluster", "template", *words)
    assert result.exit_code == 0, result.stderr
    assert "0.0.0.0" not in result.stdout
    return result.stdout


def set_torch_version(monkeypatch, torch_version):
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: torch_version if name == "torch" else version(name))


@pytest.fixture
def sweep(here):
    write("t.py", "import helper\ndef task(trial, label: str): ...")
    write("helper.py", "")
    return write("My Sweep.yaml", "task: t.py:task")


@pytest.mark.parametrize(
    "words", [["aws"], ["gcp", "--project", "p"], ["hosts", "--hosts", "10.0.0.1,10.0.0.2"]], ids=str
)
def test_ray_up_files_pass_rays_schema(words):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load(template(*words, "--nodes", 3)))
    validate_config(config)
    commands = " ".join(" ".join(value) for key, value in config.items() if key.endswith("commands"))
    assert "--dashboard-host=127.0.0.1" in commands and "0.0.0.0" not in commands and "nightly" not in commands
    assert " torch==" in commands and "+cpu" not in commands
    assert config["auth_mode"] == "token"
    subprocess.run(["bash", "-n"], input="\n".join(config["initialization_commands"]), text=True, check=True)


def test_the_head_of_ones_own_hosts_gets_a_key_to_the_others(here, monkeypatch):
    monkeypatch.setenv("HOME", str(here))
    words = ("hosts", "--hosts", "10.0.0.1,10.0.0.2")
    assert "needs an SSH key" in invoke("cluster", "template", *words).stderr
    write(".ssh/vramsweep", "")
    assert yaml.safe_load(template(*words))["auth"]["ssh_private_key"] == "~/.ssh/vramsweep"


def test_a_public_host_is_refused():
    result = invoke("cluster", "template", "hosts", "--hosts", "1.2.3.4")
    assert (result.exit_code, "public address" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("words", "machine", "gpus"),
    [
        (["aws"], "g6.2xlarge", 1),
        (["aws", "--gpus", 8], "g6.48xlarge", 8),
        (["aws", "--instance", "p5.48xlarge"], "p5.48xlarge", 8),
        (["aws", "--instance", "p9.huge"], "p9.huge", None),  # Ray asks AWS
        ([*GCP, "--gpus", 2], "g2-standard-24", 2),
        ([*GCP, "--instance", "a2-ultragpu-4g", "--gpus", 4], "a2-ultragpu-4g", 4),
        ([*GCP, "--instance", "z9-huge", "--gpus", 3], "z9-huge", 3),
    ],
    ids=str,
)
def test_the_gpu_count_and_the_machine_type_go_together(words, machine, gpus):
    node = yaml.safe_load(template(*words))["available_node_types"]["gpu"]
    assert machine in node["node_config"].values() and node["resources"].get("GPU") == gpus


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["aws", "--gpus", 2], "L4 machines with 1, 4, 8"),
        (["aws", "--instance", "p4d.24xlarge", "--gpus", 1], "p4d.24xlarge has 8"),
        (["aws", "--cuda", "12.6; rm"], "such as 13.0"),
    ],
    ids=str,
)
def test_what_could_not_start_is_refused(words, said):
    result = invoke("cluster", "template", *words)
    assert (result.exit_code, said in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("here_is", "words", "build"),
    [("+cpu", [], None), ("", [], None), ("+cu128", [], "cu128"), ("+cu128", ["--cuda", "12.6"], "cu126")],
)
def test_nodes_get_the_wanted_build_of_torch(monkeypatch, here_is, words, build):
    set_torch_version(monkeypatch, f"2.13.0{here_is}")
    *first, last = map(shlex.split, yaml.safe_load(template("aws", *words))["setup_commands"])
    assert "torch==2.13.0" in last
    assert [command[-3:] for command in first[1:]] == (
        [["--torch-backend", build, f"torch==2.13.0+{build}"]] if build else []
    )
    assert f"\nARG TORCH_BUILD={build or ''}\n" in template("dockerfile", *words)


@pytest.mark.parametrize("kind", ["aws", "dockerfile"])
@pytest.mark.parametrize(
    ("torch_version", "cuda", "exists"),
    [
        ("2.16.0", "12.6", False),
        ("2.15.0+cu130", "12.6", False),
        ("2.14.1", "12.6", True),
        ("2.12.0", "12.8", False),
        ("2.11.0", "12.8", True),
        ("2.11.0", "11.8", False),
        ("2.16.0", "13.0", True),
    ],
)
def test_a_torch_build_that_does_not_exist_is_refused(monkeypatch, kind, torch_version, cuda, exists):
    set_torch_version(monkeypatch, torch_version)
    result = invoke("cluster", "template", kind, "--cuda", cuda)
    assert (result.exit_code, "use torch 2.14" in result.stderr) == ((0, False) if exists else (2, True))


def test_the_dockerfile_has_the_local_versions(monkeypatch):
    set_torch_version(monkeypatch, "2.13.1+cpu")
    arguments = dict(re.findall(r"^ARG (\w+)=(.*)", template("dockerfile"), re.MULTILINE))
    assert arguments["PYTHON_VERSION"] == platform.python_version()
    pins = json.loads(arguments["VERSION_PINS"]).split()
    assert {"torch==2.13.1", f"ray=={importlib.metadata.version('ray')}"} <= set(pins)


def test_the_unrendered_dockerfile_has_the_projects_python_version():
    root = Path(__file__).parents[1]
    expected = f"ARG PYTHON_VERSION={(root / '.python-version').read_text().strip()}\n"
    assert expected in (root / "clusters/templates/Dockerfile").read_text()


@pytest.mark.parametrize(("words", "usual"), [(["aws"], "base-oss-nvidia-driver"), (GCP, "nvidia-580")], ids=str)
def test_the_machine_image_can_be_named(words, usual):
    assert template(*words).count(usual) == 2
    own = template(*words, "--machine-image", "my-image")
    assert own.count('"my-image"') == 2 and usual not in own and "ssm" not in own


def test_an_aws_head_starts_workers_from_its_own_image(here):
    config = yaml.safe_load(template("aws", "--region", "ap-south-1"))
    write("ray_bootstrap_config.yaml", json.dumps(config))
    write(
        "boto3.py",
        """
        class client:
            def __init__(self, service, region):
                assert (service, region) == ("ec2", "ap-south-1")

            def describe_instances(self, Filters):
                assert {"Name": "tag:ray-cluster-name", "Values": ["vramsweep-cluster"]} in Filters
                return {"Reservations": [{"Instances": [{"ImageId": "ami-123"}]}]}
        """,
    )
    env = {"HOME": str(here), "PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    subprocess.run(config["head_start_ray_commands"][0], shell=True, env=env, check=True)
    config["available_node_types"]["gpu"]["node_config"]["ImageId"] = "ami-123"
    assert json.loads(Path("ray_bootstrap_config.yaml").read_text()) == config


def test_a_rayjob_carries_the_sweeps_files_whatever_they_hold(here, sweep):
    (here / "table.bin").write_bytes(bytes(range(256)))
    (here / "helper.py").write_bytes("# caf\u00e9\r\nTEXT = '\u2028'\r\n".encode())
    write("t.py", "import helper, pathlib\ndef task(trial, table: pathlib.Path): ...  # \u00e9\t\U0001f600")
    files, job = yaml.safe_load_all(template("kuberay", sweep, "table=table.bin", "--image", "mine:1"))
    held = {key: text.encode() for key, text in files["data"].items()}
    held |= {key: base64.b64decode(text) for key, text in files["binaryData"].items()}
    mounts = job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"][0]["volumeMounts"]
    assert {mount["mountPath"]: held[mount["subPath"]] for mount in mounts if mount["name"] == "sweep"} == {
        f"/sent{path}": path.read_bytes() for path in here.iterdir() if path.is_file()
    }


@pytest.mark.parametrize(
    ("words", "cache"),
    [([], {"emptyDir": {}}), (["--cache-claim", "models"], {"persistentVolumeClaim": {"claimName": "models"}})],
)
def test_a_rayjobs_pods_get_gpus_secrets_and_a_cache(here, sweep, words, cache):
    write(sweep, "task: t.py:task\npass_env: [WANDB_API_KEY, HF_TOKEN]")
    _, job = yaml.safe_load_all(template("kuberay", sweep, "label=a", "--image", "mine:1", "--gpus", 4, *words))
    cluster = job["spec"]["rayClusterSpec"]
    assert (job["metadata"]["name"], cluster["authOptions"]) == ("vramsweep-my-sweep", {"mode": "token"})
    head, worker = (group["template"]["spec"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]))
    assert worker["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "4"
    assert [toleration["key"] for toleration in worker["tolerations"]] == ["nvidia.com/gpu"]
    for pod, secrets in ((head, ["HF_TOKEN", "WANDB_API_KEY"]), (worker, ["HF_TOKEN"])):
        [container] = pod["containers"]
        assert [each["valueFrom"]["secretKeyRef"] for each in container["env"] if "valueFrom" in each] == [
            {"name": "vramsweep", "key": name, "optional": True} for name in secrets
        ]
        assert {"name": "HF_HOME", "value": "/cache/huggingface"} in container["env"]
        assert {"name": "cache", "mountPath": "/cache"} in container["volumeMounts"]
        assert {"name": "cache", **cache} in pod["volumes"]


def test_the_dockerfile_copies_what_exists():
    copied = [
        word for line in template("dockerfile").splitlines() if line.startswith("COPY") for word in line.split()[1:-1]
    ]
    assert copied and all((Path(__file__).parents[1] / name).exists() for name in copied)


def test_prefetch_gets_the_corpora_that_a_study_will_read(here, monkeypatch):
    from orchestrator.tasks.studies import text

    source = write("source.txt", "To be")
    download = text.Download(source.resolve().as_uri(), hashlib.sha256(b"To be").hexdigest())
    monkeypatch.setitem(text.DOWNLOADS, "tiny-shakespeare", download)
    monkeypatch.setenv("XDG_CACHE_HOME", str(here / "cache"))

    def prefetch(offline, *overrides):
        monkeypatch.setenv("HF_HUB_OFFLINE", str(int(offline)))
        result = invoke("cluster", "prefetch", "ternary-optimizers", *overrides)
        return result.exit_code, result.stdout

    assert prefetch(True) == (2, "")
    assert prefetch(True, "text_file=source.txt") == (0, "")
    assert prefetch(False) == (0, "tiny-shakespeare\n")
    source.unlink()
    assert prefetch(True) == (0, "tiny-shakespeare\n")
    assert text.read_text("tiny-shakespeare", None)[0] == b"To be"
