"""What a row rests on: the user's files that its trial read, and what it takes to find them again in a later run."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from ..protocol.reads import Mark, Read
from ..redaction import insert_references, resolve_references
from ..sweep.files import ModelValue, PathValue
from ..sweep.points import Point

Places = dict[str, str]
"""The paths from which a trial may have reached a file. Each key is one of those below, or a path as it was typed."""

RESULTS, CWD, ROOT, PROGRAM = "<results>", "<cwd>", "<root>", "<program>"
"""The results folder, the working directory, the folder that the task imports from, and its file or its script."""


class Program(NamedTuple):
    """What a point runs, by the names that were typed. In another folder, the same names mean other code."""

    task: str
    script: str | None


@dataclass(frozen=True, kw_only=True)
class Provenance:
    program: Program
    places: Places
    files: list[Read]
    outputs: list[str] = field(default_factory=list)
    modules: dict[str, str | None] = field(default_factory=dict)  # where an import of each top-level name led
    search_path: list[str] = field(default_factory=list)
    python_path: str | None = None  # if the parameter `env` set one
    host: str | None = None  # the driver's

    def to_json(self, secrets: Mapping[str, str]) -> str:
        """Where a path holds the value of one of the `secrets`, the variable's name is stored instead."""
        return json.dumps(
            vars(self._with_paths(insert_references, secrets)) | {"secrets": list(secrets)}, separators=(",", ":")
        )

    @classmethod
    def from_json(cls, text: str) -> Self:
        stored = json.loads(text)
        secrets = {name: os.environ[name] for name in stored.pop("secrets") if name in os.environ}
        stored["files"] = [Read(path, Mark(*mark), *rest) for path, mark, *rest in stored["files"]]
        return cls(**stored | {"program": Program(*stored["program"])})._with_paths(resolve_references, secrets)

    def _with_paths(self, change: Callable[[Any, Mapping[str, str]], Any], secrets: Mapping[str, str]) -> Self:
        files = [read._replace(path=change(read.path, secrets)) for read in self.files] if secrets else self.files
        path_fields = ("outputs", "places", "modules", "search_path", "python_path")
        return dataclasses.replace(self, files=files, **{n: change(getattr(self, n), secrets) for n in path_fields})

    @classmethod
    def of_early_row(cls, code: str | None, launch_text: str, params_text: str) -> Self:
        """The first release stored only the digests of the modules that a trial imported, in `@code`."""
        launch = json.loads(launch_text)
        task = launch["task"]
        scripts = {name: asset["name"] for name, asset in launch["assets"].items() if asset["kind"] == "source"}
        script = None if task["root"] else next(iter(scripts), None)
        places = {CWD: launch["cwd"]} | _code_places(task["root"], task["file"], script and scripts[script])
        digests: dict[str, str] = json.loads(code or "{}")
        files = [Read(os.path.join(places.get(ROOT, ""), path), Mark("whole", d)) for path, d in digests.items()]
        return cls(
            program=Program(task["name"], script and json.loads(params_text)[script]), places=places, files=files
        )


def program_of(point: Point) -> Program:
    script = _script_of(point)
    return Program(point.task.ref.name, script and str(script))


def places_of(point: Point, results: Path) -> Places:
    ref, script = point.task.ref, _script_of(point)
    places = {RESULTS: os.path.abspath(results), CWD: os.getcwd()}
    return places | _code_places(ref.root, ref.file, script and str(script.path)) | typed_paths(point)


def typed_paths(point: Point) -> Places:
    """Where each path and each model's folder among the point's parameters is."""
    found = {}
    for value in _flat((*point.maker.located_defaults.values(), *point.given.values(), *point.derived.values())):
        if isinstance(value, PathValue):
            found[str(value)] = str(value.path)
        elif isinstance(value, ModelValue) and value.checkpoint.is_local:
            found[str(value)] = str(value.checkpoint.folder)
    return found


def _flat(values: Iterable[Any]) -> Iterable[Any]:
    return (item for value in values for item in (value if isinstance(value, list) else [value]))


def _script_of(point: Point) -> PathValue | None:
    """Only for a task that is not itself in a folder of the user's."""
    if point.task.ref.root:
        return None
    return next(filter(None, (point.value(name) for name in point.task.sources)), None)


def _code_places(root: str | None, file: str | None, script: str | None) -> Places:
    if script:
        return {ROOT: os.path.dirname(script), PROGRAM: script}
    return {key: path for key, path in ((ROOT, root), (PROGRAM, file)) if path}
