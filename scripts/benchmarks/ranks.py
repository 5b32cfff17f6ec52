"""Holds trials of several ranks to data/h100-ranks.jsonl, which plain PyTorch measured on an H100.

With --jobs it takes settings and scripts that have no reference, and holds the three ways to one another: predicted,
with emulated peers, and with real ranks that share one GPU. It fails if peak allocated is over 0.5% off for a reference
point, or reserved over 2%; and for the other jobs, if peak allocated is over 2% off.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import reference_points
from common import HERE, VRAMSWEEP
from training_scripts import PEAKS, save_model

Row = dict[str, Any]

SCRIPTS = HERE.parent / "data" / "ranks"
_TOLERANCES, _JOB_TOLERANCES = (0.005, 0.02), (0.02, float("inf"))


def rows_of(cases: list[Row], folder: Path, *command: str) -> list[Row]:
    """Each case is numbered, so that none is taken for another."""
    numbered = [case | {"repeat": number} for number, case in enumerate(cases)]
    sweep = {"params": {"warmup": 2, "steps": 1, "env": {"USE_HUB_KERNELS": "0"}}, "cases": numbered}
    (folder / "sweep.json").write_text(json.dumps(sweep))
    words = [*VRAMSWEEP, *command, "--out", "out", "--keep-going", "--format", "json"]
    if not (printed := subprocess.run(words, cwd=folder, stdout=subprocess.PIPE).stdout):
        raise SystemExit(f"vramsweep {command[0]} gave no rows")
    return list(json.loads(printed))


def predicted(cases: list[Row], folder: Path, *more: str) -> list[Row]:
    return rows_of(cases, folder, "predict", "sweep.json", "card=h100", *more)


def measured(cases: list[Row], folder: Path, per_gpu: int, *more: str) -> list[Row]:
    """Real ranks share the GPU only if --per-gpu allows as many."""
    return rows_of(cases, folder, "run", "sweep.json", "--device", "cuda", "--per-gpu", str(per_gpu), *more)


def compare(label: str, truth: Row, row: Row, tolerances: tuple[float, float]) -> bool:
    if failed := next((each for each in (truth, row) if each["status"] != "ok"), None):
        print(f"FAILED {label}: {failed['status']}: {failed['error'].splitlines()[0]}")
        return False
    errors = [row[peak] / truth[peak] - 1 for peak in PEAKS]
    passed = all(abs(error) <= tolerance for error, tolerance in zip(errors, tolerances, strict=True))
    shown = f"allocated {errors[0]:+.4%}, reserved {errors[1]:+.4%}" if any(errors) else "exact"
    print(f"{'  ' if passed else 'FAILED '}{label}: {shown}")
    return passed


def check_reference(folder: Path, measure: bool) -> list[bool]:
    truths = reference_points.read(reference_points.RANKS)
    cases = [reference_points.params(truth) for truth in truths]
    if not measure:
        pairs = list(zip(truths, predicted(cases, folder, f"for_torch={reference_points.MEASURED_TORCH}"), strict=True))
    else:
        real = [truth for truth in truths if truth["peers"] == "real"]
        pairs = list(zip(truths, measured(cases, folder, 2, "peers=emulated"), strict=True))
        rows = measured(list(map(reference_points.params, real)), folder, max(truth["world_size"] for truth in real))
        pairs += zip(real, rows, strict=True)
    ways = [f", as {row['peers']}" if measure else "" for _, row in pairs]
    return [
        compare(reference_points.label(truth) + way, truth, row, _TOLERANCES)
        for (truth, row), way in zip(pairs, ways, strict=True)
    ]


def jobs(folder: Path, with_weights: bool) -> dict[str, Row]:
    from transformers import AutoConfig

    from orchestrator.sweep.locate import presets

    save_model(model := folder / "model", AutoConfig.from_pretrained(presets()["smollm2-135m"]), with_weights)
    train = {"task": "train", "model": "qwen2.5-1.5b-instruct", "seq_len": 1024, "parallel": "fsdp"}
    found: dict[str, Row] = {
        "QLoRA, fsdp": train | {"method": "qlora", "quantization": "nf4", "checkpointing": True},
        "QLoRA, ddp": train | {"method": "qlora", "quantization": "nf4", "parallel": "ddp", "accumulation": 2},
        "a checkpoint, accumulation, loss=chunked": train | {"model": str(model), "accumulation": 2, "loss": "chunked"},
        "offload, LoRA": train | {"offload": True, "method": "lora"},
        "Gemma 3, float16": train | {"model": "gemma-3-1b-it", "dtype": "float32", "autocast": "float16"},
        "generate, tp": train | {"task": "generate", "parallel": "tp", "new_tokens": 8},
    }
    trainer = f"{model} --output_dir {{trial_dir}} --bf16 --logging_steps 1"
    scripts = {
        "torchrun, DDP": ("torchrun_ddp", ""),
        "torchrun, FSDP": ("torchrun_fsdp", f"{model} {{trial_dir}}"),
        "Trainer, DDP": ("trainer", trainer),
        "Trainer, FSDP": ("trainer", f"{trainer} --fsdp"),
        "accelerate, FSDP": ("accelerated", str(model)),
    }
    if find_spec("lightning"):
        scripts |= {f"Lightning, {kind}": ("lightning_module", f"{kind} {{trial_dir}}") for kind in ("ddp", "fsdp")}
    if find_spec("deepspeed"):
        scripts |= {f"DeepSpeed, ZeRO-{stage}": ("zero", str(stage)) for stage in (2, 3)}
    for name, (script, args) in scripts.items():
        found[name] = {"task": "script", "script": str(SCRIPTS / f"{script}.py"), "args": args}
    found["accelerate, FSDP"]["accelerate_config"] = str(SCRIPTS / "fsdp.yaml")
    return {name: case | {"world_size": 2} for name, case in found.items()}


def check_jobs(folder: Path, measure: bool) -> list[bool]:
    named = jobs(folder, measure)
    cases = list(named.values())
    guesses = predicted(cases, folder)
    if not measure:
        for name, row in zip(named, guesses, strict=True):
            print(f"{name}: {row['status']}", *(row[peak] for peak in PEAKS), row["error"] or "")
        return [row["status"] == "ok" for row in guesses]
    emulated, real = measured(cases, folder, 4, "peers=emulated"), measured(cases, folder, 2)
    return [
        compare(f"{name}, {way} against real", truth, row, _JOB_TOLERANCES)
        for way, rows in (("predicted", guesses), ("emulated", emulated))
        for name, truth, row in zip(named, real, rows, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", action="store_true", help="run them on this machine's H100")
    parser.add_argument("--jobs", action="store_true", help="the settings and scripts, not the reference points")
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the results")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (folder := args.keep or Path(temporary)).mkdir(exist_ok=True)
        verdicts = (check_jobs if args.jobs else check_reference)(folder.resolve(), args.measure)
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
