"""Finds a task, a study or a preset by the name that the user gave."""

import dataclasses
import importlib
import os
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from ..code_version import tasks_folder
from ..errors import InputError, suggest
from ..protocol.task import TaskRef

ENTRY_POINTS = "vramsweep.tasks"


def studies() -> dict[str, Path]:
    files = (tasks_folder() / "studies").glob("*/*.yaml")
    return {path.stem: path for path in sorted(files, key=lambda path: path.name)}


def presets() -> dict[str, Path]:
    return {path.parent.name: path.parent for path in sorted((tasks_folder() / "presets").glob("*/config.json"))}


def named_tasks() -> dict[str, TaskRef]:
    """The built-in tasks, then those that installed packages add."""
    tasks = {}
    for name, task in importlib.import_module("orchestrator.tasks").TASKS.items():
        module, function = f"orchestrator.tasks.{task.module}", name.replace("-", "_")
        tasks[name] = TaskRef(name, module, function, steady=task.steady, runs_script=task.runs_script)
    for entry in entry_points(group=ENTRY_POINTS):
        tasks.setdefault(entry.name, TaskRef(entry.name, entry.module, entry.attr or entry.name))
    return tasks


def find_task(text: str, base: Path, place: str, alone: bool = False) -> TaskRef:
    """`alone` is a task given instead of a sweep file: its name then does not depend on the working directory."""
    where, colon, function = text.rpartition(":")
    if not colon:
        known = named_tasks()
        if text in known:
            return known[text]
        if text.endswith(".py"):
            fix = f"name its function, as {text}:FUNCTION, or run it unchanged with the task script and script={text}"
        else:
            fix = suggest(text, [*known, *(studies() if alone else ())])
        raise InputError(f"{place}: '{text}' is not a {'sweep file, a study or a ' if alone else ''}task; {fix}")
    if not function.isidentifier():
        raise InputError(f"{place}: '{text}' is not file.py:function or module:function")
    if not where.endswith(".py"):
        for ref in named_tasks().values():
            if ref.built_in and (ref.module, ref.function) == (where, function):
                return dataclasses.replace(ref, name=text)  # with its traits
        top = where.partition(".")[0]
        local = (base / f"{top}.py").is_file() or (base / top).is_dir()
        return TaskRef(text, where, function, str(base) if local else None)
    typed = Path(os.path.expanduser(where))
    file = (base / typed).resolve()
    if not file.is_file():
        beside = [path.name for path in file.parent.glob("*.py")]
        raise InputError(f"{place}: there is no file {file}" + (f"; {suggest(file.name, beside)}" if beside else ""))
    root, module = file.parent, file.stem
    while (root / "__init__.py").is_file() and root.name.isidentifier():  # so that its relative imports work
        root, module = root.parent, f"{root.name}.{module}"
    shown = file.name if alone or typed.is_absolute() else typed.as_posix()
    return TaskRef(f"{shown}:{function}", module, function, str(root), str(file))


def counterpart(ref: TaskRef, params: dict[str, Any]) -> tuple[str, str] | None:
    """How to get a built-in task's setting in one's own code, if the task says: a lead, and the code."""
    task = importlib.import_module("orchestrator.tasks").TASKS.get(ref.name) if ref.built_in else None
    if task is None or task.counterpart is None:
        return None
    lead, code = importlib.import_module(f"orchestrator.tasks.{task.counterpart}").describe(params)
    return lead, code
