"""Whether ten times the input takes about ten times as long: metrics in a row, and points with `exclude` rules."""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from common import HERE, VRAMSWEEP, require_ok, sweep


def compare(label: str, small: list[object], large: list[object], samples: int) -> None:
    """Whole commands, taken in turn. Each has the same start-up, so linear growth gives a ratio below ten."""
    seconds: tuple[list[float], list[float]] = ([], [])
    for _ in range(samples):
        for words, times in zip((small, large), seconds, strict=True):
            began = time.perf_counter()
            subprocess.run([*VRAMSWEEP, *map(str, words)], check=True, capture_output=True)
            times.append(time.perf_counter() - began)
    short, long = map(statistics.median, seconds)
    print(f"{label:<44}{short:>7.2f} s{long:>8.2f} s{long / short:>7.1f}x", flush=True)


def excluding(count: int, file: Path) -> Path:
    spec = {"task": "prefill", "params": {"model": "toy-llama"}, "grid": {"seed": list(range(count))}}
    file.write_text(json.dumps(spec | {"exclude": [{"seed": seed} for seed in range(0, count, 2)]}))
    return file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=5)
    samples = parser.parse_args().samples
    with tempfile.TemporaryDirectory() as temporary:
        work, counts = Path(temporary), (1_000, 10_000)
        for count in counts:
            spec = {"task": f"{HERE}/workloads.py:many_metrics", "params": {"count": count}, "grid": {"seed": [0, 1]}}
            require_ok(sweep(spec, work / str(count), "--device", "cpu"))
        folders = [work / str(count) / "out" for count in counts]
        for command, words in {
            "show": lambda folder: [folder],
            "query": lambda folder: [folder, "select * from trials"],
            "compare": lambda folder: [folder, folder],
            "report": lambda folder: [folder],
        }.items():
            small, large = ([command, *words(folder)] for folder in folders)
            compare(f"{command}, 1,000 and 10,000 metrics", small, large, samples)
        small, large = (["run", excluding(count, work / f"{count}.json"), "--dry-run"] for count in counts)
        compare("1,000 and 10,000 points, half excluded", small, large, samples)


if __name__ == "__main__":
    main()
