"""Memory and speed against size, and the frontier between them."""

import math
from collections.abc import Iterator

from ...analysis.scopes import scopes_of
from ...analysis.settings import PEAK, Family, Setting, best_trades
from . import vega
from .content import Chart
from .slicing import MOST_SETTINGS, lines_of, slices, spread
from .vega import Screen, VegaSpec, number, only, ordered

_MOST_SIZES, _MOST_LABELS = 2, 8


def trends(family: Family) -> Iterator[Chart | None]:
    def count(name: str) -> int:
        return len({setting.values[name] for setting in family.settings})

    sized = [setting for setting in family.settings if setting.figure(PEAK) is not None and not setting.overruled_by]
    timed = [setting for scope in scopes_of(family) for setting in family.rankable(scope.settings)]
    for x in sorted(family.axes, key=count, reverse=True)[:_MOST_SIZES]:
        yield _lines(family, sized, x, PEAK)
        yield _lines(family, timed, x, family.speed) if family.speed else None
    yield _frontier(family, timed, family.speed) if family.speed else None


def _lines(family: Family, drawable: list[Setting], x: str, y: str) -> Chart | None:
    lines = lines_of([s for s in drawable if s.values[x] is not None], [name for name in family.keys if name != x])
    if not (settings := [setting for line in lines if len(line) > 1 for setting in line]):
        return None
    parts = slices(family, settings, len(vega.COLOURS), along=x, fixed=() if y == PEAK else ["source"])
    unit, y_title = vega.scale_of(y, (setting.values[y] for setting in settings), settings)
    data: list[VegaSpec] = [
        {"slice": index, "line": label, "n": n, "x": setting.values[x], "y": setting.values[y] / unit}
        | {"dashed": setting.predicted, "tip": f"{x}={setting.values[x]}: {setting.show(y)}"}
        for index, part in enumerate(parts)
        for n, (label, line) in enumerate(part.lines.items())
        for setting in line
    ]
    xs = sorted({entry["x"] for entry in data})
    # On a linear axis the shape of the growth shows, so it is given up only when the small values would pile up.
    is_log = xs[0] > 0 and xs[-1] > 32 * xs[0] and xs[len(xs) // 2] < xs[-1] / 4
    scale = {"type": "log", "base": 2, "nice": False} if is_log else {"zero": False, "nice": False}
    axis = {"format": ",d", "labelOverlap": "greedy", "labelSeparation": 6, "tickMinStep": 1}
    axis |= {"values": xs} if len(xs) <= 12 else {}
    x_title = f"{x} (log scale)" if is_log else x
    y_looks: VegaSpec = {"axis": {"tickCount": 6}}
    # Memory grows about in proportion. On a linear axis, the line between two distant points would lie far above it.
    if is_log and y == PEAK and all(entry["y"] > 0 for entry in data):
        y_title += " (log scale)"
        y_looks = {"scale": {"type": "log", "base": 2, "nice": False, "padding": 12}, "axis": {"format": "~g"}}

    def draw(screen: Screen) -> VegaSpec:
        return screen.plot | {
            "mark": {"type": "line", "point": {"size": 55} if len(xs) <= 60 else False},
            "encoding": {"x": number("x", x_title, scale=scale | {"padding": 12}, axis=axis)}
            | {"y": number("y", y_title, **y_looks)}
            | vega.lines(parts, screen)
            | vega.TOOLTIP,
        }

    notes, word = vega.dashes_note(settings), "memory" if y == PEAK else "speed"
    left_out = {setting for setting in family.settings if setting.figure(y) is not None}.difference(drawable)
    if any(setting.overruled_by for setting in left_out):
        notes.append("Predictions that a measurement contradicts are left out.")
    if any(setting.own.shared or setting.own.peers_emulated for setting in left_out):
        notes.append("Times from a shared device or with emulated peers are left out.")
    return vega.chart(f"{word}-{x}", f"{word.capitalize()} against {x}", family, parts, data, draw, notes, y != PEAK)


def _frontier(family: Family, timed: list[Setting], speed: str) -> Chart | None:
    # A step's time ranks only settings that do the same work; a rate ranks any.
    apart = [*family.scope_keys, *(family.axes if speed == "step_s" else ())]
    rivals = [group for group in lines_of([s for s in timed if s.figure(PEAK)], apart) if len(group) > 2]
    if not rivals:
        return None
    best = {setting: n for group in rivals for n, setting in enumerate(spread(best_trades(group, speed), 200))}
    beaten = [setting for group in rivals for setting in group if setting not in best]
    settings = [*best, *spread(beaten, MOST_SETTINGS // 2)]
    parts = slices(family, settings, len(settings), fixed=apart)
    x_unit, x_title = vega.scale_of(PEAK, (setting.values[PEAK] for setting in settings))
    y_unit, y_title = vega.scale_of(speed, (setting.values[speed] for setting in settings), settings)
    data = []
    for index, part in enumerate(parts):
        count = sum(setting in best for setting in part.settings)
        for label, (setting, *_) in part.lines.items():
            entry = {"slice": index, "x": setting.values[PEAK] / x_unit, "y": setting.values[speed] / y_unit}
            entry["tip"] = f"{label}: {setting.show(PEAK)}, {setting.show(speed)}"
            if (n := best.get(setting)) is not None:
                entry["best"] = n
                entry |= {"line": label, "named": n} if (count - 1 - n) % math.ceil(count / _MOST_LABELS) == 0 else {}
            data.append(entry)
    dot = {"type": "point", "filled": True, "opacity": 1}
    line = {"type": "line", "interpolate": "step-after", "color": vega.GREY, "strokeWidth": 1.2}

    def draw(screen: Screen) -> VegaSpec:
        colour = {"color": ordered("line", "named", legend=screen.legend())}
        return screen.plot | {
            "encoding": {
                "x": number("x", x_title, axis={"tickCount": 6}),
                "y": number("y", y_title, axis={"tickCount": 6}),
            },
            "layer": [
                only("best") | {"mark": line},
                {"mark": dot | {"color": vega.FAINT, "size": 40}, "encoding": vega.TOOLTIP},
                only("named") | {"mark": dot | {"size": 110}, "encoding": colour | vega.TOOLTIP},
            ],
        }

    notes = ["No other setting beats those on the line, or in colour, on both counts."]
    notes += ["Of the others, only a sample is drawn."] if len(settings) < len(best) + len(beaten) else []
    return vega.chart("frontier", "Speed against memory", family, parts, data, draw, notes, timed=True)
