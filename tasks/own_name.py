"""Leaves this package's name to a script that has a module of that name, and keeps our own code working meanwhile."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType

_PACKAGE = __name__.partition(".")[0]
_HIDDEN = f"_vramsweep_{_PACKAGE}"
_SENT = f"{_PACKAGE}.protocol"  # another process unpickles its classes, and knows only their true names


@contextlib.contextmanager
def given_up(folder: Path) -> Iterator[None]:
    """If the script's project has a module with this package's name, `import` must not find ours in its place."""
    roots = [root for near in (folder, *folder.parents, Path.cwd()) for root in (near, near / "src")]
    files = [root / name for root in roots for name in (f"{_PACKAGE}.py", f"{_PACKAGE}/__init__.py")]
    files = [file for file in files if os.access(file, os.F_OK)]  # with `stat`, the row would rest on each of them
    if all(file.samefile(str(sys.modules[_PACKAGE].__file__)) for file in files):
        yield
        return
    _move_ours(_PACKAGE, _HIDDEN)
    try:
        yield
    finally:  # the script's stay, under other names: its objects may still need them
        sys.modules |= {f"__main__.{name}": module for name, module in _take(_PACKAGE).items()}
        _move_ours(_HIDDEN, _PACKAGE)


def import_own(name: str) -> ModuleType:
    """Import one of our modules. Code that may run inside a script has no other way to."""
    if _HIDDEN not in sys.modules:
        return importlib.import_module(name)
    theirs = _take(_PACKAGE)
    _move_ours(_HIDDEN, _PACKAGE)
    try:
        return importlib.import_module(name)
    finally:
        _move_ours(_PACKAGE, _HIDDEN)
        sys.modules |= theirs


def _move_ours(old: str, new: str) -> None:
    """Classes and functions move with their modules, because pickle saves and finds them by the module's name."""
    for name, module in _take(old).items():
        sys.modules[moved := new + name.removeprefix(old)] = module
        for thing in () if module.__name__.startswith(_SENT) else vars(module).values():
            if issubclass(type(thing), type | FunctionType) and thing.__module__ == name:
                thing.__module__ = moved


def _take(package: str) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == package}
