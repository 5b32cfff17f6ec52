"""Reads the values that were typed for one parameter: checks them, gives them its type, and finds their files."""

import os
import re
import shlex
from collections import defaultdict
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..params import Model, Source, Template
from ..protocol.columns import clash
from ..protocol.task import Param, Task, Type
from ..secret_detection import MIN_SECRET_LENGTH, has_secret_format, is_secret_variable
from . import value_lists
from .coerce import Mismatch, coerce, refuse_split_number
from .files import Models, PathValue
from .script_arguments import ScriptArgument, ScriptArgumentReader, get_source_text
from .sizes import is_usual_size
from .spec import Axis

_SMALLEST_CAP = 1024


class AxisReader:
    def __init__(self, task: Task, models: Models, notes: dict[str, None]) -> None:
        """It adds to `notes` how it read what might have meant something else."""
        self._task, self._models, self._notes = task, models, notes
        self.split_template = ""  # advice, if a comma seems to have cut a template in two
        self._argument_readers: defaultdict[str, ScriptArgumentReader] = defaultdict(ScriptArgumentReader)

    def read(self, axis: Axis, locate: bool = True) -> list[Any]:
        """An axis's values as this task takes them. Without `locate`, they are only compared, and need not exist."""
        name, dot, key = axis.name.partition(".")
        param = self._task.param(name)
        try:
            if name not in self._task.params and (problem := clash(name)):
                raise Mismatch(problem)
            if dot and param.type.kind not in ("dict", "any"):
                raise Mismatch(f"{name} is not a mapping, so it has no '{key}'")
            kind = (param.type.items or (param.type,))[0] if dot else param.type
            for value in axis.values:
                _check_variables(name, {key: value} if dot else value)
            values = self._coerce(axis, kind)
            if name == "memory_limit" and (tiny := [v for v in values if v and v < _SMALLEST_CAP]):
                raise Mismatch(f"{tiny[0]} is a number of bytes; did you mean {tiny[0]}GiB?")
            if dot:
                return values
            values = [self._locate(param, value, axis.base, locate) for value in values]
        except Mismatch as problem:
            raise InputError(f"{axis.place}: {problem}") from None
        return self._attach_texts(axis, param, values, locate) if self._task.ref.runs_script else values

    def _attach_texts(self, axis: Axis, param: Param, values: list[Any], locate: bool) -> list[Any]:
        """For a script. A filter (`locate` is false) gets each value and its text, since a column may hold either."""
        if isinstance(axis.values, range) or len(values) != len(axis.values) or not param.declared:
            return values
        texts = [get_source_text(value) for value in axis.values]
        if axis.texts:
            texts = [
                raw if isinstance(v, list | dict) else t for raw, t, v in zip(axis.texts, texts, values, strict=True)
            ]
        if param.type.kind == "int":  # vramsweep uses the value too, and converts notations such as 1k
            return [
                ScriptArgument(text, value, value) if locate and text and re.fullmatch(r"\+?0\d+", text) else value
                for text, value in zip(texts, values, strict=True)
            ]
        if param.type.kind != "any" and param.name != "repeat":
            return values
        if not locate:
            return [*values, *filter(None, texts)]
        return self._argument_readers[param.name].attach_texts(texts, values)

    def count_values(self, axis: Axis) -> int:
        """Return the number of values that `read` returns, without converting each of them."""
        name, dot, _ = axis.name.partition(".")
        kind = self._task.param(name).type
        try:
            return len(value_lists.spread(axis.values, (kind.items or (kind,))[0] if dot else kind, axis.several))
        except Mismatch:
            return len(self.read(axis))  # raises InputError, with the axis's location

    def _coerce(self, axis: Axis, kind: Type) -> list[Any]:
        if kind.kind == "any" and is_usual_size(axis.name):
            refuse_split_number(axis.values, kind)
        listed = value_lists.spread(axis.values, kind, axis.several)
        try:
            values = [coerce(value, kind) for value in listed]
        except Mismatch as problem:
            raise Mismatch(_with_spelling(str(problem), axis, kind)) from None
        notes = value_lists.how_read(axis.values, kind)
        is_template = axis.name in self._task.params and self._task.params[axis.name].has(Template)
        if is_template and axis.typed and not all(str(v).startswith("-") for v in values[1:]):
            notes.append(_comma_advice(axis))
            self.split_template = f". Note that in {axis.name} {_comma_advice(axis)}"
        self._notes |= dict.fromkeys(f"{axis.name}: {note}" for note in notes)
        return values

    def _locate(self, param: Param, value: Any, base: Path, must_exist: bool) -> Any:
        if isinstance(value, list) and param.type.kind == "list" and param.type.items[0].kind == "path":
            return [PathValue.of(item, base) for item in value]
        if not isinstance(value, str):
            return value
        if param.has(Model):
            return self._models.find(value, base) if must_exist else str(PathValue.of(value, base))
        if self._task.params.get(param.name, param).type.kind == "path" or param.has(Source):
            located = PathValue.of(value, base)
            if must_exist and param.has(Source) and not located.path.is_file():
                raise Mismatch(f"there is no file {located.path}")
            return located
        if value.startswith("~/"):
            return os.path.expanduser(value)
        return value


def _with_spelling(problem: str, axis: Axis, kind: Type) -> str:
    """The problem, and if the values are a list or a range in a foreign spelling, ours."""
    typed = axis.typed or ",".join(map(str, axis.values))
    spelling = value_lists.respelt(typed) if all(isinstance(v, str) for v in axis.values) or axis.typed else None
    if spelling is None or (".." in spelling and kind.kind == "float"):
        return problem
    if spelling == typed and (axis.typed or len(axis.values) > 1 or "," not in typed):  # the list itself is right
        return problem
    problem = problem.partition("; ")[0]
    if axis.typed:
        return f"{problem}; write {axis.name}={spelling}"
    return f"{problem}; write several values as [a, b], under grid: [{spelling.replace(',', ', ')}]"


def _comma_advice(axis: Axis) -> str:
    kept = shlex.quote(f'"{axis.typed}"')
    return f"a comma separates values, so there are {len(axis.values)}; to keep it, write {axis.name}={kept}"


def _check_variables(name: str, value: Any) -> None:
    """Check the parameter `env`. A secret belongs in `pass_env`, and the message does not repeat it."""
    variables = value if name == "env" and isinstance(value, dict) else {}
    for variable, text in variables.items():
        if not variable or "=" in variable:
            raise Mismatch(f"'{variable}' cannot name a variable")
        if variable == "CUDA_VISIBLE_DEVICES":
            raise Mismatch("each trial is given its GPU; set CUDA_VISIBLE_DEVICES for vramsweep itself")
        if (is_secret_variable(variable) and len(str(text)) >= MIN_SECRET_LENGTH) or has_secret_format(str(text)):
            raise Mismatch(
                f"{variable} looks like a secret, and env is stored; export it and use pass_env: [{variable}]"
            )
