"""The tables of several folders as one."""

import polars as pl

from ..protocol.columns import OWN
from . import column_types, layout
from .tables import Results


def combine(several: list[Results]) -> Results:
    """The tables of several folders as one. A column whose type differs between them is unified as in a merge."""
    if len(several) == 1:
        return several[0]
    params = list(dict.fromkeys(name for results in several for name in results.params))
    metrics = list(dict.fromkeys(name for results in several for name in results.metrics if name not in params))
    tables = {}
    for name in layout.TABLES:
        frames = [results.tables[name] for results in several]
        if name in ("trials", "history"):
            taken = [column for column in OWN if column in params or column in metrics]
            frames = [f.rename({c: f"_{c}" for c in taken if f"_{c}" not in f.columns}) for f in frames]
        elif name == "fits" and ("outdated" in params or "outdated" in metrics):
            frames = [f if "_outdated" in f.columns else f.rename({"outdated": "_outdated"}) for f in frames]
        tables[name] = _stack(frames)
    damaged = {path: why for results in several for path, why in results.damaged.items()}
    step_memory = {row_id: step for results in several for row_id, step in results.step_memory.items()}
    return Results(tables, params, metrics, several[0].manifest, damaged, step_memory)


def _stack(frames: list[pl.DataFrame]) -> pl.DataFrame:
    schemas = [frame.schema for frame in frames]
    names = list(dict.fromkeys(name for schema in schemas for name in schema))
    mixed = [name for name in names if len({schema[name] for schema in schemas if name in schema}) > 1]
    stacked = pl.concat([frame.drop(mixed, strict=False) for frame in frames], how="diagonal")
    unified = []
    for name in mixed:
        each = [f[name].to_list() if name in s else [None] * len(f) for f, s in zip(frames, schemas, strict=True)]
        unified.append(column_types.column(name, [value for values in each for value in values]))
    return stacked.with_columns(unified).select(names)
