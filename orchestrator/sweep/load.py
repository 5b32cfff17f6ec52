"""From what the user gave to a checked list of points. No trial starts until this returns."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..protocol.task import Task, TaskRef
from ..redaction import Redactor
from ..signatures.reader import read_tasks
from . import document, expand, locate
from .expand import Goal
from .expect import Gate, read_gates
from .files import Models
from .filters import Rules
from .options import Options, read_options
from .parameter_secrets import find_parameter_secrets
from .points import Point
from .spec import Axis, Case, Search, Spec, SpecReader

ReadTasks = Callable[[list[TaskRef], Mapping[str, str], Options], dict[TaskRef, Task]]


@dataclass
class Sweep:
    """A sweep that has been read, checked and expanded."""

    spec: Spec
    options: Options
    points: list[Point]
    goals: list[Goal]
    folder: Path  # the sweep file's, or the working directory
    gates: list[Gate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # for the user, on how the input was read
    named: dict[str, frozenset[str]] = field(default_factory=dict)  # by trial_id, the names that were given a value
    excluded: dict[TaskRef, Rules] = field(default_factory=dict)
    redact: Redactor = field(default_factory=Redactor)  # knows the secrets of the parameters and the environment

    @property
    def all_points(self) -> list[Point]:
        return [*self.points, *(goal.point for goal in self.goals)]

    @property
    def secrets(self) -> dict[str, str]:
        return _get_passed_variables(self.spec)


def _get_passed_variables(spec: Spec) -> dict[str, str]:
    return {name: os.environ[name] for name in spec.pass_env if name in os.environ}


def load_sweep(
    given: str | os.PathLike[str] | Mapping[str, Any],
    overrides: dict[str, Axis] | None = None,
    options: Mapping[str, Any] | None = None,
    only: dict[str, Axis] | None = None,
    search: Search | None = None,
    elsewhere: bool = False,
    read: ReadTasks = lambda refs, env, options: read_tasks(refs, env),
) -> Sweep:
    """With `elsewhere`, a model's absolute path is a cluster's, and is not looked for here."""
    spec, folder, alone = _read_spec(given)
    chosen = spec.options | read_options(options or {}, Path.cwd(), lambda name: f"--{name.replace('_', '-')}")
    chosen.setdefault("out", Path.cwd() / "results" / spec.name)
    if "address" not in chosen:
        chosen["wait"] = False  # no node will join this machine
    settled = Options(**chosen)
    leaves = expand.leaves(spec, overrides or {}, search)
    refs = {
        axis: [locate.find_task(str(name), axis.base, axis.place, alone) for name in axis.values]
        for axis in dict.fromkeys(axes["task"] for axes, _ in leaves)
    }
    # A module may read its variables as it is imported.
    env = {name[4:]: str(axis.values[0]) for name, axis in leaves[0][0].items() if name.startswith("env.")}
    env = {name: value for name, value in env.items() if name and "=" not in name and "\0" not in name + value}
    tasks = read([ref for found in refs.values() for ref in found], env, settled)
    all_axes = dict.fromkeys(axis for axes, _ in leaves for axis in axes.values())
    secrets = find_parameter_secrets(all_axes, tasks.values(), _get_passed_variables(spec))
    expander = expand.Expander(refs, tasks, Models(elsewhere), secrets)
    try:
        points, goals = expander.expand(leaves, spec.exclude, list((only or {}).values()))
    except InputError as error:
        raise InputError(secrets.redact(str(error))) from None
    notes = [*expander.notes, *dict.fromkeys(note for _, search in leaves if search for note in search.notes)]
    notes = secrets.redact(notes)
    if spec.summary:
        from ..results.query import check

        check(spec.summary, f"{spec.source}: summary")
    gates = read_gates(spec, list(tasks.values()))
    return Sweep(spec, settled, points, goals, folder, gates, notes, expander.named, expander.excluded, secrets.redact)


def _read_spec(given: str | os.PathLike[str] | Mapping[str, Any]) -> tuple[Spec, Path, bool]:
    """The spec, its folder, and whether it is a task alone."""
    here = Path.cwd()
    if isinstance(given, Mapping):
        return SpecReader("sweep", here).read(dict(given), "sweep"), here, False
    text = os.fspath(given)
    path = Path(os.path.expanduser(text))
    if os.path.isfile(path) and path.suffix != ".py" and text not in locate.named_tasks():
        folder = path.resolve().parent
        return SpecReader(text, folder).read(document.read(path), path.stem), folder, False
    if study := locate.studies().get(text):
        return SpecReader(text, study.parent).read(document.read(study), text), here, False
    if path.suffix.lower() in (".yaml", ".yml", ".json", ".toml"):
        raise InputError(f"{text}: there is no such file")
    name = re.sub(r"[^\w.-]", "-", text.rpartition(":")[2])
    return Spec(name, Case({"task": Axis("task", [text], "command line", here)}), "command line"), here, True
