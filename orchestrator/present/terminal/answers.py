"""Prints the answers. A caveat is a numbered note, so that one which bears on many answers is said once."""

import textwrap

from rich.text import Text

from ...analysis import stored_plan
from ...analysis.answers import Answer, Answered, answers_by_scope, checked_families, with_measurements
from ...analysis.caveats import Footnotes
from ...results.tables import Results
from . import output

_MOST_SCOPES = 12
_MOST_TRIALS = 20_000  # the answers for more would keep a command waiting for seconds


def print_answers_of_run(own: Results, folder: Results) -> None:
    """A prediction is held against what earlier runs measured in its folder."""
    print_answers(with_measurements(own, folder), "predicted" if "predicted" in own.trials["source"] else None)


def print_answers(results: Results, source: str | None = None, plans: bool = False) -> None:
    """With `source`, rows of the other source serve only to check against. With `plans`, stored ones follow."""
    if len(results.trials) > _MOST_TRIALS:
        output.say(f"For more than {_MOST_TRIALS:,} trials, only `vramsweep report` gives the answers.")
        return
    found = checked_families(results)
    for family in found:
        task = [family.task] if len(found) > 1 else []
        groups = [
            group
            for group in answers_by_scope(family)
            if source in (None, group.scope.settings[0].own.source) and _adds_to_the_tables(group)
        ]
        notes = Footnotes()
        for group in groups[:_MOST_SCOPES]:
            _print_group(", ".join(filter(None, (*task, group.scope.name))), group.answers, notes)
        print_footnotes(notes)
        if len(groups) > _MOST_SCOPES:
            output.say(f"... and {len(groups) - _MOST_SCOPES:,} more models or cards; `vramsweep report` has them")
        if plans and (plan := stored_plan.recorded(results.manifest, results, family)):
            _print_plan(plan, "".join(task))


def _adds_to_the_tables(group: Answered) -> bool:
    """A lone setting's row says all, and so does the table of searches, unless a measurement says otherwise."""
    settings = group.scope.settings
    return sum(not setting.probe for setting in settings) > 1 or any(s.overruled_by or s.measured_as for s in settings)


def _print_plan(plan: stored_plan.StoredPlan, heading: str) -> None:
    notes = Footnotes()
    _print_group(heading, [plan.answer], notes)
    print_footnotes(notes)
    for listing in plan.listings:
        _print_wrapped(f"{listing.title}:", hanging=0)
        output.print_table(listing.headers, listing.cells, listing.numeric, len(listing.cells), keyed=True)
    for note in plan.notes:
        _print_wrapped(note)


def _print_group(heading: str, answers: list[Answer], notes: Footnotes) -> None:
    output.console().print()
    if heading:
        _print_wrapped(heading, bold=heading)
    for answer in answers:
        marks = f" ({', '.join(answer.marks)})" if answer.marks else ""
        numbers = notes.marks(answer.caveats)
        _print_wrapped(f"{answer.question}{marks}: {answer.headline}. {answer.detail} {numbers}", bold=answer.headline)


def print_footnotes(notes: Footnotes) -> None:
    for text in notes.texts():
        _print_wrapped(text, hanging=4)


def _print_wrapped(words: str, hanging: int = 2, bold: str = "") -> None:
    out = output.console()
    wrapper = textwrap.TextWrapper(out.width, subsequent_indent=" " * hanging, break_on_hyphens=False)
    text = Text("\n".join(map(wrapper.fill, output.printable(words).splitlines())))
    if bold:
        text.highlight_words([bold], "bold")
    out.print(text)
