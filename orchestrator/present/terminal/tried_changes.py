"""Prints what `show --try-changes` has predicted."""

from ...analysis.remedies import Tried
from ...protocol.columns import Columns
from ...protocol.status import Status
from ..allocations import TRIED_HEADERS, tried_cells
from . import output


def print_tried(card: str, tried: list[Tried], stored: Columns) -> None:
    """The first is the stored trial as it is."""
    cells = [tried_cells(each, tried[0]) for each in tried]
    output.console().print(f"\nPredicted on {card}. `saves` is of `reserved`, with no cap; under one, less may do.")
    output.print_table(TRIED_HEADERS, cells, [False, *[True] * 5, False], len(cells), keyed=True)
    is_verdict = stored.status in (Status.OK, Status.OOM) and not stored.neighbour_oom
    if is_verdict and tried[0].fits == (not stored.fits):
        verdicts = ("not to fit", "did") if stored.fits else ("to fit", "did not")
        output.warn(f"unchanged, it is predicted {verdicts[0]}, but the trial {verdicts[1]}; do not rely on `fits`")
    if len(tried) == 1:
        output.say("What fills its memory calls for no change that a parameter of this task makes.")
    for each, (name, *_) in zip(tried, cells, strict=True):
        if each.columns.status != Status.OK:
            output.say(f"{name}: {each.columns.error}")
    doubts = (text for each in tried if each.columns.warnings for text in each.columns.warnings.split("; "))
    if text := "; ".join(dict.fromkeys(doubts)):
        output.warn(text)
