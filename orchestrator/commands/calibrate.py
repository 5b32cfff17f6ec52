"""The steps of `vramsweep calibrate`: identify the GPU, time its kernels, and verify predicted memory on it."""

import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError, RunError, suggest
from ..executors import calibrations, verifications
from ..machine import hardware, nvml, processes
from ..protocol.cards import CARDS, NEIGHBOUR_BYTES, GpuSpec, is_really, known_card, own_card
from ..protocol.verification import Verification, get_torch_release
from ..results.layout import read_json, write_atomically
from ..units import show_bytes
from .verification_jobs import create_jobs
from .verify_memory import verify_memory


@dataclass(frozen=True)
class CalibrationTarget:
    gpu: hardware.Gpu
    torch_release: str
    timed_card: str | None
    """The known card under which the kernel times are stored, if there is one."""
    verified_card: str
    """The value of `card` that describes this GPU exactly. --card cannot make it another known card."""
    timings_path: Path | None


def prepare_target(card: str | None, out: Path | None, warn: Callable[[str], None]) -> CalibrationTarget:
    """Checks the options, the GPU and the output directory, before any GPU time is spent."""
    if card and card not in CARDS:
        raise InputError(f"--card: unknown card '{card}'; {suggest(card, CARDS)}")
    machine = hardware.look()
    if machine.why_no_cuda:
        raise InputError(f"calibrating needs a GPU: {machine.why_no_cuda}")
    gpu = machine.gpus[0]
    detected_card = known_card(gpu.name, gpu.total_bytes)
    timed_card = card or detected_card
    verified_card = _get_exact_card(gpu, detected_card or card)
    if detected_card and detected_card != timed_card:
        warn(f"the {gpu.name} is the card {detected_card}; its times will be taken for those of {card}")
    timings_path = out or (calibrations.path_for(timed_card) if timed_card else None)
    if out:
        _check_replaceable(out)
    if not timings_path:
        similar_card = GpuSpec.of(verified_card).timed_as
        warn(f"the {gpu.name} is not a known card, so its kernels are not timed; --card {similar_card} times them")
    elif (used_bytes := nvml.NvmlDevice(gpu.uuid).used_bytes() or 0) > NEIGHBOUR_BYTES:
        usage = f"other programs hold {show_bytes(used_bytes)} of the {gpu.name}"
        warn(f"{usage}; if they compute, the times will be too long")
    torch_release = get_torch_release(machine.versions["torch"] or "")
    _check_writable(timings_path or verifications.get_path(verified_card, torch_release))
    return CalibrationTarget(gpu, torch_release, timed_card, verified_card, timings_path)


def _check_replaceable(path: Path) -> None:
    """Raise InputError if `path` is a file other than an earlier calibration."""
    if path.is_file() and not {"gpu_name", "launch_s", "tables"} <= (read_json(path) or {}).keys():
        raise InputError(f"--out: {path} is not a calibration, and would be replaced; move it, or choose another file")


def time_kernels(path: Path) -> None:
    with tempfile.NamedTemporaryFile() as result:
        if subprocess.run(processes.python("orchestrator.measure.kernel_benchmarks", result.name)).returncode:
            raise RunError("the kernels could not be timed; the cause is printed above")
        write_atomically(path, result.read())


def delete_damaged_verification(target: CalibrationTarget) -> None:
    """A damaged file would stop the predictions of the verification that replaces it."""
    try:
        verifications.read_verification(target.verified_card, target.torch_release)
    except InputError:
        verifications.get_path(target.verified_card, target.torch_release).unlink()


def verify_target(target: CalibrationTarget) -> Verification:
    spec = GpuSpec.like(target.gpu.name, target.gpu.total_bytes, target.gpu.capability)
    with tempfile.TemporaryDirectory(prefix="vramsweep-") as directory:
        jobs = create_jobs(Path(directory), "float16" if spec.is_before_ampere else "bfloat16")
        return verify_memory(jobs, target.verified_card, Path(directory))


def _get_exact_card(gpu: hardware.Gpu, similar_card: str | None) -> str:
    """A known card if the GPU is that card. Otherwise a custom card with the GPU's name and memory."""
    if similar_card and is_really(similar_card, gpu.name, gpu.total_bytes):
        return similar_card
    name = "-".join(word for word in re.findall(r"[a-z\d]+", gpu.name.lower()) if word not in ("nvidia", "geforce"))
    similar_card = similar_card or GpuSpec.like(gpu.name, gpu.total_bytes, gpu.capability).timed_as
    return own_card(name or "gpu", gpu.total_bytes, similar_card)


def _check_writable(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as problem:
        raise InputError(f"{path}: cannot be written ({problem.strerror})") from None
