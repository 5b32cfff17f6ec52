"""The map of what fits, and what fills the memory."""

from functools import partial

import polars as pl

from ...analysis.display import MARKS, show_value
from ...analysis.kinds import groups_of, parts_of_peak, sizes_in
from ...analysis.settings import FOLDER, PEAK, Family, Setting
from ...protocol.status import Status
from ...units import show_bytes
from . import vega
from .content import Chart
from .slicing import Slice, slices
from .vega import Screen, VegaSpec, number, ordered

_MOST_COLUMNS, _MOST_ROWS, _MOST_BARS = 12, 30, 24
_FAR = 4  # a limit this many times the longest bar would leave the bars too short to read
_THINNEST = 0.002  # as a share of the longest bar
_LOADED, _REST = "held after loading", "not broken down"
PART_COLOURS = {
    "packed weights": "#1f4a7d",
    "weights": "#2f6db3",
    "weight shards": "#17968f",
    "adapters": "#56b4e9",
    "optimizer state": "#7a5195",
    "workspace": "#8c6d31",
    "gradients": "#cc79a7",
    "gathered weights": "#9ad1cd",
    "communication": "#a6413a",
    "KV cache": "#009e73",
    "other": "#86a45a",
    "saved for backward": "#e69f00",
    "activations": "#f3d53c",
    "logits": "#d55e00",
    "backward temporaries": "#f2b5a0",
    "optimizer temporaries": "#6fd08c",
    "fragmentation": "#a39a88",
    _LOADED: "#5b87b8",
    "unknown": "#b9a27a",
    _REST: "#d9b26f",
    "allocator slack": "#c5cbd3",
    "CUDA context": "#7f8995",
}
"""For the breakdown's columns and the kinds of `allocations`, by their labels, in the order of stacking."""
_FILLS: dict[Status | None, str] = {Status.OOM: "#fbd9a5", Status.SKIPPED: "#f0f2f4"}
_ON_FILL = "#1c2530"  # the fills are light in dark mode too
_ON_CELLS = ("close", "neighbour_oom")
_DIAMOND = {"type": "point", "shape": "diamond", "filled": True, "color": vega.INK, "opacity": 1}


