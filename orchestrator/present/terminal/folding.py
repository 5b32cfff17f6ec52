"""Makes a table fit the screen: headers fold, then text wraps, then the columns go on in further panels.

A figure is never cut or folded, and no column is dropped.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from rich.cells import cell_len, chop_cells

GAP = 2
_LONGEST_WORD = 32  # one longer than this may be broken
_PANEL_TEXT = 32  # what wrapped text gets once there are panels anyway


@dataclass
class Column:
    header: str
    cells: list[str]
    numeric: bool
    width: int = 0

    @property
    def widest_cell(self) -> int:
        return max(map(cell_len, self.cells), default=1)

    def least(self, wrapped: bool) -> int:
        """The width with the header folded, and perhaps the text wrapped as well."""
        head = min(max(map(cell_len, _words(self.header, True)), default=1), _LONGEST_WORD)
        if self.numeric or not wrapped:
            return max(head, self.widest_cell)
        word = max((cell_len(word.rstrip()) for cell in self.cells for word in _words(cell)), default=1)
        return max(head, min(word, _LONGEST_WORD), min(self.widest_cell, 12))


def span(widths: Sequence[int]) -> int:
    return sum(widths) + GAP * (len(widths) - 1)


def panels(columns: list[Column], room: int, keyed: bool) -> list[list[Column]]:
    """The columns with their widths set. Each of several panels starts with the key, or else with a row number."""
    if not columns or span([column.least(True) for column in columns]) <= room:
        _squeeze(columns, room)
        return [columns]
    count = len(columns[0].cells)
    key = columns[0] if keyed else Column("#", [str(row + 1) for row in range(count)], True)
    found = [[key]]
    for column in columns[1:] if keyed else columns:
        wanted = [max(c.least(True), min(c.least(False), _PANEL_TEXT)) for c in (*found[-1], column)]
        if span(wanted) > room and len(found[-1]) > 1:
            found.append([Column(key.header, key.cells, key.numeric)])
        found[-1].append(column)
    for panel in found:
        _squeeze(panel, room)
    return found


def _squeeze(columns: list[Column], room: int) -> None:
    """Narrow the columns no more than is needed, or else as far as they go."""
    for column in columns:
        column.width = max(cell_len(column.header), column.widest_cell)

    def excess() -> int:
        return span([column.width for column in columns]) - room

    for column in sorted(columns, key=lambda column: column.least(False) - column.width):
        if excess() > 0:
            column.width = column.least(False)
    floors = [column.least(True) for column in columns]
    while excess() > 0:
        loose = [column for column, floor in zip(columns, floors, strict=True) if column.width > floor]
        if not loose:
            return
        max(loose, key=lambda column: column.width).width -= 1


def lines(panel: list[Column]) -> Iterator[tuple[int | None, list[str]]]:
    """Each line's row (None in the header), and its padded piece of every column."""

    def padded(pieces: Sequence[str]) -> list[str]:
        gaps = [" " * (column.width - cell_len(piece)) for column, piece in zip(panel, pieces, strict=True)]
        return [gap + p if c.numeric else p + gap for c, p, gap in zip(panel, pieces, gaps, strict=True)]

    heads = [_wrap(column.header, column.width, True)[::-1] for column in panel]
    for pieces in reversed(list(zip_longest(*heads, fillvalue=""))):
        yield None, padded(pieces)
    for row, cells in enumerate(zip(*(column.cells for column in panel), strict=True)):
        wrapped = [_wrap(cell, column.width) for column, cell in zip(panel, cells, strict=True)]
        for pieces in zip_longest(*wrapped, fillvalue=""):
            yield row, padded(pieces)


def _words(text: str, header: bool = False) -> list[str]:
    """With their trailing separators. A unit stays with its number."""
    breaks = r"(?<=[_ .])(?!s$)" if header else r"(?<=[ /])(?![KMGT]?i?B\b|[mu]?s\b)"
    return re.split(breaks, text)


def _wrap(text: str, width: int, header: bool = False) -> list[str]:
    if cell_len(text) <= width:
        return [text]
    folded = [""]
    for word in _words(text, header):
        if cell_len((folded[-1] + word).rstrip()) <= width:
            folded[-1] += word
        else:
            folded += chop_cells(word, width) if cell_len(word.rstrip()) > width else [word]
    return [line.strip() for line in folded if line.strip()]
