"""What a search for the largest or the smallest value found."""

from dataclasses import dataclass, field
from typing import Any, Literal

from .columns import ResultSource

LimitedBy = Literal["memory", "max", "model", "error", "nothing_fits", "skipped", "min"]
Seeks = Literal["largest", "smallest"]
RENAMABLE_FIELDS = {"bounds": "str", "seeks": "str", "smallest": "int"}
"""With their types. In the table, one gets a leading underscore where a task uses its name."""


@dataclass(frozen=True, kw_only=True)
class SearchAnswer:
    """Stored as JSON, and becomes a row of the table `fits`. docs/results.md describes the fields."""

    search_id: str
    position: int  # among its sweep's searches
    task: str
    params: dict[str, Any]  # without the searched one
    searched: str
    seeks: Seeks = "largest"
    largest: int | None
    smallest: int | None = None
    first_oom: int | None
    limited_by: LimitedBy
    probes: int
    headroom: float
    error: str | None = None
    source: ResultSource
    row_id: str | None  # of the trial at the answer
    sweep: str | None = None
    bounds: str | None = None  # the min, max and step that were given
    probe_rows: list[str] = field(default_factory=list)  # their ids

    @property
    def found_the_edge(self) -> bool:
        """A task's own limit comes with a reason in `error`, and is an edge like any other."""
        return not self.error or (self.limited_by == "skipped" and self.largest is not None)
