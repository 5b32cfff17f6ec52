"""Replaces secrets in text that is stored or printed, including their escaped forms."""

import html
import json
import os
import re
import urllib.parse
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from .secret_detection import MIN_SECRET_LENGTH, SECRET_FORMATS, find_url_passwords, select_secret_variables

PLACEHOLDER = "[hidden]"
_WORD = re.compile(r"[a-z_]+")
_TEXT_FORMATS, _BYTES_FORMATS = re.compile(SECRET_FORMATS), re.compile(SECRET_FORMATS.encode())
_ESCAPE_DEPTH = 3  # as for a JSON string in a dict, in the repr of an exception
_ESCAPES: tuple[Callable[[str], str], ...] = (
    # repr escapes a single quote or not, depending on the text around the secret.
    lambda text: repr(text + '"')[1:-2],
    lambda text: "".join(repr(character)[1:-1] for character in text),
    lambda text: ascii(text + '"')[1:-2],
    lambda text: "".join(ascii(character)[1:-1] for character in text),
    lambda text: repr(os.fsencode(text))[2:-1],
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
)
_CONVERSIONS: tuple[Callable[[str], str], ...] = (
    str.strip,
    html.escape,
    urllib.parse.unquote,
    lambda text: urllib.parse.quote(os.fsencode(text)),
    lambda text: urllib.parse.quote(os.fsencode(text), safe=""),
    lambda text: urllib.parse.quote_plus(os.fsencode(text)),
    lambda text: text.replace("'", "'\"'\"'"),  # shlex.quote
    lambda text: text.replace("'", "''"),  # YAML and SQL
    lambda text: text.replace('"', '""'),  # CSV
    lambda text: re.sub(r"""\\(.)|["']""", r"\1", text),  # shlex.split, outside quotes
    lambda text: re.sub(r"""\\(["\\])""", r"\1", text),  # shlex.split, inside double quotes
    lambda text: text.replace("{{", "{").replace("}}", "}"),  # str.format
)


class Redactor:
    """Replaces the given secrets, and any text in a well-known secret format."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._texts = {form for secret in secrets for form in _list_forms(secret)}
        self._bytes = {os.fsencode(form) for form in self._texts}

    def __call__(self, value: Any) -> Any:
        """Return `value` with each string and bytes object in it redacted."""
        return map_leaves(value, self._redact)

    def find_spans(self, data: str | bytes) -> list[tuple[int, int]]:
        """Return the start and end of each secret in `data`, in order, with overlapping secrets merged."""
        formats: re.Pattern[Any] = _TEXT_FORMATS if isinstance(data, str) else _BYTES_FORMATS
        forms: set[Any] = self._texts if isinstance(data, str) else self._bytes
        spans = [match.span() for match in formats.finditer(data)]
        for form in forms:
            end = 0
            while (start := data.find(form, end)) >= 0:
                spans.append((start, end := start + len(form)))
        merged: list[tuple[int, int]] = []
        for start, end in sorted(spans):
            if merged and start < merged[-1][1]:
                merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
            else:
                merged.append((start, end))
        return merged

    def _redact(self, data: Any) -> Any:
        if not isinstance(data, str | bytes) or not (spans := self.find_spans(data)):
            return data
        is_binary = isinstance(data, bytes) and b"\0" in data  # its offsets must not change
        placeholder = PLACEHOLDER if isinstance(data, str) else PLACEHOLDER.encode()
        pieces: list[Any] = []
        position = 0
        for start, end in spans:
            pieces += (data[position:start], b"*" * (end - start) if is_binary else placeholder)
            position = end
        pieces.append(data[position:])
        return data[:0].join(pieces)


def list_environment_secrets(passed: Mapping[str, str], environment: Mapping[str, str]) -> list[str]:
    """Return the values of `passed`, of the variables that are named like secrets, and the passwords in URLs."""
    passwords = [password for value in environment.values() for password in find_url_passwords(value)]
    return [*passed.values(), *select_secret_variables(environment).values(), *passwords]


def drop_plain_words(passed: Mapping[str, str]) -> dict[str, str]:
    """For redacting identifiers: passing WANDB_MODE=offline must not rename the metric `offline_loss`."""
    return {name: value for name, value in passed.items() if not _WORD.fullmatch(value)}


def insert_references(value: Any, secrets: Mapping[str, str]) -> Any:
    """Return `value` with each value of `secrets` replaced by `${NAME}`, which `resolve_references` reverses."""
    longest_first = sorted(secrets.items(), key=lambda item: -len(item[1]))

    def replace(leaf: Any) -> Any:
        for name, secret in longest_first:
            if len(secret) >= MIN_SECRET_LENGTH and (secret in leaf if isinstance(leaf, str) else secret == str(leaf)):
                leaf = str(leaf).replace(secret, f"${{{name}}}")
        return leaf

    return map_leaves(value, replace)


def resolve_references(value: Any, secrets: Mapping[str, str]) -> Any:
    def replace(leaf: Any) -> Any:
        return re.sub(r"\$\{([^{}]+)\}", lambda m: secrets.get(m[1], m[0]), leaf) if isinstance(leaf, str) else leaf

    return map_leaves(value, replace)


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to each value inside nested lists and dicts."""
    if isinstance(value, list):
        return [map_leaves(item, function) for item in value]
    if isinstance(value, dict):
        return {key: map_leaves(item, function) for key, item in value.items()}
    return function(value)


@lru_cache(maxsize=1024)
def _list_forms(secret: str) -> frozenset[str]:
    """Return the texts that `secret` can become in a log or a file. Each line of a multi-line secret is one."""
    if len(secret) < MIN_SECRET_LENGTH:
        return frozenset()
    forms = {secret, *map(str.strip, secret.splitlines()), *(convert(secret) for convert in _CONVERSIONS)}
    forms = {form for form in forms if len(form) >= MIN_SECRET_LENGTH}
    for _ in range(_ESCAPE_DEPTH):
        forms |= {escape(form) for form in forms for escape in _ESCAPES}
    return frozenset(forms)
