"""Reads a value as people type it, given the type that it should have."""

import itertools
import math
import operator
import os
import re
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

from ..errors import suggest
from ..protocol.cards import CARDS, OUTSIDE_BYTES, own_card
from ..protocol.task import Type
from ..units import MIB, parse_seconds, show_bytes
from .document import Text, is_null, natural

# Other spellings of a choice. One applies only where the parameter offers what it stands for.
ALIASES = {
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
    "float32": ("fp32", "f32", "float"),
    "nf4": ("4bit", "4", "bnb4bit"),
    "int8": ("8bit", "8", "bnb8bit"),
    "none": ("no", "off", "false", "null"),
    "flash_attention_2": ("flash", "flash2", "fa2"),
    "adamw-fused": ("fusedadamw",),
    **{card: (card.removeprefix("rtx-").replace("-", ""),) for card in CARDS if card.startswith("rtx-")},
}
FLAGS = dict.fromkeys(("true", "yes", "on", "y", "1"), True) | dict.fromkeys(("false", "no", "off", "n", "0"), False)
SHORT_NUMBER = re.compile(r"(\d+(?:\.\d+)?)([kKM])")
"""A count such as 4k, in which k is 1,024, as it is for a context length."""
_BOUNDS = {
    "ge": (operator.ge, "at least"),
    "gt": (operator.gt, "more than"),
    "le": (operator.le, "at most"),
    "lt": (operator.lt, "less than"),
}


class Mismatch(ValueError):
    """The value does not fit the type. The caller adds the place."""


def coerce(value: Any, kind: Type) -> Any:
    if hasattr(value, "tolist"):  # NumPy's numbers, from the library
        value = value.tolist()
    if kind.nullable and (is_null(value) or _says_none(value, kind)):
        return None
    if kind.kind != "choice" and is_null(value):
        raise Mismatch(f"has no value; give {_an(kind)}")
    if kind.kind == "card" and (isinstance(value, dict) or (isinstance(value, str) and ":" in value)):
        return _own_card(value, kind)
    if kind.kind not in ("any", "list", "dict", "union") and isinstance(value, list | tuple | dict):
        fix = "to try several values, list them under grid" if not isinstance(value, dict) else f"give {_an(kind)}"
        raise Mismatch(f"takes one value, not {_show(value)}; {fix}")
    result = _READERS[kind.kind](value, kind)
    for name, bound in kind.bounds:
        holds, words = _BOUNDS[name]
        if isinstance(result, int | float) and not holds(result, bound):
            raise Mismatch(f"{_show(value)} is out of range; it must be {words} {bound}")
    return result


def refuse_split_number(values: Sequence[Any], kind: Type) -> None:
    """In 1,024 the leading zero shows that the comma is part of a number. So it does in 0,01 for a fraction."""
    rest = r"0\d+" if kind.kind == "float" else r"0\d\d(\.\d+| *[a-zA-Z]+)?"
    for index, (first, second) in enumerate(itertools.pairwise(values)):
        unquoted = isinstance(first, Text) and isinstance(second, Text) and not (first.quoted or second.quoted)
        if unquoted and re.fullmatch(rest, second) and re.fullmatch(r"-?(0|[1-9]\d{0,2})", first):
            zeros = list(itertools.takewhile(lambda group: group == "000", values[index + 2 :]))
            meant = f"{first}.{second}" if first == "0" or len(second) == 2 else "".join([first, second, *zeros])
            raise Mismatch(f"a comma separates values, so {first},{second} would be two; write {meant}")


def _says_none(value: Any, kind: Type) -> bool:
    typed = isinstance(value, Text) and not value.quoted and value.lower() == "none"
    return typed and kind.kind not in ("any", "str") and "none" not in kind.choices


def _show(value: Any) -> str:
    text = f"'{value}'" if isinstance(value, str) else repr(natural(value))
    return text if len(text) <= 60 else text[:57] + "..."


def _an(kind: Type) -> str:
    words = {"int": "a whole number", "float": "a number", "bool": "true or false", "bytes": "a size such as 8GiB"}
    words["seconds"] = "a time such as 90s, 5m or 1h30m"
    return words.get(kind.kind) or (f"one of {kind}" if kind.kind in ("choice", "card", "union") else f"a {kind.kind}")


def _number(value: Any, kind: Type) -> Decimal:
    try:
        number = Decimal(str(value).strip())
        if number.is_finite() and abs(number.adjusted()) < 300:
            return number
    except InvalidOperation:
        pass
    raise Mismatch(f"{_show(value)} is not {_an(kind)}")


def _int(value: Any, kind: Type) -> int:
    short = SHORT_NUMBER.fullmatch(str(value).strip())
    number = Decimal(short[1]) * (2**20 if short[2] == "M" else 2**10) if short else _number(value, kind)
    if number != number.to_integral_value() or abs(number) >= 2**63:
        raise Mismatch(f"{_show(value)} is not a whole number that fits in 64 bits")
    return int(number)


def _float(value: Any, kind: Type) -> float:
    if str(value).lower().replace(".", "") in ("inf", "+inf", "-inf"):
        return -math.inf if "-" in str(value) else math.inf
    return float(_number(value, kind))


def _seconds(value: Any, kind: Type) -> float:
    seconds = parse_seconds(str(value))
    return _float(value, kind) if seconds is None else seconds


def _bool(value: Any, kind: Type) -> bool:
    if (word := str(value).strip().lower()) not in FLAGS:
        raise Mismatch(f"{_show(value)} is not true or false")
    return FLAGS[word]


