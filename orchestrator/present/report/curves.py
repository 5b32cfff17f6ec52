"""The curves that tasks log. A value that is no number leaves a gap, and a run that diverged leaves the picture."""

import itertools
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from ...analysis.display import is_timed, show_value
from ...analysis.settings import FOLDER, Family, Setting
from . import vega
from .content import Chart
from .slicing import Slice, slices, spread
from .vega import Screen, VegaSpec, number

_MOST_CURVES, _MOST_CURVED_TRIALS, _MOST_NAMED = 8, 200, 3
_MOST_SAMPLES, _SAMPLES_A_LINE = 8_000, 250
_FEWEST_STEP_TIMES = 20  # fewer make no curve worth a look
# A line has diverged if it strays this many times as far as the next. For most of the lines to have, it takes more.
_FAR, _FAR_FOR_MOST = 5, 200


@dataclass
class _Line:
    steps: list[float]
    values: list[float | None]  # None is a gap
    gaps: pl.DataFrame  # the samples that are NaN or infinite

    @property
    def finite(self) -> list[float]:
        return [value for value in self.values if value is not None]


def curves(family: Family, series: pl.DataFrame) -> Iterator[Chart]:
    by_row = {(setting.values[FOLDER], setting.own.row_id): setting for setting in family.settings}
    mine = series.filter(pl.col("row_id").is_in([row_id for _, row_id in by_row]))
    fewest = pl.when(pl.col("name") == "step_s").then(_FEWEST_STEP_TIMES).otherwise(2)
    mine = mine.filter(pl.len().over(FOLDER, "row_id", "name") >= fewest)
    names = sorted(mine["name"].unique(maintain_order=True), key=lambda name: name == "step_s")
    for name in names[:_MOST_CURVES]:
        samples = mine.filter(pl.col("name") == name)
        logging = set(samples.select(FOLDER, "row_id").unique().iter_rows())
        logged = [setting for key, setting in by_row.items() if key in logging]
        if is_timed(name):
            logged = [setting for setting in logged if not (setting.own.shared or setting.own.peers_emulated)] or logged
        if not (settings := spread(logged, _MOST_CURVED_TRIALS)):
            continue
        samples = samples.filter(pl.col("row_id").is_in([setting.own.row_id for setting in settings]))
        frames = samples.sort("step").partition_by(FOLDER, "row_id", as_dict=True)
        notes = [f"A sample of {len(settings):,} of the {len(logged):,} settings."] * (len(logged) > len(settings))
        yield from _charts(family, name, {s: frames[s.values[FOLDER], s.own.row_id] for s in settings}, notes)


