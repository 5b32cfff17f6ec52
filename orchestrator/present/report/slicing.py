"""Shares settings out between pictures, and labels them within each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...analysis.settings import Family, Setting

_LONG_LABEL = 50
_USUAL_SHARE = 0.6
MOST_SETTINGS, _MOST_SLICES = 1_200, 60  # in one chart, which keeps the report small


@dataclass
class Slice:
    """As many settings as one picture can hold. A menu switches between a chart's slices."""

    name: str
    lines: dict[str, list[Setting]]  # by what tells them apart within the slice
    unsaid: str = ""  # what the labels leave out
    left_out: str = ""  # what no slice of the chart holds

    @property
    def settings(self) -> list[Setting]:
        return [setting for line in self.lines.values() for setting in line]


def spread[T](items: Sequence[T], most: int) -> list[T]:
    """All of them, or `most` at even distances from the first to the last."""
    if len(items) <= most:
        return list(items)
    return [items[number * (len(items) - 1) // max(most - 1, 1)] for number in range(most)]


def lines_of(settings: Sequence[Setting], keys: Sequence[str]) -> list[list[Setting]]:
    """The settings that agree on all of `keys` make a line. Numbers ascend, and words keep their order."""
    seen: dict[str, int] = {}

    def rank(name: str, value: Any) -> tuple[int, float]:
        if value is None or isinstance(value, int | float):
            return value is not None, value or 0
        return 2, seen.setdefault(f"{name}={value!r}", len(seen))

    lines: dict[tuple[Any, ...], list[Setting]] = {}
    for setting in settings:
        lines.setdefault(tuple(rank(name, setting.values[name]) for name in keys), []).append(setting)
    return [lines[key] for key in sorted(lines)]


def slices(
    family: Family, settings: Sequence[Setting], most: int, along: str | None = None, fixed: Sequence[str] = ()
) -> list[Slice]:
    """Split the settings into pictures of at most `most` lines, by one parameter after another.

    Sizes are split by first, since variants are best compared at one size.
    """
    keys = [name for name in family.keys if name != along]
    lines = lines_of(settings, keys)
    free = [name for name in dict.fromkeys([*family.axes, *keys]) if name in _differing(lines, keys)]
    outer, free = [name for name in free if name in fixed], [name for name in free if name not in fixed]
    while True:
        groups: dict[str, list[list[Setting]]] = {}
        for line in lines:
            groups.setdefault(line[0].key(outer), []).append(line)
        if len(free) <= 1 or all(len(group) <= most for group in groups.values()):
            break
        outer.append(free.pop(0))
    pages: list[tuple[str, list[list[Setting]]]] = []
    for group in groups.values():
        name, starts = group[0][0].label(outer), range(0, len(group), most)
        for number, start in enumerate(starts, 1):
            title = f"{name} (part {number} of {len(starts)})".strip() if starts[1:] else name
            pages.append((title, group[start : start + most]))
    found = [_labelled(title, page, [key for key in keys if key not in outer]) for title, page in _sample(pages)]
    if (drawn := sum(len(part.settings) for part in found)) < len(settings):
        found[0].left_out = f"This chart has a sample of {drawn:,} of the {len(settings):,} settings."
    return found


def _sample(pages: list[tuple[str, list[list[Setting]]]]) -> list[tuple[str, list[list[Setting]]]]:
    """Fewer pages, and then shorter lines, until they hold about MOST_SETTINGS."""
    total = sum(len(line) for _, page in pages for line in page)
    pages = spread(pages, min(max(len(pages) * MOST_SETTINGS // total, 1), _MOST_SLICES))
    if sum(len(line) for _, page in pages for line in page) <= MOST_SETTINGS:
        return pages
    longest = max(MOST_SETTINGS // sum(len(page) for _, page in pages), 12)
    return [(title, [spread(line, longest) for line in page]) for title, page in pages]


def _differing(lines: list[list[Setting]], keys: Sequence[str]) -> list[str]:
    return [name for name in keys if any(line[0].values[name] != lines[0][0].values[name] for line in lines)]


def _labelled(name: str, lines: list[list[Setting]], keys: list[str]) -> Slice:
    """What all lines share is said once. So is what most of them share, if the labels would be long."""
    firsts, differing = [line[0] for line in lines], _differing(lines, keys)
    usual: dict[str, str] = {}
    if max(len(setting.label(differing)) for setting in firsts) > _LONG_LABEL:
        for key in differing:
            counts = Counter(setting.label([key]) for setting in firsts)
            word, count = counts.most_common(1)[0]
            if count >= _USUAL_SHARE * len(firsts) and "" not in counts:
                usual[key] = word
    labelled: dict[str, list[Setting]] = {}
    for line in lines:
        label = line[0].label(key for key in differing if line[0].label([key]) != usual.get(key))
        label = label or ("the rest" if differing else "")
        while label in labelled:  # two values that round alike
            label += "'"
        labelled[label] = line
    common = firsts[0].label(key for key in keys if key not in differing)
    unless = f"unless named, {', '.join(usual.values())}" if usual else ""
    return Slice(name, labelled, "; ".join(filter(None, (common, unless))))
