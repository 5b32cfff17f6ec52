"""GPUs that do not refuse memory. The GPU is faked: its trials run on the CPU, whose meter keeps to a cap too."""

import dataclasses
from types import SimpleNamespace

import psutil
import pytest
from support import trial_of, write

from orchestrator.isolation import watchdog
from orchestrator.machine import hardware, nvml
from orchestrator.protocol.cards import OUTSIDE_BYTES
from orchestrator.units import MIB

TASK = """
    import os, time, torch

    def task(trial, mib: int, sign: str = ""):
        with trial.stage("work"):
            held = torch.empty(mib * 2**20, dtype=torch.uint8, device=trial.device)
            if sign:
                open(sign, "w")
                time.sleep(600)
"""


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return f"{write(tmp_path_factory.mktemp('task') / 't.py', TASK)}:task"


@pytest.fixture
def install(monkeypatch):
    real, run_trial = hardware.look(""), watchdog.run_trial

    def run_on_cpu(server, placed, *rest):
        return run_trial(server, [(dataclasses.replace(launch, device="cpu"), gpu) for launch, gpu in placed], *rest)

    def install(total, **kind):
        gpu = hardware.Gpu("GPU", "GPU-a", total, (8, 9), **kind)
        machine = dataclasses.replace(real, gpus=(gpu,), versions=real.versions | {"cuda": "13.0"})
        monkeypatch.setattr(hardware, "look", lambda visible: machine)
        monkeypatch.setattr(watchdog, "run_trial", run_on_cpu)

    return install


def ending(task, **params):
    columns = trial_of(task, device="cuda", **params).columns
    return columns["status"], columns["cap_bytes"] and columns["cap_bytes"] // MIB, bool(columns["neighbour_oom"])


def test_under_wsl2_what_would_spill_is_an_oom(task, install, monkeypatch):
    install(OUTSIDE_BYTES + 400 * MIB)
    assert ending(task, mib=500) == ("ok", None, False)  # an ordinary GPU is left to refuse for itself
    install(OUTSIDE_BYTES + 400 * MIB, spills=True)
    assert [ending(task, mib=mib) for mib in (300, 500)] == [("ok", 400, False), ("oom", 400, False)]
    assert "capped at 400" in trial_of(task, device="cuda", mib=500).columns["warnings"]
    monkeypatch.setattr(nvml.NvmlDevice, "used_bytes", lambda card: 200 * MIB)  # the desktop's
    assert [ending(task, mib=mib) for mib in (300, 500)] == [("oom", 200, True), ("oom", 200, False)]
    assert ending(task, mib=150, memory_limit="100MiB") == ("oom", 100, False)


def test_on_unified_memory_the_host_is_never_exhausted(task, install, monkeypatch, tmp_path):
    total, sign = 20_000 * MIB, tmp_path / "sign"
    install(total, unified=True)

    def host_has(available):
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=total, available=available()))

    host_has(lambda: total)
    assert ending(task, mib=18_000) == ("oom", 17_000, False)
    host_has(lambda: 2_100 * MIB + OUTSIDE_BYTES)
    assert ending(task, mib=200) == ("oom", 100, True)
    host_has(lambda: 1_000 * MIB if sign.exists() else total)  # taken outside the allocator, and in no process's size
    assert ending(task, mib=1, sign=str(sign)) == ("oom", 17_000, False)