def _charts(family: Family, name: str, samples: dict[Setting, pl.DataFrame], notes: list[str]) -> Iterator[Chart]:
    """One chart, and a second with the whole range if the first lets a line go."""
    parts = slices(family, list(samples), len(vega.COLOURS))
    stride = math.ceil(max(map(len, samples.values())) / min(_SAMPLES_A_LINE, _MOST_SAMPLES // len(samples)))
    lines = {setting: _averaged(frame, stride) for setting, frame in samples.items()}
    notes += [f"Each value is the mean of {stride:,} samples."] if stride > 1 else []
    notes += ["One repeat of each setting."] if any(setting.repeats > 1 for setting in lines) else []
    notes += vega.dashes_note(lines)

    def named(facts: dict[Setting, str]) -> str:
        texts = [f"{setting.label(family.keys)} {fact}".strip() for setting, fact in facts.items()]
        return "; ".join(texts[:_MOST_NAMED]) + (
            f"; and {len(texts) - _MOST_NAMED:,} more" * (len(texts) > _MOST_NAMED)
        )

    if gaps := {setting: _gaps_in_words(line.gaps) for setting, line in lines.items() if len(line.gaps)}:
        notes.append(f"A gap is where a value was NaN or infinite: {named(gaps)}.")
    far = [] if is_timed(name) else [s for part in parts for s in _diverged({s: lines[s] for s in part.settings})]
    title = "The time of each step" if name == "step_s" else name
    if not far:
        yield _chart(family, name, title, parts, lines, notes)
        return
    peaks = {setting: f"reaches {show_value(name, max(lines[setting].finite, key=abs))}" for setting in far}
    ranges = [_range(part, lines, far) for part in parts]
    yield _chart(family, name, title, parts, lines, [*notes, f"Off the scale: {named(peaks)}."], ranges)
    yield _chart(family, name, f"{title}, in full", parts, lines, notes, is_log=True)


def _averaged(samples: pl.DataFrame, stride: int) -> _Line:
    """A stretch with any sample that is not finite is a gap: a mean would hide it."""
    is_finite = pl.col("value").is_finite().fill_null(False)
    stretches = samples.group_by(_stretch=pl.int_range(pl.len()) // stride, maintain_order=True)
    means = stretches.agg(pl.mean("step"), value=pl.when(is_finite.all()).then(pl.mean("value")))
    values = means.select(pl.when(is_finite).then("value")).to_series()
    return _Line(means["step"].to_list(), values.to_list(), samples.filter(~is_finite))


def _gaps_in_words(gaps: pl.DataFrame) -> str:
    first = gaps["step"][0]
    return f"at step {first:,}" if len(gaps) == 1 else f"at {len(gaps):,} steps from {first:,} on"


def _diverged(lines: dict[Setting, _Line]) -> list[Setting]:
    """The lines that stray so much further than the others that they would flatten them."""
    finite = {setting: values for setting, line in lines.items() if (values := line.finite)}
    if len(finite) < 2:
        return []
    centre = min((statistics.median_low(values) for values in finite.values()), key=abs)
    reach = {setting: max(abs(value - centre) for value in values) for setting, values in finite.items()}
    order = sorted(reach, key=reach.__getitem__)
    for kept, (near, far) in enumerate(itertools.pairwise(order), 1):
        if reach[far] > (reach[near] or abs(centre) or 1) * (_FAR if 2 * kept >= len(order) else _FAR_FOR_MOST):
            return order[kept:]
    return []


def _range(part: Slice, lines: dict[Setting, _Line], far: list[Setting]) -> tuple[float, float]:
    values = [value for setting in part.settings if setting not in far for value in lines[setting].finite] or [0.0]
    margin = (max(values) - min(values) or abs(values[0]) or 1) / 10
    return min(values) - margin, max(values) + margin


def _chart(
    family: Family,
    name: str,
    title: str,
    parts: list[Slice],
    lines: dict[Setting, _Line],
    notes: list[str],
    ranges: list[tuple[float, float]] | None = None,
    is_log: bool = False,
) -> Chart:
    """`ranges` has the part of the y axis that each slice shows."""
    every = [value for line in lines.values() for value in line.finite]
    unit, y_title = vega.scale_of(name, (ranges and [high for _, high in ranges]) or every, list(lines))
    data: list[VegaSpec] = []
    for index, part in enumerate(parts):
        low, high = ranges[index] if ranges else (-math.inf, math.inf)
        low, high = (
            low - 50 * (high - low),
            high + 50 * (high - low),
        )  # a browser draws nothing that is much further off
        for n, (label, (setting, *_)) in enumerate(part.lines.items()):
            line = lines[setting]
            ys = [value and float(f"{min(max(value, low), high) / unit:.6g}") for value in line.values]
            # A value between two gaps makes no line, so it gets a dot, as do all of a short one.
            beside = zip([None, *ys], ys, [*ys[1:], None], strict=False)
            dots = [int(y is not None and (len(ys) <= 20 or before is after is None)) for before, y, after in beside]
            entry = {"slice": index, "line": label, "n": n, "dashed": setting.predicted}
            data.append(entry | {"x": line.steps, "y": ys, "dot": dots})
    scale: VegaSpec = {"zero": is_timed(name)}
    axis: VegaSpec = {"tickCount": 6}
    if ranges:
        scale = {"domain": {"expr": "ranges[shown]"}, "nice": False}
    elif is_log:
        scale, y_title = {"type": "log" if min(every) > 0 else "symlog", "nice": False}, f"{y_title} (log scale)"
        axis |= {"format": ".2~g", "labelOverlap": "greedy", "grid": False}

    def draw(screen: Screen) -> VegaSpec:
        colours = vega.lines(parts, screen)
        dash, clip = {"strokeDash": colours.pop("strokeDash")}, {"clip": bool(ranges)}
        stroke = {"type": "line", "strokeWidth": 1.6, "invalid": "break-paths-show-domains"}
        dot = {"type": "point", "filled": True, "opacity": 1}
        layers = [
            {"mark": stroke | clip, "encoding": dash},
            {"mark": dot | clip, "transform": [{"filter": "datum.dot"}]},
        ]
        return screen.plot | {
            "params": [{"name": "ranges", "value": [[end / unit for end in ends] for ends in ranges or ()]}],
            "transform": [{"flatten": ["x", "y", "dot"]}],
            "encoding": colours
            | {"x": number("x", "step", scale={"nice": False}, axis={"tickCount": 6, "tickMinStep": 1})}
            | {"y": number("y", y_title, scale=scale, axis=axis)},
            "layer": layers if any(1 in entry["dot"] for entry in data) else layers[:1],
        }

    return vega.chart(f"series-{name}{'-in-full' * is_log}", title, family, parts, data, draw, notes, is_timed(name))
