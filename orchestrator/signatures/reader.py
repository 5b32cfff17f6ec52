"""Reads tasks' signatures. A user's is read in a throwaway process: importing it may be slow, open CUDA or crash."""

import contextlib
import inspect
import os
import pickle
import signal
import tempfile
import traceback
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

from ..errors import InputError, suggest
from ..machine import processes
from ..machine.helpers import Command, Helper
from ..protocol.task import Task, TaskRef
from ..redaction import Redactor, list_environment_secrets
from . import built_in, importing, type_hints

_IMPORT_SECONDS = 300


StartReader = Callable[[TaskRef, Command, int, int], Helper]
"""Is given the first task that the reader will import, and then what a Helper takes."""


def _new_interpreter(ref: TaskRef, command: Command, channel: int, output: int) -> Helper:
    return Helper(command, channel, output)


def read_tasks(
    refs: Iterable[TaskRef], env: Mapping[str, str] | None = None, start_reader: StartReader = _new_interpreter
) -> dict[TaskRef, Task]:
    refs = list(dict.fromkeys(refs))
    found = {ref: built_in.describe(ref) for ref in refs if ref.built_in}
    modules: dict[tuple[str | None, str], list[TaskRef]] = {}
    for ref in refs:
        if ref not in found:
            modules.setdefault((ref.root, ref.module), []).append(ref)
    for group in modules.values():
        found |= {task.ref: task for task in _read(group, env or {}, start_reader)}
    tasks = {ref: found[ref] for ref in refs}
    names: dict[str, TaskRef] = {}
    for ref in tasks:
        if (other := names.setdefault(ref.name, ref)) != ref:
            raise InputError(f"{other.file} and {ref.file} would both be called {ref.name}; give relative paths")
    return tasks


def _read(refs: list[TaskRef], env: Mapping[str, str], start_reader: StartReader) -> list[Task]:
    command = Command(__name__, {**os.environ, **env}, os.getcwd())
    with tempfile.TemporaryFile() as mailbox, open(os.devnull, "w") as nowhere:
        pickle.dump(refs, mailbox)
        mailbox.seek(0)
        with contextlib.closing(start_reader(refs[0], command, mailbox.fileno(), nowhere.fileno())) as reader:
            code = reader.wait(_IMPORT_SECONDS)
        if code is None:
            raise InputError(
                f"{refs[0].name}: importing it takes over {_IMPORT_SECONDS} s; move the work into the function"
            )
        mailbox.seek(0)
        answer = pickle.load(mailbox)
    if answer == refs:
        how = signal.Signals(-code).name if code < 0 else f"exit code {code}"
        raise InputError(f"{refs[0].name}: importing it ended the process ({how}); try importing it in Python")
    if isinstance(answer, str):
        raise InputError(Redactor(list_environment_secrets({}, os.environ))(answer))
    return list(answer)


def _describe(ref: TaskRef) -> Task:
    try:
        module = importing.load_module(ref)
    except SystemExit:
        raise InputError(
            f"{ref.name}: the module exits as it is imported; put its script part under if __name__ == '__main__'"
        ) from None
    except Exception as error:
        raise InputError(f"{ref.name}: cannot be imported: {_format_exception(ref, error)}") from None
    try:
        task = type_hints.describe(ref, _get_function(ref, module))
        pickle.dumps(task)  # a marker may hold a value that cannot be sent to the driver
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{ref.name}: its signature cannot be read: {_format_exception(ref, error)}") from None
    return task


def _get_function(ref: TaskRef, module: ModuleType) -> Callable[..., Any]:
    function = getattr(module, ref.function, None)
    if not callable(function):
        own = [name for name, f in vars(module).items() if inspect.isfunction(f) and f.__module__ == module.__name__]
        raise InputError(f"{ref.name}: there is no function '{ref.function}'; {suggest(ref.function, own)}")
    return function


def _format_exception(ref: TaskRef, error: Exception) -> str:
    """The exception's type and message, with the innermost frame that is under `ref.root`."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if ref.root and f.filename.startswith(ref.root)]
    location = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}: {error}{location}"


def main(channel: int, keeper: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    processes.die_with_parent(keeper)
    with os.fdopen(channel, "r+b") as mailbox:
        refs = pickle.load(mailbox)
        answer: Any
        try:
            answer = [_describe(ref) for ref in refs]
        except InputError as error:
            answer = str(error)
        mailbox.seek(0)
        pickle.dump(answer, mailbox)
