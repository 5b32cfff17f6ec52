"""What a machine offers a sweep, and what is wrong with it."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from ..protocol.columns import LIBRARIES
from ..units import GIB, MIB, show_bytes
from . import hardware, host_memory
from .nvml import NvmlDevice

_BUSY_BYTES = 256 * MIB
_LOW_BYTES = 2 * GIB
# Each runs in a new interpreter, so that the caller never holds a CUDA context.
_TORCH = "import torch; x = torch.ones(64, 64, device='{device}'); (x @ x).sum().item()"
_BITSANDBYTES = (
    "import torch, bitsandbytes; bitsandbytes.functional.quantize_4bit(torch.ones(64, 64, device='{device}'))"
)


class Check(NamedTuple):
    node: str
    check: str
    status: str  # ok, warning or problem
    detail: str


def examine() -> list[Check]:
    machine = hardware.look()
    device = "cpu" if machine.why_no_cuda else "cuda"
    found = [*_gpus(machine), *_libraries(machine, device), *_room(machine)]
    return [Check(machine.node, *check) for check in found]


def _gpus(machine: hardware.Machine) -> list[tuple[str, str, str]]:
    driver = machine.versions["driver"]
    found = [("driver", "ok", f"NVIDIA {driver}")] if driver else []
    if not machine.gpus:
        broken = driver and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
        return [
            *found,
            ("gpu", "problem" if broken else "warning", f"none: {machine.why_no_cuda}; trials run on the CPU"),
        ]
    for gpu in machine.gpus:
        used = NvmlDevice(gpu.uuid).used_bytes()
        busy = used is not None and used > _BUSY_BYTES
        state = "NVML cannot see it" if used is None else f"other processes hold {show_bytes(used)}" if busy else "idle"
        if gpu.unified:  # NVML has no figure for it
            state = "its memory is the host's"
        elif gpu.spills:
            state += "; trials are capped at what is free, because WSL2 would let them spill into the host's memory"
        detail = (
            f"{gpu.name}, {show_bytes(gpu.total_bytes)}, capability {gpu.capability[0]}.{gpu.capability[1]}; {state}"
        )
        found.append(("gpu", "warning" if busy or (used is None and not gpu.unified) else "ok", detail))
    return found


def _libraries(machine: hardware.Machine, device: str) -> list[tuple[str, str, str]]:
    found = []
    for name in LIBRARIES:
        version = machine.versions[name]
        code = {"torch": _TORCH, "bitsandbytes": _BITSANDBYTES}.get(name)
        if version is None:
            found.append((name, "problem", f"not installed; pip install {name}"))
        elif name == "torch" and machine.gpus and machine.why_no_cuda:
            found.append((name, "problem", f"there is a GPU, but {machine.why_no_cuda}"))
        elif code and (failure := _failure(code.format(device=device))):
            found.append((name, "problem", f"{version} does not work on {device}: {failure}"))
        else:
            found.append((name, "ok", f"{version}, works on {device}" if code else version))
    return found


def _failure(code: str) -> str | None:
    try:
        done = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, timeout=300)
    except subprocess.TimeoutExpired:
        return "it hangs"
    return (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1] if done.returncode else None


def _room(machine: hardware.Machine) -> list[tuple[str, str, str]]:
    from huggingface_hub.constants import HF_HUB_CACHE

    available, total = host_memory.room()
    low = available < max(_LOW_BYTES, total / 8)
    found = [
        ("cpu", "ok", f"{machine.cpu}, {machine.cores} cores"),
        ("memory", "warning" if low else "ok", f"{show_bytes(available)} free of {show_bytes(total)}"),
    ]
    for use, folder in (("results", Path.cwd()), ("models", Path(HF_HUB_CACHE)), ("Ray", Path(tempfile.gettempdir()))):
        free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
        found.append(("disk", "warning" if free < _LOW_BYTES else "ok", f"{show_bytes(free)} free for {use}"))
    return found
