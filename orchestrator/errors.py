"""Errors that reach the user as one message, with no traceback."""

import sys
from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input: nothing ran. The message gives the place, the value and the likely fix."""


class RunError(RuntimeError):
    """The sweep could not go on: a full disk, a lost cluster. Finished trials are kept."""


def refuse_windows() -> None:
    if sys.platform == "win32":
        raise InputError(
            "vramsweep runs each trial in a fork, which Windows lacks. Install it inside WSL2 (`wsl --install`), "
            "where it can also use your GPU"
        )


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or else all of them."""
    choices = list(known)
    if near := get_close_matches(word.lower(), choices, n=1):
        return f"did you mean '{near[0]}'?"
    if not choices:
        return "there are none to choose from"
    return "choose from " + ", ".join(choices[:40]) + (", ..." if len(choices) > 40 else "")


def in_short(message: str, most: int) -> str:
    """A message's first sentence or so, on one line. A long one loses words from its middle: remedies come last."""
    first, *rest = message.strip().splitlines() or [""]
    while first.endswith(":") and rest:
        first = f"{first} {rest.pop(0).strip()}".rstrip()
    if len(first) <= most:
        return first
    start, end = first[: most * 2 // 3], first[-most // 3 + len(" ... ") :]
    return f"{start.rsplit(' ', 1)[0]} ... {end.split(' ', 1)[-1]}"
