"""Prints a comparison: a line for each point, then the reasons."""

import statistics
from collections import Counter
from itertools import groupby
from typing import Any

import polars as pl

from ...analysis import display
from ...analysis.compare import MEMORY, VERDICTS, Comparison, Finding
from ...analysis.display import show_value
from ...analysis.pairing import hardware
from ...results import column_types
from ..findings import FIELDS, record_of
from . import output

_HEADERS = dict(zip(MEMORY, ("allocated", "reserved", "load"), strict=True))
_HEADERS |= {"step_s": "step", "largest": "largest", "smallest": "smallest"}
_SHOWN_WHOLE = ("status", "largest", "smallest")
_MOST_DETAILS = 20


def print_comparison(comparison: Comparison, style: str) -> None:
    points = [list(group) for _, group in groupby(comparison.findings, lambda finding: id(finding.pair))]
    labels = _labels(points)
    if style != "table":
        output.print_data(FIELDS, map(record_of, comparison.findings), style)
    elif comparison.paired:
        _print_table(points, labels, comparison.of_prediction)
        output.console().print()
    out = output.console(stderr=style != "table")
    details = _details(points, labels) if comparison.paired else []
    for line in (*details, *comparison.notes, *_conclusion(comparison, points)):
        out.print(output.printable(line), soft_wrap=False)


def _labels(points: list[list[Finding]]) -> list[dict[str, Any]]:
    """For each point, the parameters that tell it from the others."""
    pairs = [findings[0].pair for findings in points]
    values: dict[str, list[Any]] = {}
    described = (pair.params | {"gpu_name": hardware((pair.new or pair.base)[0])} for pair in pairs)
    column_types.spread(described, len(pairs), values)
    frame = pl.DataFrame([column_types.column(name, column) for name, column in values.items()])
    keys = display.varying(frame, list(values)) or ["task"]
    return [{name: values[name][index] for name in keys} for index in range(len(pairs))]


def _verdict(findings: list[Finding]) -> str:
    return min((finding.verdict for finding in findings), key=VERDICTS.index)


def _change(finding: Finding | None) -> str:
    if finding is None:
        return "-"
    if finding.metric in _SHOWN_WHOLE:
        ends = (finding.base, finding.new) if finding.pair.whole else (finding.base or finding.new,)
        return " -> ".join(dict.fromkeys(show_value("", end) for end in ends))
    if finding.change is None:
        return "?"
    if finding.change == 0:
        return "0%"
    return f"{finding.change:+.1%}" if abs(finding.change) >= 0.001 else f"{finding.change * 100:+.1g}%"


def _print_table(points: list[list[Finding]], labels: list[dict[str, Any]], of_prediction: bool) -> None:
    findings = [finding for point in points for finding in point]
    metrics = [name for name in _HEADERS if any(finding.metric == name for finding in findings)]
    noisy = any(finding.noise is not None for finding in findings)
    rows = list(zip(points, labels, strict=True))
    if len(rows) > output.MOST_ROWS:
        rows = sorted(rows, key=lambda row: VERDICTS.index(_verdict(row[0])))[: output.MOST_ROWS]
    cells = []
    for point, label in rows:
        by_metric = {finding.metric: finding for finding in point}
        margin = next((f"{finding.noise:.0%}" for finding in point if finding.noise is not None), "-")
        figures = [_change(by_metric.get(name)) for name in ("status", *metrics)] + [margin] * noisy
        cells.append([*(show_value(name, value) for name, value in label.items()), *figures, _verdict(point)])
    headers = [*labels[0], "status", *(_HEADERS[name] for name in metrics), *["noise"] * noisy, "verdict"]
    numeric = [any(type(label[name]) in (int, float) for label in labels) for name in labels[0]]
    numeric += [False, *[True] * (len(metrics) + noisy), False]
    if of_prediction:
        output.console().print("The prediction's error, as a share of what was measured:")
    output.print_table(headers, cells, numeric, len(points))


def _details(points: list[list[Finding]], labels: list[dict[str, Any]]) -> list[str]:
    """Every figure that needs a look. A reason that many points share is given once."""
    lines: dict[str, list[str]] = {"regression": [], "unsure": [], "missing": []}
    reasons: Counter[str] = Counter()
    for point, label in zip(points, labels, strict=True):
        where = display.settings({name: value for name, value in label.items() if value is not None})
        for f in point:
            if f.verdict == "missing":
                lines["missing"].append(f"Missing from NEW: {where}")
            elif f.verdict == "unsure" and f.noise is None:
                reasons[f"{f.metric}: {f.note}"] += 1
            elif f.verdict in lines:
                facts = [] if f.metric in _SHOWN_WHOLE else [_change(f)]
                facts += (
                    [] if f.noise is None else [f"noise {f.noise:.0%}", f"{f.base_trials} and {f.new_trials} trials"]
                )
                ends = f"{show_value(f.metric, f.base)} -> {show_value(f.metric, f.new)}"
                more = ", ".join([*facts, *filter(None, [f.note])])
                word = "Regression" if f.verdict == "regression" else "Cannot tell"
                lines[f.verdict].append(f"{word} at {where}: {f.metric} {ends}" + (f" ({more})" if more else ""))
    shown = []
    for found in lines.values():
        shown += found[:_MOST_DETAILS]
        if len(found) > _MOST_DETAILS:
            shown.append(f"... and {len(found) - _MOST_DETAILS:,} more; --format csv lists them all")
    return shown + [f"Cannot tell at {_count(count, 'point')} for {reason}." for reason, count in reasons.items()]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _conclusion(comparison: Comparison, points: list[list[Finding]]) -> list[str]:
    if not comparison.paired:
        return ["FAIL: no point of BASE has the same parameters as one of NEW, so nothing was compared."]
    if comparison.of_prediction:
        return _errors([finding for finding in comparison.findings if finding.pair.whole])
    counts = Counter(map(_verdict, points))
    tally = ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in VERDICTS if counts[verdict])
    return [f"{'FAIL' if comparison.failed else 'No regression found'}: {tally}, of {_count(len(points), 'point')}."]


def _errors(findings: list[Finding]) -> list[str]:
    lines = []
    for metric in dict.fromkeys(finding.metric for finding in findings):
        these = [finding for finding in findings if finding.metric == metric and finding.verdict != "unsure"]
        errors = [abs(finding.change) for finding in these if finding.change is not None]
        sizes = f"; error {statistics.median(errors):.2%} in the median, {max(errors):.2%} at worst" if errors else ""
        if metric == "step_s":
            lines.append(f"{metric}: {_count(len(these), 'point')}{sizes}.")
        elif these:
            lines.append(f"{metric}: {sum(f.verdict == 'exact' for f in these):,} of {len(these):,} exact{sizes}.")
    return lines
