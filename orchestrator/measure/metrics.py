"""Turns what a task returned into columns."""

import dataclasses
import enum
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ..protocol.card_times import ByCard
from ..protocol.columns import clash, distinct
from ..protocol.messages import storable

_MOST_METRICS = 50_000
_DEEPEST = 4
_MOST_ITEMS = 10_000
_MOST_CHARACTERS = 100_000


class MetricError(ValueError):
    """A metric's name is taken."""


class NoValue:
    """Stands for a value that nobody knows, as a predicted loss does. It becomes a null."""

    __slots__ = ()


def to_columns(returned: Any, parameters: Mapping[str, Any], warn: Callable[[str], None]) -> dict[str, Any]:
    """Plain values by name. A value that cannot be a column is left out with a warning; a taken name is an error."""
    if returned is None:
        return {}
    if dataclasses.is_dataclass(returned) and not isinstance(returned, type):
        returned = {field.name: getattr(returned, field.name) for field in dataclasses.fields(returned)}
    elif hasattr(returned, "_asdict"):
        returned = returned._asdict()
    if not isinstance(returned, Mapping):
        warn(f"the task returned a {type(returned).__name__}, which is not kept; return a dict of metrics")
        return {}
    columns: dict[str, Any] = {}
    for name, value in _named(returned, warn):
        if len(columns) == _MOST_METRICS:
            warn(f"only the first {_MOST_METRICS:,} metrics are kept; trial.log() and trial.save() keep any number")
            break
        if problem := clash(name):
            raise MetricError(f"the metric {problem}")
        try:
            plain = _plain(value)
        except (TypeError, RuntimeError) as error:
            warn(f"the metric '{name}' is not kept: {error}; trial.save() keeps anything")
            continue
        if name not in parameters:
            columns[name] = plain
        elif plain != parameters[name]:
            raise MetricError(f"the metric '{name}' has the name of a parameter; rename it")
    return columns


class _Entry(NamedTuple):
    name: str
    value: Any
    depth: int  # how many mappings it is nested in


def _named(returned: Mapping[Any, Any], warn: Callable[[str], None]) -> list[tuple[str, Any]]:
    """Each value under a name of its own. Where two would share one, the less deeply nested keeps it."""
    entries = list(_flatten(returned))
    order = sorted(range(len(entries)), key=lambda index: entries[index].depth)
    names = dict(zip(order, distinct([entries[index].name for index in order]), strict=True))
    for index, entry in enumerate(entries):
        if names[index] != entry.name:
            warn(f"two metrics are named '{entry.name}', so one is kept as '{names[index]}'; rename it")
    return [(names[index], entry.value) for index, entry in enumerate(entries)]


def _flatten(mapping: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[_Entry]:
    for key, value in mapping.items():
        name = storable(f"{prefix}{key}")
        if isinstance(value, Mapping) and depth < _DEEPEST:
            yield from _flatten(value, f"{name}_", depth + 1)
        else:
            yield _Entry(name, value, depth)


def _plain(value: Any, nested: bool = False) -> Any:
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, NoValue) or (isinstance(value, torch.Tensor) and value.is_meta):
        return None
    if hasattr(value, "tolist") and hasattr(value, "shape"):  # tensors, arrays and NumPy's scalars
        count = torch.Size(value.shape).numel()
        if count > _MOST_ITEMS:
            raise TypeError(f"it has {count:,} elements")
        value = value.item() if count == 1 else value.tolist()
    if isinstance(value, torch.dtype | torch.device | os.PathLike):
        value = str(value)
    if value is None or isinstance(value, bool | ByCard):
        return value
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, str) and len(value) <= _MOST_CHARACTERS:
        return storable(value)
    if isinstance(value, list | tuple) and not nested and len(value) <= _MOST_ITEMS:
        return [_plain(item, nested=True) for item in value]
    raise TypeError(f"a {'nested ' if nested else ''}{type(value).__name__} like this cannot be a column")
