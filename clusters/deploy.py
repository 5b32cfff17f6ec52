"""Fills in the deployment templates."""

import importlib.metadata
import ipaddress
import json
import platform
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2

from orchestrator.errors import InputError
from orchestrator.machine import torch_builds

from . import instances, offline, rayjob

_FOLDER = Path(__file__).with_name("templates")
_TEMPLATES = {
    **dict.fromkeys(("aws", "gcp", "hosts"), "ray-up.yaml.j2"),
    "kuberay": "rayjob.yaml.j2",
    "slurm": "slurm.sh.j2",
}
_NEEDS = {"gcp": ("project",), "hosts": ("hosts",), "kuberay": ("image",)}
_LONGEST_NAME = 47  # of a RayJob
_PIP_INSTALL = ("pip", "install", "--quiet")
_SSH_KEY = "~/.ssh/vramsweep"


def render(kind: str, name: str, warn: Callable[[str], None], **settings: Any) -> str:
    """`settings` are the command's options. Those that run a sweep also get `words`, `files` and `pass_env`."""
    _check(kind, settings)
    name = f"vramsweep-{re.sub('[^a-z0-9]+', '-', name.lower())}"[:_LONGEST_NAME].strip("-")
    build = _torch_build(settings["cuda"])
    if kind == "dockerfile":
        return _render_dockerfile(build)
    if kind in ("aws", "gcp", "hosts"):
        settings |= _for_ray_up(kind, settings, build, warn)
    elif kind == "kuberay":
        files = rayjob.sent_files(settings["files"])
        settings |= {
            "files": files,
            "entrypoint": rayjob.entrypoint(settings["words"], f"/results/{name}", bool(files)),
        }
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"json": lambda value: json.dumps(value, ensure_ascii=False), "shell": shlex.join}
    return environment.get_template(_TEMPLATES[kind]).render(
        settings,
        kind=kind,
        name=name,
        gpus=settings["gpus"] or 1,
        quiet=_assignments(offline.QUIET),
        loopback=_assignments(offline.LOOPBACK),
        ray_version=importlib.metadata.version("ray"),
    )


def _check(kind: str, settings: dict[str, Any]) -> None:
    for needed in _NEEDS.get(kind, ()):
        if not settings[needed]:
            raise InputError(f"the {kind} template needs --{needed}")
    for option in ("partition", "account", "time"):
        if settings[option] and not re.fullmatch(r"[\w.,:+-]+", settings[option]):
            raise InputError(f"--{option}: '{settings[option]}' is not something that Slurm takes")
    if settings["cuda"] and not re.fullmatch(r"\d\d\.\d", settings["cuda"]):
        raise InputError(f"--cuda {settings['cuda']}: give a version that torch is built for, such as 13.0")
    if settings["cuda"] and kind in ("kuberay", "slurm"):
        raise InputError(f"--cuda: the {kind} template installs nothing; it runs the torch that the nodes have")


def _render_dockerfile(build: str | None) -> str:
    """It is not a Jinja template, so that it can also be built unchanged."""
    arguments = {
        "PYTHON_VERSION": platform.python_version(),
        "VERSION_PINS": json.dumps(" ".join(map(_pinned, _dependencies()))),
        "TORCH_BUILD": build or "",
    }
    text = (_FOLDER / "Dockerfile").read_text()
    return re.sub(r"^ARG (\w+)=.*", lambda match: f"ARG {match[1]}={arguments[match[1]]}", text, flags=re.MULTILINE)


def _for_ray_up(kind: str, settings: dict[str, Any], build: str | None, warn: Callable[[str], None]) -> dict[str, Any]:
    hosts = [host.strip() for host in (settings["hosts"] or "").split(",") if host.strip()]
    for host in hosts:
        if _is_public(host):
            raise InputError(
                f"--hosts: {host} is a public address, which would open Ray to the world; use a private one"
            )
    has_ssh_key = Path(_SSH_KEY).expanduser().is_file()
    if len(hosts) > 1 and not has_ssh_key:
        warn(f"the head needs an SSH key for the other hosts: make {_SSH_KEY} as the file says, then write it again")
    instance = None if kind == "hosts" else instances.choose(kind, settings["instance"], settings["gpus"])
    if instance and not instance.accelerator:
        warn(f"the GPUs of {instance.name} are not known here: check their count and add their label in the file")
    ray, python = importlib.metadata.version("ray"), f"py{sys.version_info.major}{sys.version_info.minor}"
    libraries = [_pinned(name) for name in _dependencies() if name != "ray"]
    installs = [[*_PIP_INSTALL, f"ray[default]=={ray}", *libraries]]
    if build:  # uv knows where each build is. The plain pin above then accepts it.
        own_build = [
            "uv",
            "pip",
            "install",
            "--quiet",
            "--system",
            "--torch-backend",
            build,
            _pinned("torch") + f"+{build}",
        ]
        installs = [[*_PIP_INSTALL, "uv"], own_build, *installs]
    return {
        "hosts": hosts,
        "workers": len(hosts) - 1 if kind == "hosts" else settings["nodes"],
        "ssh_key": _SSH_KEY,
        "has_ssh_key": has_ssh_key,
        "instance": instance,
        "image": settings["image"] or f"rayproject/ray:{ray}-{python}-gpu",
        "installs": installs,
    }


def _torch_build(cuda: str | None) -> str | None:
    """A tag such as cu126: the one asked for, or that of the torch here. None is for torch's default build."""
    version, _, local_tag = importlib.metadata.version("torch").partition("+")
    if not cuda:
        return local_tag if re.fullmatch(r"cu\d+", local_tag) else None
    tag = f"cu{cuda.replace('.', '')}"
    if tag != local_tag and (problem := torch_builds.explain_missing_build(version, cuda)):
        raise InputError(f"--cuda {cuda}: nodes get the torch version that is installed here, and {problem}")
    return tag


def _assignments(variables: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in variables.items())


def _dependencies() -> list[str]:
    required = importlib.metadata.requires("vramsweep") or []
    return [re.split(r"[^\w.-]", line)[0] for line in required if "extra ==" not in line]


def _pinned(name: str) -> str:
    """As installed here, so that the nodes measure what this machine would; without a build tag such as +cpu."""
    return f"{name}=={importlib.metadata.version(name).partition('+')[0]}"


def _is_public(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_global
    except ValueError:
        return False
