"""The table of trials as data for the page's script, small enough to send.

It goes column by column, each with its distinct values once, and a long column gzipped.
"""

import base64
import gzip
import json
import math
from typing import Any

import polars as pl

from ...analysis.display import HEADERS, show_value
from ...sweep.coerce import ALIASES, FLAGS
from ...sweep.sizes import is_usual_size
from ...units import SECONDS_IN, unit_of
from ..control_characters import printable
from .content import TrialTable

MOST_BYTES = 13_000_000
_LONGEST_PLAIN = 30_000  # characters

Packed = dict[str, Any] | str


def pack(table: TrialTable) -> dict[str, Any]:
    """To stay within MOST_BYTES it leaves out the heaviest columns that are not shown, and then the last rows."""
    count = len(table.cells)
    while True:
        texts = [_packed([row[index] for row in table.cells[:count]]) for index in range(len(table.headers))]
        stored: dict[str, Packed | None] = {column.name: _stored(column) for column in table.stored.head(count)}
        sizes = {name: len(json.dumps(column)) for name, column in stored.items()}
        excess = len(json.dumps(texts)) + sum(sizes.values()) - MOST_BYTES
        for name in sorted(sizes.keys() - {*table.names} | {"error"}, key=lambda name: (-sizes[name], name)):
            if excess > 0 and sizes[name] > count:
                stored[name], excess = None, excess - sizes[name]
        if excess <= 0 or count <= 1:
            break
        count = max(int(0.9 * count * MOST_BYTES / (MOST_BYTES + excess)), 1)
    shown = zip(table.names, table.headers, table.numeric, texts, strict=True)
    return {
        "count": count,
        "total": len(table.cells),
        "shown": [dict(zip(("name", "header", "numeric", "data"), column, strict=True)) for column in shown],
        "columns": [_described(column) | {"data": stored[column.name]} for column in table.stored],
        "spellings": {"choices": ALIASES, "flags": FLAGS, "seconds": {k: float(v) for k, v in SECONDS_IN.items()}},
    }


def _described(column: pl.Series) -> dict[str, Any]:
    """What the filter needs to read a value for this column as `show --where` does."""
    name, dtype = column.name, column.dtype
    kind = "flag" if dtype == pl.Boolean else "list" if dtype == pl.List else "text"
    kind = "empty" if column.null_count() == len(column) else "number" if dtype.is_numeric() else kind
    counts = not unit_of(name) and dtype.is_integer()
    facts = {"kind": kind, "unit": unit_of(name), "counts": counts, "size": is_usual_size(name)}
    return {"name": name, "header": HEADERS.get(name)} | facts


def _stored(column: pl.Series) -> Packed:
    values = column.to_list() if column.n_unique() > 1 else column.head(1).to_list()
    if column.dtype.is_float():  # JSON has no NaN or infinity; the page reads these words back
        values = [v if v is None or math.isfinite(v) else json.dumps(v) for v in values]
    elif not (column.dtype.is_integer() or column.dtype in (pl.String, pl.Boolean)):
        values = [None if value is None else show_value("", value) for value in values]
    return _packed(values)


def _packed(values: list[Any]) -> Packed:
    """`at` has each row's index into `values`. Without it there is one value for each row, or one for all."""
    distinct = {value: index for index, value in enumerate(dict.fromkeys(values))}
    is_worth_it = 1 < len(distinct) < len(values) / 2
    kept = distinct if is_worth_it or len(distinct) == 1 else values
    column: dict[str, Any] = {"values": [printable(value) if isinstance(value, str) else value for value in kept]}
    column |= {"at": [distinct[value] for value in values]} if is_worth_it else {}
    text = json.dumps(column, separators=(",", ":"))
    if len(text) <= _LONGEST_PLAIN:
        return column
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()
