"""Decides whether predicted memory is verified. The terminal, the caveats and plans all use these notes."""

from collections.abc import Iterable
from typing import NamedTuple

from ..protocol.cards import DEFAULT_CARD
from ..protocol.verification import get_torch_release, localize_summary
from ..sweep.wishes import card_name

REFERENCE_CARDS = ("h100", "h200")
REFERENCE_TORCH_RELEASE = "2.11"
"""The rules were checked on real GPUs only for these cards with this release."""


class PredictedStack(NamedTuple):
    """The parameters and columns of a predicted row that say what it was predicted for."""

    card: str | None
    for_torch: object  # a task may have its own parameter of this name, of any type
    torch_version: str | None
    verification: str | None


def get_verification_notes(stacks: Iterable[PredictedStack]) -> list[str]:
    """One note for each distinct state, naming its cards. The reference stack needs none, unless it was calibrated."""
    cards_by_state: dict[str, dict[str, None]] = {}
    for stack in stacks:
        if state := _describe_state(stack):
            name = card_name(stack.card) if stack.card else f"{DEFAULT_CARD} (the default)"
            cards_by_state.setdefault(state, {})[name] = None
    return [
        f"Predicted memory on the card{'s' if len(cards) > 1 else ''} {', '.join(cards)} is {state}."
        for state, cards in cards_by_state.items()
    ]


def _describe_state(stack: PredictedStack) -> str | None:
    if stack.verification:
        return localize_summary(stack.verification)
    release = get_torch_release(str(stack.for_torch or stack.torch_version))
    if (stack.card or DEFAULT_CARD) in REFERENCE_CARDS and release == REFERENCE_TORCH_RELEASE:
        return None
    return f"unverified with torch {release}: to check a card, run `vramsweep calibrate` on it and predict again"
