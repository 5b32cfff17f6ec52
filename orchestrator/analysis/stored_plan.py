"""A plan's ranking as its folder keeps it, and as `show` and the report give it again."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from ..results.layout import PLANS
from ..results.store import amend_manifest
from ..results.tables import Results
from . import caveats, display
from .answers import Answer, about, contradiction, unit_of_speed
from .plans import Plan, Ranking, ran_on_its_card
from .settings import Family, Setting, settings_of

_FIGURES = {"hours": "hours", "cost": "cost", "cost_per_million": "cost/M"}


@dataclass
class Listing:
    """The choices of one source, best first."""

    title: str
    headers: list[str]
    cells: list[list[str]]
    numeric: list[bool]


@dataclass
class StoredPlan:
    answer: Answer
    listings: list[Listing]  # the measured one first
    notes: list[str]
    row_ids: list[str] = field(default_factory=list)


def record(plan: Plan, notes: list[str]) -> None:
    """It replaces the task's earlier plan. `notes` are what the command says below the ranking."""
    rankings = [_as_data(ranking, plan) for ranking in (plan.measured, plan.predicted) if ranking and ranking.choices]
    entry = {"wishes": dataclasses.asdict(plan.wishes), "rankings": rankings, "notes": notes}
    outcome = {"found": bool(plan.answer.choices), "inconclusive": not plan.succeeded}
    amend_manifest(plan.folder, {PLANS: {plan.task: entry | outcome}})


def _as_data(ranking: Ranking, plan: Plan) -> dict[str, Any]:
    """A choice's parameters and peaks are in its row, so only what the plan worked out is kept."""
    frame = ranking.frame.select(**{name: ranking.names[name] for name in ("row_id", "gave_up", *_FIGURES)})
    choices = [row | {"rate": choice.rate} for row, choice in zip(frame.to_dicts(), ranking.choices, strict=True)]
    by_cost = plan.wishes.by == "cost" and all(map(ran_on_its_card, ranking.choices))
    order = "cheapest" if by_cost else "fastest"
    return {"order": order, "rate_name": ranking.choices[0].rate_name, "choices": choices[: plan.wishes.top]}


def recorded(manifest: dict[str, Any], results: Results, family: Family) -> StoredPlan | None:
    """The task's last plan in the folder that has this manifest. `results` may hold other folders too."""
    if not (entry := manifest.get(PLANS, {}).get(family.task)):
        return None
    row_ids = [choice["row_id"] for ranking in entry["rankings"] for choice in ranking["choices"]]
    rows = {s.own.row_id: s for s in settings_of(results.trials.filter(results.trials["row_id"].is_in(row_ids)))}
    if not rows.keys() >= set(row_ids):
        why = "Trials that it ranked have since been replaced or outdated; run the plan again."
        return StoredPlan(Answer("The plan", "Out of date", why, tone="bad"), [], [])
    checked = {setting.key(family.keys): setting for setting in family.settings}
    for setting in rows.values():
        if same := checked.get(setting.key(family.keys)):
            setting.measured_as, setting.overruled_by = same.measured_as, same.overruled_by
    leading = (*family.scope_keys, *family.axes)
    keys = [name for name in dict.fromkeys([*leading, *family.keys]) if name in results.params]
    listings = [_listing(ranking, rows, keys, entry["wishes"]) for ranking in entry["rankings"]]
    if not entry["found"]:
        headline = "Inconclusive" if entry.get("inconclusive") else "It found no setting that will do"
        none = Answer("The plan", headline, "\n".join(entry["notes"]), tone="bad")
        return StoredPlan(none, listings, [])
    answer = _first_choice(entry["rankings"][0], rows, keys, family, entry["wishes"]["tokens"])
    overruled = [f"{s.label(keys)} {contradiction(s, family)}." for s in rows.values() if s.overruled_by]
    ranked = list(rows.values())
    doubts = [*caveats.on_memory(ranked), *caveats.warnings_of(ranked, on_time=True)]
    said = [note for note in (*entry["notes"], *doubts) if not (note.startswith("warning: ") or note in answer.caveats)]
    return StoredPlan(answer, listings, [*overruled, *said], row_ids)


def _first_choice(
    ranking: dict[str, Any], rows: dict[Any, Setting], keys: list[str], family: Family, tokens: float | None
) -> Answer:
    choice = ranking["choices"][0]
    setting = rows[choice["row_id"]]
    figures = [f"{_figure(setting, choice, 'rate')} {unit_of_speed(ranking['rate_name'])}"]
    figures += [f"{_figure(setting, choice, 'hours')} hours"] if choice["hours"] else []
    figures += [f"a cost of {_figure(setting, choice, 'cost')}"] if choice["cost"] else []
    detail = f"With {setting.label(keys)}." if keys else ""
    detail += f" It gives up {choice['gave_up']}." if choice["gave_up"] else ""
    detail += f" The hours are for {tokens:,.0f} tokens." if tokens and choice["hours"] else ""
    answer = about(setting, family, f"The plan's {ranking['order']} choice", ", ".join(figures), detail.strip())
    answer.caveats += caveats.on_time(setting)
    answer.tone = "bad" if setting.overruled_by else "plain"
    return answer


def _listing(ranking: dict[str, Any], rows: dict[Any, Setting], keys: list[str], wishes: dict[str, Any]) -> Listing:
    choices = ranking["choices"]
    settings = [rows[choice["row_id"]] for choice in choices]
    peak = "peak_reserved_bytes" if settings[0].own.peak_reserved_bytes else "peak_allocated_bytes"
    figures = ["hours", "cost"] if any(choice["hours"] for choice in choices) else ["cost_per_million"]
    pairs = list(zip(settings, choices, strict=True))
    losses = [choice["gave_up"] or "-" for choice in choices]
    columns = [
        ("#", [str(number) for number in range(1, len(choices) + 1)], True),
        *((name, [s.show(name) for s in settings], type(settings[0].values[name]) is int) for name in keys),
        (unit_of_speed(ranking["rate_name"]), [_figure(*pair, "rate") for pair in pairs], True),
        (display.HEADERS[peak], [setting.show(peak) for setting in settings], True),
        *((_FIGURES[name], [_figure(*pair, name) for pair in pairs], True) for name in figures),
        ("gave up", losses if len(set(losses)) > 1 else ["-"], False),  # what all give up is a note
        ("measured", [by.show("status") if (by := s.overruled_by or s.measured_as) else "-" for s in settings], False),
    ]
    headers, cells, numeric = zip(*(column for column in columns if set(column[1]) != {"-"}), strict=True)
    free = f"{wishes['headroom'] * 100:g}% of the memory left free"
    title = f"The plan as {settings[0].own.source}: the {ranking['order']} first, with {free}"
    title += f", for {wishes['tokens']:,.0f} tokens" if "hours" in headers and wishes["tokens"] else ""
    return Listing(title, list(headers), [list(row) for row in zip(*cells, strict=True)], list(numeric))


def _figure(setting: Setting, choice: dict[str, Any], name: str) -> str:
    """Hours and costs are as sure as the rate, and carry its marks."""
    if (value := choice[name]) is None:
        return "-"
    text = display.show_value(name, value) if name == "rate" else f"{value:,.2f}" if value >= 1 else f"{value:.3g}"
    return display.marks_on("tokens_per_s", lambda flag: getattr(setting.own, flag)) + text
