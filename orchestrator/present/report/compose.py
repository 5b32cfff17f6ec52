"""Chooses what a report holds, from whatever varies in the results."""

import re

from ...analysis import display, stored_plan
from ...analysis.answers import Answer, answers_by_scope, checked_families
from ...analysis.settings import Family, labelled
from ...results.tables import Results
from . import curves, listings, memory_charts, trend_charts
from .content import Chart, Group, Report, Section, Table
from .failures import failures
from .step_chart import step_chart

_SHORT_SUMMARY = 15  # rows; a longer one would push the charts out of sight
_MOST_GROUPS = 4  # more models and cards than this are answered in a table


def compose(folders: dict[str, Results]) -> Report:
    """`folders` holds each folder's results under the name by which the report calls it."""
    outdated = [count for results in folders.values() if (count := results.outdated_count())]
    folders = {name: results.without_outdated() for name, results in folders.items()}
    named = {name if len(folders) > 1 else "": own for name, own in folders.items()}
    results = labelled(folders)
    found = checked_families(results)
    sections, charts = [], []
    for family in found:
        plans = {name: p for name, own in named.items() if (p := stored_plan.recorded(own.manifest, results, family))}
        suffix = f": {family.task}" if len(found) > 1 else ""
        sections.append(_opening(f"Answers{suffix}", results, family, plans))
        chosen = {row_id for plan in plans.values() for row_id in plan.row_ids}
        charts.append(Section(f"Charts{suffix}", charts=_charts(results, family, chosen)))
    if not found:
        sections.append(
            Section("Answers", groups=[Group("", [Answer("What fits", "No trial has finished", tone="bad")])])
        )
    gates, summary = (
        Section(title, tables=[table for name, own in named.items() if (table := make(own, name))])
        for title, make in (("Gates", listings.judged_gates), ("Summary", listings.summary))
    )
    is_short = sum(len(table.cells) for table in summary.tables) <= _SHORT_SUMMARY
    sections += [gates, summary, *charts] if is_short else [gates, *charts, summary]
    if found:
        ranks = (listings.ranks(results, family, family.task if found[1:] else "") for family in found)
        sections.append(Section("Ranks", tables=list(filter(None, ranks))))
        sections.append(Section("All trials", tables=[listings.trials(results)]))
        sections.append(Section("Environment", tables=[listings.environment(results)]))
    manifests = [own.manifest for own in folders.values()]
    report = Report(
        ", ".join(folders) if len(folders) > 1 else manifests[0].get("name") or next(iter(folders)),
        " ".join(dict.fromkeys(manifest.get("description") or "" for manifest in manifests)).strip(),
        _notices(results, found)
        | ({"outdated": f"Left out: {', '.join(outdated)}. {display.OUTDATED}"} if outdated else {}),
        [section for section in sections if section.groups or section.tables or section.charts],
    )
    for number, chart in enumerate(report.charts, 1):
        chart.name = f"{number:02}-{re.sub(r'[^A-Za-z0-9_]+', '-', chart.name)[:60].strip('-')}"
    return report


def _opening(title: str, results: Results, family: Family, plans: dict[str, stored_plan.StoredPlan]) -> Section:
    groups = [Group(folder, [plan.answer]) for folder, plan in plans.items()]
    tables: list[Table | None] = [table for folder, plan in plans.items() for table in listings.plan(plan, folder)]
    if len(answered := answers_by_scope(family)) > _MOST_GROUPS:
        tables.append(listings.answers(answered))
    else:
        groups += [Group(each.scope.name, each.answers) for each in answered]
    tables += [
        listings.searches(results, family),
        failures(family, results),
        listings.lone_metrics(family),
    ]
    return Section(
        title, display.settings({"task": family.task} | family.constants), groups, list(filter(None, tables))
    )


def _charts(results: Results, family: Family, chosen: set[str]) -> list[Chart]:
    """`chosen` has the rows that a plan ranked."""
    charts: list[Chart | None] = [
        memory_charts.fit_map(family),
        memory_charts.breakdown(family, chosen, results.tables["allocations"]),
        step_chart(family, chosen, results.step_memory),
    ]
    charts += trend_charts.trends(family)
    charts += curves.curves(family, results.tables["series"])
    return list(filter(None, charts))


def _notices(results: Results, found: list[Family]) -> dict[str, str]:
    settings = [setting for family in found for setting in family.settings]
    marks = {mark for setting in settings for mark in setting.marks}
    emulated = [setting for setting in settings if setting.emulated]
    cards = ", ".join(dict.fromkeys(setting.show("card") for setting in emulated))
    hosts = ", ".join(dict.fromkeys(setting.own.gpu_name or "a CPU" for setting in emulated if setting.own.device))
    has_times = any(setting.predicted and setting.own.step_s is not None for setting in settings)
    meanings = {
        "predicted": "Worked out for the card, not measured on one."
        + (f" Its times carry {display.MARKS['source'][0]}, and are never ranked with measured ones." * has_times),
        "close": "A figure or status with + is a close call: a little more or less memory would turn the prediction.",
        "emulated": f"Only the capacity of the {cards} applies: speed and kernels are those of {hosts or 'the host'}.",
        "emulated peers": "Only rank 0 ran. Times with < leave out communication, and are not ranked with real ones.",
        "shared": "Times with ~ were taken beside other trials, and are not ranked with times taken alone.",
    }
    notices = {mark: meaning for mark, meaning in meanings.items() if mark in marks}
    if note := display.stopped_note(results.trials, results.own("stopped_early")):
        notices["stopped early"] = note
    if any(setting.own.device == "cpu" and setting.own.peak_allocated_bytes is not None for setting in settings):
        notices["CPU"] = "Memory on a CPU is the size of the tensors."
    if listings.of_several_ranks(results):
        notices["ranks"] = "Memory is that of the rank which needs most, and a rate is the whole group's."
    if any(setting.repeats > 1 for setting in settings):
        notices["repeats"] = "Answers and charts take the worst status, the highest peak and the median time."
    if note := results.neighbours_note():
        notices["neighbours"] = note
    if results.damaged:
        notices["damaged"] = " ".join(f"{path.name} {problem}." for path, problem in results.damaged.items())
    return notices
