"""Keeps the files that a prediction adds to libraries' caches, such as downloads, for later trials.

The trial writes to a cache through the overlay, as to any directory. After it has ended, the watchdog moves the new
files into the real cache. Nothing that exists there is replaced or deleted.
"""

import contextlib
import io
import os
import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from . import overlay

# For each variable that moves caches: its default under XDG_CACHE_HOME, and the subdirectories that are caches. The
# rest of ~/.cache is no cache, because some projects keep their checkpoints there.
CACHE_VARIABLES = {
    "HF_HOME": ("huggingface", ("hub", "datasets", "modules", "assets")),
    "HF_DATASETS_CACHE": (None, ("",)),
    "HF_MODULES_CACHE": (None, ("",)),
    "TORCH_HOME": ("torch", ("hub",)),
    "MPLCONFIGDIR": ("matplotlib", ("",)),
    "XDG_CACHE_HOME": ("", ("vramsweep",)),
}
_HUB_REPOSITORY_PREFIXES = ("models--", "datasets--", "kernels--")  # in any hub cache, also one named by `cache_dir`
_ROOTS_FILE = "cache-roots"


def record_roots(scratch: str, environment: Mapping[str, str]) -> None:
    """Record the cache directories that `environment` selects, except one that contains the working directory."""
    cache_home = environment.get("XDG_CACHE_HOME") or "~/.cache"
    with io.FileIO(os.path.join(scratch, _ROOTS_FILE), "a") as roots_file:
        for name, (default, subdirectories) in CACHE_VARIABLES.items():
            if base := environment.get(name) or (default is not None and os.path.join(cache_home, default)):
                for subdirectory in subdirectories:
                    root = os.path.realpath(os.path.join(os.path.expanduser(base), subdirectory))
                    if not Path(os.getcwd()).is_relative_to(root):
                        roots_file.write(os.fsencode(root) + b"\0")


def publish_new_files(scratch: str) -> None:
    """Move what the trial of `scratch` added to a cache into the real one. A cache that is not writable is skipped."""
    roots_file = Path(scratch, _ROOTS_FILE)
    if not roots_file.exists():
        return
    roots = {Path(os.fsdecode(root)) for root in roots_file.read_bytes().split(b"\0") if root}
    for directory, shadow in sorted(overlay.list_shadows(os.path.join(scratch, overlay.FIRST_LAYER))):
        for source, destination in _find_new_cache_entries(Path(shadow), Path(directory), roots):
            with contextlib.suppress(OSError):
                _move_without_replacing(source, destination)


def _find_new_cache_entries(source: Path, destination: Path, roots: Collection[Path]) -> Iterator[tuple[Path, Path]]:
    """Yield the outermost entries of the overlay directory `source` that are in a cache and do not exist there."""
    for entry in sorted(source.iterdir()):
        target = destination / entry.name
        if overlay.is_real_file_link(entry):
            continue
        is_cached = any(map(target.is_relative_to, roots))
        is_cached |= any(part.startswith(_HUB_REPOSITORY_PREFIXES) for part in target.parts)
        if is_cached and not os.path.lexists(target):
            yield entry, target
        elif entry.is_dir() and not entry.is_symlink() and not target.is_symlink():
            yield from _find_new_cache_entries(entry, target, roots)


def _move_without_replacing(source: Path, destination: Path) -> None:
    """The entry appears atomically, because other trials may be using the cache."""
    is_directory = source.is_dir() and not source.is_symlink()
    if is_directory:
        for link in list(filter(overlay.is_real_file_link, source.rglob("*"))):
            link.unlink()
    destination.parent.mkdir(parents=True, exist_ok=True)
    staged = destination.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        shutil.move(source, staged)
        if is_directory:
            staged.rename(destination)  # fails if another trial has filled it meanwhile
        else:
            os.link(staged, destination, follow_symlinks=False)  # unlike a rename, it never replaces
    finally:
        if is_directory:
            shutil.rmtree(staged, ignore_errors=True)
        else:
            staged.unlink(missing_ok=True)
