"""Makes the provenance of a new row, from what its trial read and what the driver knows."""

import socket
from collections.abc import Iterator
from pathlib import Path

from ..isolation.preload import LIBRARIES
from ..protocol.reads import Read, Reads
from ..reads import marks
from ..sweep.files import ModelValue
from ..sweep.hidden_values import reveal_secrets
from ..sweep.points import Point
from .files_now import FilesNow, is_within, search_path
from .provenance import CWD, PROGRAM, RESULTS, Places, Provenance, program_of


def known_ahead(point: Point, places: Places, now: FilesNow) -> list[Read]:
    """The point's own file or script, and its models' files. Call it before the trial, so that `now` has them."""
    paths = [places.get(PROGRAM)]
    for value in point.arguments.values():
        if isinstance(value, ModelValue) and value.checkpoint.is_local:
            paths += now.model_files(value.checkpoint.folder)
    reads = (Read(path, now.mark(path)) for path in paths if path)
    return [read for read in reads if read.mark != marks.ABSENT]


def record(point: Point, places: Places, reads: Reads, now: FilesNow) -> Provenance:
    seen = list(_also_on_the_driver(reads.files, now)) if reads.remote else reads.files
    if not is_within(places[CWD], places[RESULTS]):  # a task that walks its project comes by the results too
        seen = [read for read in seen if read.opened or not is_within(read.path, places[RESULTS])]
    files = list({read.path: read for read in (*known_ahead(point, places, now), *seen)}.values())
    python_path = (reveal_secrets(point.value("env")) or {}).get("PYTHONPATH")
    search = search_path(places, python_path)
    names = {"torch", *LIBRARIES, *reads.imported}
    names.update(name for read in files if read.is_code for name in _import_names(read.path, search, now))
    return Provenance(
        program=program_of(point),
        places=places,
        files=files,
        outputs=reads.outputs,
        modules={name: now.find_module(name, search) for name in sorted(names) if name.isidentifier()},
        search_path=list(search),
        python_path=python_path,
        host=socket.gethostname(),
    )


def _also_on_the_driver(files: list[Read], now: FilesNow) -> Iterator[Read]:
    """Of what another machine read, the code, and the files that this one has too. No run can check the rest."""
    for read in files:
        here = now.mark(read.path, read.mark.kind)
        if (here.kind, here.content) == (read.mark.kind, read.mark.content):
            yield read._replace(mark=here)
        elif read.is_code and here != marks.ABSENT:
            yield read


def _import_names(path: str, search: tuple[str, ...], now: FilesNow) -> Iterator[str]:
    """The top-level names by which a file may have been imported."""
    yield now.package_of(path)
    for folder in search:  # a package need not have an __init__.py
        if is_within(path, folder) and path != folder:
            yield Path(path).relative_to(folder).parts[0].removesuffix(".py")
