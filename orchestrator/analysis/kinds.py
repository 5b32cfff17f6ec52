"""A trial's memory by kind."""

from collections import Counter
from collections.abc import Iterable, Mapping

import polars as pl

from ..protocol.allocations import KIND_OF_COLUMN, Kind, kind_label
from ..protocol.columns import BREAKDOWN, Columns
from .settings import FOLDER, Setting


def bytes_by_kind(groups: Iterable[tuple[str, int]]) -> dict[str, int]:
    """From each group's kind and bytes. In the order of Kind."""
    sizes = Counter[str]()
    for kind, size in groups:
        sizes[kind] += size
    return {str(kind): sizes[kind] for kind in Kind if sizes[kind]}


def sizes_in(groups: pl.DataFrame) -> dict[str, int]:
    """The bytes by kind of one trial's rows in `allocations`."""
    return bytes_by_kind(groups.select("kind", "bytes").iter_rows())


def groups_of(setting: Setting, allocations: pl.DataFrame) -> pl.DataFrame:
    """A folder that began as a copy of another has rows of the same ids."""
    return allocations.filter(pl.col("row_id") == setting.own.row_id, pl.col(FOLDER) == setting.values[FOLDER])


def parts_of_peak(row: Columns, sizes: Mapping[str, int]) -> dict[str, int]:
    """The finest account of the allocated peak that the row has, by label. `sizes` are its bytes by kind.

    The columns tell weights apart, and the kinds tell apart what the column `activation_bytes` holds.
    """
    columns = {label: size for name, label in BREAKDOWN.items() if (size := getattr(row, name))}
    others = {kind: size for kind, size in sizes.items() if kind not in KIND_OF_COLUMN.values()}
    if set(others) <= {Kind.UNKNOWN} and (columns or len(others) == len(sizes)):
        return columns
    if sum(others.values()) == row.activation_bytes:
        del columns[BREAKDOWN["activation_bytes"]]
        return columns | {kind_label(kind): size for kind, size in others.items()}
    return {kind_label(kind): size for kind, size in sizes.items()}
