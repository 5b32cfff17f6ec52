"""What a report holds, apart from how it is written out. All text here is plain, and is escaped only on the way out."""

from dataclasses import dataclass, field
from typing import Any

import polars as pl

from ...analysis.answers import Answer


@dataclass
class Table:
    title: str
    headers: list[str]
    cells: list[list[str]]
    numeric: list[bool]
    caption: str = ""
    notes: list[str] = field(default_factory=list)
    wholes: list[str] = field(default_factory=list)  # for each row, the text that its cell under `why` opens to
    stacks: bool = False  # it holds answers, so a narrow screen wraps each row and hides no cell


@dataclass(kw_only=True)
class TrialTable(Table):
    """The page sorts and filters it by the stored values, never by the cells' text."""

    names: list[str]  # the column that each header shows
    stored: pl.DataFrame  # in the order of `cells`


@dataclass
class Chart:
    name: str  # of its file
    title: str
    spec: dict[str, Any]  # Vega-Lite
    narrow: dict[str, Any]  # the keys of `spec` that differ on a narrow screen
    caption: str = ""


@dataclass
class Group:
    """Answers that belong together, such as one model's on one card."""

    name: str
    answers: list[Answer]


@dataclass
class Section:
    title: str
    setting: str = ""
    groups: list[Group] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)

    @property
    def answers(self) -> list[Answer]:
        return [answer for group in self.groups for answer in group.answers]


@dataclass
class Report:
    title: str
    description: str
    notices: dict[str, str]  # each mark that the figures carry, and what it means
    sections: list[Section]

    @property
    def charts(self) -> list[Chart]:
        return [chart for section in self.sections for chart in section.charts]
