"""Pairs the rows of two folders by their parameters. The repeats of a point go together."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from ..protocol.columns import with_own_names
from ..protocol.task import FOR_TORCH, LAUNCH_S, PEERS
from ..results.combine import combine
from ..results.tables import Results
from .display import show_value

Row = dict[str, Any]


@dataclass
class Pair:
    """One point or search. A side that lacks it has no rows."""

    params: Row  # with the task, and without `repeat`
    base: list[Row]
    new: list[Row]

    @property
    def whole(self) -> bool:
        return bool(self.base and self.new)


@dataclass
class Pairing:
    sources: tuple[str, str]
    points: list[Pair] = field(default_factory=list)
    searches: list[Pair] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def hardware(row: Row) -> str:
    return str(row["gpu_name"] or row["device"] or "no device")


def pair_up(base: Results, new: Results, same_folder: bool = False) -> Pairing:
    """Rows hold vramsweep's own columns under their usual names, whatever the task has taken."""
    left_out = {label: side.outdated_count() for label, side in (("BASE", base), ("NEW", new))}
    base, new = base.without_outdated(), new.without_outdated()
    both = combine([base, new])  # so that a column has one type on both sides
    found = Pairing(_sources(base, new, same_folder))
    found.notes += [f"Left out of {label} as outdated: {count}." for label, count in left_out.items() if count]
    names = ["task", *(name for name in both.params if name != "repeat")]

    def sides(table: str, labels: list[str]) -> list[list[tuple[Row, Row]]]:
        frame, count = both.tables[table], len(base.tables[table])
        parts = zip((frame[:count], frame[count:]), found.sources, strict=True)
        return [
            [
                ({name: row.get(name) for name in labels}, with_own_names(row))
                for row in part.filter(pl.col("source") == source).iter_rows(named=True)
            ]
            for part, source in parts
        ]

    trials, fits = sides("trials", names), sides("fits", [*names, "searched", "headroom", both.of_fits("seeks")])
    for label, results, source, kept in zip(("BASE", "NEW"), (base, new), found.sources, trials, strict=True):
        if (left := len(results.trials) - len(kept)) and not same_folder:
            found.notes.append(f"Only the {source} rows of {label} are compared; {left:,} others are left out.")
    for side, (mine, theirs) in enumerate(((base, new), (new, base))):
        for name in (name for name in mine.params if name not in theirs.params):
            found.notes += _forget_default(name, trials[side], trials[1 - side], fits[side], ("BASE", "NEW")[side])
    if found.sources[0] != found.sources[1]:
        predicted = found.sources.index("predicted")
        _forget_peers([*trials[0], *trials[1], *fits[0], *fits[1]])
        _forget_steering([*trials[predicted], *fits[predicted]], trials[1 - predicted])
        cards = {params.get("card") for params, _ in trials[predicted]} - {None}
        _name_real_cards([*trials[1 - predicted], *fits[1 - predicted]], cards)
    found.searches = [part for pair in _group(*fits) for part in _by_bounds(pair)]
    found.points = [pair for pair in _group(*trials) if pair.whole or not _is_probe(pair, found.searches)]
    return found


def _sources(base: Results, new: Results, same_folder: bool) -> tuple[str, str]:
    """The source of the rows to take from each side: the same one, if both have it.

    A folder that is compared with itself sets its predicted rows against its measured ones.
    """
    ours, theirs = (set(results.trials["source"]) or {"measured"} for results in (base, new))
    if same_folder and len(ours) > 1:
        return "predicted", "measured"
    common = ours & theirs
    return (min(common), min(common)) if common else (min(ours), min(theirs))


