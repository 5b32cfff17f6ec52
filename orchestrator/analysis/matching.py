"""Finds the rows in which a column has one of some values."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

import polars as pl


def values_of(frame: pl.DataFrame, dotted: str) -> list[Any]:
    """A column's values. `env.NAME` reaches into a mapping, which is stored as JSON."""
    if dotted in frame.columns:
        return frame[dotted].to_list()
    name, _, key = dotted.partition(".")

    def inner(text: Any) -> Any:
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            return json.loads(text).get(key)
        return None

    return [inner(text) for text in frame[name]]


def has_column(frame: pl.DataFrame, dotted: str) -> bool:
    return dotted in frame.columns or dotted.partition(".")[0] in frame.columns


def is_one_of(frame: pl.DataFrame, dotted: str, allowed: Sequence[Any]) -> pl.Series:
    """A column of mixed types holds JSON for what is not text, so that form matches too."""
    forms = [*allowed, *(json.dumps(v, sort_keys=True, ensure_ascii=False) for v in allowed if _is_data(v))]
    if all(isinstance(value, list) and len(value) == 1 for value in allowed):
        forms.append([value[0] for value in allowed])  # [q, v] may be one list
    return pl.Series([value in forms for value in values_of(frame, dotted)], dtype=pl.Boolean)


def _is_data(value: Any) -> bool:
    return value is not None and not isinstance(value, str)
