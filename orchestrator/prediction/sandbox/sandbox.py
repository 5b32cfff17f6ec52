"""Puts the overlay and the patches together, and watches for whatever gets past them."""

import contextlib
import fcntl
import io
import os
import posix
import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil

from ..errors import Untraceable
from ..shims.patching import replace, wrap
from . import caches, imports, landlock, native_files, services
from .overlay import FIRST_LAYER, Overlay
from .python_files import WRITING, PythonFiles

# Python's audit events. For those that start a program, the position of its command among the event's arguments.
_CHANGES = {"os.remove", "os.rename", "os.rmdir", "os.mkdir", "os.truncate", "os.link", "os.symlink", "os.chmod"}
_STARTS = {"subprocess.Popen": 1, "os.system": 0, "os.exec": 1, "os.posix_spawn": 1}
_WATCHED = {"open", *_CHANGES, *_STARTS}
# /dev/shm holds the semaphores and tensors that DataLoader workers share.
_WRITABLE_DEVICES = ("/dev/null", "/dev/zero", "/dev/tty", "/dev/ptmx", "/dev/pts", "/dev/shm")
# Commands that change nothing, and that libraries run unasked.
_ONLY_LOOKS = re.compile(
    r"(file|ldconfig|lscpu|nvidia-smi|sysctl|uname|git (version|cat-file|describe|diff|log|rev-parse|show))( [^;&|>]*)?"
)


@dataclass(frozen=True)
class SandboxState:
    """What a process needs to share a sandbox with the process that started it."""

    scratch: str  # an absolute directory without symbolic links, which the watchdog deletes after the trial
    is_retry: bool = False  # whether the process belongs to the run that continues after an OOM, see retry.py


