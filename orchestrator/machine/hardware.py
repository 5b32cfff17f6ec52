"""What a machine offers. CUDA is asked in a throwaway process, so that no long-lived one ever initialises it."""

import contextlib
import ctypes
import importlib.metadata
import importlib.util
import json
import math
import os
import platform
import re
import subprocess
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from .. import __version__, digests
from ..protocol.cards import GpuSpec
from ..protocol.columns import LIBRARIES
from ..units import show_bytes
from . import cgroups, nvml, processes
from .torch_builds import LEGACY_BUILD_ADVICE, MINIMUM_CAPABILITIES, MINIMUM_DRIVERS

# These decide which kernels run or what they allocate, though no column shows them.
_ALSO_MATTER = ("numpy", "triton", "diffusers", "flash-attn", "flash-linear-attention", "causal-conv1d", "kernels")
# Environment variables that change a trial's figures. They are in the fingerprint and the column `allocator_config`.
FINGERPRINT_VARIABLES = (
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    # Workspaces
    "CUBLAS_WORKSPACE_CONFIG",
    "TORCH_CUBLASLT_UNIFIED_WORKSPACE",
    "CUBLASLT_WORKSPACE_SIZE",
    "TORCH_CUBLAS_WORKSPACE_CACHE",
    "CUDNN_FRONTEND_ATTN_DP_WORKSPACE_LIMIT",
    # torch's choice of kernels and process group
    "TORCH_CUDNN_SDPA_DEPRIORITIZED",
    "TORCH_CUDNN_SDPA_AVOID_RECOMPILE",
    "TORCH_CUDNN_USE_HEURISTIC_MODE_B",
    "TORCH_CUDNN_V8_API_DISABLED",
    "TORCH_BLAS_PREFER_CUBLASLT",
    "DISABLE_ADDMM_CUDA_LT",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "PYTORCH_TUNABLEOP_ENABLED",
    "TORCH_DISABLE_NATIVE_AOT",
    "TORCH_DISABLE_NATIVE_JIT",
    "TORCH_DIST_USE_NCCL2",
    # Hub kernels: the first is read by transformers, and the others by `kernels`
    "USE_HUB_KERNELS",
    "DISABLE_KERNEL_MAPPING",
    "LOCAL_KERNELS",
)
_DRIVER = "libcuda.so.1"
_CAPABILITY_ATTRIBUTES, _INTEGRATED_ATTRIBUTE = (75, 76), 18
# Totals of one model differ a little with the driver and with ECC.
SAME_SIZE = 0.99


@dataclass(frozen=True)
class Gpu:
    """One that is installed in a machine."""

    name: str
    uuid: str
    total_bytes: int
    capability: tuple[int, int]
    unified: bool = False  # its memory is the host's, as on a DGX Spark or a Jetson
    spills: bool = False  # when it is full, its driver goes on in the host's memory, as Windows' does under WSL2

    def why_too_small_for(self, card: str | None) -> str | None:
        if card is None or self.total_bytes >= GpuSpec.of(card).total_bytes * SAME_SIZE:
            return None
        return (
            f"card: {card} has {show_bytes(GpuSpec.of(card).total_bytes)}, so the {self.name} with "
            f"{show_bytes(self.total_bytes)} cannot stand in for it; choose a larger GPU with gpu_type, or use "
            "`vramsweep predict`"
        )


