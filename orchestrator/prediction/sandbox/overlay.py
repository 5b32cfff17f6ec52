"""A view of the file system in which changes seem to happen, and are really kept in a temporary folder.

A task's `path` is what it believes; the `backing` is where that really is. The first change inside a real folder gives
the folder a shadow: a new one with a link to each real entry. From then on the shadow is the folder's content. Deleting
or renaming a real file only deletes or renames its link, and writing to one first replaces the link with a copy.

All of this state is on disk, so forks share it. Calls go to `posix`, because python_files.py patches `os`.
"""

import contextlib
import errno
import hashlib
import io
import os
import posix
import shutil
import stat
import sys
import uuid
from collections.abc import Callable, Iterator
from os.path import basename, dirname, join
from typing import NamedTuple

from ...reads.watch import WROTE

_LINK = "/././."  # starts the target of a shadow's links, which tells them from the user's own symbolic links
_SOURCE_SUFFIX = ".source"  # beside a shadow, a symbolic link to the directory that it shadows
FIRST_LAYER = "overlay"
"""The directory in the scratch space that holds the trial's own changes."""
_MOST_LINKS = 40
# These hold no files, and their links cannot be followed by name.
_SYSTEM = {"/proc", "/sys", "/dev/fd", "/dev/stdin", "/dev/stdout", "/dev/stderr"}


class Place(NamedTuple):
    path: str  # absolute, and without symbolic links
    backing: str  # it need not exist
    folder: str  # the backing of the folder that it is in
    exempt: bool  # changes to it are real


_ROOT = Place("/", "/", "/", False)