class Sandbox:
    """Keeps this process and its descendants from changing any file outside the scratch directory.

    The kernel denies such writes, and the overlay makes those of Python and of known libraries seem to succeed. Where
    the kernel cannot, starting another program is an error. Creating one patches this process, and cannot be undone.
    """

    def __init__(self, state: SandboxState, warn: Callable[[str], None]) -> None:
        self._scratch, self._warn = state.scratch, warn
        self._is_retry = False
        self.trial_folder = os.path.join(self._scratch, "trial")
        os.makedirs(self._scratch, mode=0o700, exist_ok=True)
        self._system_temp_directory = tempfile.gettempdir()
        self._real_directories = {self.trial_folder}
        self._use_temp_directory("tmp")
        self._overlay = Overlay(os.path.join(self._scratch, FIRST_LAYER), self._real_directories.__contains__)
        if state.is_retry:
            self._enter_retry_layer()
        self._files = PythonFiles(self._overlay)
        self._cache_variables = {name: os.environ[name] for name in caches.CACHE_VARIABLES.keys() & os.environ.keys()}
        caches.record_roots(self._scratch, self._cache_variables)
        self.is_kernel_enforced = landlock.restrict_writes([self._scratch, *_WRITABLE_DEVICES])
        # Where there is a driver, the autograd engine counts the real GPUs, which the restriction makes fail.
        warnings.filterwarnings("ignore", "CUDA initialization: Unexpected error from cudaGetDeviceCount")
        sys.dont_write_bytecode = True  # importlib's writes bypass the overlay
        os.environ["HF_XET_CACHE"] = os.path.join(self._scratch, "xet")  # the hub's native downloader writes there
        services.install(self._scratch)
        self._files.install()
        native_files.install(self._files)
        imports.install(self._overlay)
        wrap("tempfile:_sanitize_params", self._redirect_temp_file)
        wrap("os:putenv", self._set_variable)
        sys.addaudithook(self._audit)

    def get_state(self) -> SandboxState:
        return SandboxState(self._scratch, self._is_retry)

    def part_from_parent(self) -> None:
        """Call it in a fork that runs the rest of the task too. The parent's task then finds its files as they were."""
        for file in psutil.Process().open_files():
            _reopen(file.path, file.fd, self._scratch)
        self._enter_retry_layer()
        # A running fork server is the parent's child, and its workers write to the parent's layer.
        for name in sys.modules.keys() & {"multiprocessing.forkserver", "multiprocess.forkserver"}:
            replace(f"{name}:_forkserver._forkserver_pid", None)

    def _enter_retry_layer(self) -> None:
        self._is_retry = True
        self._overlay.add_layer(os.path.join(self._scratch, "overlay of the fork"))
        self._real_directories.clear()
        self._use_temp_directory("tmp2")

    def _use_temp_directory(self, name: str) -> None:
        """`name` is short, because a Unix socket's path in that directory is limited to 107 bytes."""
        self._temp_directory = os.path.join(self._scratch, name)
        with contextlib.suppress(FileExistsError):
            posix.mkdir(self._temp_directory)
        self._real_directories.add(self._temp_directory)
        # For native code and other programs. `os.environ` keeps the old value, under which a job may have its data.
        posix.putenv("TMPDIR", self._temp_directory)

    def _redirect_temp_file(self, sanitize: Callable[..., Any], prefix: Any, suffix: Any, directory: Any) -> Any:
        """Make `tempfile` create real files in the scratch directory, where native code can open them too."""
        prefix, suffix, directory, path_type = sanitize(prefix, suffix, directory)
        if os.path.abspath(os.fsdecode(directory)) == self._system_temp_directory:
            directory = os.fsencode(self._temp_directory) if path_type is bytes else self._temp_directory
        return prefix, suffix, directory, path_type

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _WATCHED:
            return
        if event in _STARTS:
            self._before_program(args[_STARTS[event]])
        elif not isinstance(args[0], int) and (event != "open" or args[2] & WRITING):
            caller = sys._getframe(1).f_globals.get("__name__", "")
            is_bytecode = caller.startswith(("importlib.", "_frozen_importlib"))
            if not (caller.startswith(f"{__package__}.") or is_bytecode or self._files.find(args[0]).exempt):
                raise Untraceable(f"{caller} would change {os.fsdecode(args[0])} in a way that cannot be undone")

    def _before_program(self, command: Any) -> None:
        words = list(map(os.fsdecode, command)) if isinstance(command, list | tuple) else [os.fsdecode(command)]
        words = " ".join(words[2:] if words[:2] == ["/bin/sh", "-c"] else words).split() or [""]
        program = os.path.basename(words[0])
        if _ONLY_LOOKS.fullmatch(" ".join([program, *words[1:]])):
            return
        if not self.is_kernel_enforced:
            raise Untraceable(
                f"the task starts {program}, and this system cannot keep a program from changing files "
                "(that needs Landlock, from Linux 6.2)"
            )
        if self._is_retry:  # the program could change the trial's directory, which the parent still uses
            os._exit(1)
        self._warn(
            f"the task started {program}, which in a prediction cannot write outside the trial's directory "
            "and does not see the task's changes to files"
        )

    def _set_variable(self, putenv: Callable[..., None], name: Any, value: Any) -> None:
        """Many scripts set HF_HOME themselves."""
        putenv(name, value)
        if (name := os.fsdecode(name)) in caches.CACHE_VARIABLES:
            self._cache_variables[name] = os.fsdecode(value)
            caches.record_roots(self._scratch, self._cache_variables)


def _reopen(path: str, descriptor: int, scratch: str) -> None:
    """Give a descriptor a position of its own, and if it writes, a file of its own."""
    with contextlib.suppress(OSError):  # it has been deleted
        flags, position = fcntl.fcntl(descriptor, fcntl.F_GETFL), os.lseek(descriptor, 0, os.SEEK_CUR)
        own = posix.open(path, os.O_RDONLY)
        if flags & WRITING:
            copy = os.path.join(scratch, f"descriptor {descriptor} of the fork")
            with io.FileIO(own) as old, io.FileIO(copy, "w") as new:
                shutil.copyfileobj(old, new)
            own = posix.open(copy, flags)
        os.lseek(own, position, os.SEEK_SET)
        os.dup2(own, descriptor, os.get_inheritable(descriptor))
        os.close(own)
