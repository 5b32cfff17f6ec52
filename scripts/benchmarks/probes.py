"""What measuring adds to a step: the built-in tasks' steps, with their probes on and off in turn, in one process.

`prefill` has no probe inside its timed stretch.
"""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator import Trial
from orchestrator.sweep.locate import presets

_PAIRS = 40


def alternate(trial: Trial, name: str, preset: str) -> dict[str, float]:
    import importlib

    import torch

    task = getattr(importlib.import_module(f"orchestrator.tasks.{name}"), name)
    times: dict[bool, list[float]] = {True: [], False: []}
    with_stages = trial.stage

    def measure(step: Callable[[], object], compiled: bool) -> Any:
        for index in trial.steps():
            probed = index % 4 in (1, 2)  # off, on, on, off: a drift favours neither
            trial.stage = with_stages if probed else lambda name: contextlib.nullcontext()
            began = time.perf_counter()
            step()
            if trial.device.type == "cuda":
                torch.cuda.synchronize()
            times[probed].append(time.perf_counter() - began)
        return trial.timing

    trial.measure = measure
    task(
        trial,
        model=str(presets()[preset]),
        **{"train": {"method": "lora"}, "generate": {"new_tokens": 4}}[name],
    )
    return {"probed_s": statistics.median(times[True][2:]), "bare_s": statistics.median(times[False][2:])}


def main() -> None:
    from common import require_ok, sweep

    from orchestrator.machine import hardware

    preset = "toy-llama" if hardware.look().why_no_cuda else "tinyllama-1.1b-chat"
    spec = {
        "task": f"{Path(__file__).resolve()}:alternate",
        "params": {"preset": preset, "warmup": 4, "steps": 2 * _PAIRS},
        "grid": {"name": ["generate", "train"]},
    }
    with tempfile.TemporaryDirectory() as temporary:
        for row in require_ok(sweep(spec, Path(temporary, "probes"))):
            bare, probed = row["bare_s"] * 1e3, row["probed_s"] * 1e3
            print(f"{preset} {row['name']:<9} {bare:7.2f} ms bare, {probed:7.2f} ms probed: {probed / bare - 1:+.2%}")


if __name__ == "__main__":
    main()