class Overlay:
    def __init__(self, folder: str, is_exempt: Callable[[str], bool]) -> None:
        """`folder` is made at the first change. What `is_exempt`, and all inside it, is changed for real."""
        self._layers, self._is_exempt = [folder], is_exempt

    @property
    def is_empty(self) -> bool:
        return not any(map(_exists, self._layers))

    def add_layer(self, folder: str) -> None:
        """Keep this process's later changes from the one that it was forked from."""
        self._layers.append(folder)

    def find(self, path: str, follow: bool = True) -> Place:
        """`path` is absolute. Without `follow`, a symbolic link at its end stands for itself."""
        trail, names, links = [_ROOT], _names_reversed(path), 0
        while names:
            if (name := names.pop()) == "..":
                trail = trail[:-1] or trail
                continue
            if join(trail[-1].path, name) in _SYSTEM:
                path = join(trail[-1].path, name, *reversed(names))
                return Place(path, path, dirname(path), True)
            place, target = self._step(trail[-1], name)
            if target is None or not (names or follow):
                trail.append(place)
                continue
            if (links := links + 1) > _MOST_LINKS:
                raise _error(errno.ELOOP, path)
            names += _names_reversed(target)
            trail = [_ROOT] if target.startswith("/") else trail
        return trail[-1]

    def content(self, folder: str) -> str:
        """The shadow of this backing, if it is a folder that has one; otherwise the backing itself."""
        for layer in self._layers:
            if _exists(shadow := _shadow_of(folder, layer)):
                folder = shadow
        return folder

    def owns(self, place: Place) -> bool:
        """Whether its backing may be changed."""
        return place.exempt or self._is_ours(place.backing)

    def entry(self, place: Place) -> str:
        """The name to create, delete or rename for this place. It may be a link to a real file: never write to it."""
        sys.audit(WROTE, place.path)
        return self._entry(place)

    def _entry(self, place: Place) -> str:
        if place.exempt:
            if _exists(place.folder):  # perhaps only in the overlay
                _make_folders(dirname(place.path))
            return place.path
        folder = self.content(place.folder)
        return join(folder if self._is_ours(folder) else self._make_shadow(folder), basename(place.path))

    def writable(self, place: Place, keep: bool) -> str:
        """The file to write to for this place, which need not exist yet. `keep` says that its content is needed."""
        try:
            found = posix.stat(place.backing)
        except FileNotFoundError:
            return self.entry(place)
        if self.owns(place) or not stat.S_ISREG(found.st_mode):  # such as a pipe, or /dev/null
            return place.backing
        # What is kept may only be read, so it is not yet announced as written.
        entry, copy = self._entry(place) if keep else self.entry(place), self._new_name()
        _copy(place.backing if keep else os.devnull, copy)
        posix.chmod(copy, stat.S_IMODE(found.st_mode))
        posix.rename(copy, entry)
        return entry

    def remove(self, place: Place, is_folder: bool) -> None:
        self._check_removable(place, is_folder)
        if is_folder and self.owns(place):
            posix.rmdir(place.backing)
        else:
            posix.unlink(self.entry(place))

    def rename(self, source: Place, target: Place) -> None:
        is_folder = _is_folder(source.backing)
        if source.path == target.path:
            return
        if target.path.startswith(join(source.path, "")):
            raise _error(errno.EINVAL, target.path)
        if target.exempt and not source.exempt:  # a link there would let native code write to the real file
            if is_folder:
                raise _error(errno.EXDEV, source.path)  # as between two disks; `shutil.move` then copies
            _copy(source.backing, self.entry(target))
            self.remove(source, is_folder)
            return
        if _exists(target.backing) and not target.exempt:
            self._check_removable(target, is_folder)
            if is_folder:  # the system would take a link to a folder for a file
                self.remove(target, is_folder)
        posix.rename(self.entry(source), self.entry(target))

    def link(self, source: Place, target: Place) -> None:
        """A hard link would change the real file's count of links, and let writes through."""
        posix.lstat(source.backing)
        if self.owns(source):
            posix.link(source.backing, self.entry(target))
        elif target.exempt:
            raise _error(errno.EXDEV, source.path)
        else:
            posix.symlink(_LINK + source.backing, self.entry(target))

    def _step(self, parent: Place, name: str) -> tuple[Place, str | None]:
        """The place of a name in a folder, and its target if it is a symbolic link."""
        path = join(parent.path, name)
        # A library that was given a backing may open it from Python too, so the overlay's own folder is exempt.
        exempt = parent.exempt or self._is_exempt(path) or path == self._layers[-1]
        backing = path if exempt else join(self.content(parent.backing), name)
        while (target := _link_target(backing)) and target.startswith(_LINK + "/"):
            backing = target.removeprefix(_LINK)
        return Place(path, backing, parent.backing, exempt and backing == path), target

    def _check_removable(self, place: Place, is_folder: bool) -> None:
        if _is_folder(place.backing) != is_folder:
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, place.path)
        if is_folder and posix.listdir(self.content(place.backing)):
            raise _error(errno.ENOTEMPTY, place.path)

    def _is_ours(self, backing: str) -> bool:
        return backing.startswith(join(self._layers[-1], ""))

    def _new_name(self) -> str:
        _make_folders(self._layers[-1])
        return join(self._layers[-1], uuid.uuid4().hex)

    def _make_shadow(self, folder: str) -> str:
        new, shadow = self._new_name(), _shadow_of(folder, self._layers[-1])
        posix.mkdir(new)
        for name in posix.listdir(folder):
            posix.symlink(_LINK + join(folder, name), join(new, name))
        with contextlib.suppress(FileExistsError):
            posix.symlink(folder, shadow + _SOURCE_SUFFIX)
        try:
            posix.rename(new, shadow)
        except OSError:
            if not _exists(shadow):  # otherwise another thread or a fork was quicker
                raise
        return shadow


def list_shadows(layer: str) -> Iterator[tuple[str, str]]:
    """Yield each directory that has a shadow in `layer`, with that shadow."""
    for name in posix.listdir(layer) if _exists(layer) else ():
        if name.endswith(_SOURCE_SUFFIX) and _exists(shadow := join(layer, name.removesuffix(_SOURCE_SUFFIX))):
            yield posix.readlink(join(layer, name)), shadow


def is_real_file_link(path: str | os.PathLike[str]) -> bool:
    """Return whether an entry of the overlay stands for a real file or directory that the task has not written."""
    return (_link_target(os.fspath(path)) or "").startswith(_LINK + "/")


def _copy(source: str, target: str) -> None:
    with io.FileIO(source) as old, io.FileIO(target, "w") as new:
        shutil.copyfileobj(old, new)


def _shadow_of(folder: str, layer: str) -> str:
    return join(layer, hashlib.sha256(os.fsencode(folder)).hexdigest())


def _names_reversed(path: str) -> list[str]:
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]


def _exists(backing: str) -> bool:
    return posix.access(backing, os.F_OK, follow_symlinks=False)


def _is_folder(backing: str) -> bool:
    return stat.S_ISDIR(posix.lstat(backing).st_mode)


def _link_target(backing: str) -> str | None:
    try:
        return posix.readlink(backing)
    except OSError:
        return None


def _make_folders(folder: str) -> None:
    if not _exists(folder):
        _make_folders(dirname(folder))
        with contextlib.suppress(FileExistsError):
            posix.mkdir(folder)


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
