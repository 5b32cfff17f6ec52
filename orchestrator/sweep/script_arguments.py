"""Preserves the source text of values that are substituted into a script's `args`."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import digests
from .document import Text

_DIGIT_GROUPS = re.compile(r"[-+]?\d{1,3}(_\d{3})+")


@dataclass(frozen=True)
class ScriptArgument:
    """A value whose parsed form alone does not determine what the script receives."""

    text: str  # substituted into `args`
    value: Any  # stored in the parameter's column
    identity: Any  # hashed into `trial_id`


def get_column_value(value: Any) -> Any:
    return value.value if isinstance(value, ScriptArgument) else value


class ScriptArgumentReader:
    """Pairs the parsed values of one parameter with their source text, across all axes of a sweep."""

    def __init__(self) -> None:
        self._texts_by_value: defaultdict[str, set[str]] = defaultdict(set)

    def attach_texts(self, texts: Sequence[str | None], values: Sequence[Any]) -> list[Any]:
        """Return `values`, with a ScriptArgument for each one that needs its text.

        A number stays numeric in its column, unless it is a label: it is listed beside strings, it equals another
        value with a different text (3.1 and 3.10), or its text is no ordinary number (20240101_1200, 12e3456).
        """
        for text, value in zip(texts, values, strict=True):
            if text is not None:
                self._texts_by_value[_get_key(value)].add(text)
        has_labels = any(map(_is_label, texts, values))
        has_labels |= any(len(self._texts_by_value[_get_key(value)]) > 1 for value in values)
        return [self._attach_text(text, value, has_labels) for text, value in zip(texts, values, strict=True)]

    def _attach_text(self, text: str | None, value: Any, has_labels: bool) -> Any:
        if text is None or isinstance(value, str):
            return value
        is_ambiguous = len(self._texts_by_value[_get_key(value)]) > 1
        # trial_id does not distinguish 1.0 from 1, so 1.0 is identified by its text if both are listed.
        round_trips = text == str(digests.canonical(value) if is_ambiguous else value)
        if round_trips:
            return ScriptArgument(text, text, value) if is_ambiguous else value
        if is_ambiguous or _is_label(text, value):
            return ScriptArgument(text, text, text)
        return ScriptArgument(text, text if has_labels and type(value) in (int, float) else value, value)


def get_source_text(value: Any) -> str | None:
    """The text of a parsed scalar, or a collection in flow style. None for a value that was given as an object."""
    if isinstance(value, Text):
        return str(value)
    if not isinstance(value, list | dict):
        return None
    items = [_get_item_text(item) for item in (value.values() if isinstance(value, dict) else value)]
    if None in items:
        return None
    if isinstance(value, list):
        return f"[{', '.join(map(str, items))}]"
    return (
        "{" + ", ".join(f"{_get_item_text(key) or key}: {item}" for key, item in zip(value, items, strict=True)) + "}"
    )


def _get_item_text(item: Any) -> str | None:
    return json.dumps(item, ensure_ascii=False) if isinstance(item, Text) and item.quoted else get_source_text(item)


def _get_key(value: Any) -> str:
    return repr(digests.canonical(value))


def _is_label(text: str | None, value: Any) -> bool:
    if text is None or type(value) not in (int, float):
        return isinstance(value, str)
    return not math.isfinite(value) or ("_" in text and not _DIGIT_GROUPS.fullmatch(text))
