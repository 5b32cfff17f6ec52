"""What the answers need to know, and no row says: which rows are probes, and which parameters are sizes or models.

A run notes both in its folder's manifest. In a folder from before that, they are told from the rows and the names.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import polars as pl

from ..params import Model, Size, Source
from ..results.layout import DECLARED, PROBES
from ..results.tables import Results
from ..sweep.points import Point
from ..sweep.sizes import is_usual_size

_USUAL_MODELS = ("model", "script")


def declared_by(points: Iterable[Point], task_name: Callable[[Point], str]) -> dict[str, Any]:
    """For the manifest. A script counts as a model: each gets its own answers."""
    tasks = {task_name(point): point.task for point in {point.task: point for point in points}.values()}
    return {
        name: {
            role: [param.name for param in task.params.values() if param.has(*markers)]
            for role, markers in (("sizes", [Size]), ("models", [Model, Source]))
        }
        for name, task in tasks.items()
    }


def sizes_among(numbers: pl.DataFrame, results: Results, task: str) -> list[str]:
    """Where only its name makes a size of a number, 0 and -1 may stand for "no limit"."""
    declared = results.manifest.get(DECLARED, {}).get(task, {}).get("sizes")
    return [c.name for c in numbers if (c.name in declared if declared else is_usual_size(c.name) and (c > 0).all())]


def models_among(names: Iterable[str], results: Results, task: str) -> list[str]:
    declared = results.manifest.get(DECLARED, {}).get(task, {}).get("models", ())
    return [name for name in names if name in (*declared, *_USUAL_MODELS)]


def are_probes(results: Results) -> pl.Series:
    """Which trials only a search or a plan asked for."""
    probes = [row_id for row_id, is_probe in results.manifest.get(PROBES, {}).items() if is_probe]
    unnoted = results.tables["fits"].filter(~pl.col("task").is_in(list(results.manifest.get(DECLARED, {}))))
    for (searched, headroom), fits in unnoted.group_by("searched", pl.col("headroom") > 0):
        differing = (searched, "memory_limit" if headroom else None)
        same = ["task", "source", *(name for name in results.params if name not in differing and name in fits)]
        probes += _on_the_lines_of(fits, results.trials, same)
    return results.trials["row_id"].is_in(probes)


def _on_the_lines_of(fits: pl.DataFrame, trials: pl.DataFrame, same: list[str]) -> list[str]:
    """The rows that agree with a search on `same`. If there are more than it made, nothing tells its own apart."""
    made: Counter[tuple[Any, ...]] = Counter()
    for *line, count in fits.select(*same, pl.col("probes").alias("_count")).iter_rows():
        made[_hashable(line)] += count or 0
    lines: dict[tuple[Any, ...], list[str]] = {}
    for *line, row_id in trials.select(*same, "row_id").iter_rows():
        lines.setdefault(_hashable(line), []).append(row_id)
    return [row_id for line, row_ids in lines.items() if len(row_ids) <= made[line] for row_id in row_ids]


def _hashable(values: list[Any]) -> tuple[Any, ...]:
    return tuple(repr(value) if isinstance(value, list) else value for value in values)
