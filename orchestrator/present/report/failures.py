"""The table of what failed, and errors as people read them."""

import re

from ...analysis.display import MARKS, SHORT_ID
from ...analysis.kinds import groups_of, sizes_in
from ...analysis.settings import Family, Setting
from ...errors import in_short
from ...protocol.status import FAILED, Status
from ...results.tables import Results
from ...units import readable
from ..allocations import advice, at_oom, largest_groups, need
from .content import Table

_MOST_REASONS, _SUMMARY_CHARACTERS = 12, 160


def failures(family: Family, results: Results) -> Table | None:
    """Each distinct reason once, with the first setting that met it. A probe that ran out has only done its job."""
    reasons: dict[tuple[str, ...], list[Setting]] = {}
    for setting in family.settings:
        if not (setting.ok or setting.overruled_by or (setting.probe and setting.too_large)):
            reasons.setdefault((setting.show("status"), str(setting.own.source), _cause(setting)), []).append(setting)
    if not reasons:
        return None
    expected = (Status.OOM, Status.SKIPPED)
    ranked = sorted(reasons.values(), key=lambda alike: (alike[0].own.status in expected, -len(alike)))[:_MOST_REASONS]
    cells = [
        [
            first.show("status"),
            f"{1 + len(others):,}",
            _summary(first),
            first.label(family.keys) or "-",
            first.show("trial_id")[:SHORT_ID],
        ]
        for first, *others in ranked
    ]
    more = (
        f"{len(reasons) - len(cells):,} more reasons are in the table of trials." if len(reasons) > len(cells) else ""
    )
    headers = ["status", "settings", "why", "first at", "trial"]
    wholes = [_whole(first, results) for first, *_ in ranked]
    numeric = [name == "settings" for name in headers]
    return Table("What failed, and why", headers, cells, numeric, more, wholes=wholes, stacks=True)


def _whole(setting: Setting, results: Results) -> str:
    """The error, and for an OOM what filled the memory and what to do."""
    own, groups = setting.own, groups_of(setting, results.tables["allocations"])
    paragraphs = [[readable(own.error or "")]]
    if own.status == Status.OOM:
        sizes, params = sizes_in(groups), results.params_in(setting.values)
        paragraphs += [[need(own, params)], at_oom(own, sizes, bars=False), largest_groups(groups, aligned=False)]
        paragraphs.append(advice(own, params, sizes, "DIR"))
    elif own.log and own.status in FAILED:
        paragraphs.append([f"Its log may say more: vramsweep show DIR {setting.show('trial_id')[:SHORT_ID]}"])
    return "\n\n".join("\n".join(lines) for lines in paragraphs if any(lines))


def _cause(setting: Setting) -> str:
    """Errors that differ only in their numbers are taken to have one cause, unless that is an exit code."""
    if setting.own.status == Status.OOM or setting.pruned:
        return _summary(setting)
    return re.sub(r"\d+", "0", f"{setting.own.stage} {setting.own.error}") + f" {setting.own.exit_code}"


def _summary(setting: Setting) -> str:
    own = setting.own
    stage = f"in the stage {own.stage}" if own.stage else ""
    if setting.pruned:
        return "Pruned: a smaller one had run out of memory"
    if own.status == Status.OOM:
        crowded = f", but {MARKS['neighbour_oom'][1]}" if own.neighbour_oom else ""
        return f"Out of memory {stage}".strip() + crowded
    first = in_short(readable(own.error or "No message"), _SUMMARY_CHARACTERS)
    return f"{first} ({stage})" if stage else first
