"""What the charts have in common. They are Vega-Lite.

Users' text goes only into data and titles, never into a field's name or an expression.
"""

import json
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ...analysis import caveats, display
from ...analysis.display import HEADERS, MARKS
from ...analysis.settings import PEAK, Family, Setting
from ...units import GIB, KIB, MIB, unit_of
from .content import Chart
from .slicing import Slice

VegaSpec = dict[str, Any]

# Told apart by people with the common kinds of colour blindness.
COLOURS = ["#2f6db3", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#7a5195", "#8c6d31", "#555f6b"]
PAPER, INK, GREY, RED, _GRID, _AXIS = "#ffffff", "#1d2733", "#5d6875", "#c0392b", "#e9ecf0", "#bfc6cf"
FAINT = "#aab2bc"
DARK = {PAPER: "#15191e", INK: "#e4e8ed", GREY: "#a3adb9", RED: "#ff7b6b", _GRID: "#2b323b", _AXIS: "#4a5460"} | {
    "#1f4a7d": "#33598a",
    "#2f6db3": "#4682cc",
    "#7a5195": "#a57fc4",
    "#555f6b": "#b4bdc8",
    FAINT: "#5d6875",
}
"""What the page puts in the place of these colours in dark mode."""
_CONFIG = {
    "background": PAPER,
    "font": "Helvetica Neue, Helvetica, Arial, Liberation Sans, DejaVu Sans, sans-serif",
    "view": {"stroke": None},
    "axis": {"labelFontSize": 12, "titleFontSize": 12, "labelColor": INK, "titleColor": GREY, "gridColor": _GRID}
    | {"domainColor": _AXIS, "tickColor": _AXIS, "labelLimit": 900},
    "legend": {"labelFontSize": 12, "labelColor": INK, "labelLimit": 900, "orient": "bottom", "title": None}
    | {"symbolOpacity": 1},
    "title": {"anchor": "start", "fontSize": 15, "color": INK, "subtitleColor": GREY, "subtitleFontSize": 12}
    | {"offset": 10, "subtitlePadding": 6},
    "range": {"category": COLOURS},
    "aria": False,
}
_LINE_HEIGHT = 14
_LONGEST_BESIDE = 60  # characters of a label that stands beside its row


@dataclass(frozen=True)
class Screen:
    narrow: bool
    characters: int  # in a line of a subtitle or a label
    plot: VegaSpec  # the size of a plot with two axes

    def legend(self) -> VegaSpec:
        return {"columns": 1, "labelExpr": f"split({self._broken_label()}, '\\n')", "rowPadding": 4}

    def rows(self, parts: Sequence[Slice], height: int) -> tuple[VegaSpec, int]:
        """The y of a chart with a labelled row for each line, and the room that a label takes above its row.

        That is 0 where the screen has room for the labels beside the rows.
        """
        axis: VegaSpec = {"domain": False, "ticks": False, "labelPadding": 8}
        labels = [label for part in parts for label in part.lines]
        if max(map(len, labels)) <= (0 if self.narrow else _LONGEST_BESIDE):
            return ordered("row", "r", title=None, axis=axis), 0
        lines = max(len(_wrap(label, self.characters)) for label in labels)
        above = lines * _LINE_HEIGHT + 4
        # Blank lines come first, so that a short label too ends just above its row. SVG would skip an empty one.
        blank = json.dumps("\N{ZERO WIDTH SPACE}\n" * lines)
        axis["labelExpr"] = f"slice(split({blank} + {self._broken_label()}, '\\n'), -{lines})"
        axis |= {"labelAlign": "left", "labelBaseline": "top", "labelPadding": 0, "labelLineHeight": _LINE_HEIGHT}
        return ordered("row", "r", title=None, axis=axis | {"labelOffset": 4 - (height + above) / 2}), above

    def _broken_label(self) -> str:
        """A Vega expression for a label with line breaks where `_wrap` would put them."""
        return rf"trim(replace(datum.label, regexp('(.{{1,{self.characters}}})( |$)', 'g'), '$1\n'))"


_WIDE, _NARROW = Screen(False, 80, {"width": 440, "height": 250}), Screen(True, 42, {"width": 280, "height": 220})


def chart(
    name: str,
    title: str,
    family: Family,
    parts: Sequence[Slice],
    data: list[VegaSpec],
    draw: Callable[[Screen], VegaSpec],
    notes: Sequence[str] = (),
    timed: bool = False,
) -> Chart:
    """Each entry of `data` has `slice`, its index in `parts`.

    The page says the job, the notes and the caveats around a chart. A picture that is saved has them in its subtitle.
    """
    notes = [*notes, *filter(None, [parts[0].left_out])]
    brief = [_in_brief(part, timed) for part in parts]
    job = display.settings({"task": family.task} | family.constants)
    whole = [[job, line, " ".join(notes), *_doubts(part, timed)] for line, part in zip(brief, parts, strict=True)]
    shown: VegaSpec = {"name": "shown", "value": max(range(len(parts)), key=lambda i: len(parts[i].settings))}
    if len(parts) > 1:
        labels = [part.name or "the rest" for part in parts]
        shown["bind"] = {"input": "select", "name": "Show ", "options": list(range(len(parts))), "labels": labels}

    def on(screen: Screen) -> VegaSpec:
        body, width = draw(screen), screen.characters
        params = [
            shown,
            {"name": "saving", "value": True},
            {"name": "brief", "value": [_wrap(line, width) for line in brief]},
            {"name": "whole", "value": [[line for text in texts for line in _wrap(text, width)] for texts in whole]},
        ]
        heading = {"text": _wrap(title, width * 4 // 5), "subtitle": {"expr": "saving ? whole[shown] : brief[shown]"}}
        transform = [{"filter": "datum.slice == shown"}, *body.get("transform", ())]
        return body | {"title": heading, "params": [*params, *body.get("params", ())], "transform": transform}

    spec = {"$schema": "https://vega.github.io/schema/vega-lite/v6.json", "config": _CONFIG, "data": {"values": data}}
    return Chart(name, title, spec | on(_WIDE), on(_NARROW), " ".join(notes))


def _wrap(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)


def _in_brief(part: Slice, timed: bool) -> str:
    origin = _origin(part.settings, timed)
    labels = [re.sub(r"(^|, )(measured|predicted)(?=,|$)", "", text).strip(", ") for text in (part.name, part.unsaid)]
    if len({setting.predicted for setting in part.settings}) > 1:  # "unless named, measured" is then no repetition
        labels = [part.name, part.unsaid]
    return "; ".join(filter(None, (*labels, origin)))


def _origin(settings: list[Setting], timed: bool) -> str:
    """Whether the figures were measured, on what, and with what stand-ins."""
    measured = [setting.own for setting in settings if not setting.predicted]
    hardware = dict.fromkeys(own.gpu_name or "a CPU" for own in measured if own.device)
    words = {
        f"measured on {' and '.join(hardware)}": bool(hardware),
        "with an emulated card": any(setting.emulated for setting in settings),
        "with emulated peers": any(own.peers_emulated for own in measured),
        "with times from a shared device": timed and any(own.shared for own in measured),
    }
    predicted = f"{MARKS['source'][0]} predicted times" if timed else "predicted figures"
    words[f"and {predicted}" if hardware else predicted] = len(measured) < len(settings)
    return ", ".join(text for text, applies in words.items() if applies)


def _doubts(part: Slice, timed: bool) -> list[str]:
    settings = part.settings
    return caveats.on_memory(settings) + (caveats.warnings_of(settings, on_time=True) if timed else [])


def scale_of(name: str, values: Iterable[float], settings: Sequence[Setting] = ()) -> tuple[float, str]:
    """What to divide a column's values by, and the title of its axis. That is marked if all are predicted times."""
    top, unit = max(values, default=0), unit_of(name)
    title = {PEAK: "peak allocated", "step_s": "step time"}.get(name) or HEADERS.get(name, name)
    if display.is_timed(name) and settings and all(setting.predicted for setting in settings):
        title = f"{MARKS['source'][0]} {title}"
    if unit is None:
        return 1, title
    steps = {"GiB": GIB, "MiB": MIB, "KiB": KIB, "B": 1} if unit == "bytes" else {"s": 1, "ms": 1e-3, "us": 1e-6}
    word = next((word for word, size in steps.items() if top >= size), list(steps)[-1])
    return steps[word], f"{title} ({word})"


def lines(parts: Sequence[Slice], screen: Screen) -> VegaSpec:
    """A colour for each `line`, which is dashed if it has `dashed`."""
    named = any(label for part in parts for label in part.lines)
    dash = {"condition": {"test": "datum.dashed", "value": [6, 4]}, "value": [1, 0]}
    return {"color": ordered("line", "n", legend=screen.legend() if named else None), "strokeDash": dash}


def dashes_note(settings: Iterable[Setting]) -> list[str]:
    return ["Dashed lines are predicted."] if any(setting.predicted for setting in settings) else []


def number(field: str, title: str | None = None, **more: Any) -> VegaSpec:
    return {"field": field, "type": "quantitative"} | ({"title": title} if title else {}) | more


def ordered(field: str, order: str, **more: Any) -> VegaSpec:
    return {"field": field, "type": "nominal", "sort": {"field": order, "op": "min"}} | more


def only(field: str) -> VegaSpec:
    return {"transform": [{"filter": {"field": field, "valid": True}}]}


TOOLTIP = {"tooltip": {"field": "tip"}}
