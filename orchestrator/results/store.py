"""The one writer of a results folder."""

import contextlib
import dataclasses
import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import polars as pl
from filelock import FileLock, Timeout

from .. import digests
from ..errors import InputError, RunError
from ..protocol.answers import SearchAnswer
from . import layout, ownership, parts, standing, stored_tables, tables
from .outdated import OutdatedList
from .tables import Results

# Opening a file for each of 100,000 trials would take minutes, so lone parts are packed together.
_PACK_ROWS = 256
_INDEX = (
    "row_id",
    "trial_id",
    "task",
    "source",
    "status",
    "shared",
    "@inputs",
    "@machine",
    "@reusable",
    "@provenance",
    "@sequence",
)
_BAD_NAME = (errno.ENAMETOOLONG, errno.EEXIST, errno.EISDIR, errno.ENOTDIR)


@contextlib.contextmanager
def open_store(folder: Path, manifest: dict[str, Any], warn: Callable[[str], None]) -> Iterator["Store"]:
    """Holds the folder's lock, and rebuilds the tables on the way out, however the block ends."""
    # A folder in a newer format, or with a file of the user's in the way, is refused before anything is touched.
    layout.read_json(folder / layout.MANIFEST)
    lock = FileLock(folder / layout.LOCK, timeout=0)
    with contextlib.ExitStack() as held:
        try:
            ownership.check_directory(folder)
            (folder / layout.PARTS).mkdir(parents=True, exist_ok=True)
            held.enter_context(lock)
            store = Store(folder, warn)
            earlier = layout.read_json(folder / layout.MANIFEST) or {}
            layout.write_json(folder / layout.MANIFEST, layout.with_lasting(manifest, earlier))
        except Timeout:
            raise InputError(
                f"{folder}: another vramsweep is writing here; wait for it, or choose another --out"
            ) from None
        except OSError as error:
            raise InputError(f"{folder}: cannot be written: {error.strerror}; choose another --out") from None
        try:
            yield store
        except BaseException:
            with contextlib.suppress(RunError):
                store.rebuild()
            raise
        store.rebuild()


def amend_manifest(folder: Path, entries: dict[str, Any]) -> None:
    """For a run that has ended, and has let go of its folder."""
    with contextlib.suppress(Timeout, OSError):  # the next run has begun
        ownership.check_file(folder / layout.LOCK)
        with FileLock(folder / layout.LOCK, timeout=0):
            _amend(folder, entries)


def _amend(folder: Path, entries: dict[str, Any]) -> None:
    ownership.check_file(folder / layout.MANIFEST)
    earlier = layout.read_json(folder / layout.MANIFEST) or {}
    layout.write_json(folder / layout.MANIFEST, earlier | layout.with_lasting(entries, earlier))


