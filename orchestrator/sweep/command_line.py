"""A point as the command that runs it."""

import json
import os
import re
import shlex
from typing import Any

from ..units import GIB, MIB
from .document import Text, natural
from .files import ModelValue, PathValue
from .hidden_values import HiddenValue
from .points import Point


def command_for(point: Point) -> str:
    """To be typed in the working directory."""
    ref = point.task.ref
    task = f"{os.path.relpath(ref.file)}:{ref.function}" if ref.file else ref.name
    paths = {name: value for name, value in point.derived.items() if isinstance(value, PathValue)}
    texts = {name: spelt(name, value) for name, value in (paths | point.given).items()}
    texts |= {name: each.text or '""' for name, each in (point.script_arguments or {}).items()}
    words = (f"{name}={text}" for name, text in texts.items())
    return shlex.join(["vramsweep", "run", task, *words])


def spelt(name: str, value: Any) -> str:
    """What follows `name=`, so that it is read as this one value."""
    if isinstance(value, PathValue) and not isinstance(value, HiddenValue):
        value = _typed_path(value, value.path)
    elif isinstance(value, ModelValue) and value.checkpoint.is_local:
        value = _typed_path(value, value.checkpoint.folder)
    if isinstance(value, str):
        if re.fullmatch(r"[\w./:@+-][^,'\"]*", value) and natural(Text(value)) == value:
            return value
        return f"'{value}'" if '"' in value else f'"{value}"'
    if name == "memory_limit" and value and value % MIB == 0:
        return f"{value // GIB}GiB" if value % GIB == 0 else f"{value // MIB}MiB"
    return json.dumps(value, ensure_ascii=False)


def _typed_path(typed: str, path: os.PathLike[str]) -> str:
    """As it was typed, unless that was relative to a sweep file elsewhere."""
    is_same = os.path.realpath(os.path.expanduser(typed)) == os.path.realpath(path)
    return str(typed) if is_same else os.path.relpath(path)
