"""Lets the task import modules that exist only in the overlay, as transformers does with a model's remote code."""

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any

from ..shims.patching import wrap
from .overlay import Overlay


def install(overlay: Overlay) -> None:
    """importlib calls `posix` and `_io` directly, so the patches of python_files.py do not reach it."""

    def get_data(original: Callable[..., bytes], loader: SourceFileLoader, path: Any) -> bytes:
        if overlay.is_empty:
            return original(loader, path)
        with open(path, "rb") as file:
            return file.read()

    def get_path_stats(original: Callable[..., Any], loader: SourceFileLoader, path: Any) -> Any:
        if overlay.is_empty:
            return original(loader, path)
        stats = os.stat(path)
        return {"mtime": stats.st_mtime, "size": stats.st_size}

    wrap("importlib.machinery:SourceFileLoader.get_data", get_data)
    wrap("importlib.machinery:SourceFileLoader.path_stats", get_path_stats)
    sys.meta_path.append(_OverlayFinder(overlay))


class _OverlayFinder:
    """Comes last, so it is asked only for modules that no real directory has."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self._overlay.is_empty:
            return None
        for directory in sys.path if path is None else path:
            stem = os.path.join(directory, name.rpartition(".")[2])
            for file in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
                if os.path.isfile(file):
                    return importlib.util.spec_from_file_location(name, file)
        return None
