"""Measures and predicts the same jobs as two sweeps, and compares their peak memory."""

import json
from pathlib import Path

from .. import code_version
from ..analysis.job_comparison import compare_jobs
from ..machine import hardware
from ..protocol.columns import Columns
from ..protocol.orders import ZygoteAddress
from ..protocol.verification import Verification, get_torch_release
from ..sweep.load import Sweep, load_sweep
from .head_start import HeadStart
from .run_sweep import executor_for, run_sweep
from .verification_jobs import Jobs

_TIMEOUT_SECONDS = 120


def verify_memory(jobs: Jobs, card: str, directory: Path, device: str = "cuda") -> Verification:
    """Measures on this machine's first `device`, and predicts for `card`. The sweeps' results go to `directory`."""
    code_digest = code_version.digest(predicted=True)
    predicted_sweep = _load_jobs(jobs, directory / "predicted.json", {"card": card}, {})
    measured_sweep = _load_jobs(jobs, directory / "measured.json", {}, {"device": device, "gpus": 1})
    with HeadStart(predict=False) as measuring, HeadStart(predict=True) as predicting:
        measuring_zygote = measuring.zygote_for(measured_sweep)  # it imports the libraries during the predictions
        predicted = _run_jobs(predicted_sweep, True, predicting.zygote_for(predicted_sweep))
        measured = _run_jobs(measured_sweep, False, measuring_zygote)
    compared, skipped, failed = compare_jobs(jobs, measured, predicted)
    machine = hardware.look("")
    return Verification(
        card=card,
        torch_release=get_torch_release(machine.versions["torch"] or ""),
        code_digest=code_digest,
        node=machine.node,
        compared=compared,
        skipped=skipped,
        failed=failed,
    )


def _load_jobs(jobs: Jobs, path: Path, params: dict[str, str], options: dict[str, object]) -> Sweep:
    """The sweep is a file, so that its task modules are not resolved against the working directory."""
    cases = [case | {"repeat": name} for name, case in jobs.items()]
    path.write_text(json.dumps({"params": params | {"warmup": 2, "steps": 1}, "cases": cases}))
    fixed_options = {"out": str(path.with_suffix("")), "timeout": _TIMEOUT_SECONDS, "keep_going": True}
    return load_sweep(path, options=options | fixed_options)


def _run_jobs(sweep: Sweep, predict: bool, zygote: ZygoteAddress | None) -> dict[str, Columns]:
    trials = run_sweep(sweep, executor_for(predict, zygote)).results.trials
    return {row["repeat"]: Columns.from_row(row) for row in trials.iter_rows(named=True)}
