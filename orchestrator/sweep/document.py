"""Reads YAML or JSON into plain containers whose scalars are still text.

What a scalar means is decided later, by the type of the parameter that receives it: `no` is false for a flag and a
word for a name, and `1.10` stays "1.10" for a version. So libyaml only supplies the structure.
"""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError

MOST_BYTES = 10_000_000
_MOST_NODES = 2_500_000
_DEEPEST = 50
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

_INT = re.compile(r"[-+]?(0|[1-9][0-9]*(_[0-9]+)*)")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_HINTS = {
    r"\t": "indent with spaces, not tabs",
    r"\xa0": "it has a no-break space, as text copied from a page may; type a plain one",
    r"```": "remove the Markdown fence",
    r": +[^'\"\s{\[].*(: |\{)": "put the value in quotes",
}
_TOML_START = re.compile(r"(?:\s*+#.*+)*+\s*+(?:[\w.\"-]+[ \t]*=|\[\[?[\w.-]+\]\]?[ \t]*(?:#.*)?\r?\n)")
_JSON_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*+"|#.*|(?<![^\s,"{}\[\]\d])(?P<comment>/[/*])')
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}


class Text(str):
    """A scalar as it was typed."""

    __slots__ = ("line", "quoted")
    line: int
    quoted: bool

    def __new__(cls, text: str, line: int = 0, quoted: bool = False) -> "Text":
        self = super().__new__(cls, text)
        self.line, self.quoted = line, quoted
        return self


def natural(value: Any) -> Any:
    """A value with no declared type, read as YAML 1.2 would; but 007 stays text."""
    if isinstance(value, Text):
        if not value.quoted and len(value) < 100:
            if value.lower() in _WORDS:
                return _WORDS[value.lower()]
            if _INT.fullmatch(value):
                return int(value)
            if _FLOAT.fullmatch(value):
                return float(value)
        return str(value)
    if isinstance(value, list | tuple | range):
        return [natural(item) for item in value]
    if isinstance(value, dict):
        return {str(key): natural(item) for key, item in value.items()}
    return value


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, Text) and natural(value) is None)


def read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise InputError(f"{path}: larger than the limit of {MOST_BYTES // 10**6} MB; split the sweep")
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None
    if _TOML_START.match(text):
        raise InputError(
            f"{path}: this is TOML, and a sweep file is YAML or JSON; write 'task: prefill', not 'task = \"prefill\"'"
        )
    if path.suffix.lower() in (".json", ".jsonc", ".json5"):
        _check_no_comments(text, path)
        text = _as_yaml(text)
    return parse(text, str(path))


def _check_no_comments(text: str, path: Path) -> None:
    """The YAML parser would read a JavaScript comment as part of the next key."""
    for match in _JSON_STRING_OR_COMMENT.finditer(text):
        if match["comment"]:
            line_number = text.count("\n", 0, match.start()) + 1
            raise InputError(
                f"{path}:{line_number}: JSON has no comments; remove the {match['comment']} comment, "
                "or use YAML, where a comment starts with #"
            )


def _as_yaml(text: str) -> str:
    """JSON is YAML, except for its tabs and its escaped surrogate pairs."""
    pair = r"(?<!\\)\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w"
    return re.sub(pair, lambda match: json.loads(f'"{match[0]}"'), text.replace("\t", " "))


def parse(text: str, source: str) -> Any:
    builder = _Builder(source)
    try:
        for event in yaml.parse(text, Loader=_LOADER):
            builder.take(event)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        near = "\n".join(text.splitlines()[max(line - 2, 0) : line])  # a fault may show only on the next line
        hint = next((f"; {fix}" for sign, fix in _HINTS.items() if re.search(sign, near)), "")
        raise InputError(f"{source}:{line}: not valid YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise InputError(f"{source}: not valid YAML: {str(error).splitlines()[0]}") from None
    return builder.root


class _Builder:
    """Builds the containers from the parser's events, counting each alias at the size it expands to."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._open: list[tuple[list[Any], Any, int, int]] = []  # items, start event, and the counts before it
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._size = self._nodes = 0
        self.root: Any = None

    def take(self, event: Any) -> None:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.ScalarEvent):
            self._check_tag(event, line)
            text = Text(event.value, line, quoted=bool(event.style) or str(event.tag).endswith(":str"))
            self._count(len(text) + 1, 1, line)
            self._add(text, event.anchor, len(text) + 1, 1)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise InputError(f"{self._source}:{line}: *{event.anchor} has no finished &{event.anchor} above it")
            value, size, nodes = self._anchors[event.anchor]
            self._count(size, nodes, line)
            self._add(value, None, 0, 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            self._check_tag(event, line)
            if len(self._open) >= _DEEPEST:
                raise InputError(f"{self._source}:{line}: nested deeper than the limit of {_DEEPEST}")
            self._open.append(([], event, self._size, self._nodes))
            self._count(1, 1, line)
        elif isinstance(event, yaml.CollectionEndEvent):
            items, start, size, nodes = self._open.pop()
            value = self._mapping(items, line) if isinstance(event, yaml.MappingEndEvent) else items
            self._add(value, start.anchor, self._size - size, self._nodes - nodes)

    def _check_tag(self, event: Any, line: int) -> None:
        if event.tag and not re.fullmatch(r"tag:yaml.org,2002:(str|int|float|bool|null|seq|map)", event.tag):
            raise InputError(f"{self._source}:{line}: the tag {event.tag} means nothing here; remove it")

    def _count(self, size: int, nodes: int, line: int) -> None:
        self._size, self._nodes = self._size + size, self._nodes + nodes
        if self._size > MOST_BYTES or self._nodes > _MOST_NODES:
            raise InputError(
                f"{self._source}:{line}: beyond the limit of {MOST_BYTES // 10**6} MB or {_MOST_NODES:,} values, "
                "with aliases counted as expanded; split the sweep"
            )

    def _add(self, value: Any, anchor: str | None, size: int, nodes: int) -> None:
        if anchor:
            self._anchors[anchor] = (value, size, nodes)
        if self._open:
            self._open[-1][0].append(value)
        elif is_null(self.root):
            self.root = value
        elif not is_null(value):
            raise InputError(f"{self._source}: holds several YAML documents; keep one sweep in a file")

    def _mapping(self, items: list[Any], end: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in zip(items[::2], items[1::2], strict=True):
            if not isinstance(key, Text):
                raise InputError(f"{self._source}:{end}: a key must be a name; put a value that holds {{ }} in quotes")
            if key in own:
                raise InputError(f"{self._source}:{key.line}: '{key}' is given twice; keep one")
            if key != "<<":
                own[key] = value
                continue
            for part in value if isinstance(value, list) else [value]:
                if not isinstance(part, dict):
                    raise InputError(f"{self._source}:{key.line}: << merges mappings only")
                merged = part | merged
        return merged | own
