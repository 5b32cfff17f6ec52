"""Distinguishes the files that vramsweep wrote in a results directory from the user's files."""

import os
import re
from pathlib import Path, PurePath

from ..errors import InputError
from . import layout, tables

_JSON_HEADER = b'{\n "format": '  # the first bytes that layout.write_json writes
_REQUIRED_JSON_KEYS = {layout.MANIFEST: {"name", "expect", "pass_env"}, layout.OUTDATED: {"changed", "to_rerun"}}
_PARQUET_MAGIC = b"PAR1"
_SUBDIRECTORIES = (layout.PARTS, layout.SEARCHES, layout.PROVENANCE, layout.LOGS, layout.FILES, layout.DAMAGED)
_TABLE_FILES = tuple(f"{name}.parquet" for name in layout.TABLES)
_DIGEST = "[0-9a-f]{16}"
_ROW_ID = f"{_DIGEST}-[0-9a-f]{{8}}"
_RECORD_PATH = re.compile(
    rf"{layout.LOGS}/{_ROW_ID}\.log|{layout.FILES}/{_ROW_ID}/.+|({layout.SEARCHES}|{layout.PROVENANCE})/{_DIGEST}\.json"
    rf"|{layout.PARTS}/{layout.PART_NAME.pattern}",
    re.DOTALL,
)


def is_record_path(relative_path: PurePath) -> bool:
    """Whether this is the generated name of a part, log, saved file, search or provenance record."""
    return bool(_RECORD_PATH.fullmatch(relative_path.as_posix()))


def check_directory(directory: Path) -> None:
    """Raise InputError if writing results to `directory` would replace a file that vramsweep did not write."""
    for name in _SUBDIRECTORIES:
        if os.path.lexists(directory / name) and not (directory / name).is_dir():
            raise _create_conflict_error(directory / name)
    for name in (layout.MANIFEST, layout.OUTDATED, layout.LOCK, *_TABLE_FILES):
        check_file(directory / name)


def check_file(path: Path) -> None:
    """Raise InputError unless `path`, which has one of the fixed names, is absent or was written by vramsweep."""
    if os.path.lexists(path) and not (path.is_file() and _is_owned(path)):
        raise _create_conflict_error(path)


def find_truncated_tables(directory: Path) -> list[Path]:
    """Return the tables that have lost their footer, which holds the metadata that identifies their writer."""
    return [path for name in _TABLE_FILES if (path := directory / name).is_file() and _is_truncated_table(path)]


def _is_owned(path: Path) -> bool:
    try:
        if path.name == layout.LOCK:  # locking truncates it
            return not path.is_symlink() and path.stat().st_size == 0
        if path.name in _REQUIRED_JSON_KEYS:
            return _is_owned_json(path)
        if (metadata := tables.parquet_notes(path)) is not None:
            return layout.FORMAT_KEY in metadata
        return _is_truncated_table(path) and _has_parts(path.parent)
    except OSError:
        return False


def _is_owned_json(path: Path) -> bool:
    header = _read_prefix(path, len(_JSON_HEADER))
    if header == _JSON_HEADER:
        return True
    if _JSON_HEADER.startswith(header):  # truncated within the header
        return _has_parts(path.parent)
    return _REQUIRED_JSON_KEYS[path.name] <= (layout.read_json(path) or {}).keys() and _has_parts(path.parent)


def _is_truncated_table(path: Path) -> bool:
    return tables.parquet_notes(path) is None and _PARQUET_MAGIC.startswith(_read_prefix(path, len(_PARQUET_MAGIC)))


def _has_parts(directory: Path) -> bool:
    return bool(layout.list_parts(directory / layout.PARTS))


def _read_prefix(path: Path, byte_count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(byte_count)


def _create_conflict_error(path: Path) -> InputError:
    return InputError(
        f"{path} was not written by vramsweep, and results would replace it; move it, or choose another --out"
    )
