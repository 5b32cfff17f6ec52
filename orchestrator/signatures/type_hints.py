"""Between a function's annotations and plain data, both ways."""

import collections.abc
import dataclasses
import enum
import inspect
import os
import sys
import types
import typing
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from orchestrator.tasks.signatures import get_signature

from .. import params as markers
from ..errors import InputError
from ..protocol.columns import clash
from ..protocol.task import COMMON, Param, Task, TaskRef, Type

_SIMPLE = {int: "int", float: "float", bool: "bool", str: "str"}
_LISTS = (list, tuple, set, frozenset, collections.abc.Sequence, collections.abc.Iterable)
_DICTS = (dict, collections.abc.Mapping)
_DTYPES = ("bfloat16", "float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool")
_ANY = Type("any", nullable=True)


def describe(ref: TaskRef, function: Callable[..., Any]) -> Task:
    parameters = list(get_signature(function).parameters.values())
    first = parameters[0] if parameters else None
    hints = _hints(function)
    if first is None or first.kind > first.VAR_POSITIONAL or hints.get(first.name) in _SIMPLE:
        raise InputError(f"{ref.name}: a task's first parameter is the trial: def {ref.function}(trial, ...)")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise InputError(f"{ref.name}: a task is a plain function, with no async and no yield")
    task = Task(ref, doc=inspect.getdoc(function) or "")
    for parameter in parameters[1:]:
        if parameter.kind == parameter.VAR_KEYWORD:
            task.takes_any = True
        elif parameter.kind == parameter.POSITIONAL_ONLY:
            raise InputError(f"{ref.name}: the parameter '{parameter.name}' cannot be given by name; remove the /")
        elif parameter.kind != parameter.VAR_POSITIONAL:
            if problem := clash(parameter.name):
                raise InputError(f"{ref.name}: the parameter {problem}")
            task.params[parameter.name] = _param(parameter, hints.get(parameter.name, Any))
    task.params |= {name: param for name, param in COMMON.items() if name not in task.params}
    return task


def _hints(function: Callable[..., Any]) -> dict[str, Any]:
    """Each annotation that can be resolved: one imported only for a type checker must not cost the rest."""
    function = inspect.unwrap(getattr(function, "func", function))
    hints: dict[str, Any] = {}
    for name, parameter in get_signature(function).parameters.items():
        if parameter.annotation is parameter.empty:
            continue
        try:
            holder = types.SimpleNamespace(__annotations__={name: parameter.annotation})
            hints |= typing.get_type_hints(holder, getattr(function, "__globals__", {}), include_extras=True)
        except (NameError, AttributeError, TypeError):
            continue
    return hints


def _resolve_alias(annotation: Any) -> Any:
    """The value of a `type` statement's alias, which is evaluated lazily. Any, if it uses an undefined name."""
    try:
        return getattr(annotation, "__value__", annotation)
    except NameError:
        return Any


def _param(parameter: inspect.Parameter, annotation: Any) -> Param:
    required = parameter.default is parameter.empty
    default = None if required else _as_data(parameter.default)
    if parameter.name in COMMON:
        common = COMMON[parameter.name]
        return Param(parameter.name, common.type, common.default if default is None else default)
    if annotation is Any and isinstance(parameter.default, bool | float | str | PurePath | enum.Enum):
        annotation = type(parameter.default)
    elif annotation is Any and type(parameter.default) is int:
        annotation = int | float
    elif annotation is Any and _is_dtype(type(parameter.default)):
        annotation = type(parameter.default)
    found: list[Any] = []
    kind = _type(annotation, found)
    if default is None and not required:
        kind = dataclasses.replace(kind, nullable=True)
    if kind.kind == "float" and isinstance(default, int):
        default = float(default)
    return Param(parameter.name, kind, default, required, tuple(found))


def _is_dtype(annotation: Any) -> bool:
    return "torch" in sys.modules and annotation is sys.modules["torch"].dtype


def _as_data(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value.value, str | int | float) else value.name
    if value is None or type(value) in _SIMPLE:
        return value
    if isinstance(value, list | tuple):
        return [_as_data(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_as_data, value), key=str)
    if isinstance(value, dict):
        return {str(key): _as_data(item) for key, item in value.items()}
    if isinstance(value, os.PathLike) or _is_dtype(type(value)):
        return str(value).removeprefix("torch.")
    return getattr(value, "__name__", type(value).__name__)  # a repr may hold an address, which changes


def _type(annotation: Any, found: list[Any]) -> Type:
    annotation = _resolve_alias(annotation)
    origin, args = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        kind = _type(args[0], found)
        notes = [inner for note in args[1:] for inner in getattr(note, "metadata", [note])]  # pydantic's Field
        found += [note for note in notes if type(note).__module__ == markers.__name__]
        bounds = [
            (n, v) for note in notes for n in ("ge", "gt", "le", "lt") if (v := getattr(note, n, None)) is not None
        ]
        return dataclasses.replace(kind, bounds=(*kind.bounds, *bounds))
    if origin in (Union, types.UnionType):
        members = [_type(arg, found) for arg in args if arg is not type(None)]
        if {member.kind for member in members} == {"str", "path"}:
            members = [Type("path")]
        kind = members[0] if len(members) == 1 else Type("union", items=tuple(members))
        return dataclasses.replace(kind, nullable=kind.nullable or type(None) in args)
    if origin is Literal:
        return Type("choice", None in args, tuple(_as_data(arg) for arg in args if arg is not None))
    if origin in _LISTS:
        same = len({arg for arg in args if arg is not ...}) == 1
        return Type("list", items=(_type(args[0], []) if same else _ANY,))
    if origin in _DICTS:
        return Type("dict", items=(_type(args[1], []) if args else _ANY,))
    if _is_dtype(origin):
        return Type("choice", choices=_DTYPES)
    if isinstance(origin, type) and issubclass(origin, enum.Enum):
        return Type("choice", choices=tuple(map(_as_data, origin)))
    if isinstance(origin, type) and issubclass(origin, PurePath):
        return Type("path")
    if getattr(origin, "__name__", "") == "ByteSize":
        return Type("bytes")
    return Type(_SIMPLE[origin]) if origin in _SIMPLE else _ANY


def bind(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, taking plain data: a Path, an Enum, a tuple or a dtype is made from it."""
    hints = _hints(function)
    for name, parameter in get_signature(function).parameters.items():
        if name not in hints and parameter.default is not parameter.empty:
            hints[name] = type(parameter.default)
    return lambda trial, /, **arguments: function(trial, **{n: _object(hints.get(n), v) for n, v in arguments.items()})


def _object(annotation: Any, value: Any) -> Any:
    annotation = _resolve_alias(annotation)
    origin, args = get_origin(annotation) or annotation, get_args(annotation)
    if value is None:
        return None
    if origin is Annotated:
        return _object(args[0], value)
    if origin in (Union, types.UnionType):
        members = [arg for arg in args if arg is not type(None)]
        return _object(members[0], value) if len(members) == 1 else value
    if origin in (list, tuple, set, frozenset) and isinstance(value, list):
        inner = args[0] if len({arg for arg in args if arg is not ...}) == 1 else Any
        return origin(_object(inner, item) for item in value)
    if _is_dtype(origin):
        return getattr(sys.modules["torch"], value)
    if isinstance(origin, type) and issubclass(origin, enum.Enum):
        return next(member for member in origin if _as_data(member) == value)
    return Path(value) if isinstance(origin, type) and issubclass(origin, PurePath) else value
