"""Runs a script inside this process as `python` would run it, from its `sys.path` to its exit handlers."""

import atexit
import contextlib
import gc
import io
import logging
import multiprocessing.util
import runpy
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from . import own_name


class Program:
    def __init__(self, path: Path, arguments: list[str]) -> None:
        self._path, self._arguments = path, arguments
        self._at_exit = contextlib.ExitStack()
        self._interrupted = False

    def run(self) -> None:
        """Returns if the script ends well, also by `sys.exit(0)`."""
        folder = self._path.resolve().parent  # a link's modules are those beside its target
        sys.argv = [str(self._path), *self._arguments]
        sys.path.insert(0, str(folder))
        with self._at_exit:
            self._at_exit.enter_context(own_name.given_up(folder))
            self._at_exit.enter_context(_cleared_up_afterwards())
            self._at_exit.enter_context(_own_exit_handlers())
            try:
                _run_as_main(self._path)
            except SystemExit as exit:
                if exit.code not in (0, None):
                    raise
            if not self._interrupted:  # otherwise its threads and children may wait for ever for more work
                threading._shutdown()  # type: ignore[attr-defined]
                atexit._run_exitfuncs()
                multiprocessing.util._exit_function()  # type: ignore[attr-defined]

    def interrupt(self) -> None:
        """The script is about to be stopped. If it has ignored that once, it gets no chance to exit, so do it now."""
        if self._interrupted:
            self._at_exit.close()
        self._interrupted = True


def instances[T](kind: type[T]) -> list[T]:
    """Those that the script has made. It goes by `type`, because `isinstance` would wake lazy modules and proxies."""
    return [thing for thing in gc.get_objects() if issubclass(type(thing), kind)]


def _run_as_main(path: Path) -> None:
    """Its module stays `__main__` afterwards, which runpy's would not: an exit handler may pickle its classes."""
    if path.suffix in (".pyc", ".pyz", ".zip"):
        runpy.run_path(str(path), run_name="__main__")
        return
    sys.modules["__main__"] = main = ModuleType("__main__")
    main.__file__, main.__loader__ = str(path), SourceFileLoader("__main__", str(path))
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(main))


@contextlib.contextmanager
def _own_exit_handlers() -> Iterator[None]:
    """Run the script's at the end. Those from before it belong to the process that this one was forked from."""
    finalize: Any = weakref.finalize
    atexit._clear()
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    finalize._registered_with_atexit = False  # so the script's first finalizer registers their handler again
    atexit.register(logging.shutdown)
    try:
        yield
    finally:
        atexit._run_exitfuncs()


@contextlib.contextmanager
def _cleared_up_afterwards() -> Iterator[None]:
    """A trial's process is killed in the end, which would lose what the script's open files have not yet written."""
    ours = {id(file): file for file in instances(io.IOBase)}
    main, streams = sys.modules["__main__"], (sys.stdout, sys.stderr)

    def to_each_file(action: Callable[[io.IOBase], object]) -> None:
        for file in sorted((file for file in instances(io.IOBase) if id(file) not in ours), key=_depth):
            with contextlib.suppress(Exception):  # it is closed already, or in memory
                action(file)

    try:
        yield
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        to_each_file(lambda file: file.flush())  # first, because the collector may close a file before its buffer
        sys.stdout, sys.stderr = streams
        sys.modules["__main__"] = main
        gc.collect()  # the script's globals go, and what closes itself then does so, as a ZipFile does
        to_each_file(_close_if_written)


def _close_if_written(file: io.IOBase) -> None:
    if file.writable() and file.fileno() > 2:
        file.close()


def _depth(file: io.IOBase) -> int:
    """Text goes into a compressor, that into a buffer, and that into a raw file. Each is closed before the next."""
    layers = (io.TextIOBase, io.BufferedWriter | io.BufferedRandom, io.RawIOBase)
    return next((depth for depth, layer in zip((0, 2, 3), layers, strict=True) if isinstance(file, layer)), 1)
