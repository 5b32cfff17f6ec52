"""Prints a plan: the choices, what to know about them, and how to go on."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from ...analysis import display
from ...analysis.display import HEADERS, SHORT_ID, show_value
from ...analysis.plans import Plan, Ranking, given_up, ran_on_its_card
from ...analysis.verification_notes import PredictedStack, get_verification_notes
from ...errors import in_short
from ...protocol.task import COMMON, WORLD_SIZE
from ...search.plan import ranked
from ...search.plan_choice import (
    MEMORY,
    SAMPLES_PER_S,
    TOKENS_PER_S,
    Choice,
    examples_in,
    judge,
    own_rate,
    peak_of,
)
from ...search.plan_remedies import Remedy, Shortfall
from ...search.plan_space import batch_of
from ...sweep import locate
from ...sweep.command_line import command_for, spelt
from ...units import show_bytes, show_seconds
from . import output

_MOST_NOTES, _NOTE_CHARACTERS = 10, 500
_NOTABLY_FASTER, _MOSTLY_IN_USE = 1.03, 0.9
_HEADERS = HEADERS | {"gave_up": "gave up", "cost_per_million": "cost/M", "first_token_s": "first token"}


def print_plan(plan: Plan, style: str) -> None:
    """Beside JSON and CSV, all but the rows goes to stderr."""
    if style != "table":
        output.print_frame(plan.answer.frame, style)
    elif plan.predicted.choices:
        _print_constants(plan)
        _print_ranking(plan, plan.predicted, "Predicted")
        if plan.measured and plan.measured.choices:
            _print_ranking(plan, plan.measured, "\nMeasured")
    print_notes(plan, stderr=style != "table")


def notes_of(plan: Plan) -> list[str]:
    return [*dict.fromkeys(_notes(plan)), *(_shortfall(plan, plan.shortfall) if plan.shortfall else ())]


def print_notes(plan: Plan, stderr: bool) -> None:
    out = output.console(stderr)
    # A stored plan derives the verification notes from its rows, so they are not among those of `notes_of`.
    stacks = (_get_stack(choice) for _, choices in plan.tried for choice in choices)
    for note in (*notes_of(plan), *get_verification_notes(stacks)):
        out.print(output.printable(note), soft_wrap=False)
    if plan.answer.choices:
        point = plan.answer.choices[0].point
        lead = "To measure the first choice" + (" again" if plan.measured else "")
        for text, code in filter(None, [(lead, command_for(point)), locate.counterpart(point.task.ref, point.params)]):
            out.print(output.printable(f"\n{text}:"), soft_wrap=False)
            out.print(output.printable(f"  {code}"))


def _get_stack(choice: Choice) -> PredictedStack:
    point, columns = choice.point, choice.result.columns
    return PredictedStack(point.value("card"), point.for_torch, columns.torch_version, columns.verification)


def _keys(plan: Plan) -> list[str]:
    """The parameters that the plan chose or was given several values of."""
    bases = [space.base for space, _ in plan.tried]
    names = dict.fromkeys(name for base in bases for name in base.params)
    listed = [name for name in names if _differs(plan, name)]
    chosen = [name for space, _ in plan.tried for name in (*space.rungs[0], *space.free)]
    return list(dict.fromkeys([*listed, *chosen]))


def _listed(plan: Plan) -> list[str]:
    """Those that tell the spaces apart."""
    return [name for name in _keys(plan) if _differs(plan, name) and name != plan.tried[0][0].size]


def _differs(plan: Plan, name: str) -> bool:
    return len({repr(space.base.value(name)) for space, _ in plan.tried}) > 1 and any(
        name == given.partition(".")[0] for space, _ in plan.tried for given in space.named
    )


def _print_constants(plan: Plan) -> None:
    frame, params = plan.predicted.frame, plan.predicted.choices[0].point.params
    shown = display.constants(frame, ["task", *params], _keys(plan))
    output.console().print(output.printable(display.settings(shown)), style="dim", soft_wrap=False)


def _print_ranking(plan: Plan, ranking: Ranking, source: str) -> None:
    frame, wishes, first = ranking.frame, plan.wishes, ranking.choices[0]
    by_cost = wishes.by == "cost" and all(map(ran_on_its_card, ranking.choices))
    order = "cheapest" if by_cost else "fastest"
    output.console().print(f"{source}, the {order} first, with {wishes.headroom * 100:g}% of the memory left free:")
    peak = "peak_reserved_bytes" if first.result.columns.peak_reserved_bytes else "peak_allocated_bytes"
    cost = "cost" if frame[ranking.names["hours"]].is_not_null().any() else "cost_per_million"
    ours = [first.rate_name, *wishes.time_limits, peak, "hours", cost, "gave_up"]
    ours += [] if all(map(ran_on_its_card, ranking.choices)) else ["gpu_name"]
    names = [name for name in (*_keys(plan), *(ranking.names.get(n, n) for n in ours)) if name in frame.columns]
    names = [name for name in dict.fromkeys(names) if frame[name].is_not_null().any()]
    if frame[gave_up := ranking.names["gave_up"]].n_unique() == 1 and gave_up in names:
        names.remove(gave_up)

    def cell(choice: Choice, name: str, value: Any) -> str:
        is_sum = name in (ranking.names["hours"], ranking.names[cost]) and value is not None
        marked = first.rate_name if is_sum else name  # hours and cost are as sure as the rate
        marks = "" if value is None else display.marks_on(marked, partial(getattr, choice.result.columns))
        return marks + ((f"{value:,.2f}" if value >= 1 else f"{value:.3g}") if is_sum else show_value(name, value))

    rows = list(zip(ranking.choices, frame.iter_rows(named=True), strict=True))[: wishes.top]
    cells = [[str(n), *(cell(choice, name, row[name]) for name in names)] for n, (choice, row) in enumerate(rows, 1)]
    headers = ["#", *(_HEADERS.get(name, name) for name in names)]
    output.print_table(headers, cells, [True, *(frame.schema[n].is_numeric() for n in names)], len(cells), keyed=True)
    for mark, meaning in display.MARKS.values():
        if any(text.startswith(mark) for row in cells for text in row):
            output.console().print(f"{mark} {meaning}")


def _label(plan: Plan, choice: Choice) -> str:
    values = {name: value for name in _keys(plan) if (value := choice.point.value(name)) is not None}
    return display.settings(values) or choice.point.task.ref.name


def _notes(plan: Plan) -> Iterator[str]:
    ranking = plan.answer
    if not plan.succeeded:
        consequence = "a better setting may exist" if ranking.choices else "there is no ranking"
        yield f"Inconclusive: some settings could not be evaluated, so {consequence}."
    if ranking.choices:
        yield from _on_figures(plan, ranking)
    if plan.predicted.choices:
        listed = _listed(plan)
        settled = [(space, own) for space, own in plan.tried if not any(c.is_inconclusive for c in own)]
        empty = [(s, own) for s, own in settled if not any(c.will_do for c in own) and any(c.too_large for c in own)]
        labels = [display.settings({n: space.base.value(n) for n in listed}) for space, _ in empty]
        if labels:
            yield f"Nothing fits{' in time' if plan.wishes.time_limits else ''} with {'; '.join(labels)}."
    if not plan.shortfall:
        yield from islice(_on_headroom(plan), _MOST_NOTES)
    for space in plan.left_out:
        names = filter(None, (WORLD_SIZE, batch_of(space.base.task)[1].accumulation))
        fixed = display.settings({name: space.base.value(name) for name in names if name in space.named})
        yield f"Left out, {fixed}: no {space.size} there makes a global batch of {plan.wishes.global_batch}."
    # A variant that the task skips is no news, unless it left nothing else.
    problems = {
        choice.problem: choice
        for _, own in reversed(plan.tried)
        for choice in reversed(own)
        if choice.problem and (choice.result.status != "skipped" or all(each.problem for each in own))
    }
    for problem, choice in list(problems.items())[:_MOST_NOTES]:
        trial = (choice.result.columns.trial_id or "")[:SHORT_ID]
        yield f"Left out, {_label(plan, choice)} (trial {trial}): {in_short(problem, _NOTE_CHARACTERS)}"
    for choice in plan.rejected:
        where = "" if ran_on_its_card(choice) else f" on {choice.result.columns.gpu_name or 'a CPU'}"
        yield f"Measured{where} and left out, {_label(plan, choice)}: {choice.problem or _excess(plan, choice)}"
    warnings = dict.fromkeys(text for choice in ranking.choices if (text := choice.result.columns.warnings) is not None)
    for text in [text for text in warnings if not any(other.startswith(f"{text}; ") for other in warnings)][
        :_MOST_NOTES
    ]:
        yield f"warning: {in_short(text, _NOTE_CHARACTERS)}"


def _on_headroom(plan: Plan) -> Iterator[str]:
    """Under its cap the allocator gives back its cache, so a setting may run although it reserves all that there is."""
    wishes, listed = replace(plan.wishes, headroom=0), _listed(plan)
    for space, own in plan.tried:
        judged = [judge(choice.point, choice.result, wishes, choice.is_estimate) for choice in own]
        kept, tight = (next(iter(ranked(choices, wishes, by_cost=False)), None) for choices in (own, judged))
        if not (tight and tight.rate and space.base.cap):
            continue
        reserved = f"{show_bytes(peak_of(tight.result) or 0)} of {show_bytes(space.base.cap)}"
        if not kept:
            yield f"With --headroom 0, {_label(plan, tight)} would do; it reserves {reserved}."
        elif kept.rate and tight.rate > _NOTABLY_FASTER * kept.rate:
            gain = f"{display.MARKS['source'][0]}{tight.rate / kept.rate - 1:.0%} faster"
            rival = display.settings({name: space.base.value(name) for name in listed}) if listed else ""
            than = f"the best with {rival}" if rival else "the first predicted"
            yield f"With --headroom 0, {_label(plan, tight)} would be {gain} than {than}; it reserves {reserved}."


def _on_figures(plan: Plan, ranking: Ranking) -> Iterator[str]:
    frame, first, wishes = ranking.frame, ranking.choices[0], plan.wishes
    if (losses := frame[ranking.names["gave_up"]]).n_unique() == 1 and losses[0]:
        yield f"Each gives up {losses[0]}."
    searched = any(space.size not in space.named for space, _ in plan.tried)
    if "global_batch" in ranking.names and searched and not wishes.global_batch:
        yield f"The first has a global batch of {frame[ranking.names['global_batch']][0]}; --global-batch N fixes it."
    if not own_rate(first.result):
        yield from _on_work(plan, first)
    if wishes.tokens and first.rate_name != TOKENS_PER_S:
        yield f"The task gives no {TOKENS_PER_S}, so --tokens cannot be turned into hours."
    if any(choice.result.columns.stopped_early for choice in ranking.choices):
        yield "The script was stopped after its first updates; later work may need more memory."
    if not plan.measured and any(choice.point.value("card") is None for choice in ranking.choices):
        yield "With no card, the speeds are an H200's."
    for choice in ranking.choices:
        if (card := choice.point.value("card")) and not ran_on_its_card(choice):
            device = choice.result.columns.gpu_name or "a CPU"
            yield f"{card} was emulated on {device}: the speed is that device's, and it has no cost."


def _on_work(plan: Plan, first: Choice) -> Iterator[str]:
    point, counted = first.point, examples_in(first.point)
    if counted:
        yield f"The task has no metric such as {TOKENS_PER_S}, so {SAMPLES_PER_S} is {' * '.join(counted)} / step_s."
    listed = [name for name in _keys(plan) if _differs(plan, name) or _is_listed_size(plan, name)]
    if others := [name for name in listed if name not in (*counted, *COMMON) and type(point.value(name)) is int]:
        advice = "" if counted else " Name the batch `batch_size`, and it is counted."
        yield (
            f"{first.rate_name} ignores {' and '.join(others)}: where that changes the work in a step, less work "
            f"ranks higher.{advice}"
        )


def _is_listed_size(plan: Plan, name: str) -> bool:
    return any(space.size == name and len(space.rungs) > 1 for space, _ in plan.tried)


def _excess(plan: Plan, choice: Choice) -> str:
    if not choice.ran:
        return "it runs out of memory"
    found = []
    if choice.shares.get(MEMORY, 0) > 1:
        peak = peak_of(choice.result) or 0
        budget = peak / choice.shares[MEMORY]
        found.append(f"it takes {show_bytes(peak)}, and {show_bytes(budget)} may be used")
    for name, limit in plan.wishes.time_limits.items():
        if (share := choice.shares[name]) > 1:
            found.append(f"its {name} is {show_seconds(share * limit)}, and the limit is {show_seconds(limit)}")
    return "; ".join(found)


def _shortfall(plan: Plan, shortfall: Shortfall) -> Iterator[str]:
    nearest = shortfall.nearest
    yield f"Nothing fits. The nearest is {_label(plan, nearest)}: {_excess(plan, nearest)}."
    if (needed := shortfall.needed_bytes) and needed < _MOSTLY_IN_USE * (peak_of(nearest.result) or math.inf):
        yield f"It would run under a cap of {show_bytes(needed)}, with no headroom."
    if shortfall.remedies:
        yield "Any one of these changes would do:"
    elif not shortfall.failed_remedies:
        yield "No single change that was tried would do."
    for remedy in shortfall.remedies:
        choice = remedy.choice
        figures = [show_bytes(peak_of(choice.result) or 0)]
        figures += [f"{n} {show_seconds(choice.shares[n] * limit)}" for n, limit in plan.wishes.time_limits.items()]
        figures += [f"gives up {loss}" for loss in given_up(choice.point, frozenset(remedy.changes))]
        yield f"  {_format_changes(remedy)}: {', '.join(figures)}"
    for remedy in shortfall.failed_remedies:
        problem = in_short(remedy.choice.problem or "", _NOTE_CHARACTERS)
        yield f"The change {_format_changes(remedy)} could not be evaluated: {problem}"
    yield from islice(_on_headroom(plan), 1)


def _format_changes(remedy: Remedy) -> str:
    return " ".join(f"{name}={spelt(name, value)}" for name, value in remedy.changes.items())
