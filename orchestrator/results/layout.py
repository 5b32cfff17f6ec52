"""The files of a results folder, their format version, and how any of them is written."""

import contextlib
import json
import os
import re
import uuid
from pathlib import Path
from typing import Any

from ..errors import InputError

FORMAT = 1
FORMAT_KEY = "vramsweep.format"
MANIFEST, OUTDATED = "sweep.json", "outdated.json"
PROBES, DECLARED, PLANS = LASTING = ("probes", "declared", "plans")
"""The mappings in the manifest that each run adds to. All else in it is the last run's."""
PROVENANCE = "provenance"
PARTS, SEARCHES, LOGS, FILES, DAMAGED = "parts", "searches", "logs", "files", "damaged"
TABLES = ("trials", "stages", "series", "ranks", "allocations", "fits", "history")
NESTED = ("stages", "series", "ranks", "allocations")
"""The tables that hold several rows for one trial."""
LOCK = ".lock"
PART_NAME = re.compile(r"(\w+-[0-9a-f]{8}|pack-\d+)\.[0-9a-f]{8}\.arrow")
"""A row id or a pack's sequence number, and then the checksum."""
_TEMPORARY_NAME = re.compile(r"\.vramsweep-[0-9a-f]{32}\.tmp")


def list_parts(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("*.arrow") if PART_NAME.fullmatch(path.name))


def delete_temporary_files(directory: Path) -> None:
    """Delete the files that an interrupted `write_atomically` left in `directory`."""
    for path in directory.glob(".vramsweep-*"):
        if _TEMPORARY_NAME.fullmatch(path.name):
            path.unlink(missing_ok=True)


def check_format(version: Any, path: Path) -> None:
    if str(version).isdigit() and int(version) > FORMAT:
        raise InputError(
            f"{path} is in results format {version}, and this vramsweep reads up to format {FORMAT}; upgrade vramsweep"
        )


def write_atomically(path: Path, data: bytes, durable: bool = True) -> None:
    """The file is whole or as it was before, whenever the process dies; if `durable`, whenever the machine does."""
    temporary = path.with_name(f".vramsweep-{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
    if durable:
        with contextlib.suppress(OSError):  # not every file system can sync a folder
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"format": FORMAT} | content, indent=1).encode() + b"\n")


def with_lasting(manifest: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    """The manifest, with the entries of an earlier one that outlast a run."""
    return manifest | {key: earlier[key] | manifest.get(key, {}) for key in LASTING if key in earlier}


def read_json(path: Path) -> dict[str, Any] | None:
    """None if it is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    if not isinstance(content, dict):
        return None
    check_format(content.pop("format", None), path)
    return content
