"""Parts: the Arrow files that are the record of a sweep. Everything else in the folder is rebuilt from them.

A part holds one finished trial, or a pack of them. Its columns are vramsweep's own, and a few that start with `@`.
Parameters and metrics are JSON there, because their types are settled only when all rows are merged. The name ends in
the CRC-32 of the contents.
"""

import zlib
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from ..protocol.columns import OWN
from ..protocol.messages import RankFigures
from . import layout

ARROW_TYPES = {
    str: pa.string(),
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    datetime: pa.timestamp("us", "UTC"),
}
_STAGE = pa.struct(
    {"stage": pa.string(), "seconds": pa.float64(), "allocated_bytes": pa.int64(), "peak_allocated_bytes": pa.int64()}
)
_SAMPLE = pa.struct({"name": pa.string(), "step": pa.int64(), "value": pa.float64()})
_RANK = pa.struct({"rank": pa.int64()} | {name: ARROW_TYPES[OWN[name]] for name in RankFigures._fields[1:]})
_GROUP = pa.struct(
    dict.fromkeys(("kind", "module", "line", "shape", "dtype"), pa.string())
    | {"count": pa.int64(), "bytes": pa.int64()}
)
SCHEMA = pa.schema(
    {name: ARROW_TYPES[kind] for name, kind in OWN.items()}
    | {
        "@sequence": pa.int64(),  # a later row replaces an earlier one
        "@params": pa.string(),
        "@types": pa.string(),  # of the parameters that are null
        "@metrics": pa.string(),
        "@stages": pa.list_(_STAGE),
        "@series": pa.list_(_SAMPLE),
        "@ranks": pa.list_(_RANK),
        "@allocations": pa.list_(_GROUP),
        "@step_memory": pa.string(),  # a StepMemory as JSON, for the report
        "@inputs": pa.string(),  # digests that decide whether the row can be reused
        "@machine": pa.string(),
        "@reusable": pa.bool_(),
        "@provenance": pa.string(),  # names a file in that folder, which lists the user's files that the row rests on
        "@code": pa.string(),  # what the first release stored instead of those two
        "@launch": pa.string(),  # what `debug` needs
        "@at_most": pa.string(),  # the limits that a task gave as it skipped
    },
    metadata={layout.FORMAT_KEY: str(layout.FORMAT)},
)
SUFFIX = ".arrow"


class Damaged(Exception):
    pass


def to_table(rows: list[dict[str, Any]]) -> pa.Table:
    if unknown := {name for row in rows for name in row} - set(SCHEMA.names):  # Arrow would drop them
        raise KeyError(f"not columns of a part: {sorted(unknown)}")
    return pa.Table.from_pylist(rows, SCHEMA)


def write(folder: Path, stem: str, table: pa.Table) -> Path:
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd" if len(table) > 1 else None, use_threads=False)
    with pa.ipc.new_file(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    data = sink.getvalue().to_pybytes()
    path = folder / f"{stem}.{zlib.crc32(data):08x}{SUFFIX}"
    layout.write_atomically(path, data)
    return path


def read(path: Path) -> pa.Table:
    data = path.read_bytes()
    try:
        reader = pa.ipc.open_file(data)
        layout.check_format((reader.schema.metadata or {}).get(layout.FORMAT_KEY.encode(), b"").decode(), path)
        if not path.name.endswith(f".{zlib.crc32(data):08x}{SUFFIX}"):
            raise Damaged("its checksum is wrong")
        return reader.read_all()
    except (pa.ArrowException, OSError, UnicodeError):
        raise Damaged("it is not a whole Arrow file") from None


def merge(tables: Iterable[pa.Table]) -> pa.Table:
    """Parts from other releases may lack columns, or have more."""
    return pa.concat_tables([SCHEMA.empty_table(), *tables], promote_options="default").combine_chunks()


def read_all(folder: Path) -> tuple[pl.DataFrame, dict[Path, str]]:
    """Every stored row, oldest first, and the damaged parts with what is wrong with each."""
    while True:
        tables, damaged = [], {}
        paths = layout.list_parts(folder)
        for path in paths:
            try:
                tables.append(read(path))
            except Damaged as problem:
                damaged[path] = str(problem)
            except FileNotFoundError:
                if not path.is_symlink():
                    break  # a running sweep has just packed it
            except OSError as error:
                damaged[path] = str(error.strerror)
        else:
            frame = pl.DataFrame(pl.from_arrow(merge(tables)))
            # A sweep killed while packing leaves rows both in the pack and alone.
            return frame.unique("row_id", keep="first").sort("@sequence", "row_id"), damaged
