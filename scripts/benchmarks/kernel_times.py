"""Compares `device_s` with the profiler's sum of kernel times, for the kinds of step that data/times.jsonl lacks.

It needs the GPU to itself, and fails if a prediction is over 15% off.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import VRAMSWEEP

TOLERANCE = 0.15
_LORA = ["train", "model=qwen3-0.6b", "method=lora", "batch_size=2", "seq_len=1024"]
JOBS = [
    [*_LORA, "quantization=nf4"],
    [*_LORA, "quantization=int8"],
    ["train", "model=qwen3-0.6b", "seq_len=1024", "optimizer=adamw-8bit"],
    ["generate", "model=qwen3-0.6b", "quantization=nf4", "new_tokens=16"],
]


def profile_stored_trial(folder: Path, device: str) -> None:
    """Runs the folder's trial in this process, with the profiler on during its timed steps. Prints a step's seconds."""
    import torch

    from orchestrator.executors.assets import AssetFinder
    from orchestrator.isolation import child
    from orchestrator.protocol.messages import TimedSteps
    from orchestrator.protocol.orders import Launch
    from orchestrator.results import layout, parts
    from orchestrator.schedule.rows import call_in

    call = AssetFinder().resolve(call_in(parts.read_all(folder / layout.PARTS)[0].row(0, named=True)))
    kind = device.upper()
    profile = torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)])

    def follow(update: object) -> None:
        if isinstance(update, TimedSteps) and update.running:
            profile.start()
        elif isinstance(update, TimedSteps):
            profile.stop()
            events = profile.profiler.kineto_results.events()
            kernels = [e for e in events if e.device_type().name == kind and not e.is_user_annotation()]
            print(sum(event.duration_ns() for event in kernels) / 1e9 / call.params["steps"], flush=True)
            os._exit(0)

    child.run(Launch(call=call, device=device), follow, lambda: os._exit(1), None)
    sys.exit("the job ended before its timed steps did")


def error_of(job: list[str], card: str, device: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [*VRAMSWEEP, "predict", *job, f"card={card}", "--out", folder, "--format", "json"]
        row: dict[str, Any] = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]
        command = [sys.executable, __file__, "--stored", folder, "--device", device]
        measured = float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    error = row["device_s"] / measured - 1
    print(f"{error:+7.1%}  predicted {row['device_s']:.4g} s, measured {measured:.4g} s  {shlex.join(job)}", flush=True)
    return float(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help="each as the words after `predict`, such as 'script script=train.py'")
    parser.add_argument("--card", default="h100", help="which card this machine's GPU is")
    parser.add_argument("--device", default="cuda", help="cpu only tries the script itself: its figures mean nothing")
    parser.add_argument("--stored", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.stored:
        profile_stored_trial(args.stored, args.device)
    errors = [error_of(job, args.card, args.device) for job in list(map(shlex.split, args.jobs)) or JOBS]
    sys.exit(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    main()
