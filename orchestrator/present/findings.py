"""A comparison's findings as data: records for JSON and CSV, and a frame for the library."""

import json
from collections.abc import Iterable
from typing import Any

import polars as pl

from ..analysis.compare import Finding

_POINT = {"trial_id": pl.String, "task": pl.String, "params": pl.String}
_FIGURE = {
    "metric": pl.String,
    **dict.fromkeys(("base", "new", "change", "noise"), pl.Float64),
    **dict.fromkeys(("base_trials", "new_trials"), pl.Int64),
    **dict.fromkeys(("verdict", "note"), pl.String),
}
FIELDS = [*_POINT, *_FIGURE]


def record_of(finding: Finding) -> dict[str, Any]:
    pair = finding.pair
    params = {name: value for name, value in pair.params.items() if name != "task" and value is not None}
    point = {"trial_id": (pair.new or pair.base)[0].get("trial_id"), "task": pair.params["task"], "params": params}
    return point | {name: getattr(finding, name) for name in _FIGURE}


def frame_of(findings: Iterable[Finding]) -> pl.DataFrame:
    """A column has one type, so `params` is JSON, and statuses go in columns of their own."""
    records = []
    for finding in findings:
        record = record_of(finding)
        record["params"] = json.dumps(record["params"], ensure_ascii=False)
        if finding.metric == "status":
            record |= {"base": None, "new": None, "base_status": finding.base, "new_status": finding.new}
        records.append(record)
    return pl.DataFrame(records, _POINT | _FIGURE | {"base_status": pl.String, "new_status": pl.String})
