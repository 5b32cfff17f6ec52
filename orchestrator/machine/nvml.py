"""One card, as NVML sees it from outside the trial. Whatever NVML cannot tell is None."""

from collections.abc import Callable
from functools import cache
from typing import Any

import pynvml

# Hardware slowdown, software and hardware thermal, power brake. Not the power cap: a busy card is always at it.
_THROTTLED = 0x8 | 0x20 | 0x40 | 0x80


def _ask(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


@cache
def _started() -> bool:
    return _ask(lambda: pynvml.nvmlInit() or True) is True


def driver_version() -> str | None:
    return _ask(pynvml.nvmlSystemGetDriverVersion) if _started() else None


def full_uuid(key: str) -> str:
    """CUDA gives a bare UUID; NVML and nvidia-smi put its kind in front."""
    handle = _ask(pynvml.nvmlDeviceGetHandleByUUID, f"MIG-{key}") if _started() else None
    is_slice = handle is not None and _ask(pynvml.nvmlDeviceIsMigDeviceHandle, handle)
    return f"{'MIG' if is_slice else 'GPU'}-{key}"


class NvmlDevice:
    """Found by UUID, because NVML's indices ignore CUDA_VISIBLE_DEVICES."""

    def __init__(self, uuid: str | None) -> None:
        self._handle = _ask(pynvml.nvmlDeviceGetHandleByUUID, uuid) if uuid and _started() else None

    def _ask(self, name: str, *arguments: Any) -> Any:
        return None if self._handle is None else _ask(getattr(pynvml, name), self._handle, *arguments)

    def used_bytes(self) -> int | None:
        """Held by all processes, without the driver's own reserve."""
        memory = self._ask("nvmlDeviceGetMemoryInfo", pynvml.nvmlMemory_v2)
        return None if memory is None else int(memory.used)

    def process_bytes(self, pid: int) -> int | None:
        """In a container NVML may list the host's process ids, or ours with no size."""
        for process in self._ask("nvmlDeviceGetComputeRunningProcesses") or ():
            if process.pid == pid and process.usedGpuMemory:
                return int(process.usedGpuMemory)
        return None

    def energy_joules(self) -> float | None:
        millijoules = self._ask("nvmlDeviceGetTotalEnergyConsumption")
        return None if millijoules is None else millijoules / 1e3

    def throttled(self) -> bool | None:
        # Drivers before 535 have only the older name, which CUDA 14 drops.
        names = ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons")
        answers = (self._ask(name) for name in names if hasattr(pynvml, name))
        reasons = next((answer for answer in answers if answer is not None), None)
        return None if reasons is None else bool(reasons & _THROTTLED)