def _forget_default(
    name: str, mine: list[tuple[Row, Row]], theirs: list[tuple[Row, Row]], fits: list[tuple[Row, Row]], label: str
) -> list[str]:
    """Blank a parameter that only one side has wherever it is at its default, so that those points still pair up.

    Ids leave defaults out, so the default is the value in the rows whose `trial_id` both sides have.
    """
    ids = {row["trial_id"] for _, row in theirs}
    defaults = [params[name] for params, row in mine if row["trial_id"] in ids and params[name] is not None]
    if not defaults:
        return []
    for params, _ in (*mine, *fits):
        if params[name] == defaults[0]:
            params[name] = None
    return [f"Only {label} has the parameter {name}; it is compared at its default, {show_value(name, defaults[0])}."]


def _forget_peers(entries: list[tuple[Row, Row]]) -> None:
    """A prediction is the same for real and emulated peers. Where both were measured, it goes with its own kind."""
    if len({params.get(PEERS) for params, row in entries if row["source"] == "measured"} & {"real", "emulated"}) == 1:
        for params, _ in entries:
            params[PEERS] = None


def _forget_steering(predicted: list[tuple[Row, Row]], measured: list[tuple[Row, Row]]) -> None:
    """Parameters that only steer a prediction are left out, unless they tell two predictions apart."""

    def count_points(without: str = "") -> int:
        return len({repr(params | {without: None}) for params, _ in predicted})

    for name in (FOR_TORCH, LAUNCH_S):
        if all(params.get(name) is None for params, _ in measured) and count_points(name) == count_points():
            for params, _ in (entry for entry in predicted if name in entry[0]):
                params[name] = None


def _name_real_cards(measured: list[tuple[Row, Row]], cards: set[Any]) -> None:
    """A prediction for card=h200 goes with a run on a real H200, which names no card."""
    for params, row in measured:
        words = set(re.split(r"[^a-z0-9]+", (row["gpu_name"] or "").lower()))
        if params.get("card") is None:
            params["card"] = max(
                (card for card in sorted(cards) if words >= set(card.split("-"))), key=len, default=None
            )


def _group(base: list[tuple[Row, Row]], new: list[tuple[Row, Row]]) -> Iterable[Pair]:
    pairs: dict[str, Pair] = {}
    for side, entries in enumerate((base, new)):
        for params, row in entries:
            pair = pairs.setdefault(json.dumps(params, default=str), Pair(params, [], []))
            (pair.base, pair.new)[side].append(row)
    return (part for pair in pairs.values() for part in _by_hardware(pair))


def _by_hardware(pair: Pair) -> list[Pair]:
    """Split a pair by kind of device. Different kinds are compared only if the two sides have none in common."""
    kinds: dict[str, Pair] = defaultdict(lambda: Pair(pair.params, [], []))
    for row in pair.base:
        kinds[hardware(row)].base.append(row)
    for row in pair.new:
        kinds[hardware(row)].new.append(row)
    if any(part.whole for part in kinds.values()):
        return list(kinds.values())
    bases, news = ([part for part in kinds.values() if getattr(part, side)] for side in ("base", "new"))
    if 1 in (len(bases), len(news)) and bases and news:
        return [Pair(pair.params, old.base, part.new) for old in bases for part in news]
    return list(kinds.values())


def _by_bounds(search: Pair) -> list[Pair]:
    """Searches with other bounds are compared only if each side has just the one."""
    if max(len({row["bounds"] for row in rows}) for rows in (search.base, search.new)) < 2:
        return [search]
    return [
        Pair(
            search.params | {"bounds": bounds},
            *([row for row in rows if row["bounds"] == bounds] for rows in (search.base, search.new)),
        )
        for bounds in dict.fromkeys(row["bounds"] for row in (*search.base, *search.new))
    ]


def _is_probe(point: Pair, searches: list[Pair]) -> bool:
    """Two searches need not try the same values, so a probe that only one made is not missing from the other."""
    for search in searches:
        free = {search.params["searched"], *(["memory_limit"] if search.params["headroom"] else [])}
        if search.whole and all(search.params[n] == value for n, value in point.params.items() if n not in free):
            return True
    return False
