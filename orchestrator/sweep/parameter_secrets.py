"""Finds the secrets among a sweep's parameter values, and turns the values that contain one into HiddenValues."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..protocol.task import Task
from ..redaction import PLACEHOLDER, Redactor, drop_plain_words, list_environment_secrets, map_leaves
from ..secret_detection import (
    find_assignments,
    find_url_passwords,
    is_secret_argument,
    is_secret_variable,
    select_secret_variables,
)
from .files import ModelValue, PathValue
from .hidden_values import HiddenPath, HiddenValue
from .script_arguments import ScriptArgument
from .spec import Axis

_TEMPLATE_FIELD = re.compile(r"(?<!\{)\{(\w+)\}")
_FILE_SUFFIXES = (".json", ".yaml", ".yml", ".txt", ".pem", ".key")


class ParameterSecrets:
    def __init__(
        self, in_arguments: dict[str, str] | None = None, in_environment: dict[str, str] | None = None
    ) -> None:
        """Each mapping gives a secret's variable name, which is empty for the password of a URL in a variable."""
        self._in_arguments = in_arguments or {}
        self._variable_names = self._in_arguments | (in_environment or {})
        self.redact = Redactor(self._variable_names)
        self._indexes: dict[tuple[str, str], dict[str, int]] = {}

    def hide(self, name: str, value: Any) -> Any:
        """Return the value of the parameter `name`, with a HiddenValue for each part that contains a secret."""
        return map_leaves(value, lambda leaf: self._hide_leaf(name, leaf))

    def _hide_leaf(self, name: str, value: Any) -> Any:
        if isinstance(value, ScriptArgument) and self.redact.find_spans(value.text):
            value = value.text  # which is all that the script receives
        is_secret_number = type(value) is int and str(value) in self._in_arguments
        if not (isinstance(value, str) or is_secret_number) or isinstance(value, ModelValue):
            return value
        text = str(value)
        if not (spans := self.redact.find_spans(text)):
            return value
        # Values that differ only in their secrets remain different points.
        redacted = self.redact(text)
        indexes = self._indexes.setdefault((name, redacted), {})
        if index := indexes.setdefault(text, len(indexes)):
            redacted = redacted.replace(PLACEHOLDER, f"{PLACEHOLDER[:-1]}-{index + 1}]")
        hidden = HiddenValue(redacted)
        if isinstance(value, PathValue):
            hidden = HiddenPath(redacted)
            hidden.path, hidden.typed = value.path, self._hide_leaf(name, value.typed)
        secrets = [text[start:end] for start, end in spans]
        hidden.real_value = value
        hidden.secrets = [(self._variable_names.get(s) or _to_variable_name(f"{name}_secret"), s) for s in secrets]
        return hidden


def find_parameter_secrets(axes: Iterable[Axis], tasks: Iterable[Task], passed: Mapping[str, str]) -> ParameterSecrets:
    """Search the values of `axes`, the defaults of `tasks` and the environment. `passed` holds `pass_env`'s values."""
    params = [param for task in tasks for param in task.params.values()]
    choice_names = {param.name for param in params if param.type.kind == "choice"}
    cwd = Path.cwd()
    sources = [(axis.name, axis.values, axis.base) for axis in axes if not isinstance(axis.values, range)]
    sources += [(param.name, [param.default], cwd) for param in params]
    arguments = [
        (argument_name, text, base)
        for name, values, base in sources
        if name not in choice_names
        for value in values
        for argument_name, text in _find_arguments(name, value)
    ]
    # In `--api_key {key}`, the values of the parameter `key` are those of the option.
    options = {
        field: name
        for name, text, _ in arguments
        if is_secret_variable(name)
        for field in _TEMPLATE_FIELD.findall(text)
    }
    arguments += [(options[name], text, base) for name, text, base in arguments if name in options]
    field_names = {name for name, _, _ in sources}
    variable_names = {
        text: _to_variable_name(name)
        for name, text, base in arguments
        if is_secret_argument(name, text) and field_names.isdisjoint(_TEMPLATE_FIELD.findall(text))
        if not _is_path(text, base)
    }
    passed = drop_plain_words(passed)
    from_environment = dict.fromkeys(list_environment_secrets(passed, os.environ), "")
    from_environment |= {value: name for name, value in (passed | select_secret_variables(os.environ)).items()}
    return ParameterSecrets(variable_names, {s: name for s, name in from_environment.items() if not _is_path(s, cwd)})


def _find_arguments(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yield each scalar in `value` with its name, and the options and assignments inside strings."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _find_arguments(str(key), item)
    elif isinstance(value, list | tuple):
        for previous, item in itertools.pairwise([None, *value]):
            is_option_value = isinstance(previous, str) and previous.startswith("-") and str(item)[:2] != "--"
            yield from _find_arguments(str(previous).lstrip("-") if is_option_value else name, item)
    elif isinstance(value, str | int):
        yield name, (text := str(value))
        yield from find_assignments(text)
        yield from (("url_password", password) for password in find_url_passwords(text))


def _is_path(text: str, base: Path) -> bool:
    """The path of a credentials file is not itself a secret."""
    return text.endswith(_FILE_SUFFIXES) or ("/" in text and os.path.exists(base / os.path.expanduser(text)))


def _to_variable_name(name: str) -> str:
    return re.sub(r"\W", "_", name).upper()
