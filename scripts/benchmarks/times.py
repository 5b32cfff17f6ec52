"""Predicts the steps of data/times.jsonl, which plain PyTorch timed on real GPUs, and prints the error.

It fails if the median or the worst error is beyond its limit.
"""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

import reference_points
from prediction import rows_of
from reference_points import Point

FILE = reference_points.PLAIN.with_name("times.jsonl")
TIMES = ("device_s", "step_s")
# By card and figure: in the median, and at worst. The H200's host was too unsteady for its step times to have one.
LIMITS = {("h100", "device_s"): (0.04, 0.12), ("h200", "device_s"): (0.04, 0.12), ("h100", "step_s"): (0.06, 0.2)}


def params(point: Point) -> Point:
    return {name: value for name, value in point.items() if name not in (*TIMES, "kernels")}


def errors_of(point: Point, row: dict[str, Any]) -> dict[str, float]:
    return {name: row[name] / point[name] - 1 for name in TIMES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=FILE)
    points = reference_points.read(parser.parse_args().file)
    rows = rows_of([params(point) for point in points], "predict")
    errors = [errors_of(point, row) for point, row in zip(points, rows, strict=True)]
    for point, row, own in zip(points, rows, errors, strict=True):
        shown = "  ".join(f"{name} {error:+6.1%}" for name, error in own.items())
        print(f"{shown}  {row['bound']:<8} {reference_points.label(params(point))}")
    passed = True
    for card in dict.fromkeys(point["card"] for point in points):
        for name in TIMES:
            sizes = [abs(own[name]) for point, own in zip(points, errors, strict=True) if point["card"] == card]
            found, limits = (statistics.median(sizes), max(sizes)), LIMITS.get((card, name))
            passed &= (within := not limits or (found[0] <= limits[0] and found[1] <= limits[1]))
            spread = f"{found[0]:.1%} in the median, {found[1]:.1%} at worst, over {len(sizes)} points"
            print(f"{'' if within else 'FAILED '}{card} {name}: {spread}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
