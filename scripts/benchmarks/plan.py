"""Holds `plan` to grids that are measured in full on this machine's GPU, for two models under two caps.

It fails unless the first choice fits and reaches 95% of the grid's best speed, and 98% with --measure 3. The plan and
the grid share a folder, so a setting has one measured speed in both.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from common import VRAMSWEEP, describe_machine

Row = dict[str, Any]

_JOBS = (
    "model=smollm2-135m seq_len=2048 memory_limit=6GiB batch_size=1,2,4,8,16",
    "model=qwen3-0.6b method=lora seq_len=2048 memory_limit=12GiB batch_size=1,2,4,8",
)
_TOY = "model=toy-llama dtype=float32 seq_len=64 memory_limit=256MiB batch_size=1,8"
_FREE = {"checkpointing": "true,false", "loss": "chunked,full", "optimizer": "adamw-fused,adamw"}
_HEADROOM, _FIRST, _MEASURED = 0.05, 0.95, 0.98


def rows_of(*words: object) -> list[Row]:
    done = subprocess.run([*VRAMSWEEP, *map(str, words), "--format", "json"], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{done.args} ended with code {done.returncode}:\n{done.stderr}")
    return list(json.loads(done.stdout))


def fits(row: Row) -> bool:
    peak = row["peak_reserved_bytes"] or row["peak_allocated_bytes"]
    return bool(row["status"] == "ok" and peak <= row["cap_bytes"] * (1 - _HEADROOM))


def check(job: str, card: str, folder: Path) -> bool:
    common = ["train", *job.split(), f"card={card}", "warmup=2", "steps=3", "--out", folder]
    grid = rows_of("run", *common, *(f"{name}={values}" for name, values in _FREE.items()), "--prune")
    speeds = {row["trial_id"]: row["tokens_per_s"] for row in grid if fits(row)}
    best, passed = max(speeds.values()), True
    print(f"{job}: {len(speeds)} of {len(grid)} settings fit, and the best gives {best:,.0f} tokens/s")
    for label, options, least in (("first choice", [], _FIRST), ("with --measure 3", ["--measure", 3], _MEASURED)):
        chosen = rows_of("plan", *common, "--headroom", _HEADROOM, *options)
        share = speeds.get(chosen[0]["trial_id"], 0) / best if chosen else 0
        setting = " ".join(f"{name}={row[name]}" for row in chosen[:1] for name in ("batch_size", *_FREE))
        verdict = f"{share:.1%} of the best" if share else "does not fit"
        print(f"  {'pass' if share >= least else 'FAIL'}  {label}: {setting or 'none'}: {verdict}", flush=True)
        passed &= share >= least
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", default="h100", help="the card that this machine has (default: h100)")
    parser.add_argument("--out", type=Path, help="keep the rows here")
    parser.add_argument("--toy", action="store_true", help="one tiny job, to try the script where there is no GPU")
    options = parser.parse_args()
    describe_machine()
    with tempfile.TemporaryDirectory() as temporary:
        passed = [
            check(job, options.card, options.out or Path(temporary)) for job in ([_TOY] if options.toy else _JOBS)
        ]
    raise SystemExit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
