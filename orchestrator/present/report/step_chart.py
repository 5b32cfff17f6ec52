"""The chart of memory over one step, by kind."""

import json
from collections.abc import Mapping
from itertools import groupby

from ...analysis.settings import Family, Setting
from ...protocol.allocations import StepMemory, kind_label
from ...units import show_bytes
from . import vega
from .content import Chart
from .memory_charts import PART_COLOURS, with_peaks
from .slicing import slices, spread
from .vega import Screen, VegaSpec, number

_MOST_SETTINGS = 24
_THINNEST = 0.002  # as a share of the peak; a thinner band could not be seen
_SHORTEST_NAMED = 0.14  # as a share of the step; a shorter stage has no room for its name


def step_chart(family: Family, chosen: set[str], stored: Mapping[str, str]) -> Chart | None:
    """A picture for each setting, the largest peak first. `stored` has each row's StepMemory, as JSON."""
    every = [setting for setting in with_peaks(family, chosen) if setting.own.row_id in stored]
    if not every:
        return None
    settings = spread(sorted(every, key=_peak, reverse=True), _MOST_SETTINGS)
    parts = sorted(slices(family, settings, 1, fixed=family.keys), key=lambda part: -_peak(part.settings[0]))
    unit, title = vega.scale_of("memory_bytes", map(_peak, settings))
    data = [
        {"slice": index} | entry
        for index, part in enumerate(parts)
        for entry in _entries(StepMemory(**json.loads(stored[str(part.settings[0].own.row_id)])), unit)
    ]
    used = [label for label in PART_COLOURS if any(entry.get("kind") == label for entry in data)]

    def draw(screen: Screen) -> VegaSpec:
        x = number("x", "share of the step's allocations", axis={"format": "%", "tickCount": 5, "grid": False})
        colour = {"field": "kind", "type": "nominal", "legend": {"columns": 2 if screen.narrow else 3}}
        colour["scale"] = {"domain": used, "range": [PART_COLOURS[label] for label in used]}
        y = number("from", title.replace("memory_bytes", "allocated"))
        bands = {"x": x, "y": y, "y2": {"field": "to"}, "color": colour} | vega.TOOLTIP
        name = {"type": "text", "align": "left", "dx": 3, "y": -6, "color": vega.GREY, "fontSize": 11}
        layers = [
            _having("stage") | {"mark": {"type": "rule", "color": vega.FAINT, "y": -14}, "encoding": {"x": x}},
            _having("kind") | {"mark": {"type": "area"}, "encoding": bands},
            _having("stage") | {"mark": name, "encoding": {"x": x, "text": {"field": "stage"}}},
        ]
        plot = screen.plot | {"width": 250} if screen.narrow else screen.plot  # the last stage's name may overhang
        return plot | {"layer": layers}

    notes = ["It is the step that held the peak. The axis counts allocations, not time."]
    notes += [f"This chart has {len(settings)} of the {len(every):,} settings."] if len(every) > len(settings) else []
    return vega.chart("step", "Memory over one step", family, parts, data, draw, notes)


def _having(field: str) -> VegaSpec:
    return {"transform": [{"filter": f"isValid(datum.{field})"}]}


def _peak(setting: Setting) -> int:
    return setting.own.peak_allocated_bytes or 0


def _entries(step: StepMemory, unit: float) -> list[VegaSpec]:
    """A band for each kind, and a mark where each stage begins."""
    count = len(step.stages)
    places = [round(moment / max(count - 1, 1), 3) for moment in range(count)]
    highest = max(map(sum, zip(*step.sizes.values(), strict=True)), default=0)
    entries: list[VegaSpec] = []
    floor = [0] * count
    for kind, sizes in step.sizes.items():
        top = [below + size for below, size in zip(floor, sizes, strict=True)]
        if max(sizes) >= _THINNEST * highest:
            band = {"kind": kind_label(kind), "tip": f"{kind_label(kind)}: up to {show_bytes(max(sizes))}"}
            for x, low, high in zip(places, floor, top, strict=True):
                entries.append(band | {"x": x, "from": round(low / unit, 3), "to": round(high / unit, 3)})
            floor = top
    for stage, moments in groupby(range(count), step.stages.__getitem__):
        first, *rest = moments
        has_room = 1 + len(rest) >= _SHORTEST_NAMED * count or first + len(rest) == count - 1
        entries.append({"x": places[first], "stage": (stage or "") if has_room else ""})
    return entries