@dataclass(frozen=True)
class Machine:
    node: str
    gpus: tuple[Gpu, ...]  # those that CUDA shows, in its order
    cuda_problem: str | None  # why there are none, on a machine that has a driver
    cpu: str
    cores: int
    versions: dict[str, str | None]
    allocator: dict[str, str]
    driver_cuda: int | None = None  # the major version of the newest CUDA that the driver runs

    @property
    def why_no_cuda(self) -> str | None:
        if not self.gpus:
            return self.cuda_problem or "there is no NVIDIA driver"
        if not self.versions["cuda"]:
            return f"torch {self.versions['torch']} is a CPU-only build; install one with CUDA"
        return self.mismatch

    @property
    def mismatch(self) -> str | None:
        """Why a torch that is built for CUDA cannot use these GPUs. Drivers run every minor version of their CUDA."""
        built, driver = self.versions["cuda"], self.versions["driver"]
        if not self.gpus or not built:
            return None
        major = int(built.partition(".")[0])
        torch = f"torch {self.versions['torch']}, which is built for CUDA {built}"
        if not self._gpus_support(major):  # checked first, because a newer driver would not help
            advice = f"; install {LEGACY_BUILD_ADVICE}" if self._gpus_support(12) else ""
            return f"the {self.gpus[0].name} is too old for {torch}{advice}"
        if not self._driver_supports(major):
            newer = f"driver {MINIMUM_DRIVERS[major]} or later" if major in MINIMUM_DRIVERS else "a newer driver"
            named = f"NVIDIA driver {driver}" if driver else "the NVIDIA driver"
            alternative = f", or {LEGACY_BUILD_ADVICE}" if self._driver_supports(12) else ""
            return f"{named} is too old for {torch}; install {newer}{alternative}"
        return None

    def _gpus_support(self, cuda_major: int) -> bool:
        return any(gpu.capability >= MINIMUM_CAPABILITIES.get(cuda_major, (0, 0)) for gpu in self.gpus)

    def _driver_supports(self, cuda_major: int) -> bool:
        if self.driver_cuda:  # this accounts for a compatibility package, with which an old driver runs a newer CUDA
            return self.driver_cuda >= cuda_major
        driver = self.versions["driver"]
        return not driver or int(driver.partition(".")[0]) >= MINIMUM_DRIVERS.get(cuda_major, 0)

    def threads_for_each(self, trials_at_once: int) -> int:
        return max(self.cores // trials_at_once, 1)

    def fingerprint(self, gpu: Gpu | None) -> str:
        """Equal where a trial would give the same figures."""
        device = (gpu.name, gpu.total_bytes, self.versions["driver"]) if gpu else (self.cpu, self.cores)
        return digests.of_value([device, self.versions | {"driver": None}, self.allocator])


def look(visible: str | None = None) -> Machine:
    """This machine, as a process with that CUDA_VISIBLE_DEVICES (by default, ours) sees it."""
    gpus, problem = _gpus(os.environ.get("CUDA_VISIBLE_DEVICES") if visible is None else visible)
    allocator = _select_fingerprint_variables(os.environ)
    return Machine(platform.node(), gpus, problem, _cpu_name(), cores(), _versions(), allocator, _driver_cuda())


def format_fingerprint_variables(env: Mapping[str, str]) -> str | None:
    """Return the value of the column `allocator_config`."""
    return " ".join(f"{name}={value}" for name, value in _select_fingerprint_variables(env).items()) or None


def _select_fingerprint_variables(env: Mapping[str, str]) -> dict[str, str]:
    return {name: env[name] for name in FINGERPRINT_VARIABLES if name in env}


@cache
def cores() -> int:
    """The physical cores that this process may use."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    return min([*counts, *map(math.ceil, cgroups.cpu_quotas())])


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


@cache
def _cpu_name() -> str:
    match = re.search(r"model name\s*: (.*)", _read("/proc/cpuinfo"))
    return match[1] if match else platform.machine()


@cache
def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"vramsweep": __version__, "python": platform.python_version()}
    for name in (*LIBRARIES, *_ALSO_MATTER):
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            versions[name] = None
    spec = importlib.util.find_spec("torch")  # found, not imported
    built = _read(Path(spec.origin).with_name("version.py")) if spec and spec.origin else ""
    cuda = re.search(r"^cuda\b.*= *['\"]([\d.]+)", built, re.MULTILINE)
    return versions | {"cuda": cuda[1] if cuda else None, "driver": nvml.driver_version()}


@cache
def _gpus(visible: str | None) -> tuple[tuple[Gpu, ...], str | None]:
    if visible == "":
        return (), "CUDA_VISIBLE_DEVICES is empty"
    if not _has_driver():
        return (), None
    env = os.environ if visible is None else os.environ | {"CUDA_VISIBLE_DEVICES": visible}
    try:
        done = subprocess.run(processes.python(__name__), env=env, capture_output=True, timeout=120, check=True)
    except subprocess.SubprocessError:
        return (), "asking the CUDA driver for its GPUs crashed or hung"
    found, problem = json.loads(done.stdout.splitlines()[-1])
    in_wsl = "microsoft" in platform.release().lower()
    gpus = (
        Gpu(name, nvml.full_uuid(key), total, tuple(cc), unified, in_wsl) for name, key, total, cc, unified in found
    )
    return tuple(gpus), problem


def _has_driver() -> bool:
    """Loading the driver's library does not initialise CUDA."""
    try:
        return bool(ctypes.CDLL(_DRIVER))
    except OSError:
        return False


@cache
def _driver_cuda() -> int | None:
    """Nor does asking for its version."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(_DRIVER).cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 or None


def _ask_driver() -> tuple[list[Any], str | None]:
    cuda = ctypes.CDLL(_DRIVER)

    def ask(function: str, result: Any, *arguments: Any) -> Any:
        if code := getattr(cuda, function)(ctypes.byref(result), *arguments):
            raise OSError(f"{function} failed with CUDA error {code}")
        return result

    if code := cuda.cuInit(0):
        return [], "CUDA shows no GPU" if code == 100 else f"the CUDA driver does not start (error {code})"
    try:
        found = []
        for index in range(ask("cuDeviceGetCount", ctypes.c_int()).value):
            device = ask("cuDeviceGet", ctypes.c_int(), index)
            name = ask("cuDeviceGetName", ctypes.create_string_buffer(256), 256, device).value.decode()
            key = uuid.UUID(bytes=ask("cuDeviceGetUuid_v2", ctypes.create_string_buffer(16), device).raw)
            total = ask("cuDeviceTotalMem_v2", ctypes.c_size_t(), device).value
            capability = [ask("cuDeviceGetAttribute", ctypes.c_int(), a, device).value for a in _CAPABILITY_ATTRIBUTES]
            unified = ask("cuDeviceGetAttribute", ctypes.c_int(), _INTEGRATED_ATTRIBUTE, device).value == 1
            found.append((name, str(key), total, capability, unified))
    except OSError as error:
        return [], str(error)
    return found, None


if __name__ == "__main__":
    print(json.dumps(_ask_driver()))
