"""Writes the report of one or more results folders."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError
from ..present.report import writing
from ..present.report.compose import compose
from ..results.layout import write_atomically
from .reading import read_folders


def write_report(folders: Sequence[Path], file: Path | None, charts: str | None) -> list[Path]:
    """`charts` is png or svg, to save each chart too. Returns the files that were written, the report itself last."""
    first = folders[0].expanduser()
    file = file.expanduser() if file else (first.parent if first.is_file() else first) / "report.html"
    if file.suffix.lower() not in (".html", ".htm", ".md"):
        raise InputError(f"{file} must end in .html or .md; the option charts saves the charts as pictures")
    read = {path.expanduser().resolve(): read_folders([path]) for path in folders}
    # The report is sent to others, so it holds no more of a path than tells the folders apart.
    names = [path.name for path in read]
    if len(set(names)) < len(names):
        names = [os.path.relpath(path, os.path.commonpath(list(read))) for path in read]
    report = compose(dict(zip(names, read.values(), strict=True)))

    pictures = {chart.name: f"{file.stem}-charts/{chart.name}.{charts}" for chart in report.charts if charts}
    outputs = {file.parent / pictures[chart.name]: writing.picture(chart, charts) for chart in report.charts if charts}
    text = writing.markdown(report, pictures) if file.suffix.lower() == ".md" else writing.html(report)
    outputs[file] = text.encode(errors="replace")
    for path, data in outputs.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, data, durable=False)
        except OSError as error:
            raise InputError(f"{path}: cannot be written: {error.strerror}; choose another file") from None
    return list(outputs)