class Store:
    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self.folder, self._warn = folder, warn
        self._parts = folder / layout.PARTS
        for directory in (folder, self._parts, folder / layout.SEARCHES, folder / layout.PROVENANCE):
            layout.delete_temporary_files(directory)
        for path in ownership.find_truncated_tables(folder):
            warn(f"{path} is truncated; it is now in {self._set_aside(path)}, and is rebuilt from the parts")
        rows, damaged = parts.read_all(self._parts)
        for path, why in damaged.items():
            warn(f"{path} is damaged ({why}); it is now in {self._set_aside(path)}, and what it held runs again")
        self._keep_orphaned_tables(rows)
        self._earlier = rows.filter(standing.current(rows))
        self.index = self._earlier.select(_INDEX)
        """Of the rows that stand."""
        self.by_provenance: dict[tuple[str, str], list[str]] = {}
        """The ids of all rows, the history's too, by their `task` and `@provenance`. The last one used comes last."""
        for row in rows.select("task", "@provenance", "row_id").drop_nulls().iter_rows():
            self._file_under(*row)
        early = rows.filter(pl.col("@provenance").is_null(), pl.col("@launch").is_not_null())
        self.early_rows = early.select("task", "row_id", "@code", "@launch", "@params")
        """Those of the first release, which have no provenance."""
        self.outdated_list = stored_tables.read_outdated_list(folder)
        self.sequence = int(rows["@sequence"].max() or 0)  # type: ignore[arg-type]
        self._positions = {row_id: index for index, row_id in enumerate(self.index["row_id"])}
        self._lone = [path for path in layout.list_parts(self._parts) if not path.name.startswith("pack-")]
        self._provenances: set[str] = set()
        self._probes = (layout.read_json(folder / layout.MANIFEST) or {}).get(layout.PROBES, {})
        self.results: Results

    def earlier(self, row_id: str) -> dict[str, Any]:
        """A row that was there when the folder was opened."""
        return self._earlier.row(self._positions[row_id], named=True)

    def add(self, row: dict[str, Any], log: bytes = b"", files: dict[str, bytes] | None = None) -> None:
        """The part comes last, so that a stored row has all that it names."""
        self.sequence += 1
        row["@sequence"] = self.sequence
        if key := row.get("@provenance"):
            self._file_under(row["task"], key, row["row_id"])
        row["log"] = f"{layout.LOGS}/{row['row_id']}.log" if log else None
        extras = {f"{layout.FILES}/{row['row_id']}/{name}": data for name, data in (files or {}).items()}
        with self._writing():
            for name, data in (extras | ({row["log"]: log} if log else {})).items():
                try:
                    (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (self.folder / name).write_bytes(data)
                except OSError as error:
                    if error.errno not in _BAD_NAME:
                        raise
                    self._warn(f"{name} is not kept: {error.strerror}")
            self._lone.append(parts.write(self._parts, row["row_id"], parts.to_table([row])))
            if len(self._lone) >= _PACK_ROWS:
                self._pack()

    def add_provenance(self, text: str) -> str:
        """Returns its key. Most rows of a sweep rest on the same files, and share one."""
        key = digests.of_value(text)
        if key not in self._provenances:
            with self._writing():
                (self.folder / layout.PROVENANCE).mkdir(exist_ok=True)
                layout.write_atomically(self.folder / layout.PROVENANCE / f"{key}.json", text.encode())
            self._provenances.add(key)
        return key

    def provenance(self, key: str) -> str:
        return (self.folder / layout.PROVENANCE / f"{key}.json").read_text()

    def note_declared(self, declared: dict[str, Any]) -> None:
        with self._writing():
            _amend(self.folder, {layout.DECLARED: declared})

    def note_probe(self, row_id: str, is_probe: bool) -> None:
        """At once, so that it holds however the run ends."""
        if self._probes.get(row_id, False) != is_probe:
            self._probes[row_id] = is_probe
            with self._writing():
                _amend(self.folder, {layout.PROBES: {row_id: is_probe}})

    def save_outdated_list(self) -> None:
        with self._writing():
            ownership.check_file(self.folder / layout.OUTDATED)
            self.outdated_list.write(self.folder)

    def add_search(self, answer: SearchAnswer, early_id: str | None = None) -> None:
        """`early_id` is what the first release called the search. An answer that it stored so is replaced too."""
        with self._writing():
            if early_id and (early := read_search(self.folder, early_id)) and not early.probe_rows:
                _search_file(self.folder, early_id).unlink()
            (self.folder / layout.SEARCHES).mkdir(exist_ok=True)
            layout.write_json(_search_file(self.folder, answer.search_id), dataclasses.asdict(answer))

    def take_in(self, other: Path) -> None:
        """Copy another results directory's trials into this one. Files that vramsweep did not write are skipped."""
        with self._writing():
            for name in (layout.LOGS, layout.FILES, layout.SEARCHES, layout.PROVENANCE, layout.PARTS):
                for source in (path for path in (other / name).rglob("*") if path.is_file()):
                    if not ownership.is_record_path(relative_path := source.relative_to(other)):
                        continue
                    target = self.folder / relative_path
                    target.parent.mkdir(parents=True, exist_ok=True)
                    layout.write_atomically(target, source.read_bytes(), durable=name == layout.PARTS)
        theirs = OutdatedList.read(other)
        self.outdated_list.changed |= theirs.changed
        self.outdated_list.to_rerun |= theirs.to_rerun
        self.save_outdated_list()

    def rebuild(self) -> None:
        self._earlier, self.early_rows = self._earlier.clear(), self.early_rows.clear()
        rows, _ = parts.read_all(self._parts)
        self.results = tables.build(rows, tables.read_searches(self.folder), self.outdated_list)
        self.results.manifest = layout.read_json(self.folder / layout.MANIFEST) or {}
        with self._writing():
            ownership.check_directory(self.folder)  # a trial may have written to the directory
            tables.write(self.folder, self.results)

    def _file_under(self, task: str, key: str, row_id: str) -> None:
        self.by_provenance[task, key] = row_ids = self.by_provenance.pop((task, key), [])
        row_ids.append(row_id)

    def _pack(self) -> None:
        whole = {}
        for path in self._lone:
            with contextlib.suppress(parts.Damaged, FileNotFoundError):  # the next run deals with those
                whole[path] = parts.read(path)
        parts.write(self._parts, f"pack-{self.sequence:09}", parts.merge(whole.values()))
        for path in whole:
            path.unlink()
        self._lone = []

    def _keep_orphaned_tables(self, rows: pl.DataFrame) -> None:
        """The tables are about to be rebuilt, and may be the only copy of rows whose parts are gone."""
        paths = [p for p in stored_tables.files_in(self.folder).values() if tables.parquet_notes(p) is not None]
        searches = pl.Series("search_id", [s["search_id"] for s in tables.read_searches(self.folder)], pl.String)
        known = {"trials": rows["row_id"], "history": rows["row_id"], "fits": searches}
        for path in paths:
            if path.stem in known and _has_rows_beyond(path, known[path.stem]):
                aside = self.folder / layout.DAMAGED / f"tables-{uuid.uuid4().hex[:8]}"
                aside.mkdir(parents=True)
                for table in paths:
                    shutil.copy(table, aside)
                self._warn(f"{path} has rows whose parts are gone; the tables as they were are kept in {aside}")
                return

    def _set_aside(self, path: Path) -> Path:
        aside = self.folder / layout.DAMAGED
        aside.mkdir(exist_ok=True)
        target = aside / f"{path.name}.damaged"
        path.replace(target.with_suffix(f".{uuid.uuid4().hex[:8]}.damaged") if os.path.lexists(target) else target)
        return aside

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Convert a failure to write into a RunError."""
        self._check_not_deleted()
        try:
            yield
        except InputError as error:  # exit code 2 would mean that no trial ran
            raise RunError(f"{error}. Finished trials are kept in {self._parts}") from None
        except OSError as error:
            self._check_not_deleted()
            remedy = "free disk space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "correct that"
            raise RunError(
                f"{self.folder}: cannot be written: {error.strerror}. Earlier results are intact; "
                f"{remedy}, and run the same command to resume"
            ) from None

    def _check_not_deleted(self) -> None:
        if not os.path.lexists(self._parts):
            deleted = self._parts if os.path.lexists(self.folder) else self.folder
            raise RunError(
                f"{deleted} was deleted or moved while the sweep ran, with the results in it; "
                "run the same command to repeat those trials"
            )


def read_search(folder: Path, search_id: str) -> SearchAnswer | None:
    if (stored := layout.read_json(_search_file(folder, search_id))) is None:
        return None
    return SearchAnswer(**{name: stored[name] for name in SearchAnswer.__dataclass_fields__ if name in stored})


def _search_file(folder: Path, search_id: str) -> Path:
    return folder / layout.SEARCHES / f"{search_id}.json"


def _has_rows_beyond(path: Path, known: pl.Series) -> bool:
    stored = stored_tables.read_table(path, [known.name])
    return stored is None or not stored.to_series().is_in(known.implode()).all()