def _str(value: Any, kind: Type) -> str:
    text = str(value)
    if re.search("[\0\ud800-\udfff]", text):
        raise Mismatch(f"{text!a} holds a character that is not text")
    return text


def _bytes(value: Any, kind: Type) -> int:
    if re.fullmatch(r"[-+]?[\d._]+(e\+?\d+)?", str(value), re.IGNORECASE):
        return _int(value, kind)
    from pydantic import ByteSize, TypeAdapter, ValidationError

    match = re.fullmatch(r"([\d.]+)\s*([kmgt]i?)?b?", str(value).strip(), re.IGNORECASE)
    try:
        return int(TypeAdapter(ByteSize).validate_python(f"{match[1]}{match[2] or ''}b" if match else ""))
    except ValidationError:
        raise Mismatch(f"{_show(value)} is not a size; write it as 8GiB, 24GB, 500MiB or a number of bytes") from None


def _plain_word(value: Any) -> str:
    return re.sub(r"[-_ ]|^torch\.", "", str(value).lower())


def _choice(value: Any, kind: Type) -> Any:
    word = "null" if value is None else _plain_word(value)
    for matches in (
        lambda choice: choice == value or choice == natural(value),
        lambda choice: isinstance(choice, str) and word in (_plain_word(choice), *ALIASES.get(choice, ())),
        lambda choice: isinstance(choice, str) and any(choice in words and word == k for k, words in ALIASES.items()),
    ):
        for choice in kind.choices:
            if matches(choice):
                return choice
    names = [str(choice) for choice in kind.choices]
    if variants := [name for name in names if word and word in _beginnings(name)]:
        raise Mismatch(f"unknown value {_show(value)}; did you mean {' or '.join(map(repr, variants))}?")
    near = suggest(str(value), names)
    listing = f" Choose from {', '.join(names)}" if near.endswith("?") else ""
    raise Mismatch(f"unknown value {_show(value)}; {near}{listing}")


def _beginnings(name: str) -> list[str]:
    """Of `a100-40gb` it is `a100`: what is typed by someone who does not know that there are several."""
    return [_plain_word(name[: dash.start()]) for dash in re.finditer("-", name)]


def _own_card(value: dict[str, Any] | str, kind: Type) -> str:
    keys = ("name", "memory", "like")
    given = value if isinstance(value, dict) else dict(zip((*keys, "more"), value.split(":"), strict=False))
    if set(given) != set(keys):
        example = "{name: mine, memory: 20GiB, like: rtx-4090}, or mine:20GiB:rtx-4090"
        raise Mismatch(f"{_show(value)} is not a card; write one of your own as {example}")
    if not re.fullmatch(r"\w[\w.-]*", name := coerce(given["name"], Type("str"))):
        raise Mismatch(f"'{name}' cannot name a card; use letters, digits and dashes")
    memory = coerce(given["memory"], Type("bytes", bounds=(("lt", 2**63),)))
    if memory < OUTSIDE_BYTES + MIB:
        least = f"CUDA itself takes {show_bytes(OUTSIDE_BYTES)}"
        raise Mismatch(
            f"a card's memory of {_show(given['memory'])} is too little: {least}; write a size such as 20GiB"
        )
    return own_card(name, memory, coerce(given["like"], Type("choice", choices=kind.choices)))


def _list(value: Any, kind: Type) -> list[Any]:
    items = value if isinstance(value, list | tuple) else [value]
    if kind.items[0].is_numeric:
        refuse_split_number(items, kind.items[0])
    return [coerce(item, kind.items[0]) for item in items]


def _dict(value: Any, kind: Type) -> dict[str, Any] | None:
    if not isinstance(value, dict):
        raise Mismatch(f"{_show(value)} is not a mapping; write it as {{name: value}}")
    result = {_str(key, kind): coerce(item, kind.items[0]) for key, item in value.items()}
    return result if result or not kind.nullable else None


def _union(value: Any, kind: Type) -> Any:
    quoted = isinstance(value, str) and getattr(value, "quoted", True)
    # Text takes anything and a flag takes 0 and 1, so they come last, unless quotes ask for text.
    rank = {"str": -1 if quoted else 3, "path": 3, "list": 2, "bool": 1}
    if SHORT_NUMBER.fullmatch(str(value)):  # it is a count only where it can be nothing else
        rank["int"] = 4
    for member in sorted(kind.items, key=lambda member: rank.get(member.kind, 0)):
        try:
            return coerce(value, member)
        except Mismatch:
            continue
    raise Mismatch(f"{_show(value)} is not {_an(kind)}")


def _any(value: Any, kind: Type) -> Any:
    if isinstance(value, list | tuple):
        return [None if is_null(item) else _any(item, kind) for item in value]
    if isinstance(value, dict):
        return {str(key): None if is_null(item) else _any(item, kind) for key, item in value.items()}
    value = natural(value)
    if isinstance(value, str | os.PathLike):
        return _str(value, kind)
    if not isinstance(value, int | float):
        raise Mismatch(f"a {type(value).__name__} cannot be a parameter; use numbers, text, lists and mappings")
    return value


_READERS = {
    "any": _any,
    "int": _int,
    "float": _float,
    "seconds": _seconds,
    "bool": _bool,
    "str": _str,
    "path": _str,
    "bytes": _bytes,
    "choice": _choice,
    "card": _choice,
    "list": _list,
    "dict": _dict,
    "union": _union,
}
