"""Writes a report as one HTML file or as Markdown, and its charts as pictures."""

import dataclasses
import re
from collections.abc import Iterator
from importlib.resources import files
from typing import Any
from urllib.parse import quote

import jinja2
import vl_convert

from ... import __version__
from ...errors import in_short
from ..control_characters import on_one_line, printable
from . import packing, vega
from .content import Chart, Group, Report, Table, TrialTable

_VEGA_LITE = "6.4"
_SCRIPTS = ("filter", "trials", "charts")
_MOST_MARKDOWN_ROWS, _LONGEST_MARKDOWN_CELL = 5_000, 300
_SNIPPET = "window.vegaEmbed = vegaEmbed;"


def html(report: Report) -> str:
    """Users' text reaches the page through Jinja's escaping, or as JSON that the script treats as text."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.tests["trial_table"] = lambda table: isinstance(table, TrialTable)
    environment.filters["packed"] = packing.pack
    page, style, *scripts = (
        files(__package__).joinpath(f"page.{end}").read_text("utf-8")
        for end in ("html", "css", *(f"{name}.js" for name in _SCRIPTS))
    )
    library = vl_convert.javascript_bundle(_SNIPPET, vl_version=_VEGA_LITE) if report.charts else ""
    return environment.from_string(page).render(
        report=_printable(report),
        version=__version__,
        style=style,
        scripts=scripts,
        dark=vega.DARK,
        library=library.replace("</script", r"<\/script"),
    )


def picture(chart: Chart, kind: str) -> bytes:
    """A chart with a menu is drawn as it opens; its subtitle says which part that is."""
    options: dict[str, Any] = {"vl_version": _VEGA_LITE, "allowed_base_urls": []}
    if kind == "svg":
        return vl_convert.vegalite_to_svg(_printable(chart.spec), **options).encode()
    return vl_convert.vegalite_to_png(_printable(chart.spec), scale=2, **options)


def _printable(content: Any) -> Any:
    """A report, or any part of one, with no control characters in its text."""
    if isinstance(content, TrialTable):  # its cells are many, and are cleaned as they are written
        return dataclasses.replace(content, headers=_printable(content.headers))
    if dataclasses.is_dataclass(content) and not isinstance(content, type):
        return dataclasses.replace(content, **_printable(vars(content)))
    if isinstance(content, dict):
        return {_printable(key): _printable(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return list(map(_printable, content))
    return printable(content) if isinstance(content, str) else content


def markdown(report: Report, pictures: dict[str, str]) -> str:
    """`pictures` has the relative path of each chart that was saved."""
    blocks = [f"# {_escape(report.title)}", _escape(report.description)]
    blocks.append("\n".join(f"- **{mark}**: {_escape(meaning)}" for mark, meaning in report.notices.items()))
    for section in report.sections:
        charts = [chart for chart in section.charts if chart.name in pictures]
        if section.answers or section.tables or charts:
            blocks += [f"## {_escape(section.title)}", _escape(section.setting)]
        blocks += [block for group in section.groups for block in _group(group)]
        blocks += [block for table in section.tables for block in _table(table)]
        for chart in charts:
            blocks += [f"![{_escape(chart.title)}]({quote(pictures[chart.name])})", _escape(chart.caption)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _group(group: Group) -> Iterator[str]:
    yield group.name and f"### {_escape(group.name)}"
    lines = []
    for answer in group.answers:
        marks = "".join(f" ({mark})" for mark in answer.marks)
        lines.append(f"- {answer.question}: **{_escape(answer.headline)}**{marks}. {_escape(answer.detail)}".rstrip())
        lines += [f"  - {_escape(caveat)}" for caveat in answer.caveats]
    yield "\n".join(lines)


def _table(table: Table) -> Iterator[str]:
    yield table.title and f"### {_escape(table.title)}"
    rows = table.cells[:_MOST_MARKDOWN_ROWS]
    if isinstance(table, TrialTable):
        rows = [[in_short(on_one_line(cell), _LONGEST_MARKDOWN_CELL) for cell in row] for row in rows]
    if table.headers:
        head, *lines = ("| " + " | ".join(map(_escape, row)) + " |" for row in (table.headers, *rows))
        yield "\n".join([head, "|" + "|".join("--:" if numeric else "---" for numeric in table.numeric) + "|", *lines])
    if len(rows) < len(table.cells):
        yield f"The first {len(rows):,} of {len(table.cells):,} rows; `vramsweep show` has them all."
    yield from map(_escape, (table.caption, *table.notes))
    for row, whole in zip(table.cells, table.wholes, strict=False):
        if whole:
            yield f"The error of {row[table.headers.index('trial')]}:"
            yield "\n".join(f"    {line}" for line in printable(whole).splitlines())


def _escape(text: str) -> str:
    """An underscore inside a word means nothing to Markdown, and column names are full of them."""
    text = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", on_one_line(text).strip())
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
