"""`name=a,b` on the command line."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..errors import InputError
from . import document
from .document import Text
from .spec import Axis
from .value_lists import respelt


def read_overrides(words: Iterable[str], label: str = "command line") -> dict[str, Axis]:
    axes: dict[str, Axis] = {}
    for word in words:
        name, equals, text = word.partition("=")
        name = name.strip() if "." in name else name.strip().replace("-", "_")
        if not equals or not name:
            raise InputError(f"{label}: '{word}' is not name=value; write several values as name=a,b with no spaces")
        place = f"{label}: {name}"
        if name in axes:
            raise InputError(f"{place}: is given twice; write {name}=a,b")
        if not text:
            raise InputError(f"{place}: has no value; write {name}=VALUE")
        if text.startswith(("range(", "list(range(")) and (spelling := respelt(text)):
            raise InputError(f"{place}: {text} is Python; write {name}={spelling}")
        pieces = _split(text, place)
        axes[name] = Axis(name, [_value(piece, place) for piece in pieces], place, Path.cwd(), typed=text, texts=pieces)
    return axes


def _split(text: str, place: str) -> list[str]:
    """Split at the commas that are outside quotes and brackets."""
    pieces, depth, quote = [""], 0, ""
    for character in text:
        if quote:
            quote = "" if character == quote else quote
        elif character in "'\"" and pieces[-1].rstrip()[-1:] in ("", "[", "{", ",", ":"):
            quote = character
        elif character in "[{":
            depth += 1
        elif character in "]}":
            depth = max(depth - 1, 0)
        elif character == "," and not depth:
            pieces.append("")
            continue
        pieces[-1] += character
    if quote or depth:
        raise InputError(f"{place}: a quote or a bracket is not closed")
    if not all(piece.strip() for piece in pieces):
        raise InputError(f"{place}: has an empty value; remove the stray comma, and leave no space after one")
    return [piece.strip() for piece in pieces]


def _value(piece: str, place: str) -> Any:
    if len(piece) > 1 and piece[0] == piece[-1] and piece[0] in "'\"":
        return Text(piece[1:-1], quoted=True)
    if piece[0] == "[" or (piece[0] == "{" and piece[-1] == "}" and ": " in piece.replace('":', ": ")):
        return document.parse(piece, place)
    return Text(piece)
