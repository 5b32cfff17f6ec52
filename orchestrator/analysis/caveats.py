"""What must be said beside an answer: the doubts on the memory or on the time of the settings that it rests on."""

import re
from collections.abc import Iterator, Sequence

import polars as pl

from ..errors import in_short
from ..protocol.cards import DEFAULT_CARD, NEIGHBOUR_BYTES
from ..protocol.status import Status
from ..protocol.task import FOR_TORCH
from ..sweep.wishes import card_name
from ..units import show_bytes
from . import display
from .settings import Setting
from .verification_notes import REFERENCE_CARDS, PredictedStack, get_verification_notes

# A row's warnings are one text. The parts that match this bear only on times; any other may bear on memory.
_ON_TIME = re.compile(r"^times on |^the time of |of the step's time|its times may include")
_ON_NO_ANSWER = "needed_bytes is enough"  # a part that starts so casts no doubt on a verdict
_MOST_WARNINGS, _WARNING_CHARACTERS = 4, 500


class Footnotes(dict[str, int]):
    """Numbers caveats, so that one which bears on many answers is said once."""

    def marks(self, notes: list[str]) -> str:
        return "".join(f"[{number}]" for number in sorted({self.setdefault(note, len(self) + 1) for note in notes}))

    def texts(self) -> list[str]:
        return [f"[{number}] {note}" for note, number in self.items()]


def on_memory(settings: Sequence[Setting]) -> list[str]:
    found = warnings_of(settings, on_time=False)
    if stopped := [setting for setting in settings if setting.own.stopped_early]:
        asked = {name: [str(s.values.get(name)).lower() for s in stopped] for name in ("until", "worst_case")}
        found.append(f"The script was stopped early, after its first updates. {display.not_seen(pl.DataFrame(asked))}")
    found += get_verification_notes(
        PredictedStack(s.values.get("card"), s.values.get(FOR_TORCH), s.own.torch_version, s.own.verification)
        for s in settings
        if s.predicted
    )
    cards = (setting.values.get("card") for setting in settings if setting.emulated and not setting.predicted)
    if unverified := [card_name(card) for card in dict.fromkeys(cards) if card and card not in REFERENCE_CARDS]:
        found.append(f"The card {', '.join(unverified)} is unverified: its emulation was not checked on a real one.")
    if any(setting.own.device == "cpu" and setting.own.peak_allocated_bytes is not None for setting in settings):
        found.append("Measured on a CPU: a GPU's kernels and allocator need more or less memory.")
    if any(setting.own.peers_emulated for setting in settings):
        found.append("Only rank 0 ran, and another rank may need more.")
    if close := sum(bool(setting.own.close) for setting in settings):
        some = "" if len(settings) == 1 else f" for {close:,} of these"
        found.append(f"A close call{some}: 2% more or less memory would turn the prediction.")
    return found


def on_time(setting: Setting) -> list[str]:
    return [*warnings_of([setting], on_time=True), *map(sentence, _doubts_on_time(setting))]


def _doubts_on_time(setting: Setting) -> Iterator[str]:
    own, card = setting.own, setting.values.get("card")
    if setting.emulated:
        yield f"this is the speed of {own.gpu_name or 'a CPU'}, which stood in for the {card_name(card or '')}"
    elif own.device == "cpu":
        yield "this is the speed of a CPU"
    if setting.predicted and not card:
        yield f"with no card, this is the speed of the {DEFAULT_CARD}"
    for flag in ("shared", "peers_emulated", "unstable", "throttled"):
        if getattr(own, flag):
            yield display.MARKS[flag][1]
    if (held := own.neighbour_bytes or 0) > NEIGHBOUR_BYTES and not own.shared:
        yield f"other programs held {show_bytes(held)} of the card, and may have slowed it"


def warnings_of(settings: Sequence[Setting], on_time: bool) -> list[str]:
    """Each once, with the number of settings that have it unless all do."""
    judged = [setting for setting in settings if setting.own.status in (Status.OK, Status.OOM)]
    holders: dict[str, list[int]] = {}
    for number, setting in enumerate(judged):
        for part in (setting.own.warnings or "").split("; "):
            if part and not part.startswith(_ON_NO_ANSWER) and bool(_ON_TIME.search(part)) == on_time:
                holders.setdefault(part, []).append(number)
    # The parts of one warning are in the same rows, so this puts them together again.
    together: dict[tuple[int, ...], list[str]] = {}
    for part, numbers in holders.items():
        together.setdefault(tuple(numbers), []).append(part)
    found = []
    for held_by, parts in list(together.items())[:_MOST_WARNINGS]:
        some = "" if len(held_by) == len(judged) else f"for {len(held_by):,} of these, "
        found.append(sentence(some + "; ".join(in_short(part, _WARNING_CHARACTERS) for part in parts)))
    if len(together) > len(found):
        found.append(f"The trials have {len(together) - len(found):,} more warnings.")
    return found


def sentence(words: str) -> str:
    """A capital only where the first word is an ordinary one, and no name."""
    capital = words[:1].upper() if re.match(r"[a-z]+ ", words) else words[:1]
    return f"{capital}{words[1:].removesuffix('.')}."
