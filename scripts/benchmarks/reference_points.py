"""The points in scripts/data, which a real GPU measured with the library versions in docs/prediction.md.

A point is a task's parameters, with the status and the figures that were measured. Its model is a preset's name, or the
settings in which it differs from transformers' default config of its model_type. Where prediction is known to be off,
`predicted` holds what it gives instead, so that an inexact figure cannot drift unnoticed either.
`predicted_by_newer_torch` does the same where a torch newer than the measured one runs other Python code.
"""

import json
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

Point = dict[str, Any]

_HERE = Path(__file__).resolve().parent
PLAIN = _HERE.parent / "data" / "h100.jsonl"
FILES = [PLAIN, PLAIN.with_name("h100-unseen.jsonl")]
RANKS = PLAIN.with_name("h100-ranks.jsonl")
FIGURES = ("weights_bytes", "peak_allocated_bytes", "peak_reserved_bytes")
_OUTCOME = ("status", *FIGURES)
_OVERRIDES = ("predicted", "predicted_by_newer_torch")
MEASURED_TORCH = "2.11"
_APPLYING = _OVERRIDES[:1] if metadata.version("torch").startswith(f"{MEASURED_TORCH}.") else _OVERRIDES


def read(*paths: Path) -> list[Point]:
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def write(path: Path, points: list[Point]) -> None:
    path.write_text("".join(json.dumps(point) + "\n" for point in points))


def params(point: Point) -> dict[str, Any]:
    return {name: value for name, value in point.items() if name not in (*_OUTCOME, *_OVERRIDES)}


def label(point: Point) -> str:
    return " ".join(str(v.get("model_type", v) if isinstance(v, dict) else v) for v in params(point).values())


def case(point: Point, scratch: Path) -> dict[str, Any]:
    """The point as a case of a sweep. A model that is given by its settings gets a folder in `scratch`."""
    given = {"warmup": 1, "steps": 1, "for_torch": MEASURED_TORCH} | params(point)
    if isinstance(given.get("model"), dict):
        from transformers import AutoConfig

        folder = tempfile.mkdtemp(dir=scratch)
        AutoConfig.for_model(**given["model"]).save_pretrained(folder)
        given["model"] = folder
    if ":" in given["task"]:
        given["task"] = str(_HERE / given["task"])
    return given


def outcome(row: dict[str, Any]) -> dict[str, Any]:
    """The status and the figures, of a point or of a row."""
    return {name: row[name] for name in _OUTCOME if row.get(name) is not None}


def expected_prediction(point: Point) -> dict[str, Any]:
    expected = outcome(point)
    for key in _APPLYING:
        expected |= point.get(key, {})
    return outcome(expected)


def record_prediction(point: Point, row: dict[str, Any]) -> None:
    """Accept the row's figures for the installed torch. A wrong status is never accepted."""
    point.pop(_APPLYING[-1], None)
    expected = expected_prediction(point)
    if differing := {name: row[name] for name in FIGURES if row[name] != expected.get(name)}:
        point[_APPLYING[-1]] = differing