def fit_map(family: Family) -> Chart | None:
    """A cell for each setting: one parameter across, and the others down."""
    settings = [setting for setting in family.settings if not setting.probe]
    counts = {name: len({repr(setting.values[name]) for setting in settings}) for name in family.keys}
    across = [name for name, count in counts.items() if 1 < count <= _MOST_COLUMNS and name != FOLDER]
    across = [name for name in across if name in family.axes] or across
    if not across or not any(setting.own.status in (Status.OK, Status.OOM) for setting in settings):
        return None
    x = max(reversed(across), key=lambda name: (sum(p.values[name] is not None for p in settings), counts[name]))
    values = list({repr(setting.values[x]): setting.values[x] for setting in settings}.values())
    if all(isinstance(value, int | float | None) for value in values):
        values.sort(key=lambda value: (value is not None, value))
    labels = [show_value(x, value) for value in values]
    labels = labels if len(set(labels)) == len(labels) else list(map(repr, values))
    parts = slices(family, settings, _MOST_ROWS, along=x)
    top = max((setting.figure(PEAK) or 0 for setting in settings), default=0) or 1
    data = [
        {"slice": index, "row": label, "r": row, "c": (column := values.index(setting.values[x]))}
        | {"column": labels[column], "tip": _tip(setting, family)}
        | _cell(setting, top)
        for index, part in enumerate(parts)
        for row, (label, line) in enumerate(part.lines.items())
        for setting in line
    ]
    wanted = max(92, min(7 * max(map(len, labels)), 760 // len(labels)))

    def draw(screen: Screen) -> VegaSpec:
        width = max(min(wanted, (340 if screen.narrow else 860) // len(labels)), 68)
        y, above = screen.rows(parts, 30)
        axis = {"domain": False, "ticks": False, "labelPadding": 8, "orient": "top", "labelAngle": 0}
        cell = {"type": "rect", "width": width - 3, "height": 27, "cornerRadius": 4, "yOffset": above / 2}
        text = {"type": "text", "fontSize": 11 if screen.narrow else 12, "color": _ON_FILL, "dy": above / 2}
        x_axis = ordered("column", "c", title=x, axis=axis | {"labelLimit": width})
        return {
            "width": {"step": width},
            "height": {"step": 30 + above},
            "encoding": {"x": x_axis, "y": y} | vega.TOOLTIP,
            "layer": [
                {"mark": cell, "encoding": {"color": {"field": "fill", "type": "nominal", "scale": None}}},
                {"mark": text, "encoding": {"text": {"field": "text"}}},
            ],
        }

    notes = [f"The limit: {family.room}."] if family.room else []
    notes += [
        f"{mark} means {why}." for flag, (mark, why) in MARKS.items() if flag in _ON_CELLS and _any_has(settings, flag)
    ]
    if any(setting.overruled_by for setting in settings):
        notes.append("In brackets is a prediction that a measurement contradicts.")
    return vega.chart("fits", "What fits, with the peak allocated", family, parts, data, draw, notes)


def _tip(setting: Setting, family: Family) -> str:
    need = setting.own.needed_bytes
    return setting.label(family.keys) + (f": needs {show_bytes(need)}" if need else "")


def _any_has(settings: list[Setting], flag: str) -> bool:
    return any(getattr(setting.own, flag) for setting in settings)


def _cell(setting: Setting, top: float) -> VegaSpec:
    if setting.overruled_by:
        return {"text": "(fits)" if setting.fits else "(OOM)", "fill": _FILLS[Status.SKIPPED]}
    if setting.pruned:
        return {"text": "pruned", "fill": "#fdecd2"}
    if setting.ok and not setting.fits:
        return {"text": "caught OOM", "fill": _FILLS[Status.OOM]}
    if not setting.ok:
        return {"text": setting.show("status").replace("oom", "OOM"), "fill": _FILLS.get(setting.own.status, "#f5b7b1")}
    peak = setting.figure(PEAK)
    share = (peak or 0) / top
    blend = (round(light + (dark - light) * share) for light, dark in ((232, 133), (242, 183), (251, 232)))
    text = setting.show("status") if peak is None else setting.show("status").replace("ok", setting.show(PEAK))
    return {"text": text, "fill": "#" + bytes(blend).hex()}


def _segments(setting: Setting, allocations: pl.DataFrame) -> dict[str, int]:
    own, peak = setting.own, setting.own.peak_allocated_bytes or 0
    sizes = parts_of_peak(own, sizes_in(groups_of(setting, allocations)))
    if not any(sizes.values()) and (own.weights_bytes or 0) <= peak:
        sizes[_LOADED] = own.weights_bytes or 0
    sizes |= {_REST: peak - sum(sizes.values()), "allocator slack": own.slack_bytes or 0}
    sizes["CUDA context"] = 0 if setting.capped else own.context_bytes or 0
    return {label: sizes[label] for label in PART_COLOURS if sizes.get(label, 0) > 0}


def with_peaks(family: Family, chosen: set[str]) -> list[Setting]:
    """Of the probes, only a search's answer and the rows in `chosen`, unless that leaves nothing."""
    settings = [setting for setting in family.settings if setting.figure(PEAK) and not setting.overruled_by]
    return [s for s in settings if not s.probe or s.answer_rows or s.own.row_id in chosen] or settings


def breakdown(family: Family, chosen: set[str], allocations: pl.DataFrame) -> Chart | None:
    if not (settings := with_peaks(family, chosen)):
        return None
    parts = slices(family, settings, _MOST_BARS)
    drawn = [setting for part in parts for setting in part.settings]
    allocations = allocations.filter(pl.col("row_id").is_in([setting.own.row_id for setting in drawn]))
    segments = {setting: _segments(setting, allocations) for setting in drawn}
    longest = max(max(sum(sizes.values()), setting.own.load_peak_bytes or 0) for setting, sizes in segments.items())
    limits = {setting.limit for setting in segments if setting.limit}
    near = {limit for limit in limits if limit <= _FAR * longest}
    unit, axis = vega.scale_of("memory_bytes", [longest, *near])
    data = [{"slice": index} | entry for index, part in enumerate(parts) for entry in _bars(part, segments, near, unit)]
    largest = {name: max(found.get(name, 0) for found in segments.values()) for name in PART_COLOURS}
    used = {name: size >= _THINNEST * longest for name, size in largest.items() if size}
    sizes = " or ".join(map(show_bytes, sorted(limits)[:4])) + (" or more" if len(limits) > 4 else "")
    notes = [f"The red line is the limit, {sizes}." if near else f"The limit, {sizes}, is far off the scale."]
    notes = notes if limits else []
    notes += ["A limit far beyond the bars is not drawn."] if near and near != limits else []
    if any("loading" in entry for entry in data):
        notes.append("A diamond is the peak while loading, where that is higher.")
    if "allocator slack" in used:
        notes.append("A bar's figure includes the grey parts, which are not allocated.")
    draw = partial(_draw_bars, parts, data, used, axis.replace("memory_bytes", "memory"))
    return vega.chart("breakdown", "What fills the memory at its peak", family, parts, data, draw, notes)


def _bars(part: Slice, segments: dict[Setting, dict[str, int]], limits: set[int], unit: float) -> list[VegaSpec]:
    """An entry for each segment. A bar's last one also has its total, and the marks that follow the bar."""
    data: list[VegaSpec] = []
    for row, (label, (setting, *_)) in enumerate(part.lines.items()):
        end = 0
        for name, size in segments[setting].items():
            entry = {"row": label, "r": row, "part": name, "tip": f"{name}: {show_bytes(size)}"}
            data.append(entry | {"from": round(end / unit, 4), "to": round((end := end + size) / unit, 4)})
        data[-1]["total"] = show_bytes(end)
        data[-1] |= {"limit": setting.limit / unit} if setting.limit and setting.limit in limits else {}
        data[-1] |= {"loading": loading / unit} if (loading := setting.own.load_peak_bytes or 0) > end else {}
    return data


def _draw_bars(parts: list[Slice], data: list[VegaSpec], used: dict[str, bool], title: str, screen: Screen) -> VegaSpec:
    """`used` says for each part whether it is large enough to be seen, and so to be in the legend."""
    y, above = screen.rows(parts, 24)
    level = {"yOffset": above / 2}
    legend = {"columns": 2 if screen.narrow else 4, "values": [name for name in used if used[name]]}
    colour = {
        "field": "part",
        "type": "nominal",
        "scale": {"domain": [*used], "range": [PART_COLOURS[n] for n in used]},
    }
    bars = {"x": number("from", title, axis={"tickCount": 5 if screen.narrow else 8}), "x2": {"field": "to"}}
    # The total follows its bar. Where it would touch the limit's line or the edge, it moves into the bar's end.
    room = "(isValid(datum.limit) ? scale('x', datum.limit) : width) - scale('x', datum.to)"
    length = "(10 + 6.1 * length(datum.total))"
    inside = f"{room} < {length}"
    overhang = f"max({length} - scale('x', datum.to), 0)"  # it starts at the axis, where its bar is the shorter
    total = {"type": "text", "fontSize": 11, "color": vega.INK, "align": {"expr": f"{inside} ? 'right' : 'left'"}}
    total |= {"dx": {"expr": f"{inside} ? {overhang} - 6 : 6"}, "dy": 1}
    plate = {"type": "rect", "color": vega.PAPER, "height": 13, "cornerRadius": 3}
    plate |= {"xOffset": {"expr": f"{overhang} - {length}"}, "x2Offset": {"expr": f"{overhang} - 3"}}
    plate["opacity"] = {"expr": f"{inside} ? 0.85 : 0"}
    marks: list[tuple[str, VegaSpec, VegaSpec]] = [
        (
            "part",
            {"type": "bar", "height": 17},
            bars | {"color": colour | {"legend": legend}} | vega.TOOLTIP,
        ),
        (
            "limit",
            {"type": "tick", "color": vega.RED, "thickness": 2, "size": 24, "opacity": 1},
            {"x": number("limit", title)},
        ),
        ("loading", _DIAMOND | {"yOffset": above / 2 - 9}, {"x": number("loading", title)}),
        ("total", plate, {"x": number("to", title), "x2": {"field": "to"}}),
        ("total", total, {"x": number("to", title), "text": {"field": "total"}}),
    ]
    layers = [
        {"transform": [{"filter": f"isValid(datum.{field})"}], "mark": level | mark, "encoding": encoding}
        for field, mark, encoding in marks
        if any(field in entry for entry in data)
    ]
    return {
        "width": 335 if screen.narrow else 560,
        "height": {"step": 24 + above},
        "encoding": {"y": y},
        "layer": layers,
    }
